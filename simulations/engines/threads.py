"""How many threads torch computes on. A client gets one, so that its result never depends on it."""

import contextlib
import copy
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from clients.batches import Inputs
from clients.replica import call_model
from simulations.experiment.plan import Plan
from simulations.plugins.loading import seeded

_LIGHT_ACTIVATIONS = 3000
"""Bytes a sample. Dense models stay under it; convolutions, recurrence and attention do not."""


def is_light(plan: Plan) -> bool:
    """Tell whether a round is so little work that a second thread would only slow it."""
    model, x = plan.learner.model, plan.data.x_train
    size, rows = sum(map(Tensor.numel, model.parameters())), plan.experiment.batch_size
    if size * (rows or len(x) // plan.roster.honest) >= 2e6 or size * plan.roster.per_round >= 1e6:
        return False
    # Few weights may still be used many times over. Then each further sample keeps much for the
    # backward pass, beside its own values.
    kept = [_kept_bytes(model, x[[0] * count].to(plan.device)) for count in (2, 4)]
    return (kept[1] - kept[0]) / 2 - x[:1].nbytes < _LIGHT_ACTIVATIONS


def _kept_bytes(model: nn.Module, batch: Inputs) -> int:
    sizes = []

    def note(tensor: Tensor) -> Tensor:
        sizes.append(tensor.numel() * tensor.element_size())
        return tensor

    with seeded("trial"), torch.autograd.graph.saved_tensors_hooks(note, lambda kept: kept):
        call_model(copy.deepcopy(model).eval(), batch)
    return sum(sizes)


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def use_one_core() -> None:
    """Set up a new thread."""
    torch.get_num_threads()  # a thread's first call overwrites its setting with the process's
    torch.set_num_threads(1)
