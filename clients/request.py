"""A server's request as a client reads it, and the momentum that a client keeps between them."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from flwr.app import ArrayRecord, Context, MetricRecord, RecordDict
from torch import Tensor

from fl_robust import wire
from fl_robust.layout import Layout, Parts


@dataclass(frozen=True)
class Task:
    """The global model and the round's settings."""

    config: Any
    layout: Layout
    model: Parts

    @cached_property
    def round(self) -> int:
        return self.config.get(wire.ROUND, 0)

    @cached_property
    def wants_gradient(self) -> bool:
        """Whether the server steps, as `RobustSGD` does, rather than averaging weights."""
        return self.config.get(wire.WANTS_GRADIENT, False)

    def update_in(self, answer: Tensor) -> Tensor:
        """Return the update that a reply's parameters stand for."""
        return answer if self.wants_gradient else answer - self.model[0]

    def answer_for(self, update: Tensor) -> Tensor:
        """Return the parameters of a reply that stands for `update`."""
        return update if self.wants_gradient else update + self.model[0]


@dataclass(frozen=True)
class Request(Task):
    """A task with the record that it came in, under the name `key`."""

    key: str
    arrays: ArrayRecord

    @classmethod
    def read(
        cls, content: RecordDict, device: torch.device | None = None, buffers: Collection[str] = ()
    ) -> "Request":
        """`buffers` are the client's own. A server that takes gradients names them itself."""
        key, arrays = wire.only_arrays(content)
        config = wire.config_in(content)
        if isinstance(arrays, wire.TensorRecord):
            layout = arrays.layout
        elif config.get(wire.WANTS_GRADIENT):
            layout = wire.layout_of(arrays, config.get(wire.BUFFERS))
        else:
            layout = wire.layout_of(arrays, [name for name in buffers if name in arrays])
        model = wire.read(arrays, layout)
        if device is not None and model[0].device != device:
            model = tuple(part.to(device) for part in model)
        return cls(config, layout, model, key, arrays)

    def reply(self, parts: Parts, metrics: MetricRecord | None = None) -> RecordDict:
        """Return the content of a reply that holds `parts`."""
        content = RecordDict({self.key: wire.write(self.layout, parts)})
        if metrics is not None:  # Flower's own strategies need a size
            content[wire.METRICS] = MetricRecord(dict(metrics))
        return content


def recall(context: Context, like: Tensor) -> Tensor:
    """Return the node's momentum, at first zero. Change it in place, then `remember` it."""
    stored = context.state.get(wire.MOMENTUM)
    if isinstance(stored, ArrayRecord):
        return wire.read(stored, wire.vector_layout(like))[0].to(like.device)
    return torch.zeros_like(like)


def remember(context: Context, momentum: Tensor) -> None:
    """Keep `momentum` for the node's next round."""
    stored = context.state.get(wire.MOMENTUM)
    if not isinstance(stored, wire.TensorRecord):
        context.state[wire.MOMENTUM] = wire.write(wire.vector_layout(momentum), (momentum,))
    elif stored.parts[0] is not momentum:
        stored.parts[0].copy_(momentum)
