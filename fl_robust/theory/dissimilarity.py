"""Which (G, B) a problem has: Proposition 1's pair, and estimates from probed gradients."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fl_robust.errors import InputError
from fl_robust.theory.bounds import MAJORITY, SLACK, NoGuarantee, check_counts, check_non_negative

Gradients = Callable[[Any], Iterable[Any]]
"""From a point to each honest client's gradient there: arrays or tensors, taken one at a time."""


class Dissimilarity(NamedTuple):
    G2: float
    B2: float


def convex_dissimilarity(*, variance: float, mu: float, L_max: float) -> Dissimilarity:
    """Proposition 1: a pair that holds for convex, L_max-smooth losses whose mean is mu-PL.

    `variance` is the honest gradients' at the minimum.
    """
    check_non_negative(variance=variance, mu=mu, L_max=L_max)
    if not 0 < mu <= L_max * SLACK:
        raise InputError(f"Proposition 1 needs 0 < mu <= L_max, not mu={mu} and L_max={L_max}.")
    return Dissimilarity(2 * variance, 2 * L_max / mu - 1)


class TradeOff(ABC):
    """A problem has many pairs: the larger B, the smaller the G that will do."""

    @abstractmethod
    def least_G2(self, B2: float) -> float:
        """Return the least G^2 that goes with this B^2: infinity if none does."""

    @abstractmethod
    def least_B2(self, G2: float) -> float:
        """Return the least B^2 that goes with this G^2: infinity if none does."""

    def best_for(self, n: int, f: int) -> Dissimilarity | NoGuarantee:
        """Appendix D.3: among 100 values of B^2 that f allows, the pair with the lowest floor."""
        check_counts(n, f)
        if not f:
            raise InputError("With f = 0 every pair has the floor 0. Give f = 1 or more.")
        if n <= 2 * f:
            return MAJORITY
        allowed = np.linspace(0, (n - 2 * f) / f, 100, endpoint=False).tolist()
        pairs = (Dissimilarity(self.least_G2(B2), B2) for B2 in allowed)
        best = min(pairs, key=lambda pair: pair.G2 / (n - (2 + pair.B2) * f))
        if np.isinf(best.G2):
            return NoGuarantee(f"no G goes with a B that allows f/n = {f / n:.3g}")
        return best


@dataclass(frozen=True)
class Probes(TradeOff):
    """The gradients at some points. Other points can only raise the G and B that these show.

    >>> probes = Probes(norm2=np.array([0.0, 4.0]), variance=np.array([1.0, 9.0]))
    >>> probes.G2_hat, probes.least_G2(B2=1), probes.least_B2(G2=1)
    (9.0, 5.0, 2.0)
    """

    norm2: np.ndarray
    """The squared norm of the honest mean gradient at each point."""
    variance: np.ndarray
    """The mean squared distance of the clients' gradients from it."""

    @property
    def G2_hat(self) -> float:
        """The G^2 of the older model, which has no B."""
        return self.least_G2(0)

    def least_G2(self, B2: float) -> float:
        check_non_negative(B2=B2)
        return max(0.0, float((self.variance - B2 * self.norm2).max()))

    def least_B2(self, G2: float) -> float:
        check_non_negative(G2=G2)
        over = self.variance > G2
        with np.errstate(divide="ignore"):
            return float(((self.variance[over] - G2) / self.norm2[over]).max(initial=0))


def probe(gradients: Gradients, points: Iterable[Any]) -> Probes:
    """Measure the dissimilarity at each point, for any model. It holds three gradients at a time.

    >>> probe(lambda theta: [[theta], [0.0]], [2.0, 4.0]).variance
    array([1., 4.])
    """
    found = np.array([_moments(gradients(point)) for point in points])
    if not len(found):
        raise InputError("Give at least one point to probe.")
    if len(bad := np.flatnonzero(~np.isfinite(found).all(1))):
        raise InputError(f"A gradient at point {bad[0]} is not finite. Probe nearer points.")
    return Probes(found[:, 0], found[:, 1])


def probe_line(gradients: Gradients, start: Any, end: Any, count: int = 101) -> Probes:
    """Appendix D.3: probe evenly spaced points from a far `start` to the minimum `end`."""
    shares = np.linspace(0, 1, count).tolist()
    return probe(gradients, ((1 - share) * start + share * end for share in shares))


def as_floats(values: Any) -> np.ndarray:
    """Return an array, a list, or a tensor on any device as float64."""
    if hasattr(values, "detach"):
        values = values.detach().double().cpu()
    return np.asarray(values, dtype=np.float64)


@np.errstate(all="ignore")
def _moments(gradients: Iterable[Any]) -> tuple[float, float]:
    """Return the mean's squared norm and the variance, by Welford's updates."""
    mean, squares, count = np.zeros(1), 0.0, 0
    for count, gradient in enumerate(gradients, 1):
        step = as_floats(gradient).ravel() - mean
        mean = mean + step / count
        squares += float(step @ step) * (count - 1) / count
    if not count:
        raise InputError("There is no gradient at a point. Return one for each honest client.")
    return float(mean @ mean), squares / count
