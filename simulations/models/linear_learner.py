"""The built-in linear models on the CPU, in closed form and in one compiled call.

For so small a model, autograd's overhead is many times the arithmetic.
"""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from clients import Learner
from clients.batches import Batch, Epoch, Inputs
from fl_robust import InputError
from fl_robust.layout import Layout, Parts
from simulations.models import linear_kernels


class LinearLearner(Learner):
    """For a `FlatLinear` with its default loss: squared for one output, else cross-entropy."""

    def gradient(
        self, layout: Layout, model: Parts, x: Inputs, y: Tensor, *, seed: int, weight_decay: float
    ) -> Parts:
        return self._gradient(layout, model[0], *Epoch(0, x, y).arrays, weight_decay)

    def batch_gradient(
        self, layout: Layout, model: Parts, batch: Batch, weight_decay: float
    ) -> Parts:
        if batch.augment:
            return super().batch_gradient(layout, model, batch, weight_decay)
        x, y, order = batch.epoch.arrays
        return self._gradient(layout, model[0], x, y, order[batch.span], weight_decay)

    def predict(self, layout: Layout, model: Parts, x: Inputs, batch_size: int = 256) -> Tensor:
        assert isinstance(x, Tensor)
        rows = x.flatten(1).contiguous().numpy()
        self._check(layout, rows)
        outputs = model[0].new_empty(len(rows), layout.slots[0].shape[0])
        linear_kernels.predict(model[0].numpy(), rows, np.arange(len(rows)), outputs.numpy())
        return outputs

    def _gradient(
        self,
        layout: Layout,
        theta: Tensor,
        x: np.ndarray,
        y: np.ndarray,
        chosen: np.ndarray,
        weight_decay: float,
    ) -> Parts:
        # All clients of a round share one parameter tensor, so its numpy view is cached.
        kept = getattr(self._threads, "views", None)
        if kept is None or kept[0] is not theta or kept[1] != x.shape[1]:
            self._check(layout, x)
            gradient = torch.empty_like(theta)
            kept = theta, x.shape[1], theta.numpy(), gradient, gradient.numpy()
            self._threads.views = kept
        _, _, parameters, gradient, out = kept
        outputs = layout.slots[0].shape[0]
        linear_kernels.gradient(parameters, x, y, chosen, outputs, float(weight_decay), out)
        return (gradient,)

    def _check(self, layout: Layout, rows: np.ndarray) -> None:
        """Refuse mismatched shapes, since the kernels do not check bounds."""
        shapes = [slot.shape for slot in layout.parameters]
        if shapes != self._shapes or layout.buffers or shapes[0][1] != rows.shape[1]:
            raise InputError(
                f"This client's model has shapes {self._shapes}. It cannot take parameters of "
                f"shapes {shapes} with rows of {rows.shape[1]} values."
            )

    @cached_property
    def _shapes(self) -> list[tuple[int, ...]]:
        return [tuple(parameter.shape) for parameter in self.model.parameters()]
