"""adaptive_ls: linear scalarization that downweights rows which resemble other rows."""

import math
from dataclasses import dataclass

import numpy as np

from fl_robust.arrays import Floats, Indices
from fl_robust.preaggregators import clip_factors
from fl_robust.primitives import kernels, square
from fl_robust.rows import Aggregate, Rows, equal_weights, least
from fl_robust.rules.selection import krum_scores
from fl_robust.stages import RULES, Context, Rule, named

_TOWARDS_ZERO = 2.0  # how far the centre may move, in radii of the n-f rows nearest to it
_NEAR = 0.17  # rows within this many of those radii from the centre count as similar
_WEIGHT_CAP = 20.0  # cap on a row's weight, as a multiple of the mean of the n-f smallest weights
_OPPOSED_FACTOR = 0.125  # factor on the weight of a row if another row is nearly its opposite
_OPPOSITION_POWER = 8  # exponent of a cosine, so high that only near opposites count


@named(RULES, "adaptive_ls")
@dataclass(frozen=True)
class AdaptiveLS(Rule):
    """A clipped mean in which alike rows count once, and rows that cancel each other count less.

    The f rows furthest from the majority lose weight only as far as they oppose other rows, down
    to the factor `alpha_b`. Rows are clipped to `reach` times their usual distance from the centre.
    """

    alpha_b: float = 0.5
    reach: float = 0.9

    robust = uses_geometry = samples_columns = True

    def __post_init__(self) -> None:
        self.require(0 <= self.alpha_b <= 1, "alpha_b", "from 0 to 1")
        self.require(0 < self.reach < math.inf, "reach", "above 0")

    def apply(self, rows: Rows, context: Context) -> Aggregate:
        if not context.f:
            return rows.combine(equal_weights(rows.n))
        geometry, kept = rows.geometry(), rows.n - context.f
        centre, untrusted, products = _centred(rows, kept)
        squares = geometry.screen(products.diagonal())
        # At least one honest row is as far away as `safe`, so attackers cannot raise the radius.
        safe = math.sqrt(squares[least(squares, kept)[-1]])
        weights = self._weights(products, untrusted, _NEAR * safe if safe < math.inf else 0.0)
        if geometry.bad is not None:
            weights *= geometry.good()
        weights /= weights.sum()
        weights *= clip_factors(squares, self._radius(weights, squares, safe))
        return rows.combine(weights + max(1 - weights.sum(), 0) * centre)

    def _radius(self, weights: Floats, squares: Floats, safe: float) -> float:
        """Return the clipping radius: a mean distance, in which rows at the centre do not count."""
        if not 0 < safe < math.inf:
            return safe
        lengths = np.minimum(np.sqrt(squares), safe) / safe
        pulls = weights * lengths
        return safe * min(1.0, self.reach * float((pulls * lengths).sum() / (pulls.sum() or 1)))

    def _weights(self, products: Floats, untrusted: Indices, near: float) -> Floats:
        n, f, compare = len(products), len(untrusted), kernels("likeness")
        cosines, likeness = np.empty((n, n)), np.empty((n, n))
        weights, shortness, group_sizes, opposed = np.empty((4, n))
        compare.cosines(products, near, cosines, shortness)
        compare.likeness(cosines, square(cosines), shortness, likeness, group_sizes, opposed)
        compare.count_once(likeness, group_sizes, f, weights, np.empty(n))
        lightest = weights.copy()
        lightest.partition(n - f - 1)
        weights = np.minimum(weights, _WEIGHT_CAP * lightest[: n - f].sum() / (n - f))
        opposition = float((cosines[untrusted].min(1) ** _OPPOSITION_POWER).sum()) / f
        weights[untrusted] *= max(1 - opposition, self.alpha_b)
        return weights * _OPPOSED_FACTOR**opposed


def _centred(rows: Rows, kept: int) -> tuple[Floats, Indices, Floats]:
    """Return a centre's weights, the rows outside the majority, and the products around it.

    The centre is the mean of the `kept` rows around Krum's, moved towards zero. Where clients
    differ, that mean leans away from the rows left out, and zero is the better guess.
    """
    geometry, core = rows.geometry(), np.zeros(rows.n)
    densest = krum_scores(rows, kept - 1).argmin()
    core[least(geometry.distances()[densest], kept)] = 1 / kept
    products = geometry.around(core, 0.0)
    squares = geometry.screen(products.diagonal()[:-1])
    order = least(squares, rows.n)
    step = _TOWARDS_ZERO * math.sqrt(squares[order[kept - 1]])
    length = math.sqrt(max(products[-1, -1], 0))
    shrink = step / length if step < length else 1.0
    return core * (1 - shrink), order[kept:], geometry.around(core, shrink)[:-1, :-1]
