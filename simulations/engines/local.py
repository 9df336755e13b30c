"""The `local` engine: clients in this process, their tensors uncopied and on their device."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from flwr.app import ArrayRecord, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from torch import Tensor

from clients.request import Request
from fl_robust import wire
from fl_robust.errors import describe_error
from simulations.engines.base import Engine
from simulations.engines.private import allow_messages
from simulations.engines.threads import is_light, set_own_threads, torch_threads
from simulations.experiment.client_app import client_app, node_context
from simulations.experiment.plan import Plan
from strategies.exchange import ExchangeGrid
from strategies.protocol import Answer, Replies, Requests


class LocalGrid(ExchangeGrid):
    """Runs any `ClientApp` for the given nodes. A node's id is its `partition-id` too.

    Args:
        nodes: Their ids, or how many there are.
        run_config: What the app finds as `context.run_config`.
        threads: With any, clients run side by side, each on one core, so that what they compute
            does not depend on how many cores there are. With none they run in the caller's thread.
    """

    can_grow = False

    def __init__(
        self,
        app: ClientApp,
        nodes: int | Iterable[int],
        *,
        run_config: Mapping[str, Any] | None = None,
        threads: int = 0,
    ) -> None:
        super().__init__()
        allow_messages()
        ids = list(range(nodes) if isinstance(nodes, int) else nodes)
        self._app = app
        self.contexts = {node: node_context(node, len(ids), run_config) for node in ids}
        one_core = partial(set_own_threads, 1)
        self._pool = ThreadPoolExecutor(threads, initializer=one_core) if threads else None
        self._map: Callable[..., Iterable[Any]] = self._pool.map if self._pool else map

    def get_node_ids(self) -> list[int]:
        return list(self.contexts)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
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
            return Message(Error(0, describe_error(error)), reply_to=message)


class ClientGrid(LocalGrid):
    """Some of an experiment's own clients. Sent the model as tensors, they answer with tensors.

    Args:
        momenta: The vectors in which the clients keep their momentum, and change it in place.
    """

    def __init__(
        self, plan: Plan, nodes: Iterable[int], momenta: Mapping[int, Tensor], threads: int = 0
    ) -> None:
        # Mods get the global generators seeded, so only one client can run at a time.
        threads = min(threads, 1) if plan.experiment.mods else threads
        super().__init__(client_app(plan, plan.client_at), nodes, threads=threads)
        self._plan, self._momenta = plan, momenta
        for node, context in self.contexts.items():
            context.node_config["num-partitions"] = plan.roster.clients
            if node in momenta:
                context.state[wire.MOMENTUM] = wire.vector_record(momenta[node])
                if node >= plan.roster.honest:  # in this thread, as poisoning draws at random
                    plan.client_at(node)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Replies:
        requests = Requests.of(messages)
        if not requests.holds_tensors:
            return Replies.of(requests, super().send_and_receive(requests))
        task = Request(requests.content, self._plan.device)

        def answer(node: int) -> Answer:
            try:
                return self._plan.client_at(node).answer(task, self._momenta[node])
            except Exception as error:
                return Error(0, describe_error(error))

        answers = self._map(answer, requests.nodes)
        return Replies(requests, dict(zip(requests.nodes, answers, strict=True)))


class LocalEngine(Engine):
    @contextlib.contextmanager
    def start(self) -> Iterator[ExchangeGrid]:
        plan, cores, light = self.plan, torch.get_num_threads(), is_light(self.plan)
        self.momenta = plan.zero_momenta(plan.roster.clients)
        serial = light or cores == 1 or plan.device.type == "cuda"
        grid = ClientGrid(
            plan,
            range(plan.roster.clients),
            dict(enumerate(self.momenta[: plan.trainers])),
            threads=0 if serial else plan.experiment.workers or cores,
        )
        with torch_threads(1 if light else cores), contextlib.closing(grid):
            yield grid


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
