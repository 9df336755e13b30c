"""Putting the training rows in the order of their clients, which copies them all."""

from dataclasses import replace
from itertools import accumulate, pairwise

import torch

from simulations.config import DataSettings
from simulations.data.dataset import Data
from simulations.data.partitions import split

Split = tuple[Data, list[slice]]
"""The data in the order of its clients, and each one's training rows."""


class Splitter:
    """Splits data, and keeps the last split for runs that would make the same."""

    def __init__(self) -> None:
        self._kept: tuple[Data, tuple[str, int, int], Split] | None = None

    def __call__(self, data: Data, settings: DataSettings, clients: int) -> Split:
        key = settings.partition, settings.seed, clients
        if not (self._kept and self._kept[0] is data and self._kept[1] == key and self._intact()):
            self._kept = None
            self._kept = data, key, _ordered(data, split(data, settings, clients))
        return self._kept[2]

    def _intact(self) -> bool:
        """A user's model or loss may have written to its input."""
        assert self._kept is not None
        data = self._kept[2][0]
        return data.x_train._version == data.y_train._version == 0


def _ordered(data: Data, shards: list[torch.Tensor]) -> Split:
    order = torch.cat(shards)
    data = replace(data, x_train=data.x_train.index_select(0, order), y_train=data.y_train[order])
    if data.site_train is not None:
        data = replace(data, site_train=data.site_train[order])
    return data, [slice(*ends) for ends in pairwise(accumulate(map(len, shards), initial=0))]
