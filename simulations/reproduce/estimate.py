"""How long runs will take, from a few rounds timed on this machine."""

import tempfile
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from simulations.runner import Run
from simulations.sweep import Cell
from simulations.sweep.checks import Loader
from simulations.sweep.worker import in_one_process


def forecast(cells: Sequence[Cell]) -> tuple[float, float]:
    """Return the seconds of a round, and of all these runs one after another."""
    typical = cells[len(cells) // 2].experiment
    with tempfile.TemporaryDirectory() as scratch:
        run = Run.of(in_one_process(typical), Path(scratch), data=Loader()(typical))
        with run.started() as loop:
            per_round = _seconds(loop.train_round)
            per_evaluation = _seconds(partial(loop.evaluate, loop.model, final=False))
    sampled, rows = typical.eval_samples, len(run.plan.data.x_train) + len(run.plan.data.x_test)
    final = max(1, rows / (2 * sampled)) if sampled else 1  # the final evaluation uses all rows
    runs = [cell.experiment for cell in cells]
    evaluations = sum(run.rounds / run.eval_every + final for run in runs)
    return per_round, sum(run.rounds for run in runs) * per_round + evaluations * per_evaluation


def _seconds(work: Callable[[], object]) -> float:
    work()  # the first call compiles kernels and moves data
    calls, seconds = timeit.Timer(work).autorange()
    return seconds / calls


def in_words(seconds: float) -> str:
    """Round a duration to the unit that suits it.

    >>> in_words(12.3), in_words(400), in_words(9e3), in_words(3e5)
    ('12 seconds', '6.7 minutes', '2.5 hours', '3.5 days')
    """
    units = (("days", 86400), ("hours", 3600), ("minutes", 60))
    name, size = next((unit for unit in units if seconds >= 2 * unit[1]), ("seconds", 1))
    return f"{float(f'{seconds / size:.2g}'):g} {name}"
