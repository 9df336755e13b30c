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
    """A pipeline's (d,) result, and each input row's weight in it.

    A coordinate-wise rule gives each row's share of the values that it averaged. The weights sum
    to 1, or to less if rows were clipped.
    """

    value: Tensor
    weights: Floats | None


class Rows:
    """The n rows `mixing @ x`, kept as those two factors.

    x holds the clients' updates. A pre-aggregator changes only the small `mixing` matrix, and the
    new distances are derived from the old. So a pipeline usually reads x only twice: once for
    the distances, and once for the result.
    """

    def __init__(
        self, matrix: Matrix, geometry: Geometry | None = None, sample: ColumnSample | None = None
    ) -> None:
        """`matrix` is x. If it holds a `sample` of the columns, `geometry` is that of all."""
        self._sample = sample
        self.n, self.expect_geometry = matrix.n, False
        self.matrix = matrix
        self._mixing: Floats | None = None
        self._factors: Floats | None = None  # the mixing's diagonal, if it is diagonal
        self._sources: Floats | None = None  # from the pipeline's input to `matrix`, if it differs
        self._may_cancel = False
        self._geometry = geometry
        self._derive: Callable[[], Geometry] | None = None

    def mixed(self, mixing: Floats, *, may_cancel: bool = False) -> "Rows":
        """Return the rows `mixing @ self`, for non-negative weights.

        Set `may_cancel` if huge rows of opposite signs can be added together. Their sum is mostly
        rounding error, so its distances cannot be derived: the rows are computed and then measured.
        """
        self._materialise()
        derive = None if may_cancel else lambda: self.geometry().mixed(mixing)
        rows = self._remixed(self._of_matrix(mixing), derive)
        rows._may_cancel = may_cancel
        return rows

    def scaled(self, factors: Floats) -> "Rows":
        """Return the rows times non-negative factors. A factor of 0 turns even NaN into 0."""
        self._materialise()
        mixing = np.diag(factors) if self._mixing is None else factors[:, None] * self._mixing
        rows = self._remixed(mixing, lambda: self.geometry().scaled(factors))
        rows._factors = factors if self._mixing is None else None
        return rows

    def subset(self, chosen: Indices) -> "Rows":
        """Return the chosen rows."""
        self._materialise()
        mixing = (np.eye(self.n) if self._mixing is None else self._mixing)[chosen]
        return self._remixed(mixing, lambda: self.geometry().mixed(np.eye(self.n)[chosen]))

    def geometry(self) -> Geometry:
        """Return the rows' inner products and distances."""
        if self._geometry is None:
            if self._derive is None:
                self._before_measuring()
                self._geometry = Geometry.of(self.matrix)
            else:
                self._geometry = self._derive()
        return self._geometry

    def norms(self) -> Floats:
        """Return each row's squared norm."""
        return self.geometry().norms() if self.expect_geometry else self.distances_to(None)

    def distances_to(self, point: Tensor | int | None) -> Floats:
        """Return each row's squared distance to `point`, with inf for rows that are not finite."""
        self._before_measuring()
        return np.fmin(self.matrix.distances(point, self._mixing), np.inf)

    def distances_to_row(self, index: int) -> Floats:
        """Return each row's squared distance to one of them."""
        if self.expect_geometry:
            return self.geometry().distances()[index]
        if self._mixing is None:
            return self.distances_to(index)
        return self.distances_to(self.average(np.array([index])).value)

    def distances_to_median(self) -> Floats:
        """Return each row's squared distance to the coordinate median."""
        self._before_measuring()
        found = self.matrix.columns(self._mixing, (self.n - 1) // 2, distances=True).distances
        assert found is not None
        return np.fmin(found, np.inf)

    def copy(self) -> Tensor:
        """Return the rows as a new (n, d) tensor."""
        return self.matrix.x.clone() if self._mixing is None else self.matrix.mix(self._mixing)

    def vector(self, stored: Tensor) -> Tensor:
        """Bring a (d,) vector from a stage's state to the rows' device and dtype."""
        d = self.matrix.d if self._sample is None else self._sample.d
        if len(stored) != d:
            raise InputError(
                f"Earlier rounds had updates of length {len(stored)}, and these have {d}. "
                "Make a new aggregator for another model."
            )
        stored = stored.to(self.matrix.x)
        return stored if self._sample is None else self._sample.take(stored)

    def combine(self, weights: Floats) -> Aggregate:
        """Return the weighted sum of the rows. Rows of weight zero are not read."""
        self._materialise()
        own = self._of_matrix(weights)
        return Aggregate(self.matrix.combine(own), self._of_input(own))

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
        found = self.matrix.columns(self._mixing, drop, nearest=nearest, shares=weights)
        return Aggregate(found.value, None if found.shares is None else self.traced(found.shares))

    def traced(self, weights: Floats) -> Floats:
        """Turn weights of these rows into weights of the pipeline's input."""
        return self._of_input(self._of_matrix(weights))

    def _of_input(self, weights: Floats) -> Floats:
        """Turn weights of the matrix's rows into weights of the pipeline's input."""
        return weights if self._sources is None else product(weights, self._sources)

    def _of_matrix(self, weights: Floats) -> Floats:
        """Turn weights of these rows into weights of the matrix's."""
        if self._factors is not None:
            return weights * self._factors
        return weights if self._mixing is None else product(weights, self._mixing)

    def _remixed(self, mixing: Floats, derive: Callable[[], Geometry] | None) -> "Rows":
        rows = Rows(self.matrix, None, self._sample)
        rows.n, rows.expect_geometry = len(mixing), self.expect_geometry
        rows._mixing, rows._sources, rows._derive = mixing, self._sources, derive
        return rows

    def _before_measuring(self) -> None:
        """Note that distances will come from `matrix`, and so are estimates if it is a sample."""
        self._materialise()
        if self._sample is not None:
            self._sample.gave_distances = True

    def _materialise(self) -> None:
        """Compute the mixed rows, if `may_cancel` forbids working with the two factors."""
        if self._may_cancel:
            assert self._mixing is not None
            self._sources = self._of_input(self._mixing)
            self.matrix = matrix_for(self.copy())
            self._mixing, self._may_cancel = None, False


def least(scores: Floats, count: int) -> Indices:
    """Return the indices of the `count` lowest scores. Ties go to the lower index."""
    return scores.argsort(kind="stable")[:count]


def equal_weights(n: int) -> Floats:
    """Return the weights of a mean of n rows."""
    weights = np.empty(n)
    weights.fill(1 / n)  # faster than np.full
    return weights
