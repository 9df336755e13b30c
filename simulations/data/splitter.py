"""Sorting the training rows by client, so that each client's rows are one slice."""

from dataclasses import replace
from itertools import accumulate, pairwise

import torch

from clients.batches import pack_inputs
from simulations.config import DataSettings
from simulations.data.dataset import Data
from simulations.data.partitions import split

Split = tuple[Data, list[slice]]
"""The data in the order of its clients, and each one's training rows."""


class Splitter:
    """Splits data among clients. A split copies all rows, so the last one is kept for reuse."""

    def __init__(self) -> None:
        self._kept: tuple[Data, tuple[str, int, int], Split] | None = None

    def __call__(self, data: Data, settings: DataSettings, clients: int) -> Split:
        key, kept = (settings.partition, settings.seed, clients), self._kept
        if not (kept and kept[0] is data and kept[1] == key and _unmodified(kept[2][0])):
            self._kept = kept = None  # Free the old copy before making the new one.
            self._kept = kept = data, key, _ordered(data, split(data, settings, clients))
        return kept[2]


def _unmodified(data: Data) -> bool:
    """Tell that no user's model or loss has changed the training rows in place."""
    return not any(t._version for t in (*pack_inputs(data.x_train).values(), data.y_train))


def _ordered(data: Data, shards: list[torch.Tensor]) -> Split:
    order = torch.cat(shards)
    data = replace(data, x_train=data.x_train.index_select(0, order), y_train=data.y_train[order])
    if data.site_train is not None:
        data = replace(data, site_train=data.site_train[order])
    return data, [slice(*ends) for ends in pairwise(accumulate(map(len, shards), initial=0))]
