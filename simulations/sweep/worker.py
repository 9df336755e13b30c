"""One cell's run, in this process or in a Ray actor that serves many in turn."""

import json
import shutil
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path

import torch

from fl_robust.errors import InputError
from simulations.config import Experiment
from simulations.data.dataset import Data
from simulations.data.splitter import Splitter
from simulations.experiment.building import choose_device
from simulations.experiment.memory import TooLarge
from simulations.runner import Run
from simulations.storage.files import replacing, write_json
from simulations.storage.fingerprints import check_copies
from simulations.storage.run_folder import CHECKPOINT, EXPERIMENT, MODEL, SUMMARY
from simulations.storage.sweep_folder import Outcome

Files = dict[str, bytes]


def alone(experiment: Experiment) -> Experiment:
    """Return the experiment as one process runs it. The sweep's `workers` count runs."""
    return experiment.model_copy(update={"engine": "local", "workers": None, "ray_address": None})


def prepare(
    experiment: Experiment, data: Data, path: Path, splitter: Splitter | None = None
) -> Run | Outcome:
    """Return the run, checked and ready, or else why there is none."""
    for _, file, _ in experiment.code_files():
        if not file.is_file():
            return failure(f"There is no file {file}. Each machine needs it at that path.")
    try:
        choose_device(experiment.device)
    except InputError as error:
        return failure(error)
    try:
        return Run.of(alone(experiment), path, data=data, splitter=splitter)
    except TooLarge as error:
        return failure(error)
    except InputError as error:
        return failure(error, "impossible")
    except (Exception, SystemExit) as error:
        return failure(error)


def run_cell(
    experiment: Experiment,
    data: Data,
    path: Path,
    on_round: Callable[[int], None],
    splitter: Splitter,
    code: dict[str, str],
) -> Outcome:
    """Run or resume one cell, with the user's `code` as the sweep found it.

    Whatever goes wrong in it is its outcome, and is not raised.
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
    reason = str(cause)
    if isinstance(cause, BaseException) and not isinstance(cause, InputError):
        place = traceback.extract_tb(cause.__traceback__)[-1]
        reason = f"{type(cause).__name__}: {cause} ({place.filename}, line {place.lineno})"
    return {"status": status, "reason": " ".join(reason.split())}


def read_files(path: Path) -> Files:
    """Return the files of a run that nothing is writing to."""
    return {file.name: file.read_bytes() for file in path.glob("[!.]*") if file.is_file()}


def write_files(path: Path, files: Files) -> None:
    """Write a run's files in an order after any part of which the run can go on."""
    if SUMMARY in files:
        write_json(path / SUMMARY, json.loads(files[SUMMARY]) | {"status": "unfinished"})
    order = {EXPERIMENT: 0, CHECKPOINT: 2, MODEL: 3, SUMMARY: 4}
    for name in sorted(files, key=lambda name: order.get(name, 1)):
        with replacing(path / Path(name).name) as temporary:
            temporary.write_bytes(files[name])


class Worker:
    """Runs cells in turn, and keeps the last data and split. `poll` is called meanwhile."""

    def __init__(self, threads: int) -> None:
        self._threads, self._round = threads, 0
        self._data: tuple[object, Data] | None = None
        self._splitter = Splitter()
        self._scratch: Path | None = None
        self._saved: Files | None = None
        self._checkpoint: int | None = None

    def ready(self) -> None:
        """Return once the imports are done."""

    def run(
        self, experiment: Experiment, shipped: list, place: Path | Files, code: dict[str, str]
    ) -> tuple[Outcome, Files | None]:
        """Run a cell in the driver's own folder, or from a copy of its files, which then return.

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
            return run_cell(experiment, data, place, self._note, self._splitter, code), None
        self._scratch = Path(tempfile.mkdtemp(prefix="fl-robust-"))
        try:
            write_files(self._scratch, place)
            self._checkpoint = self._checkpoint_time()
            outcome = run_cell(experiment, data, self._scratch, self._note, self._splitter, code)
            return outcome, read_files(self._scratch)
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._scratch = self._saved = None

    def poll(self) -> tuple[int, Files | None]:
        """Return the round, and a copied run's files if it has a checkpoint not yet fetched."""
        saved, self._saved = self._saved, None
        return self._round, saved

    def _note(self, round_: int) -> None:
        self._round = round_
        if self._scratch and (time := self._checkpoint_time()) != self._checkpoint:
            self._checkpoint, self._saved = time, read_files(self._scratch)

    def _checkpoint_time(self) -> int | None:
        path = self._scratch and self._scratch / CHECKPOINT
        return path.stat().st_mtime_ns if path and path.exists() else None
