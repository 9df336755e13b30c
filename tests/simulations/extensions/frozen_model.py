"""A model with a frozen layer."""

from torch import nn


def build(in_features, num_classes, width=32, depth=1):
    frozen = [nn.Linear(in_features, width), *(nn.Linear(width, width) for _ in range(depth - 1))]
    features = nn.Sequential(nn.Flatten(), *frozen, nn.ReLU()).requires_grad_(False)
    return nn.Sequential(features, nn.Linear(width, num_classes))
