"""CPU kernels that sort the columns of a tile, as `mixing_kernels` lays it out."""

from math import inf
from typing import Any

from fl_robust.primitives import simd as v
from fl_robust.primitives.linear_kernels import PADDING, Chunks, Tile, add_distances
from fl_robust.primitives.mixing_kernels import load_tile
from fl_robust.primitives.networks import call_sorter
from fl_robust.primitives.simd import aligned, at, kernel, part, pointer

SPARE_ROWS = 12  # of a kernel's work space, beyond those of its tiles


@part
def _sort(rows: Tile, merges: Any, count: int, out: Any, ahead: Any, n: int, d: int) -> None:
    """Sort each column into `out`: first in groups of four rows, then by `count` merges of two.

    Eight values stay in registers for nine exchanges. Meanwhile the next tile, which is at `ahead`
    in the (n, d) matrix, is prefetched.
    """
    tile, m, width, stride = rows
    zero, fours = v.zeros(tile, 1), (m + 3) // 4
    s1, s2, s3 = stride, 2 * stride, 3 * stride
    for i in range(m, 4 * fours):
        for j in range(0, width, v.lanes(zero)):
            v.store(tile, i * stride + j, v.splat(inf, zero))
    for step in range(fours + count):
        near, far = at(ahead, min(step, n - 1) * d), at(ahead, min(step + fours + count, n - 1) * d)
        if step < fours:
            p, q = at(tile, 4 * step * stride), at(out, 4 * step * stride)
            for j in range(0, width, v.lanes(zero)):
                v.prefetch(near, j)
                v.prefetch(far, j)
                a, b = v.exchange(v.load(p, j, zero), v.load(p, s1 + j, zero))
                c, e = v.exchange(v.load(p, s2 + j, zero), v.load(p, s3 + j, zero))
                a, c = v.exchange(a, c)
                b, e = v.exchange(b, e)
                b, c = v.exchange(b, c)
                _store_four(at(q, j), stride, a, b, c, e)
        else:
            p = at(out, merges[2 * (step - fours)] * 4 * stride)
            q = at(out, merges[2 * (step - fours) + 1] * 4 * stride)
            for j in range(0, width, v.lanes(zero)):
                v.prefetch(near, j)
                v.prefetch(far, j)
                v0, v4 = v.exchange(v.load(p, j, zero), v.load(q, j, zero))
                v1, v5 = v.exchange(v.load(p, s1 + j, zero), v.load(q, s1 + j, zero))
                v2, v6 = v.exchange(v.load(p, s2 + j, zero), v.load(q, s2 + j, zero))
                v3, v7 = v.exchange(v.load(p, s3 + j, zero), v.load(q, s3 + j, zero))
                v2, v4 = v.exchange(v2, v4)
                v3, v5 = v.exchange(v3, v5)
                v1, v2 = v.exchange(v1, v2)
                v3, v4 = v.exchange(v3, v4)
                v5, v6 = v.exchange(v5, v6)
                _store_four(at(p, j), stride, v0, v1, v2, v3)
                _store_four(at(q, j), stride, v4, v5, v6, v7)


@part
def _sort_unrolled(rows: Tile, sorter: int, out: Any, ahead: Any, n: int, d: int) -> None:
    tile, _, width, _ = rows
    step = v.lanes(v.zeros(tile, 1))
    for j in range(0, width, step):
        for i in range(j // step % 2, n, 2):  # a cache line holds two registers
            v.prefetch(ahead, i * d + j)
        call_sorter(sorter, at(tile, j), at(out, j))


@part
def _store_four(target: Any, stride: int, a: Any, b: Any, c: Any, d: Any) -> None:
    v.store(target, 0, a)
    v.store(target, stride, b)
    v.store(target, 2 * stride, c)
    v.store(target, 3 * stride, d)


@part
def _mean_of_ranks(ordered: Any, low: int, high: int, width: int, stride: int, out: Any) -> None:
    wide = v.widen(v.zeros(ordered, 4))
    for j in range(0, width, v.lanes(wide)):
        value = wide
        for i in range(low, high):
            value = value + v.load(ordered, i * stride + j, wide)
        v.store_before(out, j, width, value * v.splat(1 / (high - low), wide))


@part
def _mean_of_nearest(rows: Tile, ordered: Any, kept: int, out: Any) -> None:
    """Average the `kept` values nearest the median in `out`, ties going to the lower row.

    Leaves the gaps to the median in the tile, and the range of the kept ones in `ordered`.
    """
    (tile, m, width, stride), zero = rows, v.zeros(out, 1)
    one, wide = v.splat(1, zero), v.widen(zero)
    for j in range(0, width, v.lanes(zero)):
        median, radius = v.load_before(out, j, width, zero), v.splat(inf, zero)
        for i in range(m - kept + 1):
            below = median - v.load(ordered, i * stride + j, zero)
            above = v.load(ordered, (i + kept - 1) * stride + j, zero) - median
            radius = v.lower(v.upper(below, above), radius)
        room, value = v.splat(kept, zero), wide
        for i in range(m):
            gap = v.absolute(v.load(tile, i * stride + j, zero) - median)
            room = room - v.if_less(gap, radius, one, zero)
        for i in range(m):
            own = v.load(tile, i * stride + j, zero)
            gap = v.absolute(own - median)
            tied = v.if_equal(gap, radius, v.if_less(zero, room, own, zero), zero)
            value = value + v.widen(v.if_less(gap, radius, own, tied))
            room = room - v.if_equal(gap, radius, one, zero)
            v.store(tile, i * stride + j, gap)
        v.store_before(out, j, width, value * v.splat(1 / kept, wide))
        v.store(ordered, j, zero - one)
        v.store(ordered, (kept - 1) * stride + j, radius)


@part
def _count_ranks(rows: Tile, ordered: Any, low: int, high: int, spare: Any, out: Any) -> None:
    """Count how often each row has a rank from `low` to `high`. Equal values split their ranks."""
    (tile, m, width, stride), zero = rows, v.zeros(ordered, 1)
    one, first, last = v.splat(1, zero), v.splat(low, zero), v.splat(high, zero)
    bottoms, tops = at(ordered, low * stride), at(ordered, (high - 1) * stride)
    for j in range(0, width, v.lanes(zero)):
        bottom, top = v.load(bottoms, j, zero), v.load(tops, j, zero)
        under_bottom = at_bottom = under_top = at_top = zero
        for i in range(m):
            own = v.load(tile, i * stride + j, zero)
            under_bottom = under_bottom + v.if_less(own, bottom, one, zero)
            at_bottom = at_bottom + v.if_equal(own, bottom, one, zero)
            under_top = under_top + v.if_less(own, top, one, zero)
            at_top = at_top + v.if_equal(own, top, one, zero)
        # Stopping at the width leaves nothing for the padding, whose values are all equal.
        v.store(spare, j, (under_bottom + at_bottom - first) / at_bottom)
        v.store(spare, stride + j, zero)
        v.store_before(at(spare, stride), j, width, (last - v.upper(under_top, first)) / at_top)
    for i in range(m):
        count = zero
        for j in range(0, width, v.lanes(zero)):
            own = v.load(tile, i * stride + j, zero)
            bottom, bottom_share = v.load(bottoms, j, zero), v.load(spare, j, zero)
            top, top_share = v.load(tops, j, zero), v.load(spare, stride + j, zero)
            share = v.if_equal(own, bottom, bottom_share, v.if_less(bottom, own, one, zero))
            count = count + v.if_equal(own, top, top_share, v.if_less(own, top, share, zero))
        out[i] += v.total(count)


@kernel
def columns(
    x: Any,
    factors: Any,
    merges: Any,
    sorter: int,
    drop: int,
    nearest: bool,
    out: Any,
    shares: Any,
    squares: Any,
    run: int,
    work: Any,
    chunks: Chunks,
) -> None:
    """Write each column's trimmed mean, or its mean around the median, to `out`.

    The rows are mixed first unless `factors` are empty. For each chunk and row, `shares` gets how
    many of the row's values were averaged, and `squares` its squared distance to the trimmed mean.
    Either is skipped if it is empty.
    """
    (chunk, first, last), (n, d), stride = chunks, x.shape, run + PADDING
    m, tile = len(factors[2]) or n, aligned(pointer(work))
    spare = at(tile, (m + n + 4) * stride)
    ordered = at(spare, 2 * stride) if nearest or len(shares) or len(squares) else tile
    low, high = (0, m - drop) if nearest else (drop, m - drop)
    trim = (m - 1) // 2 if nearest else drop
    for index in range(first, last):
        end = min((index + 1) * chunk, d)
        for start in range(index * chunk, end, run):
            width, result = min(run, end - start), at(pointer(out), start)
            rows = load_tile(x, start, width, factors, tile, stride)
            ahead = at(pointer(x), start + run)
            if sorter:
                _sort_unrolled(rows, sorter, ordered, ahead, n, d)
            else:
                _sort(rows, pointer(merges), len(merges), ordered, ahead, n, d)
            _mean_of_ranks(ordered, trim, m - trim, width, stride, result)
            if len(squares):
                add_distances(rows, result, at(pointer(squares), index * m))
            if nearest:
                _mean_of_nearest(rows, ordered, high, result)
            if len(shares):
                _count_ranks(rows, ordered, low, high, spare, at(pointer(shares), index * m))
