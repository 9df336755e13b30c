"""How many threads torch computes on. A client gets one, so that its result never depends on it."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from simulations.experiment.plan import Plan


def is_light(plan: Plan) -> bool:
    """Tell whether a round is so little work that a second thread would only slow it.

    torch's convolutions gain from threads even when they are small. Those of a small `lenet5` or
    `cnn` do not, as their kernels leave mostly Python's overhead, so they count by their size.
    """
    model, experiment = plan.learner.model, plan.experiment
    size = sum(parameter.numel() for parameter in model.parameters())
    rows = experiment.batch_size or len(plan.data.x_train) // plan.roster.honest
    convolves = any(isinstance(layer, nn.modules.conv._ConvNd) for layer in model.modules())
    return not convolves and size * rows < 2e6 and size * plan.roster.per_round < 1e6


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def set_own_threads(count: int) -> None:
    """Set how many cores the calling thread computes on, even if it is new."""
    torch.get_num_threads()  # a thread's first call overwrites its setting with the process's
    torch.set_num_threads(count)
