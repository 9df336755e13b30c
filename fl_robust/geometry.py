"""The rows' inner products and distances, which stay accurate beside huge or NaN rows."""

import numpy as np

from fl_robust.arrays import Floats
from fl_robust.primitives import Matrix, kernels, product

# A row may serve as the centre if it is within 16 times the radius of the densest half of the
# rows. Squared distances then lose at most 8 more bits than the arithmetic does.
_FAR = 16.0**2
FLOAT32_UNDERFLOW = 1e-24  # smaller squared distances are not reliable in float32
_HUGE = 1e300  # larger squared norms could overflow float64 when they are added
_LIMITS = _FAR, FLOAT32_UNDERFLOW, _HUGE
_SAMPLE, _SAMPLE_FROM = 64, 2**20  # columns to guess the centre from, in a matrix of this size


class Geometry:
    """The Gram matrix of n centred rows, with the centre itself as the last row and column.

    Centring preserves small differences between large rows. Each product's rounding error depends
    on its own two rows only, so a huge row does not harm the others. A row that is not finite is
    `bad`: its products are stored as zeros, and its distance to every other row is infinite.
    """

    def __init__(self, products: Floats, bad: np.ndarray | None = None) -> None:
        self.products = products
        self.bad = bad
        self._distances: Floats | None = None

    @classmethod
    def of(cls, matrix: Matrix) -> "Geometry":
        """Centre on a typical row or, if that loses precision, on the median and in float64."""
        products = matrix.gram(_likely_centre(matrix))
        geometry = cls(products)
        if kernels("pair").well_centred(products, geometry.distances(), *_LIMITS):
            return geometry
        median = matrix.columns(None, (matrix.n - 1) // 2).value.nan_to_num(0, 0, 0)
        return cls.screened(matrix.gram(median, wide=True))

    @classmethod
    def screened(cls, products: Floats) -> "Geometry":
        """Mark the rows whose products overflowed, or soon would, as bad."""
        bad = ~(products.diagonal() < _HUGE)
        if not bad.any():
            return cls(products)
        products[bad] = products[:, bad] = 0
        return cls(products, bad[:-1] | bad[-1])

    def distances(self) -> Floats:
        """Return the squared distance between each two rows. Do not write to it."""
        if self._distances is None:
            squares = np.empty((len(self.products) - 1,) * 2)
            kernels("pair").pair_distances(self.products, squares)
            if self.bad is not None:
                squares[self.bad] = squares[:, self.bad] = np.inf
                np.fill_diagonal(squares, 0)
            self._distances = squares
        return self._distances

    def norms(self) -> Floats:
        """Return each row's squared norm."""
        last = self.products[-1]
        return self.screen(self.products.diagonal()[:-1] + 2 * last[:-1] + last[-1])

    def screen(self, squares: Floats) -> Floats:
        """Return the rows' squared lengths with none below 0, and inf for the bad rows."""
        squares = np.maximum(squares, 0)
        if self.bad is not None:
            squares[self.bad] = np.inf
        return squares

    def around(self, weights: Floats, shrink: float) -> Floats:
        """Return the products about a new centre: 1 - `shrink` times a mean of good rows.

        They are laid out as `products` are, with zeros for the bad rows.
        """
        products = np.empty_like(self.products)
        kernels("pair").move_centre(self.products, weights, shrink, products)
        if self.bad is not None:
            products[:-1][self.bad] = products[:, :-1][:, self.bad] = 0
        return products

    def projections(self) -> Floats:
        """Return the rows' squared projections on their top principal direction."""
        weights, spectral = self.good(), kernels("spectral")
        squares = np.zeros(len(weights))
        spectral.projections(self.products, weights, squares, spectral.work_array(len(weights)))
        return squares

    def good(self) -> Floats:
        """Return 1 for each finite row and 0 for the rest, or 1 for all if none is finite."""
        if self.bad is None or self.bad.all():
            return np.ones(len(self.products) - 1)
        return 1.0 - self.bad

    def mixed(self, mixing: Floats) -> "Geometry":
        """Return the geometry of `mixing @ rows`. The centre is scaled like the median row."""
        m, n = mixing.shape
        totals = mixing.sum(1)
        typical = np.partition(totals, m // 2)[m // 2]
        change = np.zeros((m + 1, n + 1))
        change[:m, :n] = mixing
        change[:m, n] = totals - typical
        change[m, n] = typical
        products = product(change, product(change, self.products).T)
        bad = None if self.bad is None else mixing @ self.bad > 0
        return Geometry((products + products.T) / 2, bad)

    def scaled(self, factors: Floats) -> "Geometry":
        """Return what `mixed` would for a diagonal matrix."""
        products = np.empty_like(self.products)
        kernels("pair").scale_products(self.products, factors, products)
        return Geometry(products, None if self.bad is None else self.bad & (factors != 0))


def _likely_centre(matrix: Matrix) -> int:
    """Pick a row of median size, judged on a few columns. A small matrix just uses row 0."""
    if matrix.n * matrix.d < _SAMPLE_FROM or not matrix.x.is_cpu:
        return 0
    sample = matrix.x.numpy()[:, :: max(matrix.d // _SAMPLE, 1)]
    sizes = np.abs(sample).sum(1, dtype=np.float64)
    return int(sizes.argsort(kind="stable")[(matrix.n - 1) // 2])
