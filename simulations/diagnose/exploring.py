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
"""A progress callback, which gets the stage's name, its steps done, and its total steps."""

_PATH_POINTS = 12
_DIRECTIONS = 3
_RADII = (0.5, 2, 8, 32)
"""In units of the distance that training covered."""


def explore(
    run: Run, exact: theory.LeastSquares | None, on_step: OnStep
) -> tuple[theory.Probes, int]:
    """Return the probes, and the number at their start that lie on the path of training."""
    measure, start = partial(gradients, run.plan), first_model(run.plan)
    found = []
    for end in _line(start, exact) if exact else _training(run, on_step):
        found.append(theory.probe(measure, [end]))
    on_path = len(found)
    for i, point in enumerate(_around(end, start, run.experiment.seed)):
        on_step("probing", i, _DIRECTIONS * len(_RADII))
        with contextlib.suppress(InputError):  # so far out, a deep model may overflow
            found.append(theory.probe(measure, [point]))
    norm2, variance = np.hstack([(probe.norm2, probe.variance) for probe in found])
    return theory.Probes(norm2, variance), on_path


def _training(run: Run, on_step: OnStep) -> Iterator[Parts]:
    """Yield the model at the start, and after rounds that are evenly spaced on a log scale."""
    rounds = run.experiment.rounds
    no_descent = InputError(
        f"Even without attackers, training at lr = {run.experiment.lr:g} does not lower the loss, "
        "so there is no minimum to measure at. Lower lr, or raise rounds."
    )
    with run.started() as loop:
        first = loop.evaluate(loop.model, final=False)["train_loss"]
        for stop in sorted(
            {0, *np.geomspace(1, rounds, _PATH_POINTS).round().astype(int).tolist()}
        ):
            while loop.round < stop:
                on_step("training without attackers", loop.round, rounds)
                if not loop.train_round():
                    raise no_descent
            loss = loop.evaluate(loop.model, final=False)["train_loss"]
            assert loss is not None and first is not None
            if not (loss < first if stop == rounds else np.isfinite(loss)):
                raise no_descent
            yield tuple(part.clone() for part in loop.model)


def _line(start: Parts, exact: theory.LeastSquares) -> Iterator[Parts]:
    """Yield points on the straight line to a known minimum, in place of training."""
    end = torch.from_numpy(exact.minimiser).to(start[0])
    for share in (*np.geomspace(1, 0.01, _PATH_POINTS).tolist(), 0.0):
        yield (end.lerp(start[0], share),)


def _around(end: Parts, start: Parts, seed: int) -> Iterator[Parts]:
    centre, covered = end[0], float((end[0] - start[0]).norm())
    for i in range(_DIRECTIONS):
        direction = torch.from_numpy(stream(seed, "direction", i).standard_normal(len(centre)))
        step = (direction * covered / direction.norm()).to(centre)
        for radius in _RADII:
            yield (centre + radius * step, *end[1:])
