"""What flows through a pipeline: rows that are weighted sums of the clients' updates."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fl_robust.arrays import Floats, Indices
from fl_robust.errors import InputError
from fl_robust.geometry import Geometry
from fl_robust.primitives import Matrix, matrix_for, product
from fl_robust.sampling import ColumnSample


class Aggregate(NamedTuple):
    """A pipeline's (d,) result, and each input row's weight, or share of the coordinates, in it.

    The weights sum to 1, less what clipping took away.
    """

    value: Tensor
    weights: Floats | None


class Rows:
    """The n rows `mixing @ x`, kept as those two factors.

    Reweighting rows changes only the small factor, and distances follow from those already
    measured. So a whole pipeline usually reads x twice: to measure, and for the result.
    """

    def __init__(
        self, matrix: Matrix, geometry: Geometry | None = None, sample: ColumnSample | None = None
    ) -> None:
        """`matrix` may be a `sample` of longer rows, whose exact `geometry` is known."""
        self._sample = sample
        self.n, self.expect_geometry = matrix.n, False
        self._matrix = matrix
        self._mixing: Floats | None = None
        self._factors: Floats | None = None  # the mixing's diagonal, where it has nothing else
        self._sources: Floats | None = None  # the matrix's rows in terms of the input's
        self._may_cancel = False
        self._geometry = geometry
        self._derive: Callable[[], Geometry] | None = None

    def mixed(self, mixing: Floats, *, may_cancel: bool = False) -> "Rows":
        """Return the rows `mixing @ self`, for non-negative weights.

        Say `may_cancel` if huge rows of opposite signs can meet in one sum. What is left of them
        is rounding, which no algebra predicts, so such rows are stored before they are measured.
        """
        self._settle()
        derive = None if may_cancel else lambda: self.geometry().mixed(mixing)
        rows = self._remixed(self._through(mixing), derive)
        rows._may_cancel = may_cancel
        return rows

    def scaled(self, factors: Floats) -> "Rows":
        """Return the rows times non-negative factors. A factor of zero gives zeros, always."""
        self._settle()
        mixing = np.diag(factors) if self._mixing is None else factors[:, None] * self._mixing
        rows = self._remixed(mixing, lambda: self.geometry().scaled(factors))
        rows._factors = factors if self._mixing is None else None
        return rows

    def subset(self, chosen: Indices) -> "Rows":
        """Return the chosen rows."""
        self._settle()
        mixing = (np.eye(self.n) if self._mixing is None else self._mixing)[chosen]
        return self._remixed(mixing, lambda: self.geometry().mixed(np.eye(self.n)[chosen]))

    def geometry(self) -> Geometry:
        """Return the rows' inner products and distances."""
        if self._geometry is None:
            if self._derive is None:
                self._compare()
                self._geometry = Geometry.of(self._matrix)
            else:
                self._geometry = self._derive()
        return self._geometry

    def norms(self) -> Floats:
        """Return each row's squared norm."""
        return self.geometry().norms() if self.expect_geometry else self.distances_to(None)

    def distances_to(self, point: Tensor | int | None) -> Floats:
        """Return each row's squared distance to `point`, with inf for rows that are not finite."""
        self._compare()
        return np.fmin(self._matrix.distances(point, self._mixing), np.inf)

    def distances_to_row(self, index: int) -> Floats:
        """Return each row's squared distance to one of them."""
        if self.expect_geometry:
            return self.geometry().distances()[index]
        if self._mixing is None:
            return self.distances_to(index)
        return self.distances_to(self.average(np.array([index])).value)

    def distances_to_median(self) -> Floats:
        """Return each row's squared distance to the coordinate median."""
        self._compare()
        found = self._matrix.columns(self._mixing, (self.n - 1) // 2, distances=True).distances
        assert found is not None
        return np.fmin(found, np.inf)

    def copy(self) -> Tensor:
        """Return the rows as a new (n, d) tensor."""
        return self._matrix.x.clone() if self._mixing is None else self._matrix.mix(self._mixing)

    def vector(self, stored: Tensor) -> Tensor:
        """Bring a (d,) vector from a stage's state to the rows' device and dtype."""
        d = self._matrix.d if self._sample is None else self._sample.d
        if len(stored) != d:
            raise InputError(
                f"Earlier rounds had updates of length {len(stored)}, and these have {d}. "
                "Make a new aggregator for another model."
            )
        stored = stored.to(self._matrix.x)
        return stored if self._sample is None else self._sample.take(stored)

    def combine(self, weights: Floats) -> Aggregate:
        """Return the weighted sum of the rows. Rows of weight zero are not read."""
        self._settle()
        own = self._through(weights)
        return Aggregate(self._matrix.combine(own), self._of_input(own))

    def average(self, chosen: np.ndarray) -> Aggregate:
        """Return the mean of the rows that indices or a mask choose."""
        weights = np.zeros(self.n)
        count = np.count_nonzero(chosen) if chosen.dtype == bool else len(chosen)
        weights[chosen] = 1 / count
        return self.combine(weights)

    def average_best(self, scores: Floats, count: int) -> Aggregate:
        """Return the mean of the `count` rows of least score. Ties go to the lower index."""
        weights = np.zeros(self.n)
        weights[least(scores, count)] = 1 / count
        return self.combine(weights)

    def by_column(self, drop: int, *, nearest: bool = False, weights: bool) -> Aggregate:
        """Average each column without its `drop` lowest and `drop` highest values.

        With `nearest`, leave out the `drop` values furthest from the median instead.
        """
        found = self._matrix.columns(self._mixing, drop, nearest=nearest, shares=weights)
        return Aggregate(found.value, None if found.shares is None else self.traced(found.shares))

    def traced(self, weights: Floats) -> Floats:
        """Turn weights of these rows into weights of the pipeline's input."""
        return self._of_input(self._through(weights))

    def _of_input(self, weights: Floats) -> Floats:
        """Turn weights of the matrix's rows into weights of the pipeline's input."""
        return weights if self._sources is None else product(weights, self._sources)

    def _through(self, weights: Floats) -> Floats:
        """Turn weights of these rows into weights of the matrix's."""
        if self._factors is not None:
            return weights * self._factors
        return weights if self._mixing is None else product(weights, self._mixing)

    def _remixed(self, mixing: Floats, derive: Callable[[], Geometry] | None) -> "Rows":
        rows = Rows(self._matrix, None, self._sample)
        rows.n, rows.expect_geometry = len(mixing), self.expect_geometry
        rows._mixing, rows._sources, rows._derive = mixing, self._sources, derive
        return rows

    def _compare(self) -> None:
        """Prepare to measure the matrix itself."""
        self._settle()
        if self._sample is not None:
            self._sample.gave_distances = True

    def _settle(self) -> None:
        if self._may_cancel:
            assert self._mixing is not None
            self._sources = self._of_input(self._mixing)
            self._matrix = matrix_for(self.copy())
            self._mixing, self._may_cancel = None, False


def least(scores: Floats, count: int) -> Indices:
    """Return the indices of the `count` lowest scores. Ties go to the lower index."""
    return scores.argsort(kind="stable")[:count]


def equal_weights(n: int) -> Floats:
    """Return the weights of a mean of n rows."""
    weights = np.empty(n)
    weights.fill(1 / n)
    return weights
