"""The `ray` engine: each actor keeps a fixed group of clients, and is called once a round."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import ray
import torch
from flwr.app import Message, RecordDict
from ray.exceptions import (
    GetTimeoutError,
    ObjectLostError,
    OutOfMemoryError,
    RayActorError,
    RayError,
)
from torch import Tensor

from clients.batches import pack_inputs, unpack_inputs
from fl_robust import InputError, wire
from simulations.engines.base import Engine
from simulations.engines.local import ClientGrid
from simulations.engines.placement import Placement
from simulations.engines.private import allow_messages
from simulations.engines.ray_cluster import place, ray_session, require_any, reserved
from simulations.engines.threads import is_light, torch_threads
from simulations.experiment import building, memory
from simulations.experiment.constants import Constants
from simulations.experiment.plan import Plan
from simulations.storage.fingerprints import check_copies, file_digests
from strategies.exchange import ExchangeGrid
from strategies.protocol import Replies, Requests

_ATTEMPTS = 4
_POLL_SECONDS = 1.0

States = dict[int, RecordDict]
"""Clients' `Context.state`, by their numbers."""


class RayEngine(Engine):
    @contextlib.contextmanager
    def start(self) -> Iterator[ExchangeGrid]:
        plan, experiment = self.plan, self.experiment
        allow_messages()
        self.momenta = plan.zero_momenta(plan.roster.clients)
        threads = 1 if is_light(plan) else torch.get_num_threads()
        with torch_threads(threads), ray_session(experiment.ray_address):
            placement = place(
                jobs=plan.trainers,
                workers=experiment.workers,
                device=experiment.device,
                actor_bytes=8 * memory.model_bytes(plan) + 2 * memory.constant_bytes(plan),
            )
            with contextlib.closing(RayGrid(plan, self.momenta, placement)) as self.grid:
                yield self.grid


@dataclass
class _Shipment:
    """What each actor needs. Actors on one machine share the memory of a numpy array."""

    plan: Plan
    x_train: dict[str, tuple[Any, torch.dtype]]
    code: dict[str, str]
    constants: Constants

    @classmethod
    def of(cls, plan: Plan) -> "_Shipment":
        data, arrays = plan.data, {}
        no_rows = replace(data, x_train=torch.empty(0), x_test=data.x_test[:0].clone())
        bare = replace(plan, data=no_rows, server_rows=None)  # with nothing built yet
        for name, x in pack_inputs(data.x_train).items():  # numpy has no bfloat16
            arrays[name] = (
                (x.view(torch.int16) if x.dtype == torch.bfloat16 else x).numpy(),
                x.dtype,
            )
        return cls(bare, arrays, file_digests(plan.experiment), plan.constants)

    def open(self, device: str) -> Plan:
        plan = self.plan
        check_copies(plan.experiment, self.code)  # this loads the plug-ins too
        tensors = {k: wire.shared_tensor(x).view(dtype) for k, (x, dtype) in self.x_train.items()}
        plan.data = replace(plan.data, x_train=unpack_inputs(tensors))
        plan.device = building.choose_device(device)
        plan.adopt_constants(self.constants, "the one that the command built")
        return plan


class RayGrid(ExchangeGrid):
    """Spreads the clients that train evenly over actors, and replaces an actor that dies.

    `momenta` holds each client's as of its latest reply. Mostly that is the reply itself, so the
    copy from which a new actor starts costs nothing more.
    """

    def __init__(self, plan: Plan, momenta: Tensor, placement: Placement) -> None:
        super().__init__()
        self._momenta, self._trainers = momenta, plan.trainers
        self._shipment = ray.put(_Shipment.of(plan))
        self._states: States = defaultdict(RecordDict)  # what mods keep, beside the momentum
        with contextlib.ExitStack() as stack:
            self._slots = stack.enter_context(reserved(placement))
            count, nodes = len(self._slots), range(len(momenta))
            self._actor_of = [min(node * count // self._trainers, count - 1) for node in nodes]
            self.actors = [self._start(i, {}) for i in range(count)]
            for i, call in enumerate([actor.describe.remote() for actor in self.actors]):
                with contextlib.suppress(RayError):  # the first round replaces it
                    self._wait(i, call)
            self._reservation = stack.pop_all()

    def get_node_ids(self) -> range:
        return range(len(self._momenta))

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Replies:
        requests, groups = Requests.of(messages), defaultdict(list)
        for node in requests.nodes:
            groups[self._actor_of[node]].append(node)
        batches = {i: requests.only(nodes) for i, nodes in groups.items()}
        calls = {i: self.actors[i].exchange.remote(batch) for i, batch in batches.items()}
        replies = Replies(requests, {})
        for i, call in calls.items():
            replies.answers |= self._keep(*self._get(i, call, batches[i]))
        return replies

    def close(self) -> None:
        with self._reservation:
            for actor in self.actors:
                ray.kill(actor)

    def _nodes_of(self, i: int) -> list[int]:
        return [node for node in range(self._trainers) if self._actor_of[node] == i]

    def _start(self, i: int, states: States) -> Any:
        slot = self._slots[i]
        remote: Any = ray.remote(**slot.options())(ClientGroup)
        return remote.remote(self._shipment, self._nodes_of(i), slot.placement, states)

    def _wait(self, i: int, call: Any) -> Any:
        """Wait for an actor's answer, however long it takes, while the actor has a machine."""
        while True:
            with contextlib.suppress(GetTimeoutError):
                return ray.get(call, timeout=_POLL_SECONDS)
            require_any([self._slots[i]])

    def _get(self, i: int, call: Any, batch: Requests) -> tuple[dict[int, Any], States]:
        for _ in range(_ATTEMPTS):
            try:
                return self._wait(i, call)
            except (RayActorError, ObjectLostError, OutOfMemoryError) as error:
                cause = str(error).strip().splitlines()[-1]
                states = {node: RecordDict({**self._states[node]}) for node in self._nodes_of(i)}
                for node, state in states.items():
                    state[wire.MOMENTUM] = wire.vector_record(self._momenta[node])
                ray.kill(self.actors[i])
                self.actors[i] = self._start(i, states)
                call = self.actors[i].exchange.remote(batch)
        raise InputError(
            f"A Ray actor died {_ATTEMPTS} times in one round: {cause}\n"
            "Each machine needs fl-robust, your Python files at the same paths, and "
            "memory enough: try fewer workers."
        )

    def _keep(self, answers: dict[int, Any], states: States) -> dict[int, Any]:
        """Keep the clients' new states, and point the answers that are momenta to their rows."""
        for node, answer in answers.items():
            momentum: Any = None
            if node in states:
                self._states[node], momentum = states[node], states[node].pop(wire.MOMENTUM, None)
            if momentum is not None:
                self._momenta[node].copy_(momentum.parts[0])
            if isinstance(answer, wire.TensorRecord):
                vector, *buffers = answer.parts
                if momentum is None:
                    vector = self._momenta[node].copy_(vector)
                answers[node] = tuple(part.to(self._momenta.device) for part in (vector, *buffers))
        return answers


class ClientGroup:
    """An actor's clients, with their data and momentum on its device."""

    def __init__(
        self, shipment: _Shipment, nodes: list[int], placement: Placement, states: States
    ) -> None:
        torch.set_num_threads(1)
        self._plan = plan = shipment.open(placement.device)
        self._momenta = dict(zip(nodes, plan.zero_momenta(len(nodes)), strict=True))
        threads = int(placement.cpus) if placement.cpus > 1 and plan.device.type == "cpu" else 0
        self._grid = ClientGrid(plan, nodes, self._momenta, threads)
        for node, state in states.items():
            momentum: Any = state.pop(wire.MOMENTUM)
            self._momenta[node].copy_(momentum.parts[0])
            self._grid.contexts[node].state.update(state)

    def exchange(self, requests: Requests) -> tuple[dict[int, Any], States]:
        """Return the answers, and each client's state where its answer does not hold it all."""
        answers: dict[int, Any] = self._grid.send_and_receive(requests).answers
        states = {}
        for node, answer in answers.items():
            state = dict(self._grid.contexts[node].state)
            sent = isinstance(answer, tuple) and answer[0] is self._momenta[node]
            if sent or not self._plan.experiment.momentum:
                del state[wire.MOMENTUM]
            if state or self._plan.mods:
                states[node] = RecordDict(state)
            if isinstance(answer, tuple):  # Ray carries such a record through shared memory
                answers[node] = wire.TensorRecord(self._plan.layout, answer)
        return answers, states

    def describe(self) -> dict[str, Any]:
        """Say where this actor runs."""
        context = ray.get_runtime_context()
        return {
            "node": context.get_node_id(),
            "resources": context.get_assigned_resources(),
            "gpus": ray.get_gpu_ids(),
            "device": str(self._plan.device),
            "threads": torch.get_num_threads(),
        }
