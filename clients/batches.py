"""A model's inputs, one tensor or a dict of them, and the mini-batches that a client draws."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_robust.errors import InputError
from fl_robust.seeding import derive_seed

Augment = Callable[[Tensor, np.random.Generator], Tensor]


class InputDict:
    """Named tensors with one row per sample, which are indexed, split and moved like one tensor.

    The model never sees this class: it is called with a plain dict, or with keyword arguments.

    >>> x = InputDict({"ids": torch.arange(6).view(3, 2), "age": torch.ones(3)})
    >>> len(x), x[1:].tensors["ids"].tolist()
    (3, [[2, 3], [4, 5]])
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = dict(tensors)
        rows = {t.shape[:1] if isinstance(t, Tensor) else () for t in self.tensors.values()}
        if len(rows) != 1 or () in rows:
            found = {k: getattr(t, "shape", type(t).__name__) for k, t in self.tensors.items()}
            raise InputError(f"A dict of inputs needs tensors with one row per sample: {found}.")
        self.shape = rows.pop()
        """The number of rows, which is the only dimension that the tensors share."""

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> "InputDict":
        return self.map(lambda tensor: tensor[rows])

    def map(self, function: Callable[[Tensor], Tensor]) -> "InputDict":
        return InputDict({name: function(tensor) for name, tensor in self.tensors.items()})

    def index_select(self, dim: int, rows: Tensor) -> "InputDict":
        return self.map(lambda tensor: tensor.index_select(dim, rows))

    def split(self, size: int) -> list["InputDict"]:
        return [self[start : start + size] for start in range(0, len(self), size)]

    def to(self, device: torch.device | str) -> "InputDict":
        return self.map(lambda tensor: tensor.to(device))

    def clone(self) -> "InputDict":
        return self.map(Tensor.clone)

    @property
    def device(self) -> torch.device:
        return next(iter(self.tensors.values())).device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


Inputs = Tensor | InputDict


def as_inputs(x: Inputs | Mapping[str, Tensor]) -> Inputs:
    """Wrap a user's dict of tensors. Anything else is returned as it is."""
    return InputDict(x) if isinstance(x, Mapping) else x


def as_given(x: Inputs) -> Any:
    """Undo `as_inputs`, for the user's own code."""
    return x if isinstance(x, Tensor) else x.tensors


def pack_inputs(x: Inputs) -> dict[str, Tensor]:
    """Return the tensors by name, to store or send: `x` alone, or `x.ids`, `x.mask` and so on."""
    return {"x": x} if isinstance(x, Tensor) else {f"x.{k}": t for k, t in x.tensors.items()}


def unpack_inputs(tensors: Mapping[str, Tensor]) -> Inputs:
    """Undo `pack_inputs`."""
    return tensors["x"] if "x" in tensors else InputDict({k[2:]: t for k, t in tensors.items()})


@dataclass
class Epoch:
    """One pass over a client's rows: in `order`, or unshuffled if that is None."""

    number: int
    x: Inputs
    y: Tensor
    order: Tensor | None = None

    @cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The flattened rows, their targets and the order, for a kernel on the CPU."""
        assert isinstance(self.x, Tensor)
        rows = len(self.x)
        order = np.arange(rows) if self.order is None else self.order.numpy()
        return np.ascontiguousarray(self.x.numpy().reshape(rows, -1)), self.y.numpy(), order


@dataclass(slots=True)
class Batch:
    """The rows at `span` in an epoch's order, not yet copied. `key` seeds the step's randomness."""

    epoch: Epoch
    span: slice
    key: tuple[int | str, ...]
    augment: Augment | None = None

    def gathered(self) -> tuple[Inputs, Tensor, int]:
        """Return the augmented rows, their targets, and the step's seed."""
        x, y, seed = self.epoch.x, self.epoch.y, derive_seed(*self.key)
        if self.epoch.order is not None:
            chosen = self.epoch.order[self.span]
            x, y = x.index_select(0, chosen), y.index_select(0, chosen)
        if not self.augment:
            return x, y, seed
        if isinstance(x, InputDict):
            raise InputError("augment takes one tensor, and these inputs are a dict. Remove it.")
        return self.augment(x, np.random.default_rng(seed)), y, seed
