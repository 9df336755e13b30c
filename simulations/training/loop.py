"""The rounds of one run, on any engine: train, record, checkpoint, and resume."""

import contextlib
import math
import time
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord
from torch import Tensor

from fl_robust import InputError, wire
from fl_robust.layout import Parts
from simulations.engines.base import Engine, Evaluate
from simulations.plugins.loading import seeded, user_code
from simulations.storage.checkpoint import Checkpoint
from simulations.storage.fingerprints import registered
from simulations.storage.metrics import Scores
from simulations.storage.run_folder import INCIDENTS, METRICS, WEIGHTS, RunFolder
from simulations.training.hooks import UserHooks
from simulations.training.progress import OnRound, Progress
from simulations.training.state import Stateful
from simulations.training.statistics import Tally, measured_kappa
from strategies import RobustStrategy, RoundResult
from strategies.exchange import ExchangeGrid
from strategies.protocol import Requests

_WEIGHED_ROUNDS = 5
"""Clients' weights cost extra to trace, so about this many rounds of each row record them."""

_CHECKPOINT_SHARE = 0.05
"""Checkpoints come less often than asked where they would take more of the time than this."""


class Loop:
    """A run at round 0, or wherever `resume` puts it.

    Args:
        grid: The engine's, behind the adversary and the dropouts.
        stateful: By name, all that a checkpoint holds beside the model and the strategy.
    """

    def __init__(
        self,
        engine: Engine,
        folder: RunFolder,
        strategy: RobustStrategy,
        grid: ExchangeGrid,
        evaluate: Evaluate,
        stateful: Mapping[str, Stateful],
    ) -> None:
        self.engine, self.folder, self.strategy, self.grid = engine, folder, strategy, grid
        self._evaluate = evaluate
        self._plan, self._experiment = engine.plan, engine.experiment
        self._hooks = UserHooks(strategy, self._plan) if self._experiment.strategy else strategy
        self._stateful = {"strategy": self._hooks, **stateful}
        self.round = 0
        self._has_plug_ins = bool(self._experiment.plugins or registered(self._experiment))
        self._seconds = 0.0  # of all rounds so far, without evaluations and checkpoints
        self._window, self._total = Tally(), Tally()
        self._arrays: ArrayRecord
        self._set_model(self._plan.layout.pack(self._plan.learner.model.state_dict()))

    @property
    def model(self) -> Parts:
        return self._read(self._arrays)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the global model as the module's own state dict."""
        return self._plan.learner.state_dict(self._plan.layout, self.model)

    def evaluate(self, model: Parts, *, final: bool) -> Scores:
        def report(node: int, kind: str, reason: str) -> None:
            row = (self.round, node, kind, 0, f"in scoring: {reason}")
            self.folder.append(INCIDENTS, (), [row])

        return self._evaluate(model, final=final, report=report)

    def run(self, on_round: OnRound | None = None, *, weights: bool = False) -> dict[str, Any]:
        """Train up to the last round, and return the figures of the summary.

        With `weights`, `on_round` sees the clients' weights in every round, and else in some.
        A checkpoint precedes its round's row of metrics. So the last row, which is scored on
        all the data, is no part of the history from which a longer run goes on.
        """
        self.folder.append(INCIDENTS, ("round", "client", "kind", "refused", "reason"), [])
        status, roster = self._train_rounds(on_round, weights), self._plan.roster
        if status == "completed" and self._total.skipped == self.round:
            raise InputError(
                f"No round had the {self.strategy.aggregator.quorum} usable replies that a "
                f"step needs. See {self.folder.path / INCIDENTS}."
            )
        if status != "diverged":
            self.checkpoint()
        scores = self.evaluate(self.model, final=True)
        self._record(scores)
        if status != "stopped":
            self._goes_on(on_round, scores)
        # A subclass may do anything with the rule's result, so it must claim the guarantee itself.
        claimed = not self._experiment.strategy or vars(type(self.strategy)).get("robust", False)
        return {
            "status": "diverged" if _blew_up(scores) else status,
            "rounds": self.round,
            **scores,
            **self._total.figures(roster),
            "guaranteed": bool(claimed)
            and self.strategy.aggregator.guaranteed(roster.per_round)
            and not (self._total.over_f or self._total.padded or self._total.unguarded),
            "seconds_per_round": self._seconds / max(1, self.round),
        }

    def _train_rounds(self, on_round: OnRound | None, weights: bool) -> str:
        """Return how the rounds ended, as the summary's status."""
        experiment = self._experiment
        due = time.monotonic() + (interval := experiment.checkpoint_seconds)
        while self.round < experiment.rounds:
            if (start := time.monotonic()) >= due:
                self.checkpoint()
                pause = (time.monotonic() - start) / _CHECKPOINT_SHARE
                due = start + (interval and max(interval, pause))
            scores = None
            if self.round % experiment.eval_every == 0:
                scores = self.evaluate(self.model, final=False)
                if _blew_up(scores):
                    return "diverged"
            if not self._goes_on(on_round, scores):
                return "stopped"
            if scores is not None:
                self._record(scores)
            with self._plug_ins():
                if not self.train_round(weights=weights):
                    return "diverged"
        return "completed"

    def _plug_ins(self) -> contextlib.AbstractContextManager[object]:
        """Seed the global generators for a user's rule or attack, and shorten its errors."""
        stack = contextlib.ExitStack()
        if self._has_plug_ins:
            stack.enter_context(seeded(self._experiment.seed, "round", self.round))
            stack.enter_context(user_code(f"Round {self.round + 1}", only_in_files=True))
        return stack

    def _goes_on(self, on_round: OnRound | None, scores: Scores | None) -> bool:
        if on_round is not None:
            last, arrays, plan = self.strategy.last, self._arrays, self._plan
            weights = {}
            if last is not None and last.weights is not None:
                weights = dict(zip(last.nodes, last.weights.tolist(), strict=True))
            progress = Progress(
                self.round,
                scores and dict(scores),
                weights,
                lambda: plan.learner.state_dict(plan.layout, self._read(arrays)),
            )
            on_round(progress)
            if progress.stopped:
                return False
        self.engine.between_rounds(self.round, self.strategy)
        return True

    def train_round(self, *, weights: bool = False) -> bool:
        """Run the next round. Return whether training can go on."""
        start, roster, strategy = time.perf_counter(), self._plan.roster, self.strategy
        weighed = self.round % max(1, self._experiment.eval_every // _WEIGHED_ROUNDS) == 0
        strategy.record_weights, strategy.last = weighed or weights, None
        round_ = self.round + 1
        settings = {wire.LR: self._experiment.lr_at(round_), wire.ROUND: round_}
        config = wire.unchecked(ConfigRecord, settings)
        requests = Requests.of(self._hooks.configure_train(round_, self._arrays, config, self.grid))
        replies = self.grid.send_and_receive(requests, timeout=self.engine.timeout)
        arrays, _ = self._hooks.aggregate_train(round_, replies)
        if arrays is not None:
            self._arrays = arrays
        if (result := strategy.last) is None:  # a subclass has aggregated by itself
            outcome: Any = "too few replies" if arrays is None else "stepped"
            result = RoundResult(outcome, [], self.model[0][:0])
        refused, overflowed = self._log_incidents() if strategy.incidents else (0, 0)
        kappa = measured_kappa(result, roster.honest)
        attackers = len([node for node in requests.nodes if node >= roster.honest])
        for tally in (self._window, self._total):
            tally.add(result, roster, kappa, refused, attackers, weighed)
        self.round, self._seconds = round_, self._seconds + time.perf_counter() - start
        # More than f sites cannot all be attackers: the model itself is beyond use.
        stuck = overflowed > (0 if self.engine.simulated else roster.f)
        return result.outcome == "stepped" or not (stuck or result.outcome == "overflow")

    def checkpoint(self) -> None:
        groups: dict[str, Any] = {name: part.state_dict() for name, part in self._stateful.items()}
        groups["model"] = dict(enumerate(self.model))
        tensors = {f"{name}.{k}": v for name, group in groups.items() for k, v in group.items()}
        state = {"round": self.round, "seconds": self._seconds, "constants": self._plan.constants}
        tallies = {"window": asdict(self._window), "total": asdict(self._total)}
        self.folder.save_checkpoint(Checkpoint(tensors, state | tallies))

    def resume(self, checkpoint: Checkpoint) -> None:
        state, saved = checkpoint.state, checkpoint.under("model.")
        self.round, self._seconds = state["round"], state["seconds"]
        self._window, self._total = Tally(**state["window"]), Tally(**state["total"])
        self._set_model(tuple(saved[str(i)] for i in range(len(saved))))
        for name, part in self._stateful.items():
            part.load_state_dict(checkpoint.under(f"{name}."))

    def _set_model(self, model: Parts) -> None:
        """A user's hooks and mods get plain Flower records, which are alike on every engine."""
        plain = self.engine.momenta is None or self._experiment.strategy or self._experiment.mods
        model = tuple(part.to(self._plan.device) for part in model)
        self._arrays = (wire.write if plain else wire.TensorRecord)(self._plan.layout, model)

    def _read(self, arrays: ArrayRecord) -> Parts:
        return tuple(part.to(self._plan.device) for part in wire.read(arrays, self._plan.layout))

    def _log_incidents(self) -> tuple[int, int]:
        """Return how many replies were refused, and how many honest ones were not finite."""
        incidents, honest = list(self.strategy.incidents), self._plan.roster.honest
        self.strategy.incidents.clear()
        rows = [(i.round, i.node, i.kind, int(i.refused), i.reason) for i in incidents]
        self.folder.append(INCIDENTS, (), rows)
        for round_, node, kind, reason in incidents:
            if kind == "error" and self.engine.simulated:
                raise InputError(f"Client {node} failed in round {round_}: {reason}")
        overflowed = sum(i.kind == "nonfinite" and i.node < honest for i in incidents)
        return sum(incident.refused for incident in incidents), overflowed

    def _record(self, scores: Scores) -> None:
        roster = self._plan.roster
        row = {"round": self.round, **scores, **self._window.figures(roster)}
        if traced := self._experiment.trace_parameters:
            row |= {f"theta_{i}": value for i, value in enumerate(self.model[0][:traced].tolist())}
        self.folder.append(METRICS, row, [row.values()])
        weights = [float(f"{weight:.5g}") for weight in self._window.weights()]
        header = ["round", *(f"client_{i}" for i in range(roster.clients))]
        self.folder.append(WEIGHTS, header, [[self.round, *weights]] if weights else [])
        self._window = Tally()


def _blew_up(scores: Scores) -> bool:
    loss = scores["train_loss"]
    return loss is not None and not math.isfinite(loss)
