"""Attacks that try the real defence on a line of candidates, and send the most harmful."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fl_robust.aggregator import Aggregator
from fl_robust.attacks.base import ATTACKS, Attack, View
from fl_robust.geometry import Geometry
from fl_robust.primitives import matrix_for
from fl_robust.rows import Rows
from fl_robust.sampling import ColumnSample
from fl_robust.stages import named

_MARGIN = 0.02  # relative distance kept from a rejection threshold that a sample only estimates
_WIDTH_BONUS = 0.3  # how much the search favours wide intervals
_NARROWEST = 2e-4  # relative width of an interval, below which rounding could flip the outcome
_TIE = 1e-7  # relative difference of two harms that count as equal; the smaller |t| then wins


@dataclass
class _Optimal(Attack, ABC):
    """Sends mu - t p. It searches |t| <= `limit` on a coarse grid, refined `steps` times."""

    limit: float = 1000.0
    steps: int = 32

    adaptive = True

    def __post_init__(self) -> None:
        self.require(0 < self.limit < math.inf, "limit", "above 0")
        self.require(0 <= self.steps <= 10_000, "steps", "from 0 to 10,000")

    @abstractmethod
    def direction(self, mean: Tensor, deviation: Tensor) -> Tensor:
        """Return p."""

    def forge(self, view: View) -> Tensor:
        assert self.aggregator is not None
        defence = self.aggregator.for_replies(view.honest.n + view.count)
        mean, deviation, variance = view.honest.moments()
        p = self.direction(mean, deviation)
        spread = math.sqrt(variance * view.honest.n / max(view.honest.n - 1, 1))
        length = spread if p is deviation else math.sqrt(matrix_for(p[None]).distances(None)[0])
        if defence is None or not (0 < length < math.inf and spread < math.inf):
            return mean
        sample = None
        may_sample = not defence.needs and all(stage.samples_columns for stage in defence.stages)
        if may_sample and ColumnSample.saves_time(len(mean)):
            sample = ColumnSample((p, length), (deviation, 0 if p is deviation else spread))
        line = _Line(view, defence, mean, p, sample)
        # Defences start to reject at a few deviations from mu, and where mu - t p passes 0.
        sizes = {1.0, 2.0, self.limit, *(2.0**k * spread / length for k in range(-2, 5))}
        grid = sorted({sign * min(size, self.limit) for size in sizes for sign in (-1, 0, 1)})
        t = _search(line.harm, grid, self.steps)
        if sample and sample.gave_distances:
            near = [min(max(t * (1 + k * _MARGIN), -self.limit), self.limit) for k in range(-2, 3)]
            harms = [line.harm(option) for option in near]
            t = near[max((2, 1, 3), key=lambda k: min(harms[k - 1 : k + 2]))]
        return (p * -t).add_(mean)


@named(ATTACKS, "optimal_alie")
@dataclass
class OptimalALIE(_Optimal):
    """alie with, each round, the z that takes the real defence furthest from the honest mean."""

    def direction(self, mean: Tensor, deviation: Tensor) -> Tensor:
        return deviation


@named(ATTACKS, "optimal_foe")
@dataclass
class OptimalFOE(_Optimal):
    """foe with, each round, the tau that takes the real defence furthest from the honest mean."""

    def direction(self, mean: Tensor, deviation: Tensor) -> Tensor:
        return mean


class _Line:
    """The defence's input as a function of t, cheap to try many times.

    One pass gives the exact geometry for every t. The remaining work is by coordinate, so for
    long rows the harm is estimated on a sample of the coordinates.
    """

    def __init__(
        self,
        view: View,
        aggregator: Aggregator,
        mean: Tensor,
        p: Tensor,
        sample: ColumnSample | None,
    ) -> None:
        honest, h, count = view.honest.x, view.honest.n, view.count
        self._attackers = slice(h, h + count)
        ids = view.ids
        if ids is not None or view.attacker_ids is not None:
            ids = range(h) if ids is None else ids
            following = range(max(ids) + 1, max(ids) + 1 + count)
            ids = [*ids, *(following if view.attacker_ids is None else view.attacker_ids)]
        self._probe = partial(
            aggregator.aggregate,
            advance=False,
            round=view.round,
            ids=ids,
            weights=False,
            layout=view.layout,
            model=view.model,
            reference=view.reference,
        )
        self._products = None
        if aggregator.uses_geometry:
            # Measured from mu, an attacker is -t p. Then comes mu itself.
            sources = [*range(h), *[h + 1] * count, h]
            self._products = view.products(mean, p)[np.ix_(sources, sources)]
            self._signs = np.repeat([1.0, 0.0, 1.0], [h, count, 1])
        self._sample = sample
        if sample:
            honest, mean, p = map(sample.take, (honest, mean, p))
        self._line = matrix_for(torch.stack([mean, p]))
        blank = honest.new_zeros(1, 1).expand(count, len(mean))
        self._matrix = matrix_for(torch.cat([honest, blank]))
        self._sent = self._matrix.x[self._attackers]
        self._target = matrix_for(mean[None])

    def harm(self, t: float) -> float:
        """Return the distance from mu to the defence's result."""
        self._sent.copy_(self._line.combine(np.array([1, -t])))
        geometry = None
        if self._products is not None:
            self._signs[self._attackers] = -t
            geometry = Geometry.screened(self._products * np.outer(self._signs, self._signs))
        value = self._probe(Rows(self._matrix, geometry, self._sample)).value
        square = self._target.distances(value)[0]
        return math.sqrt(square) if square >= 0 else math.inf


def _search(harm: Callable[[float], float], grid: list[float], steps: int) -> float:
    """Return the most harmful t found by splitting, `steps` times, the most promising interval.

    Harm mostly grows with |t| until the defence rejects the attackers, and then drops. So an
    interval is scored by extrapolating its neighbours' slopes, with a bonus if it is wide.
    """
    ts, harms = list(grid), [harm(t) for t in grid]
    for _ in range(steps):
        t, h = np.array(ts), np.array(harms)
        widths = np.diff(t)
        slopes = np.diff(h) / widths
        # The outermost intervals are very wide, and are split near their inner ends.
        inner, outer = np.sort(np.abs([t[:-1], t[1:]]), axis=0)
        reach = np.where(inner > 0, np.minimum(widths, inner), widths)
        rising = h[:-1] + reach * np.maximum(np.append(0, slopes[:-1]), 0)
        falling = h[1:] - reach * np.minimum(np.append(slopes[1:], 0), 0)
        promise = np.maximum(rising, falling) * (1 + _WIDTH_BONUS * reach / outer)
        promise[widths < _NARROWEST * outer] = 0
        k = int(promise.argmax())
        middle = float(np.sign(t[k] + t[k + 1]) * (inner[k] + reach[k] / 2))
        ts.insert(k + 1, middle)
        harms.insert(k + 1, harm(middle))
    enough = max(harms) * (1 - _TIE)
    return min((t for t, h in zip(ts, harms, strict=True) if h >= enough), key=abs)
