"""Flower strategies that screen their replies and aggregate them with a robust rule."""

from strategies.base import DEFAULT_AGGREGATOR, RobustStrategy
from strategies.fedavg import RobustFedAvg
from strategies.incidents import Incident
from strategies.outcomes import RoundResult
from strategies.sgd import RobustSGD

__all__ = [
    "DEFAULT_AGGREGATOR",
    "Incident",
    "RobustFedAvg",
    "RobustSGD",
    "RobustStrategy",
    "RoundResult",
]
