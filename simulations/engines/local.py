"""The `local` engine: clients in this process, their tensors uncopied and on their device."""

import copy
import traceback
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import torch
from flwr.app import ArrayRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from torch import Tensor

from clients import ByzantineClient, HonestClient, make_client_app
from clients.request import Task
from fl_robust import wire
from fl_robust.layout import Parts
from simulations.engines.private import allow_messages
from strategies.exchange import ExchangeGrid
from strategies.screen import Answers


class Direct(Protocol):
    """A `DirectGrid`, or a Grid that stands before one."""

    def ask(self, task: Task, nodes: list[int]) -> Answers:
        """Have `nodes` train, and return what their replies would have held."""


class LocalGrid(ExchangeGrid):
    """Runs any `ClientApp` for the given nodes. A node's id is its `partition-id` too.

    Args:
        nodes: Their ids, or how many there are.
        threads: With any, clients run side by side, each on one core, so that what they compute
            does not depend on how many cores there are. With none they run in the caller's thread.
        memory: Vectors in which nodes keep their momentum.
    """

    can_grow = False

    def __init__(
        self,
        app: ClientApp,
        nodes: int | Iterable[int],
        *,
        threads: int = 0,
        memory: Mapping[int, Tensor] | None = None,
    ) -> None:
        super().__init__()
        allow_messages()
        ids = list(range(nodes) if isinstance(nodes, int) else nodes)
        self._app = app
        self.contexts = {
            node: Context(
                0, node, {"partition-id": node, "num-partitions": len(ids)}, RecordDict(), {}
            )
            for node in ids
        }
        for node, vector in (memory or {}).items():
            record = wire.TensorRecord(wire.vector_layout(vector), (vector,))
            self.contexts[node].state[wire.MEMORY] = record
        self._pool = ThreadPoolExecutor(threads, initializer=_use_one_core) if threads else None
        self._map: Callable[..., Iterable[Any]] = self._pool.map if self._pool else map

    def get_node_ids(self) -> list[int]:
        return list(self.contexts)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return list(self._map(self._deliver, messages))

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def _deliver(self, message: Message) -> Message:
        try:
            reply = self._app(_own_copy(message), self.contexts[message.metadata.dst_node_id])
            if not isinstance(reply, Message):
                raise TypeError(f"The app returned {type(reply).__name__}, not a Message")
            return _own_copy(reply)
        except Exception as error:
            return Message(Error(0, _reason(error)), reply_to=message)


class DirectGrid(LocalGrid):
    """A simulation's own clients, which can also be asked to train without any message.

    Args:
        client_at: Returns a node's client.
        momenta: A row for each node that trains.
    """

    def __init__(
        self,
        client_at: Callable[[int], HonestClient | ByzantineClient],
        nodes: int,
        momenta: Tensor,
        *,
        threads: int = 0,
    ) -> None:
        self._client_at, self._momenta = client_at, dict(enumerate(momenta))
        app = make_client_app(lambda context: client_at(context.node_id))
        super().__init__(app, nodes, threads=threads, memory=self._momenta)

    def ask(self, task: Task, nodes: list[int]) -> Answers:
        def answer(node: int) -> Parts | str:
            try:
                return self._client_at(node).answer(task, self._momenta[node])
            except Exception as error:
                return _reason(error)

        return dict(zip(nodes, self._map(answer, nodes), strict=True))


def _own_copy(message: Message) -> Message:
    """Copy all of a message that can be changed, as a network would. Bytes and tensors cannot."""
    if message.has_error():
        return message
    content = RecordDict()
    for name, record in message.content.items():
        if isinstance(record, wire.TensorRecord):
            content[name] = record
        else:
            own: Any = ArrayRecord() if isinstance(record, ArrayRecord) else type(record)()
            own.update((key, copy.copy(value)) for key, value in record.items())
            content[name] = own
    message = copy.copy(message)
    message.content = content
    return message


def _reason(error: Exception) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({place.filename}, line {place.lineno})"


def _use_one_core() -> None:
    torch.get_num_threads()  # a thread's first call overwrites its setting with the process's
    torch.set_num_threads(1)
