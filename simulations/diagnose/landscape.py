"""The honest clients' losses in an experiment, in the forms that the theory takes."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors.torch import load_file
from torch import Tensor

from fl_robust.layout import Parts
from fl_robust.seeding import derive_seed
from fl_robust.theory import LeastSquares
from simulations.experiment.plan import Plan
from simulations.models import FlatLinear
from simulations.storage.run_folder import MODEL

MOST_EXACT_PARAMETERS = 1000
"""The closed forms take time cubic in the number of parameters, for each client."""


def gradients(plan: Plan, model: Parts) -> Iterator[Tensor]:
    """Yield each honest client's gradient on all its rows. They may share one buffer."""
    experiment, data = plan.experiment, plan.data
    for index, span in enumerate(plan.spans):
        x, y = data.x_train[span].to(plan.device), data.y_train[span].to(plan.device)
        seed = derive_seed(experiment.seed, "probe", index)
        yield plan.learner.gradient(
            plan.layout, model, x, y, seed=seed, weight_decay=experiment.weight_decay
        )[0]


def least_squares(plan: Plan) -> LeastSquares | None:
    """Return the problem in closed form, if it has one. Its parameters are in the model's order."""
    model, data = plan.learner.model, plan.data
    if type(model) is not FlatLinear or data.classes or plan.experiment.loss:
        return None
    if plan.layout.sizes[0] > MOST_EXACT_PARAMETERS or not isinstance(data.x_train, Tensor):
        return None
    x, y = data.x_train.flatten(1).double().numpy(), data.y_train.double().numpy()
    if model.bias is not None:
        x = np.column_stack([x, np.ones(len(x))])
    return LeastSquares(((x[span], y[span]) for span in plan.spans), plan.experiment.weight_decay)


def first_model(plan: Plan) -> Parts:
    return plan.layout.pack(plan.learner.model.state_dict(), plan.device)


def saved_model(plan: Plan, run: Path) -> Parts:
    """Read the model with which the run in this folder ended."""
    return plan.layout.pack(load_file(run / MODEL), plan.device)
