"""Kernels that compare rows by their directions, for adaptive_ls. All arrays are n x n, or n."""

from math import sqrt
from typing import Any

from fl_robust.primitives.pair_kernels import dot
from fl_robust.primitives.simd import at, kernel, pointer

_STEPS = 11  # of the fixed-point iteration in `count_once`
_FAINT = 1e-9  # added to a profile's squared length, so that a zero profile resembles no other
# Exponents that turn a cosine into a similarity. The higher, the nearer to 1 it must be to count.
_DIRECT_POWER = 2  # for the cosine of two rows
_PROFILE_POWER = 10  # for the cosine of their profiles, in the weights
_GROUP_POWER = 4  # for the same, in the size of a row's group
_OPPOSITE_POWER = 150  # for the same if it is negative. Above the cut-off that would be about 0
_OPPOSITE_CUTOFF = -0.5
_MAJORITY_POWER = 3  # how late a growing group gets its full weight back


@kernel
def cosines(products: Any, near: float, out: Any, shortness: Any) -> None:
    """Write the cosine of each two rows, with 0 on the diagonal, and each row's shortness.

    Each norm is replaced by sqrt(norm^2 + near^2), which shrinks the cosines of short rows, whose
    directions are mostly noise. Shortness is `near` divided by that.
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
    cosines: Any, squared: Any, shortness: Any, out: Any, sizes: Any, opposed: Any
) -> None:
    """Write each pair's similarity, and each row's group size and how much others oppose it.

    `squared` is `cosines @ cosines`. Two rows are also compared by their profiles: their cosines
    with all other rows. Adding noise to a row only scales its profile, so it cannot hide collusion.
    """
    n = len(out)
    for i in range(n):
        out[i, i], sizes[i], opposed[i] = 1.0, 1.0, 0.0
        for j in range(i):
            direct = cosines[i, j]
            first = max(squared[i, i] - direct * direct, 0.0) + _FAINT
            second = max(squared[j, j] - direct * direct, 0.0) + _FAINT
            profile = min(max(squared[i, j] / sqrt(first * second), -1.0), 1.0)
            opposite = profile**_OPPOSITE_POWER if profile < _OPPOSITE_CUTOFF else 0.0
            close = max(max(direct + shortness[i] * shortness[j], 0.0) ** _DIRECT_POWER, opposite)
            out[i, j] = out[j, i] = max(close, max(profile, 0.0) ** _PROFILE_POWER)
            member = max(close, max(profile, 0.0) ** _GROUP_POWER)
            sizes[i] += member
            sizes[j] += member
            opposed[i] += opposite
            opposed[j] += opposite
    for i in range(n):
        opposed[i] = min(opposed[i], 1.0)


@kernel
def count_once(likeness: Any, sizes: Any, f: int, weights: Any, sums: Any) -> None:
    """Write weights under which each group of similar rows has a total weight of about 1.

    A large group cannot be all attackers. So it loses at most the weight of 2f rows, and less
    and less as it grows from f rows to n-f, which may be all the honest ones.
    """
    n, table = len(weights), pointer(likeness)
    for i in range(n):
        weights[i] = 1.0
    for _ in range(_STEPS):
        for i in range(n):
            sums[i] = dot(at(table, i * n), pointer(weights), n)
        for i in range(n):
            weights[i] /= sums[i]
    for i in range(n):
        majority = min(max(sizes[i] - f, 0.0) / (n - 2 * f), 1.0)
        weights[i] = max(weights[i], 1 - 2 * f / sizes[i], majority**_MAJORITY_POWER)
