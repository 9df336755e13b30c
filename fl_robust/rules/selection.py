"""Rules that score whole rows and average the best."""

from dataclasses import dataclass

import numpy as np

from fl_robust.arrays import Floats
from fl_robust.errors import InputError
from fl_robust.primitives import kernels
from fl_robust.rows import Aggregate, Rows
from fl_robust.stages import RULES, Context, Rule, named


def krum_scores(rows: Rows, neighbours: int) -> Floats:
    """Return each row's sum of squared distances to its nearest other rows."""
    ordered, scores = rows.geometry().distances().copy(), np.empty(rows.n)
    ordered.sort()
    kernels("pair").sum_leading(ordered, neighbours + 1, scores)  # the first is its own zero
    return scores


def lower_half(scores: Floats) -> np.ndarray:
    """Return a mask of the scores that are at most their median."""
    middle = (len(scores) - 1) // 2
    return scores <= np.partition(scores, middle)[middle]


@dataclass(frozen=True)
class KrumScored(Rule):
    """The options of the rules that prefer the m rows of least Krum score."""

    m: int | None = None
    extra_neighbour: bool = False

    uses_geometry = samples_columns = True

    def __post_init__(self) -> None:
        self.require(self.m is None or self.m >= 1, "m", "1 or more")

    def min_n(self, f: int) -> int:
        return max(2 * f + (1 if self.extra_neighbour else 3), self.m or 0)

    def criterion(self, rows: Rows, f: int) -> Floats:
        return krum_scores(rows, rows.n - f - 2 + self.extra_neighbour)


@named(RULES, "multi_krum")
@dataclass(frozen=True)
class MultiKrum(KrumScored):
    """The mean of the m rows of least Krum score; m = n-f by default."""

    robust = True

    def guaranteed(self, n: int, f: int) -> bool:
        return super().guaranteed(n, f) and (self.m is None or self.m <= n - f)

    def apply(self, rows: Rows, context: Context) -> Aggregate:
        return rows.average_best(self.criterion(rows, context.f), self.m or rows.n - context.f)


@named(RULES, "krum")
@dataclass(frozen=True)
class Krum(Rule):
    """The row with the least sum of squared distances to its n-f-2 nearest others.

    With `extra_neighbour`, to its n-f-1 nearest, which needs only n > 2f.
    """

    extra_neighbour: bool = False

    robust = uses_geometry = samples_columns = True

    def min_n(self, f: int) -> int:
        return MultiKrum(1, self.extra_neighbour).min_n(f)

    def apply(self, rows: Rows, context: Context) -> Aggregate:
        scores = krum_scores(rows, rows.n - context.f - 2 + self.extra_neighbour)
        return rows.average_best(scores, 1)


@named(RULES, "aksel")
@dataclass(frozen=True)
class Aksel(Rule):
    """The mean of the half of the rows that is nearest the coordinate median."""

    robust = samples_columns = True

    def apply(self, rows: Rows, context: Context) -> Aggregate:
        return rows.average(lower_half(rows.distances_to_median()))


@named(RULES, "monna")
@dataclass(frozen=True)
class MoNNA(Rule):
    """The mean of the n-f rows nearest a trusted client's.

    In a round where that client is absent, or its row is not finite, the coordinate median
    is used instead.
    """

    trusted: int = 0

    robust = samples_columns = True

    def __post_init__(self) -> None:
        self.require(self.trusted >= 0, "trusted", "a client's number, from 0")

    def apply(self, rows: Rows, context: Context) -> Aggregate:
        place = self._trusted_row(rows.n, context)
        distances = None if place is None else rows.distances_to_row(place)
        if distances is None or np.count_nonzero(np.isfinite(distances)) < rows.n - context.f:
            distances = rows.distances_to_median()
        return rows.average_best(distances, rows.n - context.f)

    def _trusted_row(self, n: int, context: Context) -> int | None:
        ids = context.ids
        if ids is None:
            ids = range(n if context.places is None else len(context.places))
            if self.trusted not in ids:
                raise InputError(f"monna: trusted must be below {len(ids)}, the number of rows.")
        if self.trusted not in ids:
            return None
        row = list(ids).index(self.trusted)
        return row if context.places is None else int(context.places[row])
