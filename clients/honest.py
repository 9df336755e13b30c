"""The client that does what it is asked."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from flwr.app import Context, Message, MetricRecord, RecordDict
from torch import Tensor, nn

from clients.batches import Augment, Batch, Epoch, Inputs, as_inputs
from clients.learner import Learner, predicted_classes
from clients.request import Request, Task, recall, remember
from fl_robust import InputError, wire
from fl_robust.layout import Parts
from fl_robust.seeding import stream


@dataclass(frozen=True, kw_only=True)
class Training:
    """How a client trains.

    Attributes:
        batch_size: Rows a step, from passes over the data that are shuffled anew. 0 takes all.
        momentum: beta in m <- beta m + (1 - beta) g. It is kept from round to round.
        dampen: False gives torch's m <- beta m + g.
        local_steps: Steps a round, when the server wants weights.
        lr: Their size, unless the request's config gives an `lr`.
    """

    batch_size: int = 32
    momentum: float = 0.9
    dampen: bool = True
    weight_decay: float = 0.0
    local_steps: int = 1
    lr: float = 0.1
    seed: int = 0
    augment: Augment | None = None

    def __post_init__(self) -> None:
        if not (self.batch_size >= 0 and 0 <= self.momentum < 1 and self.local_steps >= 1):
            raise InputError("Training needs batch_size >= 0, 0 <= momentum < 1, local_steps >= 1.")


class HonestClient:
    """Answers `RobustSGD` with its momentum, and FedAvg-like strategies with trained weights.

    Its batches depend on (`training.seed`, `index`, round) alone. `model` is a module, trained
    with cross-entropy, or a `Learner`, which takes another loss and which clients can share.
    """

    def __init__(
        self,
        model: nn.Module | Learner,
        x: Inputs | Mapping[str, Tensor],
        y: Tensor,
        *,
        index: int = 0,
        training: Training | None = None,
    ) -> None:
        x = as_inputs(x)
        if not len(x) or len(x) != len(y):
            raise InputError(f"A client needs one label a row: it has {len(y)} for {len(x)} rows.")
        self.learner = model if isinstance(model, Learner) else Learner(model)
        self.x, self.y = x.to(self.learner.device), y.to(self.learner.device)
        self.index, self.training = index, training or Training()
        self.metrics = MetricRecord({"num-examples": len(x)})
        self._epoch: Epoch | None = None

    def with_rows(self, x: Any, y: Tensor) -> "HonestClient":
        """Return a copy of this client that trains on other rows."""
        other = copy.copy(self)
        HonestClient.__init__(other, self.learner, x, y, index=self.index, training=self.training)
        return other

    def read(self, message: Message) -> Request:
        """Return the request in a message, with this client's own buffers told apart."""
        return Request(message.content, self.learner.device, self.learner.buffers)

    def train(
        self,
        message: Message,
        context: Context,
        answer: Callable[[Task, Tensor], Parts] | None = None,
    ) -> Message:
        """Handle a training message. A Byzantine client gives its own `answer` method."""
        request = self.read(message)
        momentum = recall(context, request.model[0])
        parts = (answer or self.answer)(request, momentum)
        if self.training.momentum:
            remember(context, momentum)
        return Message(request.reply(parts, self.metrics), reply_to=message)

    def evaluate(self, message: Message, context: Context) -> Message:
        """Handle an evaluation message: the loss and accuracy on this client's rows."""
        request = self.read(message)
        outputs = self.learner.predict(request.layout, request.model, self.x)
        metrics = MetricRecord({**self.metrics, "loss": float(self.learner.loss(outputs, self.y))})
        if not self.y.is_floating_point():
            metrics["accuracy"] = float((predicted_classes(outputs) == self.y).float().mean())
        return Message(RecordDict({wire.METRICS: metrics}), reply_to=message)

    def answer(self, task: Task, momentum: Tensor, draw: int = 0) -> Parts:
        """Return a reply's parts, and advance `momentum` in place. Each `draw` has its batches."""
        if task.wants_gradient:
            return self._accumulate(task, task.model, momentum, draw, 0)
        lr = task.config.get(wire.LR, self.training.lr)
        model = (task.model[0].clone(), *task.model[1:])
        for step in range(self.training.local_steps):
            buffers = self._accumulate(task, model, momentum, draw, step)[1:]
            model = (model[0].sub_(momentum, alpha=lr), *buffers)
        return model

    def _accumulate(
        self, task: Task, model: Parts, momentum: Tensor, draw: int, step: int
    ) -> Parts:
        training, batch = self.training, self._batch(task.round, draw, step)
        gradient, *buffers = self.learner.batch_gradient(
            task.layout, model, batch, training.weight_decay
        )
        if not training.momentum:
            momentum.copy_(gradient)
        elif training.dampen:
            momentum.lerp_(gradient, 1 - training.momentum)
        else:
            torch.add(gradient, momentum, alpha=training.momentum, out=momentum)
        return (momentum, *buffers)

    def _batch(self, round_: int, draw: int, step: int) -> Batch:
        x, y, training, epoch = self.x, self.y, self.training, self._epoch
        rows, size = x.shape[0], training.batch_size
        number, span = 0, slice(None)
        if shuffles := 0 < size < rows:
            number, batch = divmod((round_ - 1 + draw) * training.local_steps + step, rows // size)
            span = slice(batch * size, (batch + 1) * size)
        if epoch is None or epoch.number != number or epoch.x is not x or epoch.y is not y:
            epoch = self._epoch = Epoch(number, x, y, self._order(number) if shuffles else None)
        key = (training.seed, "step", self.index, round_, draw, step)
        return Batch(epoch, span, key, training.augment)

    def _order(self, epoch: int) -> Tensor:
        order = stream(self.training.seed, "shuffle", self.index, epoch).permutation(len(self.x))
        return torch.from_numpy(order).to(self.x.device, non_blocking=True)
