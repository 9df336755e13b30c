"""CPU kernels that copy a tile of columns to the cache, and mix its rows there.

A tile has one row for each row of the matrix, `stride` apart, padded with zeros to a multiple of
four registers. Each lane of a register follows one column.
"""

from math import inf
from typing import Any

import numpy as np

from fl_robust.primitives import simd as v
from fl_robust.primitives.linear_kernels import PADDING, Chunks, Tile, add_distances
from fl_robust.primitives.simd import aligned, at, kernel, part, pointer

_TINY = 2.0**-80  # smaller weights are rescaled, so that float32 can hold them


def factors_of(mixing: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, ...]:
    """Return an m x n mixing matrix as `factors`: the five arrays that `_factor` fills."""
    m, n = mixing.shape
    sparse = np.empty(m, np.intp), np.empty(m * n, np.int32), np.empty(m * n, dtype)
    factors = np.empty(n), np.empty(n), *sparse
    _factor(np.ascontiguousarray(mixing), *factors)
    return factors


@kernel
def _factor(mixing: Any, common: Any, scales: Any, counts: Any, sources: Any, weights: Any) -> None:
    """Split a mixing matrix into the weights that most rows share, and sparse differences.

    Nearest-neighbour sets mostly overlap, so few differences are left. A huge row's weights can
    be too small for float32: such a row is scaled down first, and its weights up.
    """
    m, n = mixing.shape
    given, shared, scale = pointer(mixing), pointer(common), pointer(scales)
    for j in range(n):
        # Boyer and Moore's majority vote finds the weight that most rows give row j.
        candidate, lead, largest, votes = 0.0, 0, 0.0, 0
        for i in range(m):
            if lead == 0:
                candidate = given[i * n + j]
            lead += 1 if given[i * n + j] == candidate else -1
            largest = max(largest, abs(given[i * n + j]))
        for i in range(m):
            votes += given[i * n + j] == candidate
        scale[j] = _TINY if 0 < largest < _TINY else 1.0
        shared[j] = candidate / scale[j] if 2 * votes > m else 0.0
    for i in range(m):
        count = 0
        for j in range(n):
            difference = given[i * n + j] / scale[j] - shared[j]
            pointer(sources)[i * n + count] = j
            pointer(weights)[i * n + count] = difference
            count += difference != 0
        pointer(counts)[i] = count


@part
def load_tile(x: Any, start: int, width: int, factors: Any, tile: Any, stride: int) -> Tile:
    """Copy `width` columns of x to the address `tile`, with NaN as +inf, and mix their rows.

    Empty `factors` mean no mixing. With m mixed rows, this writes m + n + 4 rows at most.
    """
    (n, d), m, scales = x.shape, len(factors[2]), pointer(factors[1])
    raw, zero = at(tile, (m + 3) * stride) if m else tile, v.zeros(tile, 4)
    top = v.splat(inf, zero)
    for i in range(n):
        row, target = at(pointer(x), i * d + start), at(raw, i * stride)
        scale = v.splat(scales[i] if m else 1.0, zero)
        for j in range(0, width, v.lanes(zero)):
            v.store(target, j, v.lower(v.load_before(row, j, width, zero) * scale, top))
    if m:
        _mix_rows(raw, n, factors, (tile, m, width, stride))
    return tile, m if m else n, width, stride


@part
def _mix_rows(raw: Any, n: int, factors: Any, out: Tile) -> None:
    """Sum the shared weights' rows once, in float64, and add each mixed row's differences."""
    common, counts = pointer(factors[0]), pointer(factors[2])
    sources, weights = pointer(factors[3]), pointer(factors[4])
    (tile, m, width, stride), zero = out, v.zeros(raw, 4)
    wide, top, base = v.widen(zero), v.splat(inf, zero), at(raw, n * stride)
    for j in range(0, width, v.lanes(zero)):
        exact = wide
        for i in range(n):
            if common[i] != 0:
                exact = v.fma(v.splat(common[i], wide), v.load(raw, i * stride + j, wide), exact)
        v.store(base, j, exact)
    for i in range(m):
        for j in range(0, width, v.lanes(zero)):
            value = zero
            for k in range(i * n, i * n + counts[i]):
                source = v.load(raw, sources[k] * stride + j, zero)
                value = v.fma(v.splat(weights[k], zero), source, value)
            v.store(tile, i * stride + j, v.lower(value + v.load(base, j, zero), top))


@kernel
def mix(
    x: Any, factors: Any, out: Any, point: Any, squares: Any, run: int, work: Any, chunks: Chunks
) -> None:
    """Write the mixed rows to `out`, or, given a `point`, add up their squared distances to it."""
    (chunk, first, last), d, m, stride = chunks, x.shape[1], len(factors[2]), run + PADDING
    tile = aligned(pointer(work))
    zero = v.zeros(tile, 4)
    for index in range(first, last):
        end = min((index + 1) * chunk, d)
        for start in range(index * chunk, end, run):
            width = min(run, end - start)
            rows = load_tile(x, start, width, factors, tile, stride)
            if len(point):
                add_distances(rows, at(pointer(point), start), at(pointer(squares), index * m))
                continue
            for i in range(m):
                row, target = at(tile, i * stride), at(pointer(out), i * d + start)
                for j in range(0, width, v.lanes(zero)):
                    v.store_before(target, j, width, v.load(row, j, zero))
