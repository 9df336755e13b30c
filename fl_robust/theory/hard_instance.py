"""The problem behind Theorem 1, on which every algorithm errs."""

import math
from typing import Any

import numpy as np

from fl_robust.errors import InputError
from fl_robust.theory.bounds import check_counts, check_non_negative, largest_f
from fl_robust.theory.least_squares import LeastSquares


class HardInstance:
    """n clients with quadratic losses in one parameter: equations (11) to (13).

    All follow the protocol, and either the last f or the first f are the Byzantine ones. Both
    scenarios are (G, B)-dissimilar and mu-strongly convex, and look the same to the server, so one
    run is a run of both. Under the breakdown point the losses are (27) to (29). From it on they
    are (16) to (18), and the error grows without limit with `stretch`, which is alpha K.

    >>> instance = HardInstance(10, 2, G2=4, B2=1)
    >>> midpoint = sum(scenario.minimiser for scenario in instance.scenarios) / 2
    >>> round(instance.error(midpoint), 9)  # loss_floor(10, 2, G2=4, B2=1, mu=1)
    0.25

    Attributes:
        clients: Each client's one row (x, y), for half the squared error of x theta.
        scenarios: The honest problem when the last f are Byzantine, and when the first f are.
    """

    def __init__(
        self, n: int, f: int, *, G2: float, B2: float, mu: float = 1.0, stretch: float = 1.0
    ) -> None:
        check_counts(n, f)
        check_non_negative(G2=G2, B2=B2, mu=mu, stretch=stretch)
        if not (0 < 2 * f < n and G2 and mu and stretch >= 1):
            raise InputError("The hard instance needs 0 < f < n/2, G2 > 0, mu > 0, stretch >= 1.")
        middle = n - 2 * f
        if f <= largest_f(n, B2):
            if stretch != 1:
                raise InputError(
                    "Under the breakdown point G and B fix the instance. Drop stretch."
                )
            alpha, K = mu * (1 + B2), middle / (mu * (n - (2 + B2) * f))
            z2 = (n - f) ** 2 / (f * middle) * G2 * K / (alpha * (1 + B2))
        else:
            alpha = (n - f) / f * mu
            K = stretch / alpha
            z2 = f / middle * G2 * K / (2 * alpha)
        losses = [(alpha, math.sqrt(z2))] * f + [(1 / K, 0.0)] * middle + [(alpha, 0.0)] * f
        self.clients = [
            (np.array([[math.sqrt(curvature)]]), np.array([math.sqrt(curvature) * centre]))
            for curvature, centre in losses
        ]
        self.scenarios = LeastSquares(self.clients[:-f]), LeastSquares(self.clients[f:])

    def error(self, theta: Any) -> float:
        """Return the excess loss of `theta`, of shape (1,), in the scenario where it is larger."""
        return max(scenario.gap(theta) for scenario in self.scenarios)
