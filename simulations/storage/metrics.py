"""The registry of what a run measures, with each figure's label, direction and format."""

from collections.abc import Mapping
from typing import Any

from fl_robust.errors import InputError
from fl_robust.metrics import Metric

Scores = dict[str, float | None]
"""A model's scores, by the names of their metrics."""

DECLARED = "metrics"
"""The summary's key that lists the metrics of the user's own functions and of the attack."""


def _by_name(*metrics: Metric) -> dict[str, Metric]:
    return {metric.name: metric for metric in metrics}


METRICS = _by_name(
    Metric("test_accuracy", "test accuracy", higher=True, share=True),
    Metric("worst_class_accuracy", "worst-class accuracy", higher=True, share=True),
    Metric("test_rmse", "test RMSE", higher=False),
    Metric("test_loss", "test loss", higher=False),
    Metric("train_loss", "train loss", higher=False),
    Metric("test_metric", "test metric"),
)
"""The built-in scores of a model."""

COUNTS = _by_name(
    Metric("refused_replies", "refused replies"),
    Metric("rounds_over_f", "rounds with more than f attackers"),
    Metric("padded_rounds", "rounds with too few replies for the rule"),
    Metric("skipped_rounds", "skipped rounds"),
)
"""Counts of what went wrong during training."""

STATISTICS = COUNTS | _by_name(
    Metric("kappa_mean", "mean κ"),
    Metric("kappa_max", "largest κ"),
    Metric("byzantine_weight", "attackers' weight", share=True),
    Metric("seconds_per_round", "seconds per round"),
)
"""What a run measures about its rounds. Sweeps are not ranked by these."""

GROUPS = {
    "accuracy": ("test_accuracy", "worst_class_accuracy"),
    "loss": ("train_loss", "test_loss"),
    "measured κ": ("kappa_mean", "kappa_max"),
}
"""Figures that share a plot, by its title. A one-line summary gives only the first of each."""


def declared_in(summary: Mapping[str, Any]) -> dict[str, Metric]:
    """Return the metrics that the user's functions and the attack added to a run."""
    try:
        return _by_name(*(Metric(**entry) for entry in summary.get(DECLARED, ())))
    except TypeError as error:
        raise InputError(f"The {DECLARED} in a run's summary.json are damaged: {error}") from None


def metrics_of(summary: Mapping[str, Any]) -> dict[str, Metric]:
    """Return every metric that a run may have recorded, by its name."""
    return METRICS | declared_in(summary)


def format_value(metric: Metric, value: float | None) -> str:
    """Write a share as a percentage, a count in full, and anything else to four digits."""
    spec = "z.1%" if metric.share else ",.0f" if metric.name in COUNTS else ".4g"
    return "" if value is None else format(value, spec)


def describe_scores(scores: Mapping[str, Any], metrics: Mapping[str, Metric] = METRICS) -> str:
    """Return a model's main scores in one line.

    >>> describe_scores({"test_accuracy": 0.95, "test_loss": 0.3, "train_loss": 0.123456})
    'test accuracy 95.0%, train loss 0.1235'
    """
    secondary = {name for group in GROUPS.values() for name in group[1:]}
    return ", ".join(
        f"{metric.label} {format_value(metric, scores[name])}"
        for name, metric in metrics.items()
        if scores.get(name) is not None and name not in secondary
    )
