"""Attacks on defences that look for collusion or remember: most of them wrap another attack."""

import copy
import math
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from fl_robust.attacks.base import ATTACKS, Attack, AttackMetric, View
from fl_robust.metrics import Metric
from fl_robust.seeding import stream
from fl_robust.stages import named


@named(ATTACKS, "mirror")
@dataclass
class Mirror(Attack):
    """Each attacker sends -scale times another honest client's update, to cancel it."""

    scale: float = 1.0

    def __post_init__(self) -> None:
        self.require(0 < self.scale < math.inf, "scale", "above 0")

    def forge(self, view: View) -> Tensor:
        return view.own_rows().mul_(-self.scale)


@dataclass
class _Wrapper(Attack):
    """Wraps the attack whose spec is `hide`, and takes over its traits, poison and metrics."""

    hide: str = "ipm(epsilon=3)"

    def __post_init__(self) -> None:
        self._hidden = ATTACKS.build(self.hide)
        for trait in ("omniscient", "adaptive", "flips_labels"):
            setattr(self, trait, getattr(self._hidden, trait))

    @property
    def poisons(self) -> bool:
        return self._hidden.poisons

    def poison(self, x: Tensor, y: Tensor, classes: int | None) -> tuple[Tensor, Tensor]:
        return self._configured().poison(x, y, classes)

    def metrics(self) -> dict[Metric, AttackMetric]:
        return self._configured().metrics() | super().metrics()

    def relabel(self, y: Tensor, classes: int) -> Tensor:
        return self._hidden.relabel(y, classes)

    def innermost(self) -> Attack:
        return self._configured().innermost()

    def waits(self, round: int) -> bool:
        return self._hidden.waits(round)

    def is_silent(self, round: int) -> bool:
        return not self.waits(round) and self._hidden.is_silent(round)

    def hidden_rows(self, view: View) -> Tensor:
        """Return what the hidden attack sends. It shares this attack's state."""
        return self._configured()._checked_rows(replace(view, seed=view.seed + 1))

    def _configured(self) -> Attack:
        """Return a copy of the wrapped attack with this one's f, seed and target."""
        hidden = copy.copy(self._hidden)
        for field in ("f", "seed", "aggregator", "label_entropy"):
            setattr(hidden, field, getattr(self, field))
        return hidden


@named(ATTACKS, "noisy")
@dataclass
class Noisy(_Wrapper):
    """An attack plus normal noise of each attacker's own, so that they do not look alike.

    In each coordinate, the noise's standard deviation is `scale` times that of the honest updates,
    or times the attacker's own absolute value if it sees no others. Each attacker reuses its
    draw in every round, unless `fresh` is set.
    """

    scale: float = 1.0
    fresh: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(0 <= self.scale < math.inf, "scale", "0 or more")
        self._draws: dict[tuple[object, ...], Tensor] = {}

    def forge(self, view: View) -> Tensor:
        size = view.honest.moments()[1] if self.omniscient else view.own_rows().abs_()
        return (self._noise(view) * size).mul_(self.scale).add_(self.hidden_rows(view))

    def _noise(self, view: View) -> Tensor:
        if self.fresh:
            return view.normal(view.generator())
        owners = () if self.omniscient or view.ids is None else tuple(view.ids)
        key = (view.seed, *owners)
        if key not in self._draws or self._draws[key].shape != (view.count, view.honest.d):
            self._draws[key] = view.normal(stream(view.seed, "noisy", *owners))
        return self._draws[key].to(view.honest.x)


@dataclass
class _DeviationWrapper(_Wrapper):
    """Adds `scale` times combinations of the honest clients' deviations from their mean."""

    scale: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.omniscient, "hide", "an attack that sees the honest updates")


@named(ATTACKS, "disguised")
@dataclass
class Disguised(_DeviationWrapper):
    """An attack plus, for each attacker, another honest client's deviation from the mean."""

    def forge(self, view: View) -> Tensor:
        return view.own_rows().sub_(view.mean()).mul_(self.scale).add_(self.hidden_rows(view))


@named(ATTACKS, "blended")
@dataclass
class Blended(_DeviationWrapper):
    """An attack plus, for each attacker, its own fixed random blend of the honest deviations.

    The attackers then resemble neither each other nor any client, and win adaptive_ls's weight.
    """

    def forge(self, view: View) -> Tensor:
        blends = stream(view.seed, "blended").standard_normal((view.count, view.honest.n))
        blends -= blends.mean(1, keepdims=True)
        lengths = np.linalg.norm(blends, axis=1, keepdims=True)
        blends *= self.scale / np.where(lengths > 0, lengths, 1)
        return view.honest.mix(blends).add_(self.hidden_rows(view))


@named(ATTACKS, "sleeper")
@dataclass
class Sleeper(_Wrapper):
    """Honest up to round `until`, and then an attack. Honest colluders send the honest mean."""

    until: int = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.until >= 0, "until", "0 or more")
        # An attacker who sees only its own poisoned update has no honest one to send meanwhile.
        wanted = "an attack that keeps the labels and inputs, or sees the honest updates"
        self.require(self.omniscient or not self.poisons, "hide", wanted)

    def waits(self, round: int) -> bool:
        return round <= self.until or super().waits(round)

    def forge(self, view: View) -> Tensor:
        if view.round > self.until:
            return self.hidden_rows(view)
        return view.mean() if self.omniscient else view.own_rows()
