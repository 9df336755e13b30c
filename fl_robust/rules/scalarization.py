"""Linear scalarization (arXiv 2210.08287): weigh every row by a criterion, and drop none."""

import math
from dataclasses import dataclass

import numpy as np

from fl_robust.arrays import Floats
from fl_robust.rows import Aggregate, Rows, least
from fl_robust.rules.selection import MultiKrum, krum_scores, lower_half
from fl_robust.stages import RULES, Context, Rule, named


@dataclass(frozen=True)
class LinearScalarization(Rule):
    """Weights alpha_t / C_i for trusted rows and alpha_b / C_i for the rest, normalised.

    A subclass gives the criterion C, which must grow with a row's size. Where some C_i are 0,
    those rows share all the weight. `floor` raises each C_i to at least floor * median(C).
    """

    alpha_t: float = 1.0
    alpha_b: float = 1 / 9
    floor: float = 0.0

    def __post_init__(self) -> None:
        self.require(0 < self.alpha_t < math.inf, "alpha_t", "above 0")
        self.require(0 <= self.alpha_b < math.inf, "alpha_b", "0 or more")
        self.require(0 <= self.floor < math.inf, "floor", "0 or more")

    def criterion(self, rows: Rows, f: int) -> Floats:
        """Return each row's C_i >= 0. Less is better, and inf means no weight."""
        raise NotImplementedError(f"{type(self).__name__} must define criterion or assess.")

    def trusted(self, criterion: Floats, f: int) -> np.ndarray:
        """Return the trusted rows, as indices or a mask: by default the n-f of least C_i."""
        return least(criterion, len(criterion) - f)

    def assess(self, rows: Rows, context: Context) -> tuple[Floats, np.ndarray]:
        """Return the criterion and the trusted rows. Override it to use more of the context."""
        criterion = self.criterion(rows, context.f)
        return criterion, self.trusted(criterion, context.f)

    def apply(self, rows: Rows, context: Context) -> Aggregate:
        criterion, trusted = self.assess(rows, context)
        alphas = np.full(rows.n, self.alpha_b, dtype=float)
        alphas[trusted] = self.alpha_t
        if self.floor:
            criterion = np.maximum(criterion, self.floor * np.median(criterion))
        criterion = np.where(alphas > 0, criterion, np.inf)
        best = criterion.min()
        weights = alphas * np.where(criterion == best, 1.0, best / criterion)
        return rows.combine(weights / weights.sum())


@named(RULES, "cmls")
@dataclass(frozen=True)
class CMLS(LinearScalarization):
    """Linear scalarization by the distance to the coordinate median, trusting the n-f nearest."""

    robust = samples_columns = True

    def criterion(self, rows: Rows, f: int) -> Floats:
        return np.sqrt(rows.distances_to_median())


@named(RULES, "als")
@dataclass(frozen=True)
class ALS(LinearScalarization):
    """Linear scalarization by the squared distance to the median, trusting Aksel's half."""

    robust = samples_columns = True

    def criterion(self, rows: Rows, f: int) -> Floats:
        return rows.distances_to_median()

    def trusted(self, criterion: Floats, f: int) -> np.ndarray:
        return lower_half(criterion)


@named(RULES, "mkls")
@dataclass(frozen=True)
class MKLS(LinearScalarization):
    """Linear scalarization by Krum's score, trusting Multi-Krum's m rows."""

    m: int | None = None
    extra_neighbour: bool = False

    robust = uses_geometry = samples_columns = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.m is None or self.m >= 1, "m", "1 or more")

    def min_n(self, f: int) -> int:
        return MultiKrum(self.m, self.extra_neighbour).min_n(f)

    def criterion(self, rows: Rows, f: int) -> Floats:
        return krum_scores(rows, rows.n - f - 2 + self.extra_neighbour)

    def trusted(self, criterion: Floats, f: int) -> np.ndarray:
        return least(criterion, self.m or len(criterion) - f)
