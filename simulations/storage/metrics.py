"""The scores that a run records: the built-in ones, and those that its summary declares."""

from collections.abc import Mapping
from typing import Any

from fl_robust.metrics import Metric

Scores = dict[str, float | None]
"""A model's scores, by the names of their metrics."""

DECLARED = "metrics"
"""The summary's key that lists the metrics of the user's own functions and of the attack."""

METRICS = {
    metric.name: metric
    for metric in (
        Metric("test_accuracy", "test accuracy", higher=True, share=True),
        Metric("worst_class_accuracy", "worst-class accuracy", higher=True, share=True),
        Metric("test_rmse", "test RMSE", higher=False),
        Metric("test_loss", "test loss", higher=False),
        Metric("train_loss", "train loss", higher=False),
        Metric("test_metric", "test metric"),
    )
}


def metrics_of(summary: Mapping[str, Any]) -> dict[str, Metric]:
    """Return every metric that a run may have recorded, by its name."""
    return METRICS | {entry["name"]: Metric(**entry) for entry in summary.get(DECLARED, ())}
