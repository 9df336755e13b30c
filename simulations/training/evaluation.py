"""Scoring a model on the honest clients' training rows and on the test rows."""

import math
from typing import Protocol

import torch
from torch import Tensor

from fl_robust.layout import Parts
from simulations.experiment.plan import Plan
from simulations.models.objectives import build_metric, predicted

Scores = dict[str, float | None]


class Evaluate(Protocol):
    def __call__(self, model: Parts, *, final: bool) -> Scores:
        """Return the same keys each time, `train_loss` among them."""


class Evaluator:
    """Scores a simulation. Until the final call, each split is thinned to `eval_samples` rows."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._metric = build_metric(plan.experiment, plan.data)

    def __call__(self, model: Parts, *, final: bool) -> Scores:
        limit = 0 if final else self._plan.experiment.eval_samples
        return {"train_loss": self._honest_loss(model, limit), **self._test(model, limit)}

    def _honest_loss(self, model: Parts, limit: int) -> float:
        """The clients' mean losses, counted equally, plus the weight decay."""
        plan = self._plan
        x, y = plan.data.x_train, plan.data.y_train
        step = _stride(len(x), limit)
        losses = [
            plan.learner.loss(
                self._predict(model, x[span][::step]), y[span][::step].to(plan.device)
            )
            for span in plan.spans
        ]
        loss = float(torch.stack(losses).double().mean())
        if decay := plan.experiment.weight_decay:
            loss += decay / 2 * float(model[0].double().square().sum())
        return loss

    def _test(self, model: Parts, limit: int) -> Scores:
        data = self._plan.data
        if not len(data.x_test):
            return {"test_accuracy": None}
        step = _stride(len(data.x_test), limit)
        outputs, y = self._predict(model, data.x_test[::step]).cpu(), data.y_test[::step]
        on_device = outputs.to(self._plan.device), y.to(self._plan.device)
        scores: Scores = {"test_loss": float(self._plan.learner.loss(*on_device))}
        guesses = predicted(outputs, data.classes)
        if data.classes is None:
            error = guesses.double() - y.double()
            scores["test_accuracy"] = None
            scores["test_rmse"] = float(error.square().mean().sqrt()) * data.target_std
        else:
            right = (guesses == y) & outputs.reshape(len(y), -1).isfinite().all(1)
            counts = y.bincount()
            recall = y[right].bincount(minlength=len(counts)).double() / counts
            scores["test_accuracy"] = int(right.sum()) / len(y)
            scores["worst_class_accuracy"] = float(recall[counts > 0].min())
        if self._metric is not None:
            scores["test_metric"] = float(self._metric(outputs, y))
        return scores

    def _predict(self, model: Parts, x: Tensor) -> Tensor:
        return self._plan.learner.predict(self._plan.layout, model, x)


def _stride(rows: int, limit: int) -> int:
    return math.ceil(rows / limit) if limit else 1
