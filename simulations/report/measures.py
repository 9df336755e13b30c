"""The score by which a sweep is ranked."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fl_robust.errors import InputError, unknown
from fl_robust.metrics import Metric
from simulations.storage.metrics import METRICS, declared_in, format_value


@dataclass(frozen=True)
class Measure(Metric):
    """A metric whose direction is known, so that runs can be ranked by it."""

    higher: bool = True

    @property
    def worst_possible(self) -> float:
        """The score of a run that diverged."""
        low, high = (0.0, 1.0) if self.share else (-math.inf, math.inf)
        return low if self.higher else high

    @property
    def geometric(self) -> bool:
        """Whether it is an error or a loss, whose scale may differ between settings."""
        return not (self.higher or self.share)

    def recorded_in(self, summary: Mapping[str, Any]) -> bool:
        """Tell whether a run has this score. It is null if it overflowed."""
        if self.name in declared_in(summary):
            return True
        # A built-in accuracy is null only where there are no classes.
        return self.name in summary and not (self.share and summary[self.name] is None)

    def of(self, summary: Mapping[str, Any]) -> float:
        """Return the score of a run that has ended."""
        value = summary.get(self.name)
        return self.worst_possible if value is None or summary["status"] == "diverged" else value

    def badness(self, value: float) -> float:
        """Return a sort key that puts the best value first."""
        return -value if self.higher else value

    def average(self, values: Sequence[float]) -> float:
        """Average over settings."""
        if not self.geometric or len(values) == 1 or min(values) <= 0:
            return mean(values)
        return math.exp(mean([math.log(value) for value in values]))

    def text(self, value: float | None) -> str:
        return format_value(self, value) if math.isfinite(value or 0) else "diverged"


def choose_measure(summaries: Sequence[Mapping[str, Any]], name: str | None = None) -> Measure:
    """Return the named measure, or the first that all these runs have: accuracy, RMSE, train loss.

    Every run must have a built-in score. A declared one may belong to some of the attacks only.
    A metric without a direction is chosen as `high_NAME` or `low_NAME`.
    """
    declared = {key: metric for s in summaries for key, metric in declared_in(s).items()}
    measures = {}
    for m in (METRICS | declared).values():
        prefixes = {"high_": True, "low_": False} if m.higher is None else {"": m.higher}
        for prefix, higher in prefixes.items():
            measures[prefix + m.name] = Measure(m.name, m.label, higher, m.share)
    usable = [
        choice
        for choice, measure in measures.items()
        if measure.name in declared or all(map(measure.recorded_in, summaries))
    ]
    if name is None:
        defaults = (choice for choice in ("test_accuracy", "test_rmse") if choice in usable)
        return measures[next(defaults, "train_loss")]
    if name not in measures and f"high_{name}" in measures:
        raise InputError(f"Say which way is better: --score high_{name} or --score low_{name}.")
    if name not in measures:
        raise unknown("score", name, measures)
    if name not in usable:
        raise InputError(f"Not all of these runs have a {name}. Choose among {', '.join(usable)}.")
    return measures[name]


def mean(values: Sequence[float]) -> float:
    """Average without overflow, and to the same last bit in any order."""
    return math.fsum(value / len(values) for value in values)


def deviation(values: Sequence[float]) -> float | None:
    """Return the standard deviation of two or more finite values."""
    return statistics.stdev(values) if len(values) > 1 and all(map(math.isfinite, values)) else None
