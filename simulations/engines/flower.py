"""The `flower` engine: the clients on the SuperNodes of Flower's own simulation runtime.

A federation of any size runs the same experiment. Where there are fewer SuperNodes than clients,
each hosts several, and their messages travel as one.
"""

import contextlib
import json
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import torch
from flwr.app import ConfigRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from simulations.config import Experiment
from simulations.engines.base import Engine
from simulations.engines.local import ClientGrid
from simulations.engines.processes import no_processes_left
from simulations.engines.ray_cluster import ray_session
from simulations.engines.signals import signals_held
from simulations.experiment.plan import Plan
from strategies.exchange import ExchangeGrid, GuardedGrid, guard

_ORDERS, _ERRORS = "orders", "errors"
_ACTOR = "ray::ClientAppActor"


class FlowerEngine(Engine):
    """`grid` is that of a Flower runtime that is already up. Without one, it starts its own."""

    def __init__(self, plan: Plan, grid: Grid | None = None) -> None:
        super().__init__(plan)
        self._grid = grid

    @contextlib.contextmanager
    def start(self) -> Iterator[ExchangeGrid]:
        own = contextlib.nullcontext(self._grid) if self._grid else flower_simulation(self.plan)
        with own as grid:
            yield HostedGrid(grid, self.plan)


class HostedGrid(ExchangeGrid):
    """Presents an experiment's clients, by their numbers, over the SuperNodes of a Flower Grid."""

    def __init__(self, grid: Grid, plan: Plan) -> None:
        super().__init__()
        self._grid, self._clients = guard(grid), plan.roster.clients
        self._plan = json.dumps([plan.experiment.values(), plan.constants])
        self._hosts: list[int] = []
        while (hosts := sorted(grid.get_node_ids())) != self._hosts or not hosts:
            self._hosts = hosts
            time.sleep(0.3)

    def get_node_ids(self) -> range:
        return range(self._clients)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        batches = defaultdict(list)
        for message in messages:
            batches[self._hosts[message.metadata.dst_node_id % len(self._hosts)]].append(message)
        bundles = [Message(self._bundle(batch), host, "query") for host, batch in batches.items()]
        return [
            _unbundle(reply, message)
            for reply in self._grid.send_and_receive(bundles, timeout=timeout)
            for message in batches[reply.metadata.src_node_id]
        ]

    def _bundle(self, batch: list[Message]) -> RecordDict:
        bundle, names, orders = RecordDict(), dict[int, str](), []
        for message in batch:
            if id(message.content) not in names:
                names[id(message.content)] = f"content{len(names)}"
                _put(bundle, names[id(message.content)], message.content)
            metadata = message.metadata
            orders.append((metadata.dst_node_id, metadata.message_type, names[id(message.content)]))
        bundle[_ORDERS] = ConfigRecord({"plan": self._plan, "messages": json.dumps(orders)})
        return bundle


def _unbundle(reply: Message, request: Message) -> Message:
    client = str(request.metadata.dst_node_id)
    if reply.has_error():
        return Message(reply.error, reply_to=request)
    if reason := reply.content.config_records[_ERRORS].get(client):
        return Message(Error(0, str(reason)), reply_to=request)
    return Message(_take(reply.content, client), reply_to=request)


def _put(bundle: RecordDict, name: str, content: RecordDict) -> None:
    for key, record in content.items():
        bundle[f"{name}/{key}"] = record


def _take(bundle: RecordDict, name: str) -> RecordDict:
    prefix = f"{name}/"
    return RecordDict(
        {k.removeprefix(prefix): v for k, v in bundle.items() if k.startswith(prefix)}
    )


@lru_cache(maxsize=1)
def _plan_of(text: str) -> Plan:
    torch.set_num_threads(1)
    values, constants = json.loads(text)
    if values["device"] != "cpu":  # Flower decides whether this node has a GPU
        values["device"] = "auto"
    plan = Plan.of(Experiment.of(values))
    plan.adopt_constants(constants, "the server's")
    return plan


def host_clients(message: Message, context: Context) -> Message:
    """Deliver a bundle's messages to their clients, each with its own part of the node's state."""
    orders: Any = message.content[_ORDERS]
    messages = json.loads(orders["messages"])
    grid = ClientGrid(_plan_of(orders["plan"]), [client for client, _, _ in messages], {})
    bundle, errors = RecordDict(), ConfigRecord()
    for client, kind, name in messages:
        grid.contexts[client].state = _take(context.state, str(client))
        (reply,) = grid.send_and_receive([Message(_take(message.content, name), client, kind)])
        state = grid.contexts[client].state
        for key in _take(context.state, str(client)).keys() - state.keys():
            del context.state[f"{client}/{key}"]
        _put(context.state, str(client), state)
        if reply.has_error():
            errors[str(client)] = str(reply.error.reason)
        else:
            _put(bundle, str(client), reply.content)
    bundle[_ERRORS] = errors
    return Message(bundle, reply_to=message)


def make_host_app() -> ClientApp:
    app = ClientApp()
    app.query()(host_clients)
    return app


@contextlib.contextmanager
def flower_simulation(plan: Plan) -> Iterator[Grid]:
    """Start Flower's simulation runtime in this process, and lend out its ServerApp's Grid.

    The runtime gets a thread of its own, and the caller keeps the main one. Flower waits without
    a time limit, and Python misses a Ctrl-C there if the system hands it to another thread.
    """
    from flwr.simulation import run_simulation

    server, grids = ServerApp(), list[Grid]()
    done, ended = threading.Event(), threading.Event()

    @server.main()
    def lend(grid: Grid, context: Context) -> None:
        grids.append(grid)
        done.wait()

    workers = min(plan.experiment.workers or torch.get_num_threads(), plan.roster.clients)
    share = 0.99 / workers if plan.device.type == "cuda" else 0.0
    backend: Any = {"client_resources": {"num_cpus": 1, "num_gpus": share}}
    logger = logging.getLogger("flwr")
    with contextlib.ExitStack() as last, contextlib.ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        stack.enter_context(ray_session(cpus=workers))
        thread = stack.enter_context(ThreadPoolExecutor(1))
        # The runtime waits for its actors' calls, so they end first.
        stack.enter_context(no_processes_left(titled=_ACTOR))
        stack.callback(done.set)
        # A runtime that outlived Ray would start it again, to end its actors.
        stack.callback(last.enter_context, signals_held())
        runtime = thread.submit(
            run_simulation, server, make_host_app(), workers, backend_config=backend
        )
        runtime.add_done_callback(lambda _: ended.set())
        while not grids:
            if ended.wait(0.01):
                runtime.result()
        try:
            yield GuardedGrid(grids[0], ended)
        except InterruptedError:
            runtime.result()
            raise
