"""`Data` from rows that are already preprocessed, and files that hold such rows."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from clients.batches import InputDict, Inputs, pack_inputs, unpack_inputs
from simulations.config import DataSettings
from simulations.data.dataset import Data
from simulations.data.preprocessing import Preprocessing


def data_of(fitted: Preprocessing, x: Inputs, y: Tensor) -> Data:
    """Return `Data` with these preprocessed training rows and no test rows."""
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


def blank_data(settings: DataSettings, fitted: Preprocessing) -> Data:
    """Return two rows of zeros in the data's shape, which is enough to build its model."""

    def zeros(shape: tuple[int, ...], dtype: str | None) -> Tensor:
        return torch.zeros(2, *shape, dtype=getattr(torch, dtype or settings.dtype))

    x: Inputs
    if fitted.inputs:
        x = InputDict({name: zeros(own.shape, own.dtype) for name, own in fitted.inputs.items()})
    elif scaling := fitted.scaling:
        shape = (len(scaling.keep),) if scaling.keep else scaling.shape
        x = zeros(shape, "int64" if scaling.indices else None)
    else:
        x = zeros((fitted.width,), None)
    return data_of(fitted, x, zeros((), "int64" if fitted.target.classes else None))


def save_shard(path: Path, x: Inputs, y: Tensor) -> None:
    """Save preprocessed rows as a safetensors file."""
    save_file({name: t.contiguous() for name, t in (pack_inputs(x) | {"y": y}).items()}, path)


def load_shard(path: str | Path, fitted: Preprocessing) -> Data:
    """Read the rows that `save_shard` wrote, which `fitted` had been applied to."""
    tensors = load_file(path)
    y, x = tensors.pop("y"), unpack_inputs(tensors)
    if isinstance(x, InputDict):  # The file does not keep the order of the keys.
        x = InputDict({name: x.tensors[name] for name in fitted.inputs or ()})
    return data_of(fitted, x, y)
