"""The parts of a run that live outside the strategy and have state for a checkpoint."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from torch import Tensor

from clients.batches import Inputs
from clients.request import Request
from fl_robust import InputError, wire
from simulations.engines.base import Engine
from simulations.engines.private import from_bytes, to_bytes
from simulations.engines.threads import torch_threads
from simulations.experiment.client_app import EXPORT_STATE, RESTORE_STATE
from simulations.experiment.plan import Plan
from strategies.exchange import ExchangeGrid


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Tensor]: ...

    def load_state_dict(self, state: Mapping[str, Tensor], /) -> None: ...


class ServerClient:
    """The server as one more honest client, on its own rows: the strategy's `reference`."""

    def __init__(self, plan: Plan, x: Inputs, y: Tensor) -> None:
        self._client = plan.honest_client(plan.roster.clients, x, y)
        self._momentum = plan.zero_momenta(1)[0]

    def __call__(self, arrays: ArrayRecord, config: ConfigRecord) -> ArrayRecord:
        learner = self._client.learner
        content = RecordDict({wire.ARRAYS: arrays, wire.CONFIG: config})
        request = Request(content, learner.device, learner.buffers)
        with torch_threads(1):
            parts = self._client.answer(request, self._momentum)
        return wire.write(request.layout, parts, like=arrays)

    def state_dict(self) -> dict[str, Tensor]:
        return {"momentum": self._momentum}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._momentum.copy_(state["momentum"])


class ClientStates:
    """The clients' momenta, and what mods keep in their `Context.state`, fetched over the Grid."""

    def __init__(self, engine: Engine, grid: ExchangeGrid) -> None:
        self._engine, self._grid, self._mods = engine, grid, bool(engine.experiment.mods)
        count = engine.plan.trainers if engine.colluding else engine.roster.clients
        # A site's mods may hide what its momentum would show, so a site with mods keeps its state.
        wanted = engine.simulated if self._mods else engine.experiment.momentum
        self._nodes = range(count if wanted else 0)

    def state_dict(self) -> dict[str, Tensor]:
        layout, state = wire.vector_layout(self._engine.plan.zero_momenta(1)[0]), {}
        for reply in self._query(EXPORT_STATE, dict.fromkeys(self._nodes, RecordDict())):
            node, records = reply.metadata.src_node_id, dict[str, Any](reply.content)
            # Without one it has not trained yet. With a malformed one it forfeits its own momentum.
            if isinstance(momentum := records.pop(wire.MOMENTUM, None), ArrayRecord):
                with contextlib.suppress(wire.Malformed):
                    state[str(node)] = wire.read(momentum, layout)[0]
            if records and self._mods:
                data = bytearray(to_bytes(RecordDict(records)))
                state[f"{node}.mods"] = torch.frombuffer(data, dtype=torch.uint8)
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        contents: dict[int, RecordDict] = defaultdict(RecordDict)
        for key, tensor in state.items():
            node, _, of_mods = key.partition(".")
            if of_mods:
                contents[int(node)].update(from_bytes(tensor.numpy().tobytes()))
            else:
                kind = wire.write if self._engine.momenta is None else wire.TensorRecord
                contents[int(node)][wire.MOMENTUM] = kind(wire.vector_layout(tensor), (tensor,))
        self._query(RESTORE_STATE, contents)

    def _query(self, kind: str, contents: Mapping[int, RecordDict]) -> list[Message]:
        requests = [Message(content, node, kind) for node, content in contents.items()]
        replies = list(self._grid.send_and_receive(requests, timeout=self._engine.timeout))
        for reply in replies:
            if reply.has_error() and self._engine.simulated:
                node = reply.metadata.src_node_id
                raise InputError(f"Client {node} failed: {reply.error.reason}")
        return [reply for reply in replies if reply.has_content()]
