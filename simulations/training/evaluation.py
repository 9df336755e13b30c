"""Scoring a model on the honest clients' training rows and on the test rows."""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from clients.batches import Inputs, as_given, as_inputs
from fl_robust import Attack, InputError
from fl_robust.layout import Parts
from simulations.experiment.plan import Plan
from simulations.models.objectives import predicted
from simulations.plugins.loading import seeded, user_code
from simulations.storage.metrics import DECLARED, METRICS, STATISTICS, Scores
from simulations.storage.run_folder import INPUT_KEYS

_SUMMARY_KEYS = (*INPUT_KEYS, "status", "round", "rounds", "guaranteed", "device", DECLARED)


class Evaluator:
    """Scores a simulation. Until the final call, each split is thinned to `eval_samples` rows.

    Attributes:
        names: Of the scores that it gives where there are test rows, in their order.
        declared: The metrics that the summary must describe, as they are not built in.
    """

    def __init__(self, plan: Plan, attack: Attack | None = None) -> None:
        self._plan, self._own = plan, plan.metrics
        self._attacks = attack.metrics() if attack else {}
        metrics = [*(metric for metric, _ in self._own), *self._attacks]
        self.declared = [metric for metric in metrics if metric != METRICS.get(metric.name)]
        by_task = "worst_class_accuracy" if plan.data.classes else "test_rmse"
        self.names = ["train_loss", "test_loss", "test_accuracy", by_task]
        self.names += (metric.name for metric in metrics)
        taken = {*METRICS, *_SUMMARY_KEYS, *STATISTICS} - {"test_metric"}
        for name, count in Counter([*taken, *(metric.name for metric in metrics)]).items():
            if count > 1:
                raise InputError(f"A run already records {name}. Rename your metric's function.")

    def __call__(self, model: Parts, *, final: bool, report: object = None) -> Scores:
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
        x, y = data.x_test[::step], data.y_test[::step]
        outputs = self._predict(model, x).cpu()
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
        scores |= {metric.name: score(outputs, y) for metric, score in self._own}

        def predict(rows: Any) -> Tensor:
            return self._predict(model, as_inputs(rows)).cpu()

        for metric, measure in self._attacks.items():
            with (
                seeded(self._plan.experiment.seed, "metric"),
                user_code(f"The metric {metric.name}"),
            ):
                scores[metric.name] = float(measure(predict, as_given(x.clone()), y.clone()))
        return scores

    def _predict(self, model: Parts, x: Inputs) -> Tensor:
        return self._plan.learner.predict(self._plan.layout, model, x)


def _stride(rows: int, limit: int) -> int:
    return math.ceil(rows / limit) if limit else 1
