"""What the robust strategies share: sample, screen, aggregate, and step."""

import secrets
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from logging import INFO, WARNING, getLogger
from typing import Any, ClassVar, Literal, TypedDict

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result
from torch import Tensor

from fl_robust import Aggregator, InputError, make_aggregator, wire
from fl_robust.layout import Parts
from fl_robust.seeding import stream
from strategies.exchange import guard
from strategies.incidents import Incident, Kind
from strategies.metrics import Callback, aggregate_metrics
from strategies.screen import Answers, Screen, Updates, answered, attribute

DEFAULT_AGGREGATOR = "arc+nnm+trimmed_mean"

log = getLogger("flwr").log


class Options(TypedDict, total=False):
    """Every robust strategy's keyword arguments. From `fraction_train` on they are FedAvg's."""

    aggregator: str | Aggregator
    seed: int | None
    buffers: Collection[str] | None
    device: str | torch.device | None
    fraction_train: float
    fraction_evaluate: float
    min_train_nodes: int
    min_evaluate_nodes: int
    min_available_nodes: int
    weighted_by_key: str
    arrayrecord_key: str
    configrecord_key: str
    train_metrics_aggr_fn: Callback | None
    evaluate_metrics_aggr_fn: Callback | None


@dataclass
class RoundResult:
    """One training round, as the server saw it. The next round reuses the memory of `updates`."""

    outcome: Literal["stepped", "too few replies", "overflow"]
    nodes: list[int]
    updates: Tensor
    aggregate: Tensor | None = None
    weights: np.ndarray | None = None
    padded: int = 0


class RobustStrategy(FedAvg):
    """A Flower strategy that up to `f` nodes a round can neither stop nor steer.

    Args:
        f: The most Byzantine nodes that one round's sample may hold.
        aggregator: A spec such as `"nnm+median"`, or an `Aggregator` built with the same `f`.
        seed: For sampling and bucketing. By default it is random, so that no node can know it.
        buffers: The arrays that are no parameters. They get the coordinate median and stay out
            of distances. By default: those with BatchNorm's names. Integer arrays always are.
        device: Where to aggregate. By default: where the model's arrays are.

    Attributes:
        incidents: The latest 10,000 missing, refused or partly ignored replies.
        last: The latest training round, with the weight that each node had in it.
    """

    relative: ClassVar[bool]
    """Whether replies are models, whose updates are their differences from the global one."""

    def __init__(
        self,
        *,
        f: int,
        aggregator: str | Aggregator = DEFAULT_AGGREGATOR,
        seed: int | None = None,
        buffers: Collection[str] | None = None,
        device: str | torch.device | None = None,
        **fedavg: Any,
    ) -> None:
        super().__init__(**fedavg)
        if not (0 <= self.fraction_train <= 1 and 0 <= self.fraction_evaluate <= 1):
            raise InputError("fraction_train and fraction_evaluate must be between 0 and 1.")
        self.seed = secrets.randbits(63) if seed is None else seed
        if isinstance(aggregator, str):
            aggregator = make_aggregator(aggregator, f=f, seed=self.seed)
        if aggregator.f != f:
            raise InputError(f"f is {f}, but the aggregator was built for f = {aggregator.f}.")
        self.f, self.aggregator, self.device = f, aggregator, device
        self.buffers = (buffers,) if isinstance(buffers, str) else buffers
        self.incidents: deque[Incident] = deque(maxlen=10_000)
        self.last: RoundResult | None = None
        self.record_weights = True
        self.quiet = False
        self._callbacks = {k: fedavg.get(f"{k}_metrics_aggr_fn") for k in ("train", "evaluate")}
        self._requests: dict[str, dict[int, Message]] = {"train": {}, "evaluate": {}}
        self._screen: Screen | None = None
        self._arrays = ArrayRecord()
        self._model: Parts = ()

    @abstractmethod
    def _step(self, server_round: int, parameters: Tensor, update: Tensor) -> Tensor:
        """Return new parameters, given the aggregated update."""

    def start(self, grid: Grid, *args: Any, **kwargs: Any) -> Result:
        """Run the rounds, with FedAvg's arguments, over a Grid that no node can stall."""
        return super().start(guard(grid), *args, **kwargs)

    def summary(self) -> None:
        log(INFO, "\t├──> Defence: %s, f = %d", self.aggregator.spec, self.f)
        super().summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        if not self.fraction_train:
            return []
        nodes, settings = self.open_round(server_round, arrays, grid)
        config = ConfigRecord({**config, **settings})
        return self._ask(nodes, MessageType.TRAIN, server_round, arrays, config)

    def open_round(
        self, server_round: int, arrays: ArrayRecord, grid: Grid
    ) -> tuple[list[int], dict[str, Any]]:
        """Begin a round from the model `arrays`. Return the nodes to ask, and what to tell them."""
        layout = wire.layout_of(arrays, self.buffers)
        if self._screen is None or self._screen.layout != layout:
            self._screen = Screen(layout)
        self._arrays, self._model = arrays, wire.read(arrays, layout)
        if self.device is not None:
            self._model = tuple(part.to(self.device) for part in self._model)
        least = max(self.min_train_nodes, self.aggregator.min_n)
        nodes = self._sample(grid, self.fraction_train, least, MessageType.TRAIN, server_round)
        self.aggregator.check(len(nodes))
        settings = dict(self._train_config(server_round))
        if not self.relative:
            settings[wire.BUFFERS] = list(layout.buffers)
        return nodes, settings

    def close_round(self, server_round: int, nodes: list[int], answers: Answers) -> ArrayRecord:
        """Return the next model, as `aggregate_train` does, from nodes that needed no message."""
        assert self._screen is not None
        report = partial(self._report, server_round)
        rows = answered(nodes, answers, report)
        updates = self._screen.of_parts(rows, self._model, report, relative=self.relative)
        return self._next_arrays(server_round, updates)

    def _train_config(self, server_round: int) -> dict[str, Any]:
        return {}

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        if not self.fraction_evaluate:
            return []
        least = max(self.min_evaluate_nodes, min(2 * self.f + 1, self.aggregator.min_n))
        kind = MessageType.EVALUATE
        nodes = self._sample(grid, self.fraction_evaluate, least, kind, server_round)
        return self._ask(nodes, kind, server_round, arrays, ConfigRecord(dict(config)))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if not self.fraction_train:
            return None, None
        if self._screen is None:
            raise InputError("Call configure_train first: replies are checked against its model.")
        report = partial(self._report, server_round)
        contents = attribute(self._requests["train"], replies, report)
        updates = self._screen(contents, self._model, report, relative=self.relative)
        arrays = self._next_arrays(server_round, updates)
        return arrays, self._metrics("train", server_round, {n: contents[n] for n in updates.nodes})

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        report = partial(self._report, server_round)
        contents = attribute(self._requests["evaluate"], replies, report)
        return self._metrics("evaluate", server_round, contents)

    def state_dict(self) -> dict[str, Tensor]:
        """Return what the strategy carries from round to round, apart from the model."""
        return {f"rule.{key}": value for key, value in self.aggregator.state_dict().items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.aggregator.load_state_dict(
            {k.removeprefix("rule."): v for k, v in state.items() if k.startswith("rule.")}
        )

    def _next_arrays(self, server_round: int, updates: Updates) -> ArrayRecord:
        assert self._screen is not None
        self.last = RoundResult("too few replies", updates.nodes, updates.matrices[0])
        model = self._advance(server_round, updates, self.last)
        if model is None:
            self._warn("Round %d leaves the model as it was: %s", server_round, self.last.outcome)
            return self._arrays
        return wire.write(self._screen.layout, model, like=self._arrays)

    def _advance(self, server_round: int, updates: Updates, result: RoundResult) -> Parts | None:
        """Return the next model, if there is one, and fill in `result`."""
        assert self._screen is not None
        short = max(0, self.aggregator.min_n - len(updates.nodes))
        if short > self.f or not updates.nodes:
            return None
        if short:
            updates = updates.padded(short, self._model)
        aggregate = self.aggregator.aggregate(
            updates.matrices[0], round=server_round, ids=updates.nodes, weights=self.record_weights
        )
        result.aggregate, result.padded = aggregate.value, short
        if aggregate.weights is not None:
            result.weights = aggregate.weights[: len(result.nodes)]
        parameters = self._step(server_round, self._model[0], aggregate.value)
        if not self._screen.layout.can_hold(parameters):
            result.outcome = "overflow"
            return None
        result.outcome = "stepped"
        model = (parameters, *updates.median_buffers())
        for slot in self._screen.layout.variances:  # even honest noise can make one negative
            variance = slot.view(model)
            variance.copy_(variance.where(variance >= 0, slot.view(self._model)))
        return model

    def _sample(
        self, grid: Grid, fraction: float, least: int, kind: str, server_round: int
    ) -> list[int]:
        needed = max(least, self.min_available_nodes)
        while len(nodes := sorted(grid.get_node_ids())) < needed:
            if not getattr(grid, "can_grow", True):
                raise InputError(
                    f"A round needs {needed} nodes, with f = {self.f}, but there are {len(nodes)}."
                )
            log(INFO, "Waiting for nodes: %d of %d (f = %d)", len(nodes), needed, self.f)
            time.sleep(1)
        size = max(int(len(nodes) * fraction), least)
        if size == len(nodes):
            return nodes
        chosen = stream(self.seed, kind, server_round).choice(len(nodes), size, replace=False)
        return [nodes[i] for i in sorted(chosen)]

    def _ask(
        self, nodes: list[int], kind: str, round_: int, arrays: ArrayRecord, config: ConfigRecord
    ) -> list[Message]:
        config[wire.ROUND] = round_
        content = RecordDict({self.arrayrecord_key: arrays, self.configrecord_key: config})
        self._requests[kind] = {node: Message(content, node, kind) for node in nodes}
        return list(self._requests[kind].values())

    def _metrics(
        self, kind: str, server_round: int, contents: Mapping[int, RecordDict]
    ) -> MetricRecord | None:
        return aggregate_metrics(
            contents,
            f=self.f,
            size_key=self.weighted_by_key,
            callback=self._callbacks[kind],
            report=partial(self._report, server_round),
        )

    def _report(self, server_round: int, node: int, kind: Kind, reason: str) -> None:
        self.incidents.append(Incident(server_round, node, kind, reason))
        self._warn("Round %d, node %d: %s", server_round, node, reason)

    def _warn(self, text: str, *values: object) -> None:
        if not self.quiet:
            log(WARNING, text, *values)
