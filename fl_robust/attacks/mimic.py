"""Copying one honest client, to give it more weight than its share."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fl_robust.arrays import Floats
from fl_robust.attacks.base import ATTACKS, Attack, View
from fl_robust.errors import InputError
from fl_robust.geometry import Geometry
from fl_robust.stages import named


@named(ATTACKS, "mimic")
@dataclass
class Mimic(Attack):
    """A copy of one honest client's update: by number, least label entropy or greatest spread.

    The default is "entropy" where `label_entropy` is set, and client 0 elsewhere. "spread" sums
    each client's squared projection on the round's top principal direction for `warmup` rounds.
    When the target is absent, the next best client present is copied, or the first.
    """

    target: int | Literal["entropy", "spread"] | None = None
    warmup: int = 20

    def __post_init__(self) -> None:
        self.require(not isinstance(self.target, int) or self.target >= 0, "target", "0 or more")
        self.require(self.warmup >= 1, "warmup", "1 or more")

    def forge(self, view: View) -> Tensor:
        ids = np.arange(view.honest.n) if view.ids is None else np.asarray(view.ids)
        return view.honest.x[int(self._preference(view, ids).argmax())].clone()

    def _preference(self, view: View, ids: np.ndarray) -> Floats:
        if self.target == "spread":
            return self._spread(view, ids)
        if self.target in (None, "entropy") and self.label_entropy is not None:
            return -np.asarray(self.label_entropy, dtype=float)[ids]
        if self.target == "entropy":
            raise InputError(
                "mimic(target=entropy) needs the clients' labels, and there are none here. "
                "Use target=spread or a client's number."
            )
        if view.ids is None and (self.target or 0) not in ids:
            raise InputError(f"mimic: target must be below {len(ids)}, the number of honest rows.")
        return (ids == (self.target or 0)).astype(float)

    def _spread(self, view: View, ids: np.ndarray) -> Floats:
        scores = view.state["scores"].numpy(force=True) if view.state else np.zeros(0)
        scores = np.pad(scores, (0, max(ids.max() + 1 - len(scores), 0)))
        seen = int(view.state.get("seen", 0))
        if seen < self.warmup:
            scores[ids] += Geometry.screened(view.products(view.mean())).projections()
            view.state.update(scores=torch.from_numpy(scores), seen=torch.tensor(seen + 1))
        return scores[ids]
