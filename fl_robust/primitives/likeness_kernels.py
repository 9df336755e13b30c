"""Kernels that compare rows by their directions, for adaptive_ls. All arrays are n x n, or n."""

from math import sqrt
from typing import Any

from fl_robust.primitives.pair_kernels import dot
from fl_robust.primitives.simd import at, kernel, pointer

_STEPS = 10
_FAINT = 1e-9  # a profile whose squared length is far below this is like no other


@kernel
def cosines(products: Any, near: float, out: Any, shortness: Any) -> None:
    """Write the cosine of each two rows, with 0 on the diagonal, and each row's shortness.

    Each length is taken as its hypotenuse with `near`, so the cosines fade for shorter rows, whose
    directions mean little. Shortness is `near` over that length.
    """
    n = len(out)
    for i in range(n):
        out[i, i] = sqrt(max(products[i, i], 0.0) + near * near)
        shortness[i] = near / out[i, i] if near > 0 else 0.0
    for i in range(n):
        for j in range(i):
            lengths = out[i, i] * out[j, j]
            cosine = min(max(products[i, j] / lengths, -1.0), 1.0) if lengths > 0 else 0.0
            out[i, j] = out[j, i] = cosine
    for i in range(n):
        out[i, i] = 0.0


@kernel
def likeness(
    cosines: Any, squared: Any, shortness: Any, out: Any, sizes: Any, clashes: Any
) -> None:
    """Write how alike each two rows are, the size of each row's group, and its contradiction.

    `squared` is `cosines @ cosines`. A row's profile is its cosines with all but the pair. Noise
    of the row's own only shortens that, so the cosine of two profiles sees through such noise.
    """
    n = len(out)
    for i in range(n):
        out[i, i], sizes[i], clashes[i] = 1.0, 1.0, 0.0
        for j in range(i):
            direct = cosines[i, j]
            first = max(squared[i, i] - direct * direct, 0.0) + _FAINT
            second = max(squared[j, j] - direct * direct, 0.0) + _FAINT
            profile = min(max(squared[i, j] / sqrt(first * second), -1.0), 1.0)
            clash = profile**150 if profile < -0.5 else 0.0
            close = max(max(direct + shortness[i] * shortness[j], 0.0) ** 2, clash)
            out[i, j] = out[j, i] = max(close, max(profile, 0.0) ** 10)
            kin = max(close, max(profile, 0.0) ** 4)
            sizes[i] += kin
            sizes[j] += kin
            clashes[i] += clash
            clashes[j] += clash
    for i in range(n):
        clashes[i] = min(clashes[i], 1.0)


@kernel
def count_once(likeness: Any, sizes: Any, f: int, weights: Any, sums: Any) -> None:
    """Write weights under which each row and its likes sum to about 1.

    A large group cannot be all attackers. So it loses at most the weight of 2f rows, and less
    and less as it grows from f rows to n-f, which may be all the honest ones.
    """
    n, table = len(weights), pointer(likeness)
    for i in range(n):
        weights[i] = 1.0
    for _ in range(1 + _STEPS):
        for i in range(n):
            sums[i] = dot(at(table, i * n), pointer(weights), n)
        for i in range(n):
            weights[i] /= sums[i]
    for i in range(n):
        majority = min(max(sizes[i] - f, 0.0) / (n - 2 * f), 1.0)
        weights[i] = max(weights[i], 1 - 2 * f / sizes[i], majority**3)
