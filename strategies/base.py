"""What the robust strategies share: sample, screen, aggregate, and step."""

import copy
import secrets
from abc import abstractmethod
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from logging import INFO, WARNING, getLogger
from typing import Any, ClassVar, TypedDict

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result
from torch import Tensor

from fl_robust import Aggregator, InputError, make_aggregator, wire
from fl_robust.layout import Parts, Slot, all_finite
from fl_robust.seeding import stream
from strategies.attendance import DEFAULT_TIMEOUT, Attendance
from strategies.callbacks import Callback
from strategies.exchange import guard
from strategies.incidents import Incident, Kind
from strategies.metrics import aggregate_metrics
from strategies.model import GlobalModel
from strategies.outcomes import Outcomes, RoundResult
from strategies.protocol import Requests
from strategies.reference import Reference, TrainFunction
from strategies.screen import Contents, Screen, Updates, arrays_in, received, records_in
from strategies.subclasses import recorded

DEFAULT_AGGREGATOR = "arc+nnm+trimmed_mean"

log = getLogger("flwr").log


class Options(TypedDict, total=False):
    """Every robust strategy's keyword arguments. From `fraction_train` on they are FedAvg's."""

    aggregator: str | Aggregator
    seed: int | None
    buffers: Collection[str] | None
    constants: Collection[str]
    reference: TrainFunction | None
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


class RobustStrategy(FedAvg):
    """A Flower strategy that up to `f` nodes a round can neither stop nor take over.

    Args:
        f: The most Byzantine nodes that one round's sample may hold.
        aggregator: A spec such as `"nnm+median"`, or an `Aggregator` built with the same `f`,
            of which the strategy takes its own copy.
        seed: For sampling and bucketing. By default it is random, so that no node can know it.
        buffers: The arrays that are no parameters. They get the coordinate median and stay out
            of distances. By default: those with BatchNorm's names. Integer arrays always are,
            and so are arrays that the server's model holds with infinities or NaN.
        constants: The arrays that never change, such as frozen weights and masks. They are not
            aggregated, and a node need not return them.
        reference: For a rule that needs a trusted update. Given the model, it returns what an
            honest node would, from the server's own rows. It may also take the round's `config`.
        device: Where to aggregate. By default: where the model's arrays are.

    Attributes:
        incidents: The run's latest 10,000 missing, refused or partly ignored replies.
        last: The latest training round, with the weight that each node had in it.
    """

    last: RoundResult | None
    relative: ClassVar[bool]
    """Whether replies are models, whose updates are their differences from the global one."""

    def __init__(
        self,
        *,
        f: int,
        aggregator: str | Aggregator = DEFAULT_AGGREGATOR,
        seed: int | None = None,
        buffers: Collection[str] | None = None,
        constants: Collection[str] = (),
        reference: TrainFunction | None = None,
        device: str | torch.device | None = None,
        **fedavg: Any,
    ) -> None:
        super().__init__(**fedavg)
        if not (0 <= self.fraction_train <= 1 and 0 <= self.fraction_evaluate <= 1):
            raise InputError("fraction_train and fraction_evaluate must be between 0 and 1.")
        if isinstance(aggregator, str):
            aggregator = make_aggregator(aggregator, f=f)
        if aggregator.f != f:
            raise InputError(f"f is {f}, but the aggregator was built for f = {aggregator.f}.")
        self.f, self.aggregator, self.device = f, copy.copy(aggregator), device
        self.constants = frozenset(_names(constants))
        self.buffers = None if buffers is None else _names(buffers, but=self.constants)
        needed = "reference" in aggregator.needs
        self._reference = Reference(reference, aggregator.spec) if needed else None
        self.incidents: deque[Incident] = deque(maxlen=10_000)
        self.record_weights = True
        self.quiet = False
        self._callbacks = {k: fedavg.get(f"{k}_metrics_aggr_fn") for k in ("train", "evaluate")}
        self._given_seeds = seed, aggregator.seed
        self._first_state = RobustStrategy.state_dict(self)
        self._spent = False  # whether the state is that of a run which has ended
        self._draw_seeds()
        self._begin(DEFAULT_TIMEOUT)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for kind in (MessageType.TRAIN, MessageType.EVALUATE):
            configure = getattr(cls, f"configure_{kind}")
            if configure is not getattr(RobustStrategy, f"configure_{kind}"):
                setattr(cls, f"configure_{kind}", recorded(configure, kind))

    @abstractmethod
    def _step(self, server_round: int, parameters: Tensor, update: Tensor) -> Tensor:
        """Return new parameters, given the aggregated update."""

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = DEFAULT_TIMEOUT,
        *args: Any,
        **kwargs: Any,
    ) -> Result:
        """Run the rounds, with FedAvg's arguments, over a Grid that no node can stall.

        Each call is a new run, unless `load_state_dict` came before it. One in which no round
        could step raises `InputError`, with the cause.
        """
        if self._spent:
            self._restore(self._first_state)
        if self._outcomes.rounds:  # the nodes have seen the last run's samples
            self._draw_seeds()
        self._spent = True
        self._begin(DEFAULT_TIMEOUT if timeout is None else timeout)
        result = super().start(guard(grid), initial_arrays, num_rounds, timeout, *args, **kwargs)
        self._outcomes.check_stepped(self.f, self.aggregator.quorum)
        return result

    def summary(self) -> None:
        log(INFO, "\t├──> Defence: %s, f = %d", self.aggregator.spec, self.f)
        super().summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if not self.fraction_train:
            return []
        self._take(arrays)
        sizes = self.fraction_train, self.min_train_nodes, self.aggregator.min_n
        nodes = self._sample(grid, MessageType.TRAIN, server_round, *sizes)
        self.aggregator.check(max(len(nodes), self.aggregator.min_n))
        settings = dict(config.items(), **self._train_config(server_round))
        return self._ask(nodes, MessageType.TRAIN, server_round, arrays, settings)

    def _train_config(self, server_round: int) -> dict[str, Any]:
        return {}

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if not self.fraction_evaluate:
            return []
        sizes = self.min_evaluate_nodes, min(2 * self.f + 1, self.aggregator.min_n)
        kind = MessageType.EVALUATE
        nodes = self._sample(grid, kind, server_round, self.fraction_evaluate, *sizes)
        return self._ask(nodes, kind, server_round, arrays, dict(config))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if (model := self._model) is None and self.fraction_train:
            raise InputError("Call configure_train first: replies are checked against its model.")
        if model is None or not self._requests["train"].nodes:
            self.last = None
            return None, None
        report = partial(self._report, server_round)
        contents = received(self._requests["train"], replies, report)
        arrays = arrays_in(contents, report, self.constants)
        model.follow(arrays.values(), self.aggregator.quorum, resizable=self.relative)
        updates = self._screen(arrays, model.layout, model.parts, report, relative=self.relative)
        self.last = RoundResult("too few replies", updates.nodes, updates.matrices[0])
        parts = self._advance(server_round, model, updates, self.last)
        self._outcomes.add(server_round, self.last, self.incidents)
        if parts is None:
            self._warn("Round %d leaves the model as it was: %s", server_round, self.last.outcome)
        metrics = self._metrics("train", server_round, {n: contents[n] for n in updates.nodes})
        return model.arrays if parts is None else model.record(parts), metrics

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        report = partial(self._report, server_round)
        contents = received(self._requests["evaluate"], replies, report)
        return self._metrics("evaluate", server_round, contents)

    def trusted_update(self) -> Tensor | None:
        """Return this round's update from `reference`, if the rule needs one."""
        if self._reference is None or self._model is None:
            return None
        config = wire.config_in(self._requests["train"].content)
        return self._reference.update(self._model, config, relative=self.relative)

    def state_dict(self) -> dict[str, Tensor]:
        """Return what the strategy carries from round to round, apart from the model."""
        return {f"rule.{key}": value for key, value in self.aggregator.state_dict().items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Have the next round, or the next `start`, go on from a `state_dict`."""
        self._restore(state)
        self._spent = False

    def _restore(self, state: Mapping[str, Tensor]) -> None:
        self.aggregator.load_state_dict(
            {k.removeprefix("rule."): v for k, v in state.items() if k.startswith("rule.")}
        )

    def _begin(self, timeout: float) -> None:
        self.incidents.clear()
        self.last = None
        self._attendance = Attendance(self.f, self.aggregator.quorum, timeout)
        self._requests = dict.fromkeys(("train", "evaluate"), Requests.of([]))
        self._outcomes = Outcomes()
        self._model: GlobalModel | None = None
        self._screen = Screen()
        self._trained: tuple[Slot, ...] = ()

    def _draw_seeds(self) -> None:
        own, rules = self._given_seeds
        self.seed = secrets.randbits(63) if own is None else own
        self.aggregator.seed = self.seed if rules is None else rules

    def _take(self, arrays: ArrayRecord) -> None:
        found = self._model.buffers if self._model else ()
        self._model = GlobalModel(arrays, self.buffers, found, self.constants, self.device)

    def _advance(
        self, server_round: int, model: GlobalModel, updates: Updates, result: RoundResult
    ) -> Parts | None:
        """Return the next model, if there is one, and fill in `result`."""
        count = len(updates.nodes)
        if (aggregator := self.aggregator.for_replies(count)) is None:
            return None
        if self._trained not in ((), model.layout.parameters):
            self._restore({"rule.round": torch.tensor(0)})  # it was for other parameters
        self._trained, before = model.layout.parameters, self.state_dict()
        if aggregator is self.aggregator:
            result.guaranteed = aggregator.guaranteed(count)
        else:
            result.thin, result.padded = True, max(0, 2 * self.f + 1 - count)
            self._warn("Round %d has only %d replies: its step is cautious", server_round, count)
        if (reference := self.trusted_update()) is not None and not all_finite(reference):
            result.outcome = "overflow"
            self._warn("Round %d: the reference function returned NaN or infinity", server_round)
            return None
        result.aggregate, result.weights = aggregator.aggregate(
            result.updates,
            round=server_round,
            ids=updates.nodes,
            weights=self.record_weights,
            layout=model.layout,
            model=model.parts[0],
            reference=reference,
        )
        parameters = self._step(server_round, model.parts[0], result.aggregate)
        if not model.layout.can_hold(parameters):
            result.outcome = "overflow"
            self._restore(before)
            return None
        result.outcome = "stepped"
        parts = (parameters, *updates.median_buffers(model.parts, result.padded))
        for slot in model.layout.variances:  # even honest noise can make one negative
            variance = slot.view(parts)
            variance.copy_(variance.where(variance >= 0, slot.view(model.parts)))
        return parts

    def _sample(
        self, grid: Grid, kind: str, server_round: int, fraction: float, least: int, for_rule: int
    ) -> list[int]:
        nodes = self._attendance.nodes(grid, max(least, self.min_available_nodes), for_rule)
        size = max(int(len(nodes) * fraction), least, for_rule)
        if size >= len(nodes):
            return nodes
        chosen = stream(self.seed, kind, server_round).choice(len(nodes), size, replace=False)
        return [nodes[i] for i in sorted(chosen)]

    def _ask(
        self, nodes: list[int], kind: str, round_: int, arrays: ArrayRecord, config: dict[str, Any]
    ) -> Iterable[Message]:
        config[wire.ROUND] = round_
        records: dict[str, Any]
        if isinstance(arrays, wire.TensorRecord):  # from an experiment, which needs no messages
            settings = wire.unchecked(ConfigRecord, config)
            records = {self.arrayrecord_key: arrays, self.configrecord_key: settings}
            self._requests[kind] = Requests(kind, nodes, wire.unchecked(RecordDict, records))
            return self._requests[kind]
        records = {self.arrayrecord_key: arrays, self.configrecord_key: ConfigRecord(config)}
        self._requests[kind] = Requests(kind, nodes, RecordDict(records))
        return list(self._requests[kind])  # a subclass may edit the list, as one from FedAvg

    def _metrics(self, kind: str, server_round: int, contents: Contents) -> MetricRecord | None:
        if not (records := records_in(contents)):
            return None
        return aggregate_metrics(
            records,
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


def _names(names: Collection[str], but: Collection[str] = ()) -> tuple[str, ...]:
    listed = [names] if isinstance(names, str) else map(str, names)
    return tuple(name for name in listed if name not in but)
