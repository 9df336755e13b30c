"""The honest clients' losses, in the forms that the theory takes, and where to probe them."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from fl_robust import InputError, theory
from fl_robust.layout import Parts
from fl_robust.seeding import derive_seed, stream
from simulations.experiment.plan import Plan
from simulations.models import FlatLinear
from simulations.runner import Run
from simulations.storage.run_folder import MODEL

OnStep = Callable[[str, int, int], None]
"""A progress callback, which gets the stage's name, its steps done, and its total steps."""

MOST_EXACT_PARAMETERS = 1000
"""The closed forms take time cubic in the number of parameters, for each client."""

_PATH_POINTS = 12
_DIRECTIONS = 3
_RADII = (0.5, 2, 8, 32)
"""In units of the distance that training covered."""


def gradients(plan: Plan, model: Parts) -> Iterator[Tensor]:
    """Yield each honest client's gradient on all its rows. They may share one buffer."""
    experiment, data = plan.experiment, plan.data
    for index, span in enumerate(plan.spans):
        x, y = data.x_train[span].to(plan.device), data.y_train[span].to(plan.device)
        seed = derive_seed(experiment.seed, "probe", index)
        yield plan.learner.gradient(
            plan.layout, model, x, y, seed=seed, weight_decay=experiment.weight_decay
        )[0]


def least_squares(plan: Plan) -> theory.LeastSquares | None:
    """Return the problem in closed form, if it has one. Its parameters are in the model's order."""
    model, data = plan.learner.model, plan.data
    if type(model) is not FlatLinear or data.classes or plan.experiment.loss:
        return None
    if plan.layout.sizes[0] > MOST_EXACT_PARAMETERS or not isinstance(data.x_train, Tensor):
        return None
    x, y = data.x_train.flatten(1).double().numpy(), data.y_train.double().numpy()
    if model.bias is not None:
        x = np.column_stack([x, np.ones(len(x))])
    clients = ((x[span], y[span]) for span in plan.spans)
    return theory.LeastSquares(clients, plan.experiment.weight_decay)


def first_model(plan: Plan) -> Parts:
    return plan.layout.pack(plan.learner.model.state_dict(), plan.device)


def saved_model(plan: Plan, run: Path) -> Parts:
    """Read the model with which the run in this folder ended."""
    return plan.layout.pack(load_file(run / MODEL), plan.device)


def explore(
    run: Run, exact: theory.LeastSquares | None, on_step: OnStep
) -> tuple[theory.Probes, int]:
    """Probe along a run without attackers, and in random directions from its end.

    Return the probes, and the number at their start that lie on the path of training.
    """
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
        stops = np.geomspace(1, rounds, _PATH_POINTS).round().astype(int).tolist()
        for stop in sorted({0, *stops}):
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
