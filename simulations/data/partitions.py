"""How the training rows are shared among the honest clients. Every row goes to exactly one."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fl_robust.errors import InputError
from fl_robust.seeding import stream
from fl_robust.spec import Registry
from simulations.config import DataSettings
from simulations.data.dataset import Data

Partition = Callable[[Data, int, np.random.Generator], np.ndarray]
"""From the data, the number of clients and a generator to the client of each training row."""

PARTITIONS: Registry[Partition] = Registry("partition")


def split(data: Data, settings: DataSettings, clients: int) -> list[Tensor]:
    """Return the indices of each client's training rows, in increasing order. None is empty."""
    rows = len(data.y_train)
    if not 1 <= clients <= rows:
        raise InputError(
            f"{rows} training rows cannot be shared among {clients} honest clients. "
            "Use fewer clients or more data."
        )
    owner = PARTITIONS.build(settings.partition)(data, clients, stream(settings.seed, "partition"))
    sizes = np.bincount(owner, minlength=clients)
    if len(owner) != rows or len(sizes) != clients or not sizes.all():
        raise InputError(
            f"The partition {settings.partition} must give each row a client and each of the "
            f"{clients} clients a row. Use fewer clients or more data."
        )
    return list(torch.from_numpy(np.argsort(owner, kind="stable")).split(sizes.tolist()))


def follows_sites(settings: DataSettings) -> bool:
    """Tell whether the partition keeps the data's natural clients, where it has any."""
    return isinstance(PARTITIONS.build(settings.partition), Auto | Column)


def site_column(settings: DataSettings) -> str | None:
    """Return the column that the partition splits a table by, if it does."""
    partition = PARTITIONS.build(settings.partition)
    return str(partition.name) if isinstance(partition, Column) else None


def describe(data: Data, settings: DataSettings) -> str:
    """Name the partition for a reader, with `auto` spelt out."""
    if not isinstance(PARTITIONS.build(settings.partition), Auto):
        return settings.partition
    return "by site" if data.sites else f"dirichlet(beta={Dirichlet.beta})"


@PARTITIONS.register("auto")
@dataclass(frozen=True)
class Auto:
    """The data's own sites if it has any, and dirichlet(beta=0.5) otherwise."""

    def __call__(self, data: Data, clients: int, rng: np.random.Generator) -> np.ndarray:
        return _by_site(data, clients) if data.sites else Dirichlet()(data, clients, rng)


@PARTITIONS.register("column")
@dataclass(frozen=True)
class Column:
    """One client for each value in a table's column, which the model does not see."""

    name: str | int

    def __call__(self, data: Data, clients: int, rng: np.random.Generator) -> np.ndarray:
        return _by_site(data, clients)


@PARTITIONS.register("iid")
def iid() -> Partition:
    """Equal shares of the shuffled rows."""
    return Gamma(1.0)


@PARTITIONS.register("sorted")
def sorted_by_target() -> Partition:
    """Equal shares of the rows sorted by their target."""
    return Gamma(0.0)


@PARTITIONS.register("gamma")
@dataclass(frozen=True)
class Gamma:
    """Equal shares, with the fraction `similarity` dealt at random and the rest sorted."""

    similarity: float = 0.1

    def __post_init__(self) -> None:
        if not 0 <= self.similarity <= 1:
            raise InputError(f"gamma: similarity must be from 0 to 1, not {self.similarity}.")

    def __call__(self, data: Data, clients: int, rng: np.random.Generator) -> np.ndarray:
        y = data.y_train.double().numpy()
        order = rng.permutation(len(y))
        shuffled = round(self.similarity * len(y))
        rest = order[shuffled:]
        order[shuffled:] = rest[np.argsort(y[rest], kind="stable")]
        # Round-robin gives equal sizes. Sorting its tail gives each client a run of sorted rows.
        turns = np.arange(len(y)) % clients
        turns[shuffled:].sort()
        owner = np.empty_like(turns)
        owner[order] = turns
        return owner


@PARTITIONS.register("dirichlet")
@dataclass(frozen=True)
class Dirichlet:
    """Each class is shared in proportions drawn from Dirichlet(beta). Small beta, strong skew."""

    beta: float = 0.5

    def __post_init__(self) -> None:
        if not 0 < self.beta <= 1e100:
            raise InputError(f"dirichlet: beta must be a finite number above 0, not {self.beta}.")

    def __call__(self, data: Data, clients: int, rng: np.random.Generator) -> np.ndarray:
        groups = _shuffled_classes(data, rng)
        counts = np.array(
            [rng.multinomial(len(rows), rng.dirichlet([self.beta] * clients)) for rows in groups]
        )
        # Redrawing until no client is empty might never end. Instead an empty client takes a few
        # rows of one class from the largest client, which keeps the split as skewed as it was.
        sizes = counts.sum(axis=0)
        few = min(10, max(1, len(data.y_train) // (4 * clients)))
        for empty in np.flatnonzero(sizes == 0):
            largest = sizes.argmax()
            label = counts[:, largest].argmax()
            moved = min(few, counts[label, largest], sizes[largest] // 2)
            counts[label, [largest, empty]] += -moved, moved
            sizes[[largest, empty]] += -moved, moved
        return _assign(groups, counts)


@PARTITIONS.register("classes")
@dataclass(frozen=True)
class Classes:
    """Each client holds exactly k classes, and a class is shared equally among its holders."""

    k: int = 3

    def __call__(self, data: Data, clients: int, rng: np.random.Generator) -> np.ndarray:
        groups = _shuffled_classes(data, rng)
        sizes, least = np.array([len(rows) for rows in groups]), -(-len(groups) // clients)
        if not least <= self.k <= len(groups):
            raise InputError(
                f"With {len(groups)} classes and {clients} honest clients, classes(k) needs k from "
                f"{least} to {len(groups)}, not {self.k}."
            )
        holds = np.zeros((len(groups), clients), dtype=bool)
        for client in range(clients):
            # The classes with the fewest holders so far, if they still have a row to give.
            holders = holds.sum(axis=1)
            chosen = np.lexsort((rng.random(len(groups)), holders, holders >= sizes))[: self.k]
            holds[chosen, client] = True
        holders = holds.sum(axis=1)
        if (holders > sizes).any():
            raise InputError(
                f"There are too few rows to give {clients} clients {self.k} classes each. "
                "Use a smaller k, fewer clients or more data."
            )
        share, extra = np.divmod(sizes, holders)
        return _assign(groups, holds * (share[:, None] + (holds.cumsum(axis=1) <= extra[:, None])))


def _shuffled_classes(data: Data, rng: np.random.Generator) -> list[np.ndarray]:
    """Return each class's rows, shuffled. For regression the target's deciles are the classes."""
    y = data.y_train.double().numpy()
    if data.classes is None:
        y = np.searchsorted(np.quantile(y, np.arange(1, 10) / 10), y)
    order = rng.permutation(len(y))
    order = order[np.argsort(y[order], kind="stable")]
    return np.split(order, np.flatnonzero(np.diff(y[order])) + 1)


def _assign(groups: list[np.ndarray], counts: np.ndarray) -> np.ndarray:
    """Give client j `counts[i, j]` rows of group i."""
    owner = np.empty(counts.sum(), dtype=np.int64)
    for rows, shares in zip(groups, counts, strict=True):
        owner[rows] = np.repeat(np.arange(len(shares)), shares)
    return owner


def _by_site(data: Data, clients: int) -> np.ndarray:
    if data.sites is None or data.site_train is None:
        raise InputError("The partition column(name) needs a table. Choose another for this data.")
    if clients != len(data.sites):
        raise InputError(
            f"The data has {len(data.sites)} sites, so there are {len(data.sites)} honest clients, "
            f"not {clients}. Leave the number of clients unset, or choose another partition."
        )
    return data.site_train.numpy()
