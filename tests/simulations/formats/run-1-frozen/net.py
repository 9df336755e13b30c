from torch import nn


def build(in_features, num_classes):
    frozen = nn.Linear(in_features, 4).requires_grad_(False)
    return nn.Sequential(nn.Flatten(), frozen, nn.BatchNorm1d(4), nn.Linear(4, num_classes))
