"""The score by which a sweep is ranked."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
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
        if self.share and self.name in METRICS:  # an accuracy is null where there are no classes
            return summary.get(self.name) is not None
        return self.name in (summary if self.name in METRICS else declared_in(summary))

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


def measures_of(metrics: Iterable[Metric]) -> dict[str, Measure]:
    """Return the choices for `--score`. A metric without a direction gives `high_` and `low_`."""
    choices: dict[str, Measure] = {}
    for m in metrics:
        prefixes = {"high_": True, "low_": False} if m.higher is None else {"": m.higher}
        choices |= {p + m.name: Measure(m.name, m.label, up, m.share) for p, up in prefixes.items()}
    return choices


def choose_measure(summaries: Sequence[Mapping[str, Any]], name: str | None = None) -> Measure:
    """Return the named measure, or the first that all these runs have: accuracy, RMSE, train loss.

    Every run must have a built-in score. A declared one may belong to some of the attacks only.
    """
    declared = {key: metric for s in summaries for key, metric in declared_in(s).items()}
    measures = measures_of((METRICS | declared).values())
    usable = [
        choice
        for choice, measure in measures.items()
        if measure.name in declared or all(map(measure.recorded_in, summaries))
    ]
    if name is None:
        return measures[
            next((n for n in ("test_accuracy", "test_rmse") if n in usable), "train_loss")
        ]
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
