"""A model's frozen weights. Every process builds its own, so they are compared and never sent."""

import copy
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from clients.batches import Inputs
from clients.replica import call_model
from fl_robust import InputError
from simulations.plugins.loading import seeded, user_code

Constants = Mapping[str, Sequence[float]]
"""By name, a checksum of each: a weighted sum of its values, and its norm."""

_TOLERANCE = 1e-5
"""Of the norm. A random initialisation may differ in its last bits from one CPU to another."""

_WEIGHTS = torch.arange(2**16, dtype=torch.float64).cos()


def find_constants(model: nn.Module, batch: Inputs) -> Constants:
    """Return the frozen parameters, except those that training on `batch` changes all the same."""
    if not (frozen := _frozen(model)):
        return {}
    trial = copy.deepcopy(model).train()
    with seeded("constants"), torch.no_grad(), user_code("Running the model in training mode"):
        for tensor in _frozen(trial).values():
            if tensor.is_floating_point():  # or a moving average of equal weights would not move
                tensor.mul_(0.5)
        before = {name: _checksum(tensor) for name, tensor in _frozen(trial).items()}
        call_model(trial, batch)
    after = {name: _checksum(tensor) for name, tensor in _frozen(trial).items()}
    return {name: _checksum(frozen[name]) for name in frozen if after.get(name) == before[name]}


def check_constants(model: nn.Module, expected: Constants, whose: str) -> None:
    """Refuse a model that was built with other frozen weights than `expected`."""
    frozen = _frozen(model)
    for name, (total, norm) in expected.items():
        found = _checksum(frozen[name]) if name in frozen else (math.inf, math.inf)
        if max(abs(found[0] - total), abs(found[1] - norm)) > _TOLERANCE * norm:
            raise InputError(
                f"The frozen parameter {name!r} differs from {whose}. Frozen weights are built "
                "anew, not sent or checkpointed: load them from the same file, or draw them from "
                "torch's global generator, which is seeded."
            )


def _frozen(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict(keep_vars=True).items()
    return {name: t for name, t in state if isinstance(t, nn.Parameter) and not t.requires_grad}


def _checksum(tensor: Tensor) -> list[float]:
    total, squares = 0.0, 0.0
    for i, piece in enumerate(tensor.detach().reshape(-1).split(len(_WEIGHTS))):
        values = piece.to("cpu", torch.float64).nan_to_num(2.0, 3.0, -3.0).clamp(-1e100, 1e100)
        total += (2 + math.cos(i)) / 2 * float(values @ _WEIGHTS[: len(values)])
        squares += float(values @ values)
    return [total, math.sqrt(squares)]
