"""The rows that a client takes a step on. Nothing is gathered or drawn until it is asked for."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from fl_robust.seeding import derive_seed

Augment = Callable[[Tensor, np.random.Generator], Tensor]


@dataclass
class Epoch:
    """One pass over a client's rows, in `order` or else as they lie."""

    number: int
    x: Tensor
    y: Tensor
    order: Tensor | None = None

    @cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The flattened rows, their targets and the order, for a kernel on the CPU."""
        rows = len(self.x)
        order = np.arange(rows) if self.order is None else self.order.numpy()
        return np.ascontiguousarray(self.x.numpy().reshape(rows, -1)), self.y.numpy(), order


@dataclass(slots=True)
class Batch:
    """A `span` of an epoch's order. `key` names the step, and so its random draws."""

    epoch: Epoch
    span: slice
    key: tuple[int | str, ...]
    augment: Augment | None = None

    def gathered(self) -> tuple[Tensor, Tensor, int]:
        """Return the augmented rows, their targets, and the step's seed."""
        x, y, seed = self.epoch.x, self.epoch.y, derive_seed(*self.key)
        if self.epoch.order is not None:
            chosen = self.epoch.order[self.span]
            x, y = x.index_select(0, chosen), y.index_select(0, chosen)
        return self.augment(x, np.random.default_rng(seed)) if self.augment else x, y, seed
