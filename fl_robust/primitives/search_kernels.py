"""Kernels that search for a subset of the rows, given their squared distances."""

from math import inf, sqrt
from typing import Any

from fl_robust.primitives.pair_kernels import add_up, dot
from fl_robust.primitives.simd import at, kernel, part, pointer


@kernel
def repeated_krum(ordered: Any, order: Any, f: int, left: Any, work: Any) -> None:
    """Let Krum pick n - 2f rows one by one, and set `left`, all ones at first, to 0 for those.

    Each row of `ordered` is a row's sorted distances, and `order` says to which rows. A row's
    score is the sum of a leading window, from which picked rows are zeroed. `work` has n + 2 rows.
    """
    n = len(left)
    for i in range(n):
        work[n, i] = work[n + 1, i] = 0
        for rank in range(n):
            work[i, order[i, rank]] = rank
    picked = -1
    for remaining in range(n, 2 * f, -1):
        wanted, best, lowest = min(max(remaining - f - 2, 1) + 1, remaining), -1, inf
        for i in range(n):
            if not left[i]:
                continue
            end, inside = work[n, i], work[n + 1, i]
            if picked >= 0:
                ordered[i, work[i, picked]] = 0
                inside -= work[i, picked] < end
            while inside > wanted:
                end -= 1
                inside -= left[order[i, end]] > 0
            while inside < wanted:
                inside += left[order[i, end]] > 0
                end += 1
            work[n, i], work[n + 1, i] = end, inside
            score = add_up(at(pointer(ordered), i * n), end)
            if best < 0 or score < lowest:
                best, lowest = i, score
        picked, left[best] = best, 0


@part
def _extends(distances: Any, subset: Any, depth: int, bound: float, factor: Any) -> bool:
    """Tell whether the scatter of `subset[: depth + 1]` has all its eigenvalues below `bound`.

    With A the inner products of the rows less the first, that holds if bound (I + 11') - A is
    positive definite. `factor` has its Cholesky factor for the rows before, and gains a row.
    """
    first, new, own = subset[0], subset[depth], at(pointer(factor), depth * len(factor))
    for j in range(1, depth + 1):
        old, other = subset[j], at(pointer(factor), j * len(factor))
        inner = (distances[first, new] + distances[first, old] - distances[new, old]) / 2
        value = bound * (1 + (j == depth)) - inner - dot(at(own, 1), at(other, 1), j - 1)
        if j < depth:
            own[j] = value * other[j]
        elif value > 0:
            own[j] = 1 / sqrt(value)
        else:
            return False
    return True


@part
def _first_over_bound(distances: Any, subset: Any, bound: float, factor: Any) -> int:
    for depth in range(1, len(subset)):
        if not _extends(distances, subset, depth, bound, factor):
            return depth
    return 0


@part
def _top_eigenvalue(distances: Any, subset: Any, high: float, factor: Any) -> float:
    """Return, by bisection, the scatter's top eigenvalue or just under it."""
    low = 0.0
    for _ in range(100):
        middle = (low + high) / 2
        if _first_over_bound(distances, subset, middle, factor):
            low = middle
        else:
            high = middle
        if high - low <= 1e-12 * high:
            break
    return low


@kernel
def least_scatter(distances: Any, best: Any, subset: Any, factor: Any) -> None:
    """Replace `best` by the subset of its size whose scatter has the least top eigenvalue.

    Adding a row never lowers that eigenvalue, so a branch ends once it is no better than the best.
    """
    size, bound = len(best), 0.0
    for i in best:
        bound += distances[best[0], i]
    bound = _top_eigenvalue(distances, best, bound, factor)
    depth = subset[0] = 0
    while depth >= 0:
        if subset[depth] > len(distances) - size + depth:
            depth -= 1
        elif _extends(distances, subset, depth, bound, factor):
            if depth < size - 1:
                depth += 1
                subset[depth] = subset[depth - 1]
            else:
                for i in range(size):
                    best[i] = subset[i]
                bound = _top_eigenvalue(distances, subset, bound, factor)
                depth = _first_over_bound(distances, subset, bound, factor)
        subset[depth] += 1
