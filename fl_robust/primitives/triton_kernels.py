"""CUDA kernels for float32 matrices. No sum uses atomics, so every result is repeatable.

A run is `width` neighbouring columns. Sizes are not specialised on, so that one compiled kernel
serves every shape.
"""

# Triton reads the annotations of a kernel's parameters, and knows only its own.
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

_INF = tl.constexpr(float("inf"))


@triton.jit(do_not_specialize=["n", "d"])
def mix(x, mixing, out, n, d, width: tl.constexpr):
    """Write one run of one row of `mixing @ x`."""
    runs = tl.cdiv(d, width)
    row = tl.program_id(0).to(tl.int64) // runs
    columns = tl.program_id(0).to(tl.int64) % runs * width + tl.arange(0, width)
    sums = tl.zeros((8, width), tl.float64)
    for first in range(0, n, 8):
        rows = first + tl.arange(0, 8).to(tl.int64)[:, None]
        weights = tl.load(mixing + row * n + rows, rows < n, 0.0)
        needed = (columns[None, :] < d) & (weights != 0)
        sums += weights * tl.load(x + rows * d + columns[None, :], needed, 0.0).to(tl.float64)
    value = tl.sum(sums, 0)
    tl.store(out + row * d + columns, value.to(tl.float32), columns < d)


@triton.jit(do_not_specialize=["n", "d"])
def moments(x, mean, deviation, spread, n, d, width: tl.constexpr):
    """Write one run's means and deviations, and its sum of squared deviations."""
    columns = tl.program_id(0).to(tl.int64) * width + tl.arange(0, width)
    source, live = x + columns, columns < d
    origin = tl.load(source, live, 0.0).to(tl.float64)
    linear, squares = tl.zeros((width,), tl.float64), tl.zeros((width,), tl.float64)
    for _ in range(n):
        gap = tl.load(source, live, 0.0).to(tl.float64) - origin
        linear += gap
        squares += gap * gap
        source += d
    squares -= linear * linear / n
    squares = tl.where(squares < 0, 0.0, squares)
    tl.store(mean + columns, (origin + linear / n).to(tl.float32), live)
    tl.store(deviation + columns, tl.sqrt(squares / tl.maximum(n - 1, 1)).to(tl.float32), live)
    tl.store(spread + tl.program_id(0), tl.sum(squares))


@triton.jit(do_not_specialize=["n", "d"])
def distances(x, point, out, n, d, width: tl.constexpr):
    """Write one row's squared distance to `point`, over this program's runs."""
    row, squares = tl.program_id(0), tl.zeros((width,), tl.float64)
    for run in range(tl.program_id(1), tl.cdiv(d, width), tl.num_programs(1)):
        columns = tl.cast(run, tl.int64) * width + tl.arange(0, width)
        gap = tl.load(x + row.to(tl.int64) * d + columns, columns < d, 0.0).to(tl.float64)
        gap -= tl.load(point + columns, columns < d, 0.0).to(tl.float64)
        squares += gap * gap
    tl.store(out + tl.program_id(1) * n + row, tl.sum(squares))


@triton.jit
def _vectors(x, centre, extra, rows, columns, n, d):
    """Load a tile of the centred rows, then the centre, then the extra vector."""
    rows, live = rows[:, None], (columns < d)[None, :]
    middle = tl.load(centre + columns[None, :], live, 0.0)
    own = tl.load(x + rows.to(tl.int64) * d + columns[None, :], live & (rows < n), 0.0)
    last = tl.load(extra + columns[None, :], live, 0.0)
    return tl.where(rows < n, own - middle, tl.where(rows == n, middle, last))


@triton.jit(do_not_specialize=["n", "d", "size"])
def gram(x, centre, extra, out, n, d, size, side: tl.constexpr, width: tl.constexpr):
    """Write one block of inner products on or below the diagonal, over this program's runs."""
    a, b = tl.program_id(1), tl.program_id(2)
    if b <= a:
        left, right = a * side + tl.arange(0, side), b * side + tl.arange(0, side)
        sums = tl.zeros((side, side), tl.float64)
        for run in range(tl.program_id(0), tl.cdiv(d, width), tl.num_programs(0)):
            columns = tl.cast(run, tl.int64) * width + tl.arange(0, width)
            p = _vectors(x, centre, extra, left, columns, n, d)
            q = p if a == b else _vectors(x, centre, extra, right, columns, n, d)
            sums += tl.dot(p, tl.trans(q), input_precision="ieee").to(tl.float64)
        places = (tl.program_id(0).to(tl.int64) * size + left[:, None]) * size + right[None, :]
        tl.store(out + places, sums, (left[:, None] < size) & (right[None, :] < size))


@triton.jit
def _rank(ordered, ranks, rank):
    return tl.max(tl.where(ranks == rank, ordered, -_INF), 1)[:, None]


@triton.jit
def _count(mask):
    return tl.sum(mask.to(tl.int32), 1)[:, None]


@triton.jit
def _mean(tile, mask, count):
    return (tl.sum(tl.where(mask, tile, 0.0).to(tl.float64), 1) / count).to(tl.float32)


@triton.jit(do_not_specialize=["n", "m", "d", "drop"])
def columns(
    x,
    factors,
    differences,
    out,
    sums,
    n,
    m,
    d,
    drop,
    mixed: tl.constexpr,
    nearest: tl.constexpr,
    shares: tl.constexpr,
    squares: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
):
    """Write one run's statistics, and its shares and squared distances in a row of `sums`.

    For each row of x, `factors` holds its scale and its common weight, and `differences` how
    its weight in each mixed row differs from that.
    """
    columns = tl.program_id(0).to(tl.int64) * width + tl.arange(0, width)
    live, ranks = (columns < d)[:, None], tl.arange(0, height)[None, :]
    real, source = ranks < m, x + columns[:, None]
    if mixed:
        base, tile = tl.zeros((width, 1), tl.float64), tl.zeros((width, height), tl.float32)
        for i in range(n):
            row = tl.load(source, live, 0.0) * tl.load(factors + 2 * i).to(tl.float32)
            common = tl.load(factors + 2 * i + 1)
            weights = tl.load(differences + i * height + ranks)
            base += tl.where(common != 0, common * row.to(tl.float64), 0.0)
            tile = tl.where(weights != 0, tile + weights * row, tile)
            source += d
        tile += base.to(tl.float32)
    else:
        tile = tl.load(source + ranks.to(tl.int64) * d, live & real, 0.0)
    tile = tl.where(real & (tile == tile), tile, _INF)
    keys, ordered = tile, tl.sort(tile, 1)
    low, high = drop, m - drop
    trim = (m - 1) // 2 if nearest else drop
    value = _mean(ordered, (ranks >= trim) & (ranks < m - trim), m - 2 * trim)
    places = sums + tl.program_id(0).to(tl.int64) * 2 * m + ranks
    if squares:
        gaps = tl.where(live, tile - value[:, None], 0.0).to(tl.float64)
        tl.store(places + m, tl.sum(gaps * gaps, 0)[None, :], real)
    if nearest:
        keys = tl.abs(tile - value[:, None])
        ordered, low = tl.sort(keys, 1), 0 * drop
        radius = _rank(ordered, ranks, high - 1)
        inside, tied = keys < radius, keys == radius
        tied &= tl.cumsum(tied.to(tl.int32), 1) <= high - _count(inside)
        value = _mean(tile, inside | tied, high)
    tl.store(out + columns, value, columns < d)
    if shares:
        bottom, top = _rank(ordered, ranks, low), _rank(ordered, ranks, high - 1)
        kept = (ranks >= low) & (ranks < high)
        share = ((keys > bottom) & (keys < top)).to(tl.float32)
        on_edge = real & (keys == bottom)
        share = tl.where(on_edge, _count(kept & (ordered == bottom)) / _count(on_edge), share)
        on_edge = real & (keys == top)
        share = tl.where(on_edge, _count(kept & (ordered == top)) / _count(on_edge), share)
        tl.store(places, tl.sum(tl.where(live, share, 0.0), 0)[None, :].to(tl.float64), real)
