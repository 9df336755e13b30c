"""What stands in for any rule in a round that has fewer replies than the rule needs."""

import math
from dataclasses import dataclass

import numpy as np

from fl_robust.preaggregators import clip_factors
from fl_robust.rows import Aggregate, Rows
from fl_robust.stages import Context, Rule


@dataclass(frozen=True)
class ThinRound(Rule):
    """Each coordinate of the result lies between zero and some honest row's.

    With over 2f rows it is the trimmed mean. With fewer, zero rows fill up to 2f + 1, so that the
    median moves a coordinate only as far as f + 1 real rows do. On skewed data that vote drifts
    against the minorities, so a coordinate also stays put where the clipped mean disagrees.
    """

    samples_columns = True

    def min_n(self, f: int) -> int:
        return f + 1

    def apply(self, rows: Rows, context: Context) -> Aggregate:
        f = context.f
        if rows.n > 2 * f:
            return rows.by_column(f, weights=context.weights)
        median = rows.mixed(np.eye(2 * f + 1, rows.n)).by_column(f, weights=context.weights)
        squares = rows.norms()
        radius = math.sqrt(np.sort(squares)[rows.n - 1 - f])
        mean = rows.combine(clip_factors(squares, radius) / rows.n).value
        return Aggregate(median.value.where(mean.sign() == median.value.sign(), 0), median.weights)
