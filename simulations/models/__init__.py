"""Models, built in or the user's, with their loss and metric."""

from simulations.models.building import build_model
from simulations.models.objectives import build_loss, build_metrics
from simulations.models.zoo import MODELS, FlatLinear

__all__ = ["MODELS", "FlatLinear", "build_loss", "build_metrics", "build_model"]
