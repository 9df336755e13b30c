"""A module and its loss as a function from flat parameters to a flat gradient."""

import math
import threading

import torch
from torch import Tensor, nn

from clients.batches import Batch, Inputs
from clients.replica import Loss, Replica
from fl_robust import InputError
from fl_robust.layout import Layout, Parts

CHUNK = 4096
"""A larger batch is accumulated in pieces, so that a full batch fits in memory."""


def predicted_classes(outputs: Tensor) -> Tensor:
    """Return each row's class, from a logit for each class or from one logit for two."""
    outputs = outputs.reshape(len(outputs), -1)
    return outputs.argmax(1) if outputs.shape[1] > 1 else (outputs[:, 0] > 0).long()


class Learner:
    """Computes gradients for any number of clients. Each thread has its own copy of `model`.

    `static` promises that the model and the loss launch the same kernels for every batch of one
    size. On a GPU, steps on a tensor of inputs are then replayed as a CUDA graph.
    """

    def __init__(
        self, model: nn.Module, loss: Loss = nn.functional.cross_entropy, *, static: bool = False
    ) -> None:
        self.model, self.loss = model, loss
        self.device = next(model.parameters()).device
        state = model.state_dict(keep_vars=True)
        if odd := [name for name, value in state.items() if not isinstance(value, Tensor)]:
            raise InputError(f"The model's state {odd[0]!r} is no tensor. Keep it in a buffer.")
        self.buffers = tuple(name for name, tensor in state.items() if not tensor.requires_grad)
        self._replays = static and self.device.type == "cuda"
        self._threads = threading.local()
        self._constants: dict[int, Tensor] = {}
        self._copying = threading.Lock()

    def gradient(
        self, layout: Layout, model: Parts, x: Inputs, y: Tensor, *, seed: int, weight_decay: float
    ) -> Parts:
        """Return the gradient of the loss plus weight_decay/2 |parameters|^2, then new buffers.

        `seed` seeds dropout. The next call in this thread overwrites the returned gradient.
        """
        replica = self._replica(layout, model)
        replica.set_training(True)
        if len(x) == 1 and replica.has_batch_norm:  # BatchNorm refuses a single sample
            x, y = x[[0, 0]], y[[0, 0]]
        if self._replays and isinstance(x, Tensor) and len(x) <= CHUNK:
            replica.replay(self.loss, x, y, seed)
        elif len(x) <= CHUNK:
            replica.differentiate(self.loss(replica.forward(x, seed), y))
        else:
            total = torch.zeros_like(replica.gradient)
            start = 0
            for i, ys in enumerate(y.tensor_split(math.ceil(len(y) / CHUNK))):
                xs, start = x[start : start + len(ys)], start + len(ys)
                replica.differentiate(self.loss(replica.forward(xs, seed + i), ys))
                total.add_(replica.gradient, alpha=len(xs) / len(x))
            replica.gradient.copy_(total)
        if weight_decay:
            for span in replica.trained_spans:
                replica.gradient[span].add_(model[0][span], alpha=weight_decay)
        replica.check_buffers(model)
        replica.check_constants()
        return (replica.gradient, *replica.read_buffers())

    def batch_gradient(
        self, layout: Layout, model: Parts, batch: Batch, weight_decay: float
    ) -> Parts:
        """Return `gradient` on a client's batch."""
        x, y, seed = batch.gathered()
        return self.gradient(layout, model, x, y, seed=seed, weight_decay=weight_decay)

    def predict(self, layout: Layout, model: Parts, x: Inputs, batch_size: int = 256) -> Tensor:
        """Return the model's outputs in evaluation mode."""
        replica = self._replica(layout, model)
        replica.set_training(False)
        with torch.no_grad():
            return torch.cat([replica.forward(xs.to(self.device), 0) for xs in x.split(batch_size)])

    def state_dict(self, layout: Layout, model: Parts) -> dict[str, Tensor]:
        """Return `model` as the module's own state dict, on the CPU and sharing no memory."""
        state = self._replica(layout, model).module.state_dict()
        return {
            name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in state.items()
        }

    def _replica(self, layout: Layout, model: Parts) -> Replica:
        replica = getattr(self._threads, "replica", None)
        if replica is None or replica.layout != layout:
            with self._copying:
                replica = self._threads.replica = Replica(self.model, layout, self._constants)
        replica.load(model)
        return replica
