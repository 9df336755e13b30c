"""The loss that clients minimise, and the user's own metrics."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from clients.learner import predicted_classes
from clients.replica import Loss
from fl_robust.metrics import Metric, metric_of
from simulations.config import DataSettings, split_reference
from simulations.data.dataset import Data
from simulations.plugins.loading import load_callable, user_code

Score = Callable[[Tensor, Tensor], float]


def cross_entropy(outputs: Tensor, y: Tensor) -> Tensor:
    """The mean cross-entropy of logits, in single precision or better."""
    logits, y = _aligned(outputs, y)
    if logits.ndim == 1:
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, y)
    return torch.nn.functional.cross_entropy(logits, y)


def half_squared_error(outputs: Tensor, y: Tensor) -> Tensor:
    """Half the mean squared error, in single precision or better."""
    return torch.nn.functional.mse_loss(_widened(outputs).reshape(y.shape), _widened(y)) / 2


def predicted(outputs: Tensor, classes: int | None) -> Tensor:
    """Return each sample's class or number. Further outputs, such as a variance, don't count."""
    outputs = outputs.reshape(len(outputs), -1)
    return predicted_classes(outputs[:, :classes]) if classes else outputs[:, 0]


def build_loss(settings: DataSettings, data: Data) -> Loss:
    """Return the function from a batch's outputs and targets to its mean loss."""
    if settings.loss is None:
        return cross_entropy if data.classes else half_squared_error
    own = load_callable(settings.loss)

    def loss(outputs: Tensor, y: Tensor) -> Tensor:
        if isinstance(own, torch.nn.Module):
            own.to(outputs.device, _widened(outputs).dtype)  # It may hold class weights.
        with user_code("The loss"):
            return own(*_aligned(outputs, y)).mean()

    return loss


def build_metrics(settings: DataSettings, data: Data) -> list[tuple[Metric, Score]]:
    """Return the user's metrics. They see a regression's prediction in the target's units."""
    references = [("metric", settings.metric)] if settings.metric else []
    for reference in settings.metrics:  # top_k(k=3) is called top_k_k_3
        call = (split_reference(reference) or ("", reference))[1]
        references.append((re.sub(r"\W+", "_", call).strip("_"), reference))
    found: list[tuple[Metric, Score]] = []
    for name, reference in references:
        own = load_callable(reference)
        function = getattr(own, "func", own)
        metric = metric_of(function) or Metric("", "")
        named_after_itself = metric.label == metric.name.replace("_", " ")
        label = f"test {name.replace('_', ' ')}" if named_after_itself else metric.label
        metric = replace(metric, name=f"test_{name}", label=label)
        found.append((metric, partial(_score, name, own, data)))
    return found


def _score(name: str, own: Any, data: Data, outputs: Tensor, y: Tensor) -> float:
    outputs, y = _aligned(outputs.detach().cpu(), y.cpu())
    outputs, y = outputs.clone(memory_format=torch.contiguous_format), y.clone()
    if data.classes is None:
        for values in predicted(outputs, None), y:  # views, scaled in place
            values.mul_(data.target_std).add_(data.target_mean)
    with user_code("The metric" if name == "metric" else f"The metric {name}"):
        return float(own(outputs, y))


def _aligned(outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Give a single output the targets' shape and type: (N, 1) less (N,) would be (N, N)."""
    outputs = _widened(outputs)
    if outputs.shape[1:].numel() == 1:
        return outputs.flatten(), y.to(outputs.dtype)
    return outputs, _widened(y)


def _widened(values: Tensor) -> Tensor:
    return values.float() if values.dtype in (torch.float16, torch.bfloat16) else values
