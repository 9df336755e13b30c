"""The one way to assemble and run an experiment, on any engine."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import fl_robust
from fl_robust import Attack, InputError
from simulations.config import Experiment
from simulations.data.dataset import Data
from simulations.data.loading import load_data
from simulations.data.splitter import Splitter
from simulations.data.unused import UnusedKey, unused_keys
from simulations.engines.base import Engine
from simulations.engines.local import LocalEngine
from simulations.experiment import building, memory
from simulations.experiment.plan import Plan
from simulations.plugins import definitions
from simulations.storage import run_folder as names
from simulations.storage.checkpoint import Checkpoint
from simulations.storage.files import csv_text, locked, write_json, write_text
from simulations.storage.fingerprints import fingerprint, registered
from simulations.storage.identity import folder_name
from simulations.storage.metrics import DECLARED
from simulations.storage.run_folder import RunFolder
from simulations.training.adversary import Adversary, Dropouts
from simulations.training.evaluation import Evaluator
from simulations.training.loop import Loop
from simulations.training.progress import OnRound
from simulations.training.state import ClientStates, ServerClient, Stateful

Summary = dict[str, Any]


def run_experiment(
    experiment: Experiment,
    out: Path | str | None = None,
    *,
    report: bool = True,
    on_round: OnRound | None = None,
) -> Summary:
    """Run or resume `experiment` in the folder `out`, and return its summary.

    `on_round` is called with a `Progress` before the first round and after each. That has the
    `round`, `scores`, `model` and clients' `weights`, and its `stop()` ends the run.
    """
    run = Run.of(experiment, None if out is None else Path(out))
    return run.execute(on_round=on_round, weights=on_round is not None, report=report)


def simulation_engine(plan: Plan) -> Engine:
    """Return the engine that the plan's experiment names. Ray is imported only if it is needed."""
    if plan.experiment.engine == "ray":
        from simulations.engines.ray_engine import RayEngine

        return RayEngine(plan)
    if plan.experiment.engine == "flower":
        from simulations.engines.flower import FlowerEngine

        return FlowerEngine(plan)
    return LocalEngine(plan)


class Run:
    """An engine's experiment with its folder. Nothing is written until `execute`."""

    def __init__(self, engine: Engine, out: Path | None = None) -> None:
        self.engine, self.experiment = engine, engine.experiment
        name = folder_name(self.experiment) + engine.folder_suffix
        self.folder = RunFolder(out or Path("runs") / name)
        self._fingerprint = fingerprint(self.experiment, engine.data_fingerprint)

    @classmethod
    def of(
        cls,
        experiment: Experiment,
        out: Path | None = None,
        *,
        data: Data | None = None,
        splitter: Splitter | None = None,
        engine: Callable[[Plan], Engine] = simulation_engine,
    ) -> "Run":
        """Return a simulation that has passed every check."""
        # On a cluster the GPUs may all be elsewhere.
        remote = experiment.engine == "ray" and experiment.ray_address
        anywhere = remote and experiment.device != "cpu"
        device, refusal = building.choose_device("auto" if anywhere else experiment.device), None
        try:
            plan = Plan.of(experiment, device, data, splitter)
        except UnusedKey as error:  # a run that was begun with such a key may still go on
            refusal, data = error, load_data(experiment, shared=Experiment.model_fields)
            plan = Plan.of(experiment, device, data, splitter)
        run = cls(engine(plan), out)
        if refusal and run.folder.summary() is None:
            raise refusal
        memory.check_memory(plan)
        Evaluator(plan, plan.attackers().attack if plan.roster.attackers else None)
        _ = plan.mods, building.strategy_class(experiment)
        return run

    @property
    def plan(self) -> Plan:
        return self.engine.plan

    def execute(
        self, *, on_round: OnRound | None = None, weights: bool = False, report: bool = True
    ) -> Summary:
        """Take the folder if it is this experiment's, train what is left to train, and report."""
        folder = self.folder
        with locked(folder.path):
            folder.check_owner(self.experiment, self._fingerprint, unused_keys)
            finished = folder.finished(self.experiment) if folder.is_whole() else None
            with definitions.running(registered(self.experiment)):
                summary = finished or self._train(on_round, weights)
            if report and (finished is None or not (folder.path / "report.html").exists()):
                from simulations.report import write_run_report  # matplotlib is slow to import

                write_run_report(folder.path)
        return summary

    @contextlib.contextmanager
    def started(self) -> Iterator[Loop]:
        """Start the engine, put the strategy and the adversary before it, and yield round 0."""
        engine, plan = self.engine, self.plan
        server = ServerClient(plan, *plan.server_rows) if plan.server_rows else None
        seed = engine.server_seed(self.folder)
        strategy = building.build_strategy(
            plan.experiment, plan.roster, plan.layout, plan.device, seed, server
        )
        stateful: dict[str, Stateful] = {"server": server} if server else {}
        attackers = plan.attackers(aggregator=strategy.aggregator) if plan.attack else None
        attack = attackers.attack if attackers else None
        with engine.start() as grid:
            stateful["momentum"] = ClientStates(engine, grid)
            if attackers and engine.colluding:
                grid = Adversary(grid, plan, attackers, strategy.trusted_update, engine.momenta)
                stateful["attack"] = attackers.attack
            # A Byzantine node of a deployment withholds its update by itself.
            withholds = attack and type(attack).is_silent is not Attack.is_silent
            silent = attack if withholds and (engine.simulated or engine.colluding) else None
            if silent or plan.experiment.drop_rate:
                grid = Dropouts(grid, plan, silent)
            evaluate = engine.evaluate or Evaluator(plan, attack)
            yield Loop(engine, self.folder, strategy, grid, evaluate, stateful)

    def _train(self, on_round: OnRound | None, weights: bool) -> Summary:
        with self.engine.connect(self.folder):
            checkpoint = self._begin()
            with self.started() as loop:
                if checkpoint:
                    loop.resume(checkpoint)
                    checkpoint.tensors.clear()
                figures = loop.run(on_round, weights=weights) | self.engine.figures()
                self.folder.save_tensors(names.MODEL, loop.state_dict())
                return self._finish(figures)

    def _begin(self) -> Checkpoint | None:
        """Mark the run as under way, and return the checkpoint to go on from."""
        folder, rounds = self.folder, self.experiment.rounds
        done = (folder.summary() or {}).get("rounds", 0)
        checkpoint = folder.load_checkpoint() if done <= rounds else None
        if (done := checkpoint.state["round"] if checkpoint else done) > rounds:
            raise InputError(
                f"{folder.path} has already trained {done} rounds, past rounds = {rounds}. "
                "Raise rounds, or choose another --out."
            )
        if checkpoint:  # one that lists no constants holds the frozen weights among its buffers
            constants = checkpoint.state.get("constants", {})
            self.plan.adopt_constants(constants, f"the one that {folder.path} was begun with")
        inputs = self._fingerprint.values() | self.engine.inputs()
        if declared := (self.engine.evaluate or Evaluator(self.plan, self.plan.attack)).declared:
            inputs[DECLARED] = [vars(metric) for metric in declared]
        folder.begin(self.experiment, inputs, checkpoint)
        described = (folder.path / name for name in (names.CLIENTS, names.PREPROCESSING))
        if checkpoint is None or not all(path.exists() for path in described):
            self._describe()
        return checkpoint

    def _describe(self) -> None:
        """Write who the clients are, and how the data was prepared."""
        known = self.engine.describe_clients()
        counts = list(known[0])[1:]
        rows: list[list[Any]] = [["client", "name", "byzantine", *counts]]
        rows += ([i, own["name"], 0, *map(own.get, counts)] for i, own in enumerate(known))
        for i in range(len(known), self.engine.roster.clients):
            rows.append([i, f"attacker {i}", 1, *[0] * len(counts)])
        write_text(self.folder.path / names.CLIENTS, csv_text(rows))
        if self.plan.data.preprocessing is not None:
            write_json(self.folder.path / names.PREPROCESSING, self.plan.data.preprocessing)

    def _finish(self, figures: Summary) -> Summary:
        """Write the summary, which marks the run as ended."""
        begun = self.folder.summary() or {}
        kept = {key: begun[key] for key in (*names.INPUT_KEYS, DECLARED) if key in begun}
        ended = {"model_sha256": self.folder.model_digest(), "versions": _versions()}
        write_json(self.folder.path / names.SUMMARY, kept | figures | ended)
        return self.folder.summary() or {}


@cache
def _versions() -> dict[str, str]:
    libraries = ("flwr", "torch", "numpy", "numba", "ray")
    installed = {name: found.version for name in libraries for found in distributions(name=name)}
    return {"fl-robust": fl_robust.__version__} | installed
