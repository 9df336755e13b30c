"""Where to probe a loss: along a run without attackers, and in random directions from its end."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from fl_robust import InputError, theory
from fl_robust.layout import Parts
from fl_robust.seeding import stream
from simulations.diagnose.landscape import first_model, gradients
from simulations.runner import Run

OnStep = Callable[[str, int, int], None]
"""Told what is being done, how much of it is done, and how much there is."""

_STOPS = 12
_DIRECTIONS = 3
_RADII = (0.5, 2, 8, 32)
"""In units of the distance that training covered."""


def explore(run: Run, exact: theory.LeastSquares | None, tell: OnStep) -> tuple[theory.Probes, int]:
    """Return the probes, and how many of them, the first, lie on the path of training."""
    measure, start = partial(gradients, run.plan), first_model(run.plan)
    found = []
    for end in _line(start, exact) if exact else _training(run, tell):
        found.append(theory.probe(measure, [end]))
    on_path = len(found)
    for i, point in enumerate(_around(end, start, run.experiment.seed)):
        tell("probing", i, _DIRECTIONS * len(_RADII))
        with contextlib.suppress(InputError):  # so far out, a deep model may overflow
            found.append(theory.probe(measure, [point]))
    norm2, variance = (np.concatenate(side) for side in zip(*map(_sides, found), strict=True))
    return theory.Probes(norm2, variance), on_path


def _sides(probes: theory.Probes) -> tuple[np.ndarray, np.ndarray]:
    return probes.norm2, probes.variance


def _training(run: Run, tell: OnStep) -> Iterator[Parts]:
    """Yield the model at the start, and after rounds that are evenly spaced on a log scale."""
    rounds = run.experiment.rounds
    with run.started() as loop:
        first = loop.evaluate(loop.model, final=False)["train_loss"]
        for stop in sorted({0, *np.geomspace(1, rounds, _STOPS).round().astype(int).tolist()}):
            while loop.round < stop:
                tell("training without attackers", loop.round, rounds)
                if not loop.train_round():
                    raise _no_descent(run)
            loss = loop.evaluate(loop.model, final=False)["train_loss"]
            assert loss is not None and first is not None
            if not (loss < first if stop == rounds else np.isfinite(loss)):
                raise _no_descent(run)
            yield tuple(part.clone() for part in loop.model)


def _no_descent(run: Run) -> InputError:
    return InputError(
        f"Even without attackers, training at lr = {run.experiment.lr:g} does not lower the loss, "
        "so there is no minimum to measure at. Lower lr, or raise rounds."
    )


def _line(start: Parts, exact: theory.LeastSquares) -> Iterator[Parts]:
    """Where the minimum is known, the straight way to it stands in for training."""
    end = torch.from_numpy(exact.minimiser).to(start[0])
    for share in (*np.geomspace(1, 0.01, _STOPS).tolist(), 0.0):
        yield (end.lerp(start[0], share),)


def _around(end: Parts, start: Parts, seed: int) -> Iterator[Parts]:
    centre, covered = end[0], float((end[0] - start[0]).norm())
    for i in range(_DIRECTIONS):
        direction = torch.from_numpy(stream(seed, "direction", i).standard_normal(len(centre)))
        step = (direction * covered / direction.norm()).to(centre)
        for radius in _RADII:
            yield (centre + radius * step, *end[1:])
