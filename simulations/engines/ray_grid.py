"""The `ray` engine: each actor keeps a fixed group of clients, and is called once a round."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import ray
import torch
from flwr.app import Message
from ray.exceptions import (
    GetTimeoutError,
    ObjectLostError,
    OutOfMemoryError,
    RayActorError,
    RayError,
)
from torch import Tensor

from clients import make_client_app
from fl_robust import InputError, wire
from simulations.engines.local import LocalGrid
from simulations.engines.placement import Placement
from simulations.engines.ray_cluster import require_any, reserved
from simulations.experiment import building
from simulations.experiment.plan import Plan
from simulations.storage.fingerprints import check_copies, file_digests
from strategies.exchange import ExchangeGrid

_ATTEMPTS = 4
_POLL_SECONDS = 1.0

Memories = dict[int, wire.TensorRecord]


class RayGrid(ExchangeGrid):
    """Spreads the first `active` clients evenly over actors, and replaces an actor that dies.

    `rows` holds each client's momentum as of its latest reply. Mostly that is the reply itself,
    so the copy from which a new actor starts costs nothing more.
    """

    def __init__(self, plan: Plan, rows: Tensor, active: int, placement: Placement) -> None:
        super().__init__()
        self._rows, self._active = rows, active
        data = plan.data
        bare = replace(data, x_train=torch.empty(0), x_test=data.x_test[:0].clone())
        shipped = Plan(plan.experiment, plan.roster, bare, plan.spans, plan.device)
        self._plan = ray.put((shipped, file_digests(plan.experiment), *_to_numpy(data.x_train)))
        with contextlib.ExitStack() as stack:
            self._slots = stack.enter_context(reserved(placement))
            count = len(self._slots)
            self._actor_of = [min(node * count // active, count - 1) for node in range(len(rows))]
            self.actors = [self._start(i, {}) for i in range(count)]
            for i, call in enumerate([actor.describe.remote() for actor in self.actors]):
                with contextlib.suppress(RayError):  # the first round replaces it
                    self._wait(i, call)
            self._reservation = stack.pop_all()

    def get_node_ids(self) -> range:
        return range(len(self._rows))

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        batches = defaultdict(list)
        for message in messages:
            batches[self._actor_of[message.metadata.dst_node_id]].append(message)
        calls = {i: self.actors[i].exchange.remote(batch) for i, batch in batches.items()}
        return [
            reply
            for i, call in calls.items()
            for reply in self._keep(*self._get(i, call, batches[i]))
        ]

    def close(self) -> None:
        with self._reservation:
            for actor in self.actors:
                ray.kill(actor)

    def _start(self, i: int, memories: Memories) -> Any:
        nodes = [node for node, actor in enumerate(self._actor_of) if actor == i]
        slot = self._slots[i]
        remote: Any = ray.remote(**slot.options())(ClientGroup)
        return remote.remote(self._plan, nodes, self._active, slot.placement, memories)

    def _wait(self, i: int, call: Any) -> Any:
        """Wait for an actor's answer, however long it takes, while the actor has a machine."""
        while True:
            with contextlib.suppress(GetTimeoutError):
                return ray.get(call, timeout=_POLL_SECONDS)
            require_any([self._slots[i]])

    def _get(self, i: int, call: Any, batch: list[Message]) -> tuple[list[Message], Memories]:
        for _ in range(_ATTEMPTS):
            try:
                return self._wait(i, call)
            except (RayActorError, ObjectLostError, OutOfMemoryError) as error:
                cause = str(error).strip().splitlines()[-1]
                memories = {
                    node: _as_record(self._rows[node])
                    for node in range(self._active)
                    if self._actor_of[node] == i
                }
                ray.kill(self.actors[i])
                self.actors[i] = self._start(i, memories)
                call = self.actors[i].exchange.remote(batch)
        raise InputError(
            f"A Ray actor died {_ATTEMPTS} times in one round: {cause}\n"
            "Each machine needs fl-robust, your Python files at the same paths, and "
            "memory enough: try fewer workers."
        )

    def _keep(self, replies: list[Message], memories: Memories) -> list[Message]:
        """Copy the momenta into `rows`, and point the replies that are momenta there."""
        for node, memory in memories.items():
            self._rows[node].copy_(memory.parts[0])
        for reply in replies:
            if (record := _arrays(reply)) is not None:
                node, (vector, *buffers) = reply.metadata.src_node_id, record.parts
                if node not in memories:
                    vector = self._rows[node].copy_(vector)
                moved = wire.TensorRecord(record.layout, (vector, *buffers)).to(self._rows.device)
                reply.content[wire.ARRAYS] = moved
        return replies


class ClientGroup:
    """An actor's clients, with their data and momentum on its device."""

    def __init__(
        self,
        shipped: tuple[Plan, dict[str, str], Any, torch.dtype],
        nodes: list[int],
        active: int,
        placement: Placement,
        memories: Memories,
    ) -> None:
        torch.set_num_threads(1)
        plan, code, x_train, x_dtype = shipped
        check_copies(plan.experiment, code)  # this loads the plug-ins too
        plan.data = replace(plan.data, x_train=wire.shared_tensor(x_train).view(x_dtype))
        plan.device = building.choose_device(placement.device)
        size, dtype = plan.layout.sizes[0], plan.layout.dtypes[0]
        self._device, self._has_momentum = plan.device, plan.experiment.momentum > 0
        self._memory = {
            node: torch.zeros(size, dtype=dtype, device=plan.device)
            for node in nodes
            if node < active
        }
        for node, memory in memories.items():
            self._memory[node].copy_(memory.parts[0])
        threads = int(placement.cpus) if placement.cpus > 1 and plan.device.type == "cpu" else 0
        self._grid = LocalGrid(
            make_client_app(plan.client_for), nodes, threads=threads, memory=self._memory
        )

    def exchange(self, messages: list[Message]) -> tuple[list[Message], Memories]:
        """Return the replies, and each momentum that is not its client's reply."""
        for message in messages:  # those that share a content move it once
            if (record := _arrays(message)) is not None and record.parts[0].device != self._device:
                message.content[wire.ARRAYS] = record.to(self._device)
        replies = self._grid.send_and_receive(messages)
        memories = {}
        for reply in replies:
            node, record = reply.metadata.src_node_id, _arrays(reply)
            memory = self._memory.get(node)
            sent = record is not None and record.parts[0] is memory
            if self._has_momentum and memory is not None and not sent:
                memories[node] = _as_record(memory)
        return replies, memories

    def describe(self) -> dict[str, Any]:
        """Say where this actor runs."""
        context = ray.get_runtime_context()
        return {
            "node": context.get_node_id(),
            "resources": context.get_assigned_resources(),
            "gpus": ray.get_gpu_ids(),
            "device": str(self._device),
            "threads": torch.get_num_threads(),
        }


def _arrays(message: Message) -> wire.TensorRecord | None:
    record = message.content.get(wire.ARRAYS) if message.has_content() else None
    return record if isinstance(record, wire.TensorRecord) else None


def _as_record(vector: Tensor) -> wire.TensorRecord:
    return wire.TensorRecord(wire.vector_layout(vector), (vector,))


def _to_numpy(tensor: Tensor) -> tuple[Any, torch.dtype]:
    """Actors on one machine share a numpy array's memory. numpy has no bfloat16."""
    plain = tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor
    return plain.numpy(), tensor.dtype
