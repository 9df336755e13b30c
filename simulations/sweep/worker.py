"""One cell's run, in this process or in a Ray actor."""

from collections.abc import Callable
from pathlib import Path

from fl_robust.errors import InputError, describe_error
from simulations.config import Experiment
from simulations.data.dataset import Data
from simulations.data.splitter import Splitter
from simulations.experiment.building import choose_device
from simulations.experiment.memory import TooLarge
from simulations.runner import Run
from simulations.storage.fingerprints import check_copies
from simulations.storage.sweep_folder import Outcome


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
    splitter: Splitter,
    code: dict[str, str],
    path: Path,
    on_round: Callable[[int], None],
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
