"""Attacks that a client can make alone, from its own update."""

import math
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from fl_robust.attacks.base import ATTACKS, Attack, View
from fl_robust.stages import named


@named(ATTACKS, "bf")
@dataclass
class BitFlip(Attack):
    """Bit flipping: minus the attacker's own honest update."""

    omniscient = False

    def forge(self, view: View) -> Tensor:
        return view.own_rows().neg_()


@named(ATTACKS, "label_flip")
@dataclass
class LabelFlip(Attack):
    """An honest update on labels y -> classes-1-y.

    The harm is done by training on `relabel`'s labels: the update itself is sent as it is.
    """

    omniscient = False
    flips_labels = True

    def relabel(self, y: Tensor, classes: int) -> Tensor:
        return classes - 1 - y

    def forge(self, view: View) -> Tensor:
        return view.own_rows()


@named(ATTACKS, "gaussian")
@dataclass
class Gaussian(Attack):
    """Normal noise of deviation sigma, drawn anew by each attacker."""

    sigma: float = 1.0
    mean: float = 0.0

    omniscient = False

    def __post_init__(self) -> None:
        self.require(0 <= self.sigma < math.inf, "sigma", "0 or more")

    def forge(self, view: View) -> Tensor:
        return view.normal(view.generator()).mul_(self.sigma).add_(self.mean)


@named(ATTACKS, "nonfinite")
@dataclass
class NonFinite(Attack):
    """NaN, infinity, or NaN and both infinities in turn, in every coordinate."""

    value: Literal["mixed", "nan", "inf"] = "mixed"

    omniscient = False

    def forge(self, view: View) -> Tensor:
        cycle = [math.nan, math.inf, -math.inf] if self.value == "mixed" else [float(self.value)]
        d = view.honest.d
        return view.honest.x.new_tensor(cycle).repeat(-(-d // len(cycle)))[:d]


@named(ATTACKS, "silent")
@dataclass
class Silent(Attack):
    """No reply at all. Where there must be rows, they are NaN."""

    def is_silent(self, round: int) -> bool:
        return True

    def forge(self, view: View) -> Tensor:
        return view.honest.x.new_full((view.honest.d,), math.nan)
