"""Models, built in or the user's, with their loss and metric."""

from clients.learner import predicted_classes
from simulations.models.building import build_model
from simulations.models.objectives import build_loss, build_metrics
from simulations.models.zoo import MODELS, FlatLinear

__all__ = [
    "MODELS",
    "FlatLinear",
    "build_loss",
    "build_metrics",
    "build_model",
    "predicted_classes",
]
