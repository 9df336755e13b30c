"""Rules that search for the best subset of the rows."""

import bisect
import math
from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from fl_robust.arrays import Floats
from fl_robust.errors import InputError
from fl_robust.primitives import kernels
from fl_robust.rows import Aggregate, Rows, least
from fl_robust.stages import RULES, Context, Rule, named

_COVER_GROWTH = 1.47  # the search for a vertex cover of size f takes about this ** f steps
_MDA_STEPS, _SMEA_STEPS = 5e7, 4e9  # the work that takes a few seconds


@named(RULES, "bulyan")
@dataclass(frozen=True)
class Bulyan(Rule):
    """Krum picks n-2f rows one by one; then by coordinate, the mean of n-4f around their median.

    Each pick scores the rows that are left, with at least one neighbour.
    """

    robust = uses_geometry = samples_columns = True

    def min_n(self, f: int) -> int:
        return 4 * f + 3

    def apply(self, rows: Rows, context: Context) -> Aggregate:
        distances, left = rows.geometry().distances(), np.ones(rows.n, bool)
        work = np.empty((rows.n + 2, rows.n), np.intp)
        kernels("search").repeated_krum(
            np.sort(distances), distances.argsort(), context.f, left, work
        )
        picked = rows.subset(np.flatnonzero(~left))
        return picked.by_column(2 * context.f, nearest=True, weights=context.weights)


class _Exact(Rule):
    """A search whose cost grows exponentially with f."""

    uses_geometry = samples_columns = True

    @abstractmethod
    def affordable(self, n: int, f: int) -> bool:
        """Tell whether the worst input takes seconds at most."""

    def check(self, n: int, f: int) -> None:
        if f and not self.affordable(n, f):
            most = next(k for k in range(f) if not self.affordable(n, k + 1))
            raise InputError(
                f"{self.name} is exact, and could take too long for {n} rows with f={f}. "
                f"Lower f to {most}, or use caf or multi_krum."
            )


@named(RULES, "mda")
@dataclass(frozen=True)
class MDA(_Exact):
    """Minimum diameter averaging: the mean of the n-f rows of least diameter.

    A diameter is feasible if removing f rows leaves no pair that is further apart. So the search
    is for small vertex covers, which takes about 1.47^f steps rather than n choose f.
    """

    robust = True

    def affordable(self, n: int, f: int) -> bool:
        return f * math.log(_COVER_GROWTH) + 2 * math.log(n) < math.log(_MDA_STEPS)

    def apply(self, rows: Rows, context: Context) -> Aggregate:
        distances, spare, left = rows.geometry().distances(), context.f, (1 << rows.n) - 1
        diameters = np.unique(distances)
        index = bisect.bisect(
            diameters, False, key=lambda d: _coverable(_far(distances, d), left, spare)
        )
        kept = []
        for row, far in enumerate(graph := _far(distances, diameters[index])):
            if left >> row & 1:  # keep each row in turn, if what it rules out leaves a solution
                left ^= 1 << row
                cost = (far & left).bit_count()
                if not cost or _coverable(graph, left & ~far, spare - cost):
                    kept.append(row)
                    left, spare = left & ~far, spare - cost
                else:
                    spare -= 1
        return rows.average(np.array(kept[: rows.n - context.f]))


def _far(distances: Floats, diameter: float) -> list[int]:
    """Return, as bit sets, the rows further than `diameter` from each row."""
    packed = np.packbits(distances > diameter, axis=1, bitorder="little")
    return [int.from_bytes(row, "little") for row in map(bytes, packed)]


def _coverable(graph: list[int], left: int, spare: int) -> bool:
    """Tell whether removing `spare` of the vertices in `left` can leave no edge among them."""
    if spare < 0:
        return False
    degrees = [(edges & left).bit_count() if left >> v & 1 else 0 for v, edges in enumerate(graph)]
    most = max(degrees)
    if not most or sum(degrees) > 2 * most * spare:
        return not most
    if 1 in degrees:  # a leaf's neighbour covers at least what the leaf does
        return _coverable(graph, left & ~graph[degrees.index(1)], spare - 1)
    vertex = degrees.index(most)
    if _coverable(graph, left & ~(1 << vertex), spare - 1):
        return True
    # Otherwise all its neighbours must go, which on a cycle is no better.
    return most > 2 and _coverable(graph, left & ~graph[vertex], spare - most)


@named(RULES, "smea")
@dataclass(frozen=True)
class SMEA(_Exact):
    """Smallest maximum eigenvalue averaging: the mean of the n-f rows of least top variance."""

    robust = True

    def affordable(self, n: int, f: int) -> bool:
        each = (n - f) ** 2  # checked first, since the binomial is slow for huge n
        return each < _SMEA_STEPS and math.comb(n + 1, f + 1) * each < _SMEA_STEPS

    def apply(self, rows: Rows, context: Context) -> Aggregate:
        distances, size = rows.geometry().distances(), rows.n - context.f
        # Outlying rows go first, so that bad branches end early. The first guess is the rest.
        order = least(np.sort(distances)[:, :size].sum(1), rows.n)[::-1]
        best = np.arange(context.f, rows.n)
        if context.f:
            work = np.empty(size, np.intp), np.empty((size, size))
            kernels("search").least_scatter(distances[np.ix_(order, order)], best, *work)
        return rows.average(order[best])
