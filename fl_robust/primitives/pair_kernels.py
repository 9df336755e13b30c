"""Kernels for n x n arrays, where numpy would spend its time on calls and temporaries.

`products` are a `Geometry`'s: those of n centred rows, then of their centre.
"""

from math import sqrt
from typing import Any

from fl_robust.primitives import simd as v
from fl_robust.primitives.simd import at, kernel, part, pointer


@kernel
def pair_distances(products: Any, out: Any) -> None:
    """Write the squared distance between each two rows."""
    for i in range(len(out)):
        for j in range(len(out)):
            square = (products[i, i] + products[j, j]) - 2 * products[i, j]
            out[i, j] = square if square > 0 else 0.0


@part
def _upper_median(values: Any, n: int, step: int) -> float:
    """Return the median of n numbers, `step` apart, or 0 if that is more."""
    median = 0.0
    for i in range(n):
        below = 0
        for j in range(n):
            below += values[j * step] < values[i * step]
        if below <= n // 2 and values[i * step] > median:
            median = values[i * step]
    return median


@kernel
def well_centred(products: Any, distances: Any, far: float, tiny: float, huge: float) -> bool:
    """Tell whether the products are below `huge`, and precise enough to compare most rows.

    They are not if a majority lies within a squared distance of `tiny` of one row, or `far` times
    nearer to it than the median row is to the centre.
    """
    n = len(distances)
    for i in range(n + 1):
        if not products[i, i] < huge:
            return False
    reach = _upper_median(pointer(products), n, n + 2)
    for i in range(n):
        close = 0
        for j in range(n):
            close += distances[i, j] < reach / far + tiny
        if close > n // 2:
            return False
    return True


@kernel
def scale_products(products: Any, factors: Any, out: Any) -> None:
    """Write the products of the scaled rows, around the centre scaled by the median factor."""
    n = len(factors)
    typical = _upper_median(pointer(factors), n, 1)
    for i in range(n + 1):
        a = factors[i] if i < n else 0.0  # of the centred row
        b = a - typical if i < n else typical  # of the centre
        for j in range(i + 1):
            c = factors[j] if j < n else 0.0
            e = c - typical if j < n else typical
            own = a * (c * products[i, j] + e * products[i, n])
            out[i, j] = out[j, i] = own + b * (c * products[n, j] + e * products[n, n])


@kernel
def average_nearest(distances: Any, count: int, out: Any) -> None:
    """Turn `out`, the distances partitioned at `count - 1`, into weights for the nearest rows.

    Ties go to the row itself, then to the lower index.
    """
    n = len(distances)
    for i in range(n):
        edge, room = out[i, count - 1], count - 1
        for j in range(n):
            room -= j != i and distances[i, j] < edge
        for j in range(n):
            chosen = distances[i, j] < edge or j == i
            if not chosen and distances[i, j] == edge and room > 0:
                chosen, room = True, room - 1
            out[i, j] = chosen / count


@kernel
def sum_leading(ordered: Any, count: int, out: Any) -> None:
    """Write the sum of each row's first `count` entries."""
    for i in range(len(out)):
        out[i] = add_up(at(pointer(ordered), i * len(out)), count)


@part
def add_up(values: Any, count: int) -> Any:
    """Return the sum of `count` numbers at an address."""
    value = zero = v.zeros(values, 2)
    for j in range(0, count, v.lanes(zero)):
        value = value + v.load_before(values, j, count, zero)
    return v.total(value)


@part
def dot(a: Any, b: Any, n: int) -> Any:
    """Return the inner product of n numbers at each of two addresses."""
    zero = v.zeros(a, 2)
    value = zero
    for j in range(0, n, v.lanes(zero)):
        value = v.fma(v.load_before(a, j, n, zero), v.load_before(b, j, n, zero), value)
    return v.total(value)


@kernel
def move_centre(products: Any, weights: Any, shrink: float, out: Any) -> None:
    """Write the products around 1 - `shrink` times the mean that `weights` give."""
    n = len(weights)
    # The last row holds, for now, each vector's product with the move of the centre.
    for i in range(n + 1):
        mean = dot(at(pointer(products), i * (n + 1)), pointer(weights), n)
        out[n, i] = (1 - shrink) * mean - shrink * products[i, n]
    move = at(pointer(out), n * (n + 1))
    square = (1 - shrink) * dot(move, pointer(weights), n) - shrink * move[n]
    for i in range(n):
        for j in range(i + 1):
            out[i, j] = out[j, i] = products[i, j] - (move[i] + move[j]) + square
    for i in range(n):
        out[i, n] = move[i] = products[i, n] + move[i] - move[n] - square
    move[n] = products[n, n] + 2 * move[n] + square


@kernel
def weiszfeld(
    products: Any, good: Any, resolution: float, iterations: int, weights: Any, work: Any
) -> None:
    """Move `weights` to those of the geometric median of the rows where `good` is 1.

    Distances below `resolution` count as that much, and a step shorter than it is the last.
    """
    n, own = len(weights), pointer(weights)
    pull, step, change = pointer(work), at(pointer(work), n), at(pointer(work), 2 * n)
    for i in range(n):
        pull[i] = dot(at(pointer(products), i * (n + 1)), own, n)
    for _ in range(iterations):
        size, mass = dot(own, pull, n), 0.0
        for i in range(n):
            step[i] = good[i] / sqrt(
                max(products[i, i] - 2 * pull[i] + size, resolution * resolution)
            )
            mass += step[i]
        for i in range(n):
            own[i], step[i] = step[i] / mass, step[i] / mass - own[i]
        for i in range(n):
            row = at(pointer(products), i * (n + 1))
            pull[i], change[i] = dot(row, own, n), dot(row, step, n)
        if dot(step, change, n) <= resolution * resolution:
            break
