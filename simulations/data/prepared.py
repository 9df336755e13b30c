"""`Data` for rows that a stored preprocessing has prepared, or for none at all."""

import torch

from simulations.config import DataSettings
from simulations.data.dataset import Data
from simulations.data.preprocessing import Preprocessing


def blank_data(settings: DataSettings, fitted: Preprocessing) -> Data:
    """Return two rows of zeros in the data's shape, which is all that a model is built from."""
    dtype = getattr(torch, settings.dtype)
    if scaling := fitted.scaling:
        shape = (len(scaling.keep),) if scaling.keep else scaling.shape
        x = torch.zeros(2, *shape, dtype=torch.int64 if scaling.indices else dtype)
    else:
        x = torch.zeros(2, fitted.width, dtype=dtype)
    return data_of(fitted, x, torch.zeros(2, dtype=torch.int64 if fitted.target.classes else dtype))


def data_of(fitted: Preprocessing, x: torch.Tensor, y: torch.Tensor) -> Data:
    """Return training rows that `fitted` has prepared."""
    target = fitted.target
    return Data(
        x,
        y,
        x[:0],
        y[:0],
        classes=len(target.classes) if target.classes else None,
        class_names=target.classes or (),
        target_mean=target.mean,
        target_std=target.std,
        preprocessing=fitted.model_dump(mode="json", exclude_none=True),
    )
