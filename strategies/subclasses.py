"""Letting a subclass of a robust strategy build its own requests, as one of FedAvg may."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType
from flwr.serverapp import Grid

from fl_robust import InputError, wire
from strategies.protocol import Requests


def recorded(configure: Callable[..., Iterable[Message]], kind: str) -> Callable[..., Any]:
    """Wrap a subclass's own `configure_train` or `configure_evaluate`, to learn what it asks."""

    @wraps(configure)
    def recording(
        self: Any,
        server_round: int,
        arrays: ArrayRecord,
        config: ConfigRecord,
        grid: Grid,
    ) -> list[Message]:
        before = self._model
        messages = list(configure(self, server_round, arrays, config, grid))
        self._requests[kind] = Requests.of(messages)
        if len(self._requests[kind].nodes) < len(messages):
            raise InputError(f"configure_{kind} asks a node twice. Each node has one vote.")
        if kind == MessageType.TRAIN:
            if self._model is before:
                self._take(arrays)
            for message in messages if (settings := self._train_config(server_round)) else ():
                wire.fill_config(message.content, self.configrecord_key, settings)
        return messages

    return recording
