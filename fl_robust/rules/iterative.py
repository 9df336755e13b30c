"""Rules that refine an estimate step by step."""

import math
from dataclasses import dataclass

import numpy as np

from fl_robust.preaggregators import clip_factors
from fl_robust.primitives import kernels
from fl_robust.rows import Aggregate, Rows, least
from fl_robust.stages import RULES, Context, Rule, named


@named(RULES, "geometric_median")
@dataclass(frozen=True)
class GeometricMedian(Rule):
    """The point with the least sum of distances to the rows, by smoothed Weiszfeld steps.

    It starts at the mean of the densest half of the rows, and stops when a step is below
    `tolerance` times that half's radius. The steps use inner products alone.
    """

    tolerance: float = 1e-8
    iterations: int = 1000

    robust = uses_geometry = samples_columns = True

    def __post_init__(self) -> None:
        self.require(0 < self.tolerance < 1, "tolerance", "between 0 and 1")
        self.require(1 <= self.iterations <= 10**6, "iterations", "from 1 to 1,000,000")

    def apply(self, rows: Rows, context: Context) -> Aggregate:
        geometry = rows.geometry()
        distances, half = geometry.distances(), rows.n // 2
        radii = np.partition(distances, half)[:, half]
        densest = least(distances[radii.argmin()], half + 1)
        radius = math.sqrt(radii.min())
        if not 0 < radius < math.inf:  # a majority at one point is the geometric median
            return rows.average(densest)
        weights = np.zeros(rows.n)
        weights[densest] = 1 / len(densest)
        kernels("pair").weiszfeld(
            geometry.products,
            geometry.good(),
            self.tolerance * radius,
            self.iterations,
            weights,
            np.empty((3, rows.n)),
        )
        return rows.combine(weights)


@named(RULES, "centered_clipping")
@dataclass(frozen=True)
class CenteredClipping(Rule):
    """From the last round's result v, repeat v <- v + mean(clip(x_i - v, tau)).

    The first round starts at the coordinate median. The weights are those of this round's rows:
    the rest belongs to the starting point.
    """

    tau: float = 10.0
    iterations: int = 1

    robust = samples_columns = True

    def __post_init__(self) -> None:
        self.require(0 < self.tau < math.inf, "tau", "above 0")
        self.require(1 <= self.iterations <= 10**6, "iterations", "from 1 to 1,000,000")

    def apply(self, rows: Rows, context: Context) -> Aggregate:
        if (last := context.recall("centre")) is not None:
            centre = rows.vector(last)
        else:
            centre = rows.by_column((rows.n - 1) // 2, weights=False).value.nan_to_num(0, 0, 0)
        total = np.zeros(rows.n)
        for _ in range(self.iterations):
            weights = clip_factors(rows.distances_to(centre), self.tau) / rows.n
            rest = 1 - float(weights.sum())
            centre = rows.combine(weights).value.add_(centre * rest)
            total = weights + rest * total
        context.remember("centre", centre.clone())
        return Aggregate(centre, rows.traced(total))


@named(RULES, "caf")
@dataclass(frozen=True)
class CAF(Rule):
    """Covariance-bound agnostic filter: downweight rows along the direction of most variance.

    From w = 1, while sum(w) > n-2f, w_i <- w_i (1 - t_i / max t), where t_i is the centred row's
    squared projection on that direction. The result is the weighted mean of least top variance.
    """

    robust = uses_geometry = samples_columns = True

    def apply(self, rows: Rows, context: Context) -> Aggregate:
        geometry = rows.geometry()
        spectral, best = kernels("spectral"), geometry.good()
        work = spectral.work_array(rows.n)
        spectral.covariance_filter(
            geometry.products, best.copy(), rows.n - 2.0 * context.f, best, work
        )
        return rows.combine(best / best.sum())
