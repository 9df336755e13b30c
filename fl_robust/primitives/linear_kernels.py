"""CPU kernels for sums over rows and columns: weighted sums, moments, distances, inner products.

The columns are cut into chunks, and each thread gets a range of them. A sum over columns is kept
apart for each chunk, so the result does not depend on the number of threads.
"""

from typing import Any

from fl_robust.primitives import simd as v
from fl_robust.primitives.simd import aligned, at, kernel, part, pointer

Chunks = tuple[int, int, int]  # columns in a chunk, the first chunk to do, and the one to stop at
Tile = tuple[Any, int, int, int]  # a block of rows: its address, height, width and row stride

PADDING = 16  # elements after each row of a tile, so that rows fall in different cache sets
_SAFE_LOW, _SAFE_HIGH = 1e-25, 1e37  # a float32 sum of squares outside this range may be wrong
RUN = 1024  # columns whose sums stay in the first-level cache
_STREAMS = 5  # rows read side by side
_PANEL = 96  # rows of a tile that stay in the second-level cache


@kernel
def combine(x: Any, weights: Any, out: Any, work: Any, chunks: Chunks) -> None:
    """Write the sum of `weights[i] * x[i]` to `out`, without reading rows of weight zero."""
    (chunk, first, last), (n, d), factors = chunks, x.shape, pointer(weights)
    sums = aligned(pointer(work))
    zero = v.zeros(sums, 4)
    for start in range(first * chunk, min(last * chunk, d), RUN):
        width = min(RUN, last * chunk - start, d - start)
        source, target = at(pointer(x), start), at(pointer(out), start)
        group = 0
        while group < n:
            stop, streams = group, 0
            while stop < n and (streams < _STREAMS or factors[stop] == 0):
                streams += factors[stop] != 0
                stop += 1
            for j in range(0, width, v.lanes(zero)):
                value = v.load(sums, j, zero) if group else zero
                for i in range(group, stop):
                    if factors[i] != 0:
                        row = v.load_before(at(source, i * d), j, width, zero)
                        value = v.fma(v.splat(factors[i], zero), row, value)
                if stop < n:
                    v.store(sums, j, value)
                else:
                    v.store_before(target, j, width, value)
            group = stop


@kernel
def moments(x: Any, mean: Any, deviation: Any, spread: Any, work: Any, chunks: Chunks) -> None:
    """Write each column's mean and deviation, and each chunk's sum of squared deviations."""
    (chunk, first, last), (n, d) = chunks, x.shape
    sums = aligned(pointer(work))
    zero = v.zeros(sums, 4)
    share, unbiased = v.splat(1 / n, zero), v.splat(1 / max(n - 1, 1), zero)
    for index in range(first, last):
        end, all_squares = min((index + 1) * chunk, d), zero
        for start in range(index * chunk, end, RUN):
            source, width = at(pointer(x), start), min(RUN, end - start)
            means, deviations = at(pointer(mean), start), at(pointer(deviation), start)
            for group in range(0, n, _STREAMS):
                stop = min(group + _STREAMS, n)
                for j in range(0, width, v.lanes(zero)):
                    # Measuring from the first row keeps the variance of large numbers.
                    origin = v.load_before(source, j, width, zero)
                    linear = v.load(sums, j, zero) if group else zero
                    squares = v.load(sums, RUN + j, zero) if group else zero
                    for i in range(group, stop):
                        gap = v.load_before(at(source, i * d), j, width, zero) - origin
                        linear, squares = linear + gap, v.fma(gap, gap, squares)
                    if stop < n:
                        v.store(sums, j, linear)
                        v.store(sums, RUN + j, squares)
                    else:
                        squares = v.upper(zero, squares - linear * linear * share)
                        all_squares = all_squares + squares
                        v.store_before(means, j, width, v.fma(linear, share, origin))
                        v.store_before(deviations, j, width, v.sqrt(squares * unbiased))
        pointer(spread)[index] = v.total(all_squares)


@part
def _sum_of_squares(row: Any, point: Any, width: int, zero: Any) -> Any:
    squares = zero
    for j in range(0, width, v.lanes(zero)):
        gap = v.load_before(row, j, width, zero) - v.load_before(point, j, width, zero)
        squares = v.fma(gap, gap, squares)
    return v.total(squares)


@part
def add_distances(rows: Tile, point: Any, out: Any) -> None:
    """Add each row's squared distance to `point` to `out`, in float64 if float32 loses range."""
    tile, m, width, stride = rows
    for i in range(m):
        row = at(tile, i * stride)
        found = _sum_of_squares(row, point, width, v.zeros(row, 4))
        if _SAFE_LOW < found < _SAFE_HIGH:
            out[i] += found
        else:
            out[i] += _sum_of_squares(row, point, width, v.widen(v.zeros(row, 1)))


@kernel
def distances(x: Any, point: Any, out: Any, _: Any, chunks: Chunks) -> None:
    """Add each row's squared distance to `point` to its chunk's row of `out`."""
    (chunk, first, last), (n, d) = chunks, x.shape
    for index in range(first, last):
        end, sums = min((index + 1) * chunk, d), at(pointer(out), index * n)
        for start in range(index * chunk, end, 8 * RUN):
            rows = at(pointer(x), start), n, min(8 * RUN, end - start), d
            add_distances(rows, at(pointer(point), start), sums)


@kernel
def gram(
    x: Any, centre: Any, extra: Any, out: Any, run: int, work: Any, chunks: Chunks, stripes: Any
) -> None:
    """Add the inner products of `x - centre`, `centre` and any `extra` to each chunk's `out`.

    `out` has a multiple of 3 rows. Only its 3 x 3 blocks on or below the diagonal are filled.
    With `stripes` = (k, count), this thread does every count-th row of blocks from the k-th.
    `work` sets the type of the arithmetic.
    """
    (chunk, first, last), (n, d), size, stride = chunks, x.shape, out.shape[1], run + PADDING
    tile = aligned(pointer(work))
    zero = v.zeros(tile, 1)
    for index in range(first, last):
        end, sums = min((index + 1) * chunk, d), at(pointer(out), index * size * size)
        for start in range(index * chunk, end, run):
            width, source = min(run, end - start), at(pointer(x), start)
            middle = at(tile, n * stride)
            for j in range(0, width, v.lanes(zero)):
                v.store(middle, j, v.load_before(at(pointer(centre), start), j, width, zero))
                for i in range(n + 1, size):
                    v.store(tile, i * stride + j, zero)
                if len(extra):
                    value = v.load_before(at(pointer(extra), start), j, width, zero)
                    v.store(middle, stride + j, value)
            for i in range(n):
                row, target = at(source, i * d), at(tile, i * stride)
                for j in range(0, width, v.lanes(zero)):
                    v.store(target, j, v.load_before(row, j, width, zero) - v.load(middle, j, zero))
            coming = 0
            for panel in range(0, size, _PANEL):
                for a in range(3 * stripes[0], size, 3 * stripes[1]):
                    for b in range(panel, min(panel + _PANEL, a + 1), 3):
                        ahead = at(source, min(coming, n - 1) * d + run)
                        _block(tile, a, b, stride, width, sums, size, ahead)
                        coming += 1


@part
def _block(
    tile: Any, a: int, b: int, stride: int, width: int, sums: Any, size: int, ahead: Any
) -> None:
    """Add the products of rows a to a+2 with rows b to b+2, and prefetch a run meanwhile."""
    left, right, zero = at(tile, a * stride), at(tile, b * stride), v.zeros(tile, 1)
    s00 = s01 = s02 = s10 = s11 = s12 = s20 = s21 = s22 = zero
    for j in range(0, width, v.lanes(zero)):
        v.prefetch(ahead, j)
        r0, r1 = v.load(right, j, zero), v.load(right, stride + j, zero)
        r2, own = v.load(right, 2 * stride + j, zero), v.load(left, j, zero)
        s00, s01, s02 = v.fma(own, r0, s00), v.fma(own, r1, s01), v.fma(own, r2, s02)
        own = v.load(left, stride + j, zero)
        s10, s11, s12 = v.fma(own, r0, s10), v.fma(own, r1, s11), v.fma(own, r2, s12)
        own = v.load(left, 2 * stride + j, zero)
        s20, s21, s22 = v.fma(own, r0, s20), v.fma(own, r1, s21), v.fma(own, r2, s22)
    _add_three(at(sums, a * size + b), s00, s01, s02)
    _add_three(at(sums, (a + 1) * size + b), s10, s11, s12)
    _add_three(at(sums, (a + 2) * size + b), s20, s21, s22)


@part
def _add_three(sums: Any, first: Any, second: Any, third: Any) -> None:
    sums[0] += v.total(first)
    sums[1] += v.total(second)
    sums[2] += v.total(third)


@kernel
def gather_gram(parts: Any, out: Any) -> None:
    """Sum the chunks' lower triangles, in order, into the symmetric `out`."""
    chunks, size, _ = parts.shape
    source, target, n = pointer(parts), pointer(out), len(out)
    for i in range(n):
        for j in range(i + 1):
            value = 0.0
            for index in range(chunks):
                value += source[(index * size + i) * size + j]
            target[i * n + j] = target[j * n + i] = value
