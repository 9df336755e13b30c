"""One cell's run, in this process or in a Ray actor that serves many in turn."""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from fl_robust.errors import InputError, describe_error
from simulations.config import Experiment
from simulations.data.dataset import Data
from simulations.data.splitter import Splitter
from simulations.experiment.building import choose_device
from simulations.experiment.memory import TooLarge
from simulations.runner import Run
from simulations.storage.files import write_bytes, write_json
from simulations.storage.fingerprints import check_copies
from simulations.storage.run_folder import CHECKPOINT, EXPERIMENT, MODEL, SUMMARY
from simulations.storage.sweep_folder import Outcome

Files = dict[str, bytes]


def in_one_process(experiment: Experiment) -> Experiment:
    """Put an experiment on the local engine. In a sweep, `workers` counts runs, not clients."""
    return experiment.model_copy(update={"engine": "local", "workers": None, "ray_address": None})


def prepare(
    experiment: Experiment, data: Data, path: Path, splitter: Splitter | None = None
) -> Run | Outcome:
    """Return the run, checked and ready, or else the outcome that says why it cannot run."""
    for _, file, _ in experiment.code_files():
        if not file.is_file():
            return failure(f"There is no file {file}. Each machine needs it at that path.")
    try:
        choose_device(experiment.device)
    except InputError as error:
        return failure(error)
    try:
        return Run.of(in_one_process(experiment), path, data=data, splitter=splitter)
    except (Exception, SystemExit) as error:
        # A run that is too large for this machine may succeed on another.
        impossible = isinstance(error, InputError) and not isinstance(error, TooLarge)
        return failure(error, "impossible" if impossible else "failed")


def run_cell(
    experiment: Experiment,
    data: Data,
    path: Path,
    on_round: Callable[[int], None],
    splitter: Splitter,
    code: dict[str, str],
) -> Outcome:
    """Run or resume one cell. An error is returned as its outcome, and not raised.

    `code` holds the digests that the user's files had when the sweep started.
    """
    job = prepare(experiment, data, path, splitter)
    if not isinstance(job, Run):
        return job
    try:
        check_copies(experiment, code)
        return job.execute(on_round=lambda progress: on_round(progress.round), report=False)
    except (Exception, SystemExit) as error:
        return failure(error)


def failure(cause: BaseException | str, status: str = "failed") -> Outcome:
    """Return the outcome of a cell that gave no result, with its reason on one line."""
    reason = cause if isinstance(cause, str) else describe_error(cause)
    return {"status": status, "reason": " ".join(reason.split())}


def read_files(path: Path) -> Files:
    """Return the files of a run that nothing is writing to."""
    return {file.name: file.read_bytes() for file in path.glob("[!.]*") if file.is_file()}


def write_files(path: Path, files: Files) -> None:
    """Write a run's files in an order that lets it resume, wherever the writing is cut short."""
    if SUMMARY in files:
        write_json(path / SUMMARY, json.loads(files[SUMMARY]) | {"status": "unfinished"})
    order = {EXPERIMENT: 0, CHECKPOINT: 2, MODEL: 3, SUMMARY: 4}
    for name in sorted(files, key=lambda name: order.get(name, 1)):
        write_bytes(path / Path(name).name, files[name])


class Worker:
    """A Ray actor that runs cells in turn, reusing its data. A second thread answers `poll`."""

    def __init__(self, threads: int) -> None:
        self._threads, self._round = threads, 0
        self._data: tuple[object, Data] | None = None
        self._splitter = Splitter()
        self._saved: Files | None = None
        self._checkpoint: int | None = None

    def ready(self) -> None:
        """Return once the imports are done."""

    def run(
        self, experiment: Experiment, shipped: list, place: Path | Files, code: dict[str, str]
    ) -> tuple[Outcome, Files | None]:
        """Run a cell in its folder or, on another machine, in a copy whose files are returned.

        `shipped` holds the data's reference in a list, so that Ray fetches it only when asked.
        """
        import ray

        torch.get_num_threads()  # a thread's first call overwrites its setting with the process's
        torch.set_num_threads(self._threads)
        self._round, self._saved = 0, None
        if self._data is None or self._data[0] != shipped[0].hex():
            self._data, self._splitter = None, Splitter()
            self._data = shipped[0].hex(), ray.get(shipped[0])
        data = self._data[1]
        if isinstance(place, Path):
            return run_cell(experiment, data, place, self._on_round, self._splitter, code), None
        with tempfile.TemporaryDirectory(prefix="fl-robust-", ignore_cleanup_errors=True) as folder:
            write_files(copy := Path(folder), place)
            self._checkpoint = _checkpoint_time(copy)
            outcome = run_cell(
                experiment, data, copy, partial(self._on_round, copy=copy), self._splitter, code
            )
            self._saved = None
            return outcome, read_files(copy)

    def poll(self) -> tuple[int, Files | None]:
        """Return the round, and a copied run's files if it has a checkpoint not yet fetched."""
        saved, self._saved = self._saved, None
        return self._round, saved

    def _on_round(self, round_: int, copy: Path | None = None) -> None:
        self._round = round_
        if copy and (time := _checkpoint_time(copy)) != self._checkpoint:
            self._checkpoint, self._saved = time, read_files(copy)


def _checkpoint_time(folder: Path) -> int | None:
    return (folder / CHECKPOINT).stat().st_mtime_ns if (folder / CHECKPOINT).exists() else None
