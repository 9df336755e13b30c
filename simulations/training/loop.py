"""The rounds of one run, over any Grid: train, record, checkpoint, and resume."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from torch import Tensor

from clients.request import Task
from fl_robust import Attack, InputError, wire
from fl_robust.layout import Layout, Parts
from simulations.config import Experiment
from simulations.engines.local import Direct
from simulations.experiment.roster import Roster
from simulations.storage.run_folder import INCIDENTS, METRICS, WEIGHTS, Checkpoint, RunFolder
from simulations.training.evaluation import Evaluate, Scores
from simulations.training.statistics import Tally, measured_kappa
from strategies import Incident, RobustStrategy
from strategies.exchange import ExchangeGrid


@dataclass
class Progress:
    round: int
    scores: Scores | None


OnRound = Callable[[Progress], object]

_WEIGHINGS = 5
"""Clients' weights cost extra to trace, so about this many rounds of each row record them."""

_CHECKPOINT_SHARE = 0.05
"""Checkpoints come less often than asked where they would take more of the time than this."""


@dataclass
class Loop:
    """One sitting of a run.

    Attributes:
        arrays: The model, as the kind of record that the Grid can carry.
        keepers: The nodes that keep momentum, which checkpoints fetch and return.
        attack: The colluders' attack, whose state is checkpointed too.
        simulated: Whether the clients are ours, so that an error in one is a fault to stop at.
        direct: Whether the Grid is `Direct`, so that training needs no messages.
    """

    experiment: Experiment
    roster: Roster
    folder: RunFolder
    strategy: RobustStrategy
    grid: ExchangeGrid
    layout: Layout
    arrays: ArrayRecord
    evaluate: Evaluate
    keepers: Sequence[int]
    attack: Attack | None = None
    on_round: OnRound | None = None
    simulated: bool = True
    direct: bool = False
    timeout: float | None = None
    round: int = 0
    seconds: float = 0.0
    """The time that all rounds so far took, without evaluations and checkpoints."""
    window: Tally = field(default_factory=Tally)
    total: Tally = field(default_factory=Tally)

    @property
    def model(self) -> Parts:
        return tuple(part.to(self.strategy.device) for part in wire.read(self.arrays, self.layout))

    def run(self) -> dict[str, Any]:
        """Train up to the last round, and return the figures of the summary.

        A checkpoint precedes its round's row of metrics. So the last row, which is scored on
        all the data, is no part of the history from which a longer run goes on.
        """
        experiment, status = self.experiment, "completed"
        due = time.monotonic() + experiment.checkpoint_seconds
        self.folder.append(INCIDENTS, ("round", "client", "kind", "refused", "reason"), [])
        while self.round < experiment.rounds:
            if (start := time.monotonic()) >= due:
                self.checkpoint()
                pause = (time.monotonic() - start) / _CHECKPOINT_SHARE
                due = start + (
                    experiment.checkpoint_seconds and max(experiment.checkpoint_seconds, pause)
                )
            scores = None
            if self.round % experiment.eval_every == 0:
                scores = self.evaluate(self.model, final=False)
                if _blew_up(scores):
                    break
                self._record(scores)
            if self.on_round:
                self.on_round(Progress(self.round, scores))
            if not self.train_round():
                status = "diverged"
                break
        if self.round == experiment.rounds and status == "completed":
            if self.total.skipped == self.round:
                raise InputError(
                    f"No round had the {self.strategy.aggregator.quorum} usable replies that a "
                    f"step needs. See {self.folder.path / INCIDENTS}."
                )
            self.checkpoint()
        scores = self.evaluate(self.model, final=True)
        self._record(scores)
        if self.on_round:
            self.on_round(Progress(self.round, scores))
        if self.round < experiment.rounds or _blew_up(scores):
            status = "diverged"
        return {
            "status": status,
            "rounds": self.round,
            **scores,
            **self.total.figures(self.roster),
            "guaranteed": self.strategy.aggregator.guaranteed(self.roster.per_round)
            and not (self.total.over_f or self.total.padded or self.total.unguarded),
            "seconds_per_round": self.seconds / max(1, self.round),
        }

    def train_round(self) -> bool:
        """Run the next round. Return whether training can go on."""
        start, round_ = time.perf_counter(), self.round + 1
        strategy, roster = self.strategy, self.roster
        strategy.record_weights = self.round % max(1, self.experiment.eval_every // _WEIGHINGS) == 0
        nodes, arrays = self._exchange(round_)
        result, incidents = strategy.last, self._take_incidents()
        assert arrays is not None and result is not None
        kappa = measured_kappa(result, roster.honest)
        refused = sum(incident.refused for incident in incidents)
        attackers = sum(node >= roster.honest for node in nodes)
        for tally in (self.window, self.total):
            tally.add(result, roster, kappa, refused, attackers)
        self.arrays, self.round = arrays, round_
        self.seconds += time.perf_counter() - start
        overflowed = sum(i.kind == "nonfinite" and i.node < roster.honest for i in incidents)
        # More than f of them cannot all be attackers: the model itself is beyond use.
        stuck = result.outcome != "stepped" and overflowed > (0 if self.simulated else roster.f)
        return not (stuck or result.outcome == "overflow")

    def checkpoint(self) -> None:
        groups: dict[str, Any] = {
            "model": dict(enumerate(self.model)),
            "strategy": self.strategy.state_dict(),
            "attack": self.attack.state_dict() if self.attack else {},
            "momentum": self._export_momenta(),
        }
        tensors = {f"{name}.{k}": v for name, group in groups.items() for k, v in group.items()}
        state = {"round": self.round, "seconds": self.seconds}
        tallies = {"window": asdict(self.window), "total": asdict(self.total)}
        self.folder.save_checkpoint(Checkpoint(tensors, state | tallies))

    def resume(self, checkpoint: Checkpoint) -> None:
        state, saved = checkpoint.state, checkpoint.under("model.")
        self.round, self.seconds = state["round"], state["seconds"]
        self.window, self.total = Tally(**state["window"]), Tally(**state["total"])
        model = tuple(saved[str(i)].to(self.strategy.device) for i in range(len(saved)))
        self.arrays = wire.write(self.layout, model, like=self.arrays)
        self.strategy.load_state_dict(checkpoint.under("strategy."))
        if self.attack:
            self.attack.load_state_dict(checkpoint.under("attack."))
        requests = []
        for node, momentum in checkpoint.under("momentum.").items():
            record = wire.write(wire.vector_layout(momentum), (momentum,), like=self.arrays)
            requests.append(
                Message(RecordDict({wire.ARRAYS: record}), int(node), wire.RESTORE_MEMORY)
            )
        self._query(requests)

    def _exchange(self, round_: int) -> tuple[list[int], ArrayRecord | None]:
        """Return the nodes that the strategy asked, and the model that it made of their answers."""
        strategy, lr = self.strategy, self.experiment.lr_at(round_)
        if self.direct:
            nodes, settings = strategy.open_round(round_, self.arrays, self.grid)
            task = Task({wire.LR: lr, wire.ROUND: round_, **settings}, self.layout, self.model)
            answers = cast(Direct, self.grid).ask(task, nodes)
            return nodes, strategy.close_round(round_, nodes, answers)
        config = ConfigRecord({wire.LR: lr})
        requests = strategy.configure_train(round_, self.arrays, config, self.grid)
        replies = self.grid.send_and_receive(requests, timeout=self.timeout)
        nodes = [request.metadata.dst_node_id for request in requests]
        return nodes, strategy.aggregate_train(round_, replies)[0]

    def _export_momenta(self) -> dict[int, Tensor]:
        layout, momenta, empty = wire.vector_layout(self.model[0]), {}, RecordDict()
        for reply in self._query([Message(empty, n, wire.EXPORT_MEMORY) for n in self.keepers]):
            try:
                record = wire.only_arrays(reply.content)[1]
                momenta[reply.metadata.src_node_id] = wire.read(record, layout)[0]
            except wire.Malformed:  # it has not trained yet, or it forfeits its own momentum
                continue
        return momenta

    def _query(self, requests: list[Message]) -> list[Message]:
        replies = list(self.grid.send_and_receive(requests, timeout=self.timeout))
        for reply in replies:
            if reply.has_error() and self.simulated:
                raise InputError(
                    f"Client {reply.metadata.src_node_id} failed: {reply.error.reason}"
                )
        return [reply for reply in replies if reply.has_content()]

    def _take_incidents(self) -> list[Incident]:
        incidents = list(self.strategy.incidents)
        self.strategy.incidents.clear()
        if incidents:
            rows = [(i.round, i.node, i.kind, int(i.refused), i.reason) for i in incidents]
            self.folder.append(INCIDENTS, (), rows)
        for incident in incidents:
            if incident.kind == "error" and self.simulated:
                raise InputError(
                    f"Client {incident.node} failed in round {incident.round}: {incident.reason}"
                )
        return incidents

    def _record(self, scores: Scores) -> None:
        row = {"round": self.round, **scores, **self.window.figures(self.roster)}
        if traced := self.experiment.trace_parameters:
            row |= {f"theta_{i}": value for i, value in enumerate(self.model[0][:traced].tolist())}
        self.folder.append(METRICS, row, [row.values()])
        weights = [f"{weight:.5g}" for weight in self.window.weights()]
        header = ["round", *(f"client_{i}" for i in range(self.roster.clients))]
        self.folder.append(WEIGHTS, header, [[self.round, *map(float, weights)]] if weights else [])
        self.window = Tally()


def _blew_up(scores: Scores) -> bool:
    loss = scores["train_loss"]
    return loss is not None and not math.isfinite(loss)
