"""How long runs will take, from a few rounds timed on this machine."""

import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from simulations.runner import Run
from simulations.sweep import Cell
from simulations.sweep.checks import Loader
from simulations.sweep.worker import in_one_process

_TIMED_SECONDS = 0.5


def forecast(cells: Sequence[Cell]) -> tuple[float, float]:
    """Return the seconds of a round, and of all these runs one after another."""
    typical = cells[len(cells) // 2].experiment
    with tempfile.TemporaryDirectory() as scratch:
        run = Run.of(in_one_process(typical), Path(scratch), data=Loader()(typical))
        with run.started() as loop:
            a_round = _seconds(loop.train_round)
            a_score = _seconds(partial(loop.evaluate, loop.model, final=False))
    scored, whole = typical.eval_samples, len(run.plan.data.x_train) + len(run.plan.data.x_test)
    last = max(1, whole / (2 * scored)) if scored else 1  # the last score is on all the rows
    runs = [cell.experiment for cell in cells]
    scores = sum(run.rounds / run.eval_every + last for run in runs)
    return a_round, sum(run.rounds for run in runs) * a_round + scores * a_score


def _seconds(work: Callable[[], object]) -> float:
    work()  # the first call compiles kernels and moves data
    start, count = time.perf_counter(), 0
    while not count or time.perf_counter() < start + _TIMED_SECONDS:
        work()
        count += 1
    return (time.perf_counter() - start) / count


def in_words(seconds: float) -> str:
    """Round a duration to the unit that suits it.

    >>> in_words(12.3), in_words(400), in_words(9e3), in_words(3e5)
    ('12 seconds', '6.7 minutes', '2.5 hours', '3.5 days')
    """
    units = (("days", 86400), ("hours", 3600), ("minutes", 60))
    name, size = next((unit for unit in units if seconds >= 2 * unit[1]), ("seconds", 1))
    return f"{float(f'{seconds / size:.2g}'):g} {name}"
