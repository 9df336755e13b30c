"""The records that hold data: `Source` and `Samples` as read, and `Data` ready to train on."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from clients.batches import Inputs
from fl_robust.errors import InputError
from simulations.config import DataSettings


@dataclass(frozen=True)
class Data:
    """CPU tensors ready for the model. Images are NCHW, and the test split may be empty."""

    x_train: Inputs
    y_train: Tensor
    """Class indices (int64), or for regression floats of shape (N,)."""
    x_test: Inputs
    y_test: Tensor
    classes: int | None = None
    """None for regression."""
    class_names: tuple[str, ...] = ()
    sites: tuple[str, ...] | None = None
    """The natural clients, when the data or the partition fixes them."""
    site_train: Tensor | None = None
    """Each training row's index into `sites`."""
    target_mean: float = 0.0
    target_std: float = 1.0
    """A regression target in its own units is `y * target_std + target_mean`."""
    notes: list[str] = field(default_factory=list)
    preprocessing: dict[str, Any] | None = None
    fingerprint: str = ""
    left_out: list[str] = field(default_factory=list)
    """Those of the notes that name files, sheets or arrays that are not used."""
    unused: dict[str, str] = field(default_factory=dict)
    """Keys that had no effect on this data but were allowed, each with the reason."""


@dataclass(frozen=True)
class Samples:
    """Inputs and targets before preprocessing.

    `x` is an array or a table's DataFrame. A dict of inputs is a structured array, with a field
    for each key.
    """

    x: Any
    y: np.ndarray
    site: np.ndarray | None = None
    """Each row's index into the source's `sites`."""

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: np.ndarray) -> "Samples":
        """Return the rows at these positions."""
        site = None if self.site is None else self.site[rows]
        return replace(self, x=self.x.take(rows, axis=0), y=self.y[rows], site=site)


@dataclass(frozen=True)
class Source:
    """What a reader found, before anything is held out, fitted or scaled."""

    train: Samples
    test: Samples | None = None
    sites: tuple[str, ...] | None = None
    class_names: tuple[str, ...] | None = None
    """Set if the labels are already indices into these names."""
    pixel_max: float = 1.0
    """The value of a white pixel, such as 255."""
    scaled: bool = False
    """Whether the inputs need no standardizing by default."""
    indices: bool = False
    """Whether the inputs stay integers, as token ids do."""
    target: str | None = None
    notes: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """Notes that name the files, sheets or arrays that were not read."""
    unused: dict[str, str] = field(default_factory=dict)
    """The keys that had no effect on it, each with the reason."""


def sample_shape(x: np.ndarray) -> tuple[int, ...] | dict[str, tuple[int, ...]]:
    """Return the shape of one sample, or for a dict of inputs the shape of each by its key."""
    return {name: x[name].shape[1:] for name in x.dtype.names or ()} or x.shape[1:]


def check_size(size: float, what: str, settings: DataSettings) -> None:
    """Refuse data that would take `size` bytes of memory, if that is past the limit."""
    if size > settings.max_data_gb * 1e9:
        raise InputError(
            f"{what} would take about {size / 1e9:.3g} GB of memory, past the limit of "
            f"{settings.max_data_gb:g} GB. Use less data, or raise max_data_gb."
        )
