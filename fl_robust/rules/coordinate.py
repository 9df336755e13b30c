"""Rules that treat each coordinate alone."""

from dataclasses import dataclass

from fl_robust.rows import Aggregate, Rows, equal_weights
from fl_robust.stages import RULES, Context, Rule, named


@named(RULES, "mean")
@dataclass(frozen=True)
class Mean(Rule):
    """The unweighted average: the undefended baseline."""

    samples_columns = True

    def min_n(self, f: int) -> int:
        return 1

    def apply(self, rows: Rows, context: Context) -> Aggregate:
        return rows.combine(equal_weights(rows.n))


@named(RULES, "median")
@dataclass(frozen=True)
class Median(Rule):
    """The median of each coordinate; the midpoint for even n."""

    robust = samples_columns = True

    def apply(self, rows: Rows, context: Context) -> Aggregate:
        return rows.by_column((rows.n - 1) // 2, weights=context.weights)


@named(RULES, "trimmed_mean")
@dataclass(frozen=True)
class TrimmedMean(Rule):
    """The mean of each coordinate without its f lowest and f highest values."""

    robust = samples_columns = True

    def apply(self, rows: Rows, context: Context) -> Aggregate:
        return rows.by_column(context.f, weights=context.weights)


@named(RULES, "meamed")
@dataclass(frozen=True)
class Meamed(Rule):
    """The mean of each coordinate's n-f values nearest its median."""

    robust = samples_columns = True

    def apply(self, rows: Rows, context: Context) -> Aggregate:
        return rows.by_column(context.f, nearest=True, weights=context.weights)
