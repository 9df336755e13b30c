"""One experiment, from its keys to its folder."""

import contextlib
import importlib.metadata
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from flwr.serverapp import Grid
from torch import Tensor

from fl_robust import InputError, wire
from simulations.config import Experiment
from simulations.data.dataset import Data
from simulations.data.loading import load_data
from simulations.data.splitter import Splitter
from simulations.data.unused import UnusedKey, unused_keys
from simulations.engines.local import DirectGrid
from simulations.engines.private import allow_messages
from simulations.experiment import building, memory
from simulations.experiment.plan import Plan
from simulations.plugins import definitions
from simulations.storage import run_folder as names
from simulations.storage.files import csv_text, locked, write_json, write_text
from simulations.storage.fingerprints import fingerprint, registered
from simulations.storage.run_folder import Checkpoint, Fingerprint, RunFolder, folder_name
from simulations.training.adversary import Adversary, Dropouts
from simulations.training.evaluation import Evaluator
from simulations.training.loop import Loop, OnRound
from strategies.exchange import ExchangeGrid

Summary = dict[str, Any]


def run_experiment(
    experiment: Experiment, out: Path | str | None = None, *, report: bool = True
) -> Summary:
    """Run or resume `experiment` in the folder `out`, and return its summary."""
    return Run.of(experiment, None if out is None else Path(out)).execute(report=report)


class Run:
    """An experiment that has passed every check, with its folder. Nothing is written yet."""

    def __init__(
        self,
        experiment: Experiment,
        out: Path | None = None,
        *,
        data: Data | None = None,
        splitter: Splitter | None = None,
    ) -> None:
        # On a cluster the GPUs may all be elsewhere.
        remote = (
            experiment.engine == "ray" and experiment.ray_address and experiment.device != "cpu"
        )
        device = building.choose_device("auto" if remote else experiment.device)
        refusal = None
        try:
            plan = Plan.of(experiment, device, data, splitter)
        except UnusedKey as error:  # a run that was begun with such a key may still go on
            refusal, data = error, load_data(experiment, shared=Experiment.model_fields)
            plan = Plan.of(experiment, device, data, splitter)
        self.plan = plan
        self.experiment = plan.experiment
        self.folder = RunFolder(out or Path("runs") / folder_name(plan.experiment))
        if refusal and self.folder.summary() is None:
            raise refusal
        self.strategy = building.build_strategy(
            plan.experiment, plan.roster, plan.layout, plan.device
        )
        memory.check_memory(plan)
        self.colluders = None
        if plan.roster.attackers:
            attackers = plan.attackers(aggregator=self.strategy.aggregator)
            self.colluders = attackers if attackers.attack.omniscient else None
        self._active = plan.roster.honest if self.colluders else plan.roster.clients
        self._evaluate = Evaluator(plan)
        self._fingerprint = fingerprint(plan.experiment, plan.data.fingerprint)

    @classmethod
    def of(cls, *args: Any, **kwargs: Any) -> "Run":
        return cls(*args, **kwargs)

    @contextlib.contextmanager
    def started(self) -> Iterator[Loop]:
        with self.engine() as (engine, rows):
            yield self.loop(engine, rows)

    def execute(
        self, *, on_round: OnRound | None = None, grid: Grid | None = None, report: bool = True
    ) -> Summary:
        """Train what is left to train. `grid` is that of a Flower runtime that is already up."""

        def train() -> Summary:
            checkpoint = begin(self.folder, self.experiment, self._fingerprint.values())
            describe(self.folder, self.plan)
            return self._on_engine(partial(self._train, checkpoint, on_round), grid)

        return complete(self.folder, self.experiment, self._fingerprint, train, report=report)

    def _on_engine(self, train: Callable[..., Summary], grid: Grid | None) -> Summary:
        if self.experiment.engine != "flower":
            with self.engine() as (engine, rows):
                return train(engine, rows)
        from simulations.engines.flower import HostedGrid, flower_simulation

        with contextlib.nullcontext(grid) if grid else flower_simulation(self.plan) as flower:
            return train(HostedGrid(flower, self.experiment))

    @contextlib.contextmanager
    def engine(self) -> Iterator[tuple[ExchangeGrid, Tensor]]:
        """Start the `local` or `ray` engine. Yield it, and the matrix of its clients' momenta."""
        plan, experiment = self.plan, self.experiment
        allow_messages()
        shape = (plan.roster.clients, plan.layout.sizes[0])
        rows = torch.zeros(shape, dtype=plan.layout.dtypes[0], device=plan.device)
        cores = torch.get_num_threads()
        with contextlib.ExitStack() as stack:
            stack.callback(torch.set_num_threads, cores)
            if light := memory.is_light(plan):
                torch.set_num_threads(1)
            if experiment.engine == "ray":
                from simulations.engines.ray_cluster import place, ray_session
                from simulations.engines.ray_grid import RayGrid

                stack.enter_context(ray_session(experiment.ray_address))
                placement = place(
                    jobs=self._active,
                    workers=experiment.workers,
                    device=experiment.device,
                    actor_bytes=8 * memory.model_bytes(plan),
                )
                grid: Any = RayGrid(plan, rows, self._active, placement)
            else:
                serial = light or cores == 1 or plan.device.type == "cuda"
                grid = DirectGrid(
                    plan.client_at,
                    plan.roster.clients,
                    rows[: self._active],
                    threads=0 if serial else experiment.workers or cores,
                )
            stack.callback(grid.close)
            yield grid, rows

    def loop(
        self, engine: ExchangeGrid, rows: Tensor | None, on_round: OnRound | None = None
    ) -> Loop:
        """Return the run at round 0, over an engine. Only with `rows` can that carry tensors."""
        plan, experiment, grid = self.plan, self.experiment, engine
        if experiment.drop_rate:
            grid = Dropouts(grid, plan.roster.honest, experiment.drop_rate, experiment.seed)
        if self.colluders:
            grid = Adversary(grid, plan.roster.honest, self.colluders, plan.layout, rows)
        model = plan.layout.pack(plan.learner.model.state_dict(), plan.device)
        return Loop(
            experiment,
            plan.roster,
            self.folder,
            self.strategy,
            grid,
            plan.layout,
            (wire.write if rows is None else wire.TensorRecord)(plan.layout, model),
            self._evaluate,
            keepers=range(self._active if experiment.momentum else 0),
            attack=self.colluders.attack if self.colluders else None,
            on_round=on_round,
            direct=isinstance(engine, DirectGrid),
        )

    def _train(
        self,
        checkpoint: Checkpoint | None,
        on_round: OnRound | None,
        engine: ExchangeGrid,
        rows: Tensor | None = None,
    ) -> Summary:
        loop = self.loop(engine, rows, on_round)
        if checkpoint:
            loop.resume(checkpoint)
            checkpoint.tensors.clear()
        figures = loop.run()
        state = self.plan.learner.state_dict(self.plan.layout, loop.model)
        return finish(self.folder, figures | {"device": str(self.plan.device)}, state)


def describe(folder: RunFolder, plan: Plan) -> None:
    """Write who the clients are, and how the data was prepared."""
    data = plan.data
    counts = plan.label_counts
    labels = [f"label {name}" for name in data.class_names or range(data.classes or 0)]
    rows: list[list[Any]] = [["client", "name", "byzantine", "samples", *labels]]
    for i, span in enumerate(plan.spans):
        name = data.sites[i] if data.sites else f"client {i}"
        rows.append(
            [
                i,
                name,
                0,
                span.stop - span.start,
                *([] if counts is None else counts[i].tolist()),
            ]
        )
    for i in range(plan.roster.honest, plan.roster.clients):
        rows.append([i, f"attacker {i}", 1, 0, *[0] * len(labels)])
    write_text(folder.path / names.CLIENTS, csv_text(rows))
    if data.preprocessing is not None:
        write_json(folder.path / names.PREPROCESSING, data.preprocessing)


def complete(
    folder: RunFolder,
    experiment: Experiment,
    fingerprint: Fingerprint,
    train: Callable[[], Summary],
    *,
    report: bool,
) -> Summary:
    """Take `folder` if it is this experiment's, call `train` unless it is finished, and report."""
    with locked(folder.path):
        folder.check_owner(experiment, fingerprint, unused_keys)
        finished = folder.finished(experiment)
        if finished and not folder.is_whole():
            finished = None
        with definitions.running(registered(experiment)):
            summary = finished or train()
        if report and (finished is None or not (folder.path / "report.html").exists()):
            from simulations.report import write_run_report

            write_run_report(folder.path)
    return summary


def begin(folder: RunFolder, experiment: Experiment, inputs: Summary) -> Checkpoint | None:
    """Open a sitting in a locked folder, and return the checkpoint to go on from."""
    done = (folder.summary() or {}).get("rounds", 0)
    checkpoint = folder.load_checkpoint() if done <= experiment.rounds else None
    if (done := checkpoint.state["round"] if checkpoint else done) > experiment.rounds:
        raise InputError(
            f"{folder.path} has already trained {done} rounds, past rounds = {experiment.rounds}. "
            "Raise rounds, or choose another --out."
        )
    folder.begin(experiment, inputs, checkpoint)
    return checkpoint


def finish(folder: RunFolder, figures: Summary, state: Mapping[str, Tensor]) -> Summary:
    """Save the model and then the summary, which marks the run as ended."""
    folder.save_tensors(names.MODEL, state)
    digest = folder.model_digest()
    ours = ("fl-robust", "flwr", "torch", "numpy", "numba", "ray")
    versions = {name: _version(name) for name in ours}
    begun = folder.summary() or {}
    kept = {key: begun[key] for key in names.INPUT_KEYS if key in begun}
    write_json(
        folder.path / names.SUMMARY, kept | figures | {"model_sha256": digest, "versions": versions}
    )
    return folder.summary() or {}


@cache
def _version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:  # as in a Flower bundle, which is not installed
        return None
