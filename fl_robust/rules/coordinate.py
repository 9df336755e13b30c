"""Rules that treat each coordinate alone, and the fallback for a round with too few replies."""

from dataclasses import dataclass

import numpy as np

from fl_robust.preaggregators import clip_largest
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


@dataclass(frozen=True)
class ThinRound(Rule):
    """Each coordinate of the result lies between zero and some honest row's.

    With over 2f rows it is the trimmed mean. With fewer, it is the median after padding with zero
    rows to 2f + 1, so a coordinate moves only as far as f + 1 real rows agree. On skewed data that
    is biased against minorities, so a coordinate is also zeroed if the clipped mean's sign differs.
    """

    samples_columns = True

    def min_n(self, f: int) -> int:
        return f + 1

    def apply(self, rows: Rows, context: Context) -> Aggregate:
        f = context.f
        if rows.n > 2 * f:
            return rows.by_column(f, weights=context.weights)
        median = rows.mixed(np.eye(2 * f + 1, rows.n)).by_column(f, weights=context.weights)
        mean = rows.combine(clip_largest(rows.norms(), f) / rows.n).value
        return Aggregate(median.value.where(mean.sign() == median.value.sign(), 0), median.weights)
