"""The rows that the server keeps for a rule that needs a trusted update."""

from dataclasses import replace

import torch
from torch import Tensor

from clients.batches import Inputs
from fl_robust import InputError
from fl_robust.seeding import stream
from simulations.config import Experiment
from simulations.data.dataset import Data


def take_server_rows(
    data: Data, experiment: Experiment
) -> tuple[Data, tuple[Inputs, Tensor] | None]:
    """Take `server_samples` training rows out, evenly over the classes, but at most half of any."""
    if not (count := experiment.server_samples):
        return data, None
    x, y = data.x_train, data.y_train
    order = torch.from_numpy(stream(experiment.seed, "server samples").permutation(len(y)))
    labels = y[order] if data.classes else torch.zeros_like(order)
    sizes, by_class = labels.bincount(), labels.argsort(stable=True)
    rank = torch.empty_like(order)  # each row's place among those of its class
    rank[by_class] = torch.arange(len(y)) - (sizes.cumsum(0) - sizes)[labels[by_class]]
    allowed = rank < sizes[labels] // 2
    if count > allowed.sum():
        raise InputError(
            f"server_samples = {count:,}, but the server takes at most half of the training rows "
            f"of each class: {int(allowed.sum()):,} in all."
        )
    taken = order[allowed][rank[allowed].argsort(stable=True)[:count]]
    left = torch.ones(len(y), dtype=torch.bool).index_fill_(0, taken, False).nonzero()[:, 0]
    sites = None if data.site_train is None else data.site_train[left]
    if sites is not None and data.sites and len(sites.unique()) < len(data.sites):
        raise InputError(f"server_samples = {count:,} takes all of a site's rows. Lower it.")
    rest = replace(data, x_train=x.index_select(0, left), y_train=y[left], site_train=sites)
    return rest, (x.index_select(0, taken), y[taken])
