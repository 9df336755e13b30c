"""Attacks that go as far along a direction as they can while passing for an honest client."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

import numpy as np
from torch import Tensor

from fl_robust.arrays import Floats
from fl_robust.attacks.base import ATTACKS, Attack, View
from fl_robust.geometry import Geometry
from fl_robust.stages import named


@dataclass
class _Bounded(Attack, ABC):
    """mu - gamma p, where p is the deviation, the mean's own direction or its sign."""

    direction: Literal["std", "unit", "sign"] = "std"

    @abstractmethod
    def largest_step(self, distances: Floats, own: Floats, along: Floats) -> float:
        """Return the largest gamma for a p of length 1.

        `distances` are the honest rows' squared distances to each other, `own` those to mu, and
        `along` the projections of the rows minus mu on p.
        """

    def forge(self, view: View) -> Tensor:
        mean, deviation, _ = view.honest.moments()
        p = deviation if self.direction == "std" else mean
        if self.direction == "sign":
            p = p.sign()
        products = view.products(mean, p)
        length = np.sqrt(products[-1, -1])
        if not 0 < length < np.inf:
            return mean
        distances = Geometry(products[:-1, :-1].copy()).distances()
        gamma = self.largest_step(distances, products.diagonal()[:-2], products[-1, :-2] / length)
        return mean - p * (gamma / length)


@named(ATTACKS, "min_max")
@dataclass
class MinMax(_Bounded):
    """Moves the mean until its distance to some honest update equals the honest diameter."""

    def largest_step(self, distances: Floats, own: Floats, along: Floats) -> float:
        # The squared distance to row i is own_i + 2 gamma along_i + gamma^2.
        return float((np.sqrt(along**2 + np.maximum(distances.max() - own, 0)) - along).min())


@named(ATTACKS, "min_sum")
@dataclass
class MinSum(_Bounded):
    """Moves the mean until its sum of squared distances equals the largest honest such sum."""

    def largest_step(self, distances: Floats, own: Floats, along: Floats) -> float:
        # That sum is sum(own) + n gamma^2, and for row i it is sum(own) + n own_i.
        return float(np.sqrt(own.max()))
