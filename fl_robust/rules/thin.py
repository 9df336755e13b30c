"""The fallback rule for a round with fewer replies than the chosen rule needs."""

from dataclasses import dataclass

import numpy as np

from fl_robust.preaggregators import clip_largest
from fl_robust.rows import Aggregate, Rows
from fl_robust.stages import Context, Rule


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
