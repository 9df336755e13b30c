"""What a metric is called and which way is better, and how a function becomes one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Metric:
    """A score of a model. `name` is its column in metrics.csv and its key in summary.json."""

    name: str
    label: str
    higher: bool | None = None
    """Whether higher is better. None if that is not known."""
    share: bool = False
    """Whether it runs from 0 to 1, and is shown as a percentage."""


def metric(*, higher: bool | None = None, label: str = "", share: bool = False) -> Callable[[F], F]:
    """Mark a function, or a method of an attack, as a metric that is named after it.

    >>> @metric(higher=False)
    ... def false_alarms(outputs, targets): ...
    >>> metric_of(false_alarms)
    Metric(name='false_alarms', label='false alarms', higher=False, share=False)
    """

    def mark(function: F) -> F:
        name = function.__name__
        marked: Any = function
        marked.fl_robust_metric = Metric(name, label or name.replace("_", " "), higher, share)
        return function

    return mark


def metric_of(function: object) -> Metric | None:
    """Return what `metric` recorded about a function, if it has marked it."""
    return getattr(function, "fl_robust_metric", None)
