"""Least squares, where every constant of the theory has a closed form."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from fl_robust.errors import InputError
from fl_robust.theory.bounds import check_non_negative
from fl_robust.theory.dissimilarity import Dissimilarity, TradeOff, as_floats, convex_dissimilarity

_ROUNDING = 1e-12


class LeastSquares(TradeOff):
    """Client i has the loss mean (x theta - y)^2 / 2 + weight_decay |theta|^2 / 2 on its (x, y).

    Clients count equally. Directions in which no loss changes are left out, so that `mu` is the
    PL constant also where columns repeat one another.

    Observation 1's two clients, for whom no G will do without a B:

    >>> problem = LeastSquares([([[1.0]], [0.0]), ([[0.0]], [1.0])])
    >>> problem.least_G2(B2=0), problem.B2_min
    (inf, 1.0)

    Attributes:
        mu, L: The least and the largest curvature of the honest loss.
        minimiser: Its minimiser of least norm.
        variance: The variance of the clients' gradients there.
    """

    def __init__(self, clients: Iterable[tuple[Any, Any]], weight_decay: float = 0.0) -> None:
        check_non_negative(weight_decay=weight_decay)
        self._clients = [(as_floats(x), as_floats(y)) for x, y in clients]
        self._decay = weight_decay
        self._check()
        hessian = np.asarray(sum(self._hessians())) / len(self._clients)
        curvatures, axes = np.linalg.eigh(hessian)
        curved = curvatures > curvatures[-1] * _ROUNDING
        if not curved.any():
            raise InputError("Every input is 0, so the loss does not depend on the parameters.")
        self._curvatures, self._axes = curvatures[curved], axes[:, curved]
        self.mu, self.L = float(self._curvatures[0]), float(self._curvatures[-1])
        slope = self.gradients(np.zeros(len(hessian))).mean(0)
        self.minimiser = -self._axes @ (slope @ self._axes / self._curvatures)
        self.variance = float(self.gradients(self.minimiser).var(0).sum())

    def gradients(self, theta: Any) -> np.ndarray:
        """Return a row for each client."""
        theta = as_floats(theta)
        rows = [(x @ theta - y) @ x / len(x) for x, y in self._clients]
        return np.array(rows) + self._decay * theta

    def loss(self, theta: Any) -> float:
        theta = as_floats(theta)
        errors = np.mean([np.mean((x @ theta - y) ** 2) for x, y in self._clients])
        return float(errors + self._decay * theta @ theta) / 2

    def gap(self, theta: Any) -> float:
        """Return the loss less its minimum, without the rounding of that subtraction."""
        offset = (as_floats(theta) - self.minimiser) @ self._axes
        return float(self._curvatures @ offset**2) / 2

    @cached_property
    def L_max(self) -> float:
        """The largest curvature of any one client's loss."""
        return max(float(np.linalg.eigvalsh(hessian)[-1]) for hessian in self._hessians())

    def proposition_1(self) -> Dissimilarity:
        """Return the paper's pair. Its B is larger than it need be: see `least_B2`."""
        return convex_dissimilarity(variance=self.variance, mu=self.mu, L_max=self.L_max)

    @property
    def B2_min(self) -> float:
        """The B^2 under which no G will do."""
        return float(self._form[0][-1])

    def least_G2(self, B2: float) -> float:
        check_non_negative(B2=B2)
        growth, cross2 = self._form
        if self.B2_min - B2 > _ROUNDING * (1 + B2):
            return math.inf
        coupled = cross2 > _ROUNDING**2 * self.variance
        room = B2 - growth[coupled]
        return (
            self.variance + float((cross2[coupled] / room).sum()) if (room > 0).all() else math.inf
        )

    def least_B2(self, G2: float) -> float:
        check_non_negative(G2=G2)
        low = self.B2_min
        if self.least_G2(low) <= G2:
            return low
        if self.variance >= G2:
            return math.inf
        high = low + float(self._form[1].sum()) / (G2 - self.variance)
        for _ in range(100):
            middle = (low + high) / 2
            low, high = (low, middle) if self.least_G2(middle) <= G2 else (middle, high)
        return high

    @cached_property
    def _form(self) -> tuple[np.ndarray, np.ndarray]:
        """The variance is a quadratic in the honest gradient u: `variance` + 2 c.u + u.M u.

        Return M's eigenvalues, and the squares of c along its eigenvectors.
        """
        count, at_minimum = len(self._clients), self.gradients(self.minimiser)
        quadratic, linear = np.zeros(2 * self._curvatures.shape), np.zeros(len(self._curvatures))
        for hessian, gradient in zip(self._hessians(), at_minimum, strict=True):
            departure = hessian @ self._axes / self._curvatures - self._axes
            quadratic += departure.T @ departure / count
            linear += gradient @ departure / count
        growth, axes = np.linalg.eigh(quadratic)
        return growth.clip(min=0), (linear @ axes) ** 2

    def _hessians(self) -> Iterable[np.ndarray]:
        for x, _ in self._clients:
            yield x.T @ x / len(x) + self._decay * np.eye(x.shape[1])

    def _check(self) -> None:
        if not self._clients:
            raise InputError("Give one (x, y) pair for each honest client: there is none.")
        width = self._clients[0][0].shape[-1:]
        for i, (x, y) in enumerate(self._clients):
            if y.ndim != 1 or x.shape != y.shape + width or not x.size:
                raise InputError(
                    f"Client {i} has x of shape {x.shape} and y of shape {y.shape}. Give (rows, d) "
                    "and (rows,), with at least one row and the same d for all."
                )
            if not (np.isfinite(x).all() and np.isfinite(y).all()):
                raise InputError(f"Client {i} has a value that is not finite. Fill it or drop it.")
