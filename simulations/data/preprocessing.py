"""How raw samples become a model's inputs: fitted on training rows once, and kept as JSON."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from torch import Tensor

from clients.batches import InputDict, Inputs
from fl_robust.errors import InputError
from simulations.data.files import reading
from simulations.data.names import fold, label_name, natural_order, some

if TYPE_CHECKING:
    import pandas as pd

Positive = Annotated[float, Field(gt=0)]


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Target(_Record):
    """Class names in the order of the model's outputs, or a regression target's scaling."""

    name: str | None = None
    classes: tuple[str, ...] | None = None
    mean: float = 0.0
    std: Positive = 1.0

    def encode(self, y: np.ndarray) -> np.ndarray:
        """Return class indices, or scaled numbers."""
        if self.classes is None:
            if y.dtype.kind in "US":
                raise InputError("The preprocessing is for regression, but the targets are text.")
            return (y.astype(np.float64) - self.mean) / self.std
        values, inverse = np.unique(y, return_inverse=True)
        exact = {name: i for i, name in enumerate(self.classes)}
        folded = {fold(name): i for name, i in exact.items()}
        index = [exact.get(name, folded.get(fold(name))) for name in map(label_name, values)]
        if None in index:
            raise InputError(
                f"The label {label_name(values[index.index(None)])!r} is not among the "
                f"preprocessing's classes ({some(self.classes)}). Correct it, or add it to them."
            )
        return np.array(index, dtype=np.int64)[inverse]


class Column(_Record):
    """A table's column: one 0/1 input for each category, or one scaled number."""

    name: str
    categories: tuple[str, ...] | None = None
    fill: float = 0.0
    """The value that replaces an empty cell."""
    mean: float = 0.0
    std: Positive = 1.0

    @property
    def width(self) -> int:
        """The number of inputs that the column becomes."""
        return 1 if self.categories is None else len(self.categories)

    @classmethod
    def fit(cls, name: str, cells: "pd.Series", scale: bool) -> Self:
        """Find a column's categories, or its median, mean and standard deviation."""
        if cells.dtype == object:
            categories = sorted(set(cells.unique()) - {""}, key=natural_order)
            return cls(name=name, categories=tuple(categories))
        fill = float(cells.median()) if cells.notna().any() else 0.0
        mean, std = mean_and_std(cells.fillna(fill).to_numpy()) if scale else (0.0, 1.0)
        return cls(name=name, fill=fill, mean=mean, std=std)

    def encode(self, cells: "pd.Series") -> np.ndarray:
        """Return the inputs in shape (width, rows). An empty or unknown category is all zeros."""
        if self.categories is not None:
            return np.arange(self.width)[:, None] == self._category_index(cells)
        with np.errstate(over="ignore"):
            return (cells.fillna(self.fill).to_numpy()[None] - self.mean) / self.std

    def describe(self, cells: "pd.Series") -> str:
        """Say how the training cells are read. Refuse them if none is a known category."""
        if self.categories is None:
            note = "number" + (f", {cells.min():g} to {cells.max():g}" if cells.count() else "")
            empty = cells.isna().sum()
            return note + (f"; {empty:,} empty cells count as {self.fill:g}" if empty else "")
        note = f"{len(self.categories)} categories ({some(self.categories)})"
        filled = cells[cells != ""]
        unknown = filled[self._category_index(filled) < 0]
        if len(unknown) == len(filled) > 0 and self.categories:
            raise InputError(
                f"The column {self.name!r} holds {some(unknown.unique())}, but the preprocessing "
                f"knows only {some(self.categories)}. Use its spellings, or add these to its "
                "categories."
            )
        if len(filled) < len(cells):
            note += f"; {len(cells) - len(filled):,} empty cells count as none of them"
        if len(unknown):
            note += f"; {len(unknown):,} cells ({some(unknown.unique())}) count as empty"
        return note

    def _category_index(self, cells: "pd.Series") -> np.ndarray:
        codes, words = cells.factorize()
        index = {fold(category): i for i, category in enumerate(self.categories or ())}
        return np.array([index.get(fold(word), -1) for word in words], dtype=np.int64)[codes]


class Scaling(_Record):
    """For arrays: `(x[:, keep] / pixel_max - mean) / std`, by channel or by feature."""

    shape: tuple[int, ...]
    keep: tuple[int, ...] | None = None
    pixel_max: Positive = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[Positive, ...] = (1.0,)
    indices: bool = False
    """Whether the inputs stay integers."""

    def apply(self, x: np.ndarray, dtype: torch.dtype) -> Tensor:
        """Return `x` ready for the model."""
        self._check_shape(x)
        x = x if self.keep is None else x[:, self.keep]
        if self.indices:
            return _exactly(x, "int64")
        # Subtract the mean in float64 where float32 would lose the digits under a large offset.
        wide = dtype == torch.float64 or (x.dtype.itemsize > 2 and x.dtype != np.float32)
        values: np.ndarray = np.array(x, dtype=np.float64 if wide else np.float32, order="C")
        by_channel = (-1,) + (1,) * (x.ndim - 2)
        mean, std = (
            (np.reshape(stat, by_channel) * self.pixel_max).astype(values.dtype)
            for stat in (self.mean, self.std)
        )
        if mean.any():
            values -= mean
        if (std != 1).any():
            values /= std
        result = torch.from_numpy(values).to(dtype)
        return result if x.dtype == np.uint8 else _finite(result)

    def fault(self) -> str | None:
        """Say how the fields contradict each other, as they may in an edited or forged record."""
        channels = self.shape[0] if self.shape else 1
        if self.keep == () or not all(0 <= i < channels for i in self.keep or ()):
            return "keep does not fit the shape"
        if {len(self.mean), len(self.std)} - {1, len(self.keep) if self.keep else channels}:
            return "mean and std do not fit the shape"
        return None

    def _check_shape(self, x: np.ndarray) -> None:
        if x.shape[1:] != self.shape:
            raise InputError(
                f"These samples have shape {x.shape[1:]}, but the preprocessing was fitted to "
                f"shape {self.shape}. Prepare them as the training samples were."
            )


class Input(Scaling):
    """One tensor of a dict of inputs. Only floats are scaled."""

    dtype: Literal["bool", "uint8", "int8", "int16", "int32", "int64"] | None = None
    """The type that it keeps. None for floats, which take the model's."""

    def apply(self, x: np.ndarray, dtype: torch.dtype) -> Tensor:
        self._check_shape(x)
        return super().apply(x, dtype) if self.dtype is None else _exactly(x, self.dtype)

    def fault(self) -> str | None:
        if self.keep is not None or self.indices or min(self.shape, default=1) < 1:
            return "an input has keep or indices, or no values"
        return super().fault()


def _exactly(x: np.ndarray, dtype: str) -> Tensor:
    with np.errstate(invalid="ignore"):
        kept = np.array(x, dtype=dtype, order="C")
    if (kept != x).any():
        raise InputError(f"An input was {dtype} in training, and these values are not.")
    return torch.from_numpy(kept)


class Preprocessing(_Record):
    """The contents of preprocessing.json.

    A table has `columns`, an array has `scaling`, and a dict of tensors has `inputs`.
    """

    format: Literal[1] = 1
    target: Target
    columns: tuple[Column, ...] | None = None
    scaling: Scaling | None = None
    inputs: dict[str, Input] | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if [self.columns, self.scaling, self.inputs].count(None) != 2:
            raise ValueError("it needs either columns or scaling, or inputs for a dict of tensors")
        return self

    def scaling_fault(self) -> str | None:
        """Say what is wrong with the scaling of an array or of any of a dict's inputs."""
        return next(filter(None, (own.fault() for own in self._scalings())), None)

    @property
    def width(self) -> int:
        """The number of values in one sample."""
        in_arrays = sum(math.prod(own.shape) for own in self._scalings())
        return in_arrays + sum(column.width for column in self.columns or ())

    def _scalings(self) -> list[Scaling]:
        return [self.scaling] if self.scaling else list((self.inputs or {}).values())

    def apply(self, x: Any, dtype: torch.dtype) -> Inputs:
        """Return the model's inputs for the `x` of some `Samples`."""
        if not isinstance(x, np.ndarray):
            encoded = [column.encode(x[column.name]) for column in self.columns or ()]
            with np.errstate(over="ignore"):
                stacked = np.concatenate(encoded, dtype="f8" if dtype == torch.float64 else "f4")
            return _finite(torch.from_numpy(np.ascontiguousarray(stacked.T)).to(dtype))
        if self.columns is not None:
            raise InputError("The preprocessing was fitted on a table, but this data is not one.")
        if set(names := x.dtype.names or ()) != set(inputs := self.inputs or {}):
            raise InputError(
                f"The preprocessing was fitted on the inputs {some(inputs) or 'of one tensor'}, "
                f"but these samples have {some(names) or 'one tensor'}. Give the same inputs."
            )
        if self.scaling:
            return self.scaling.apply(x, dtype)
        return InputDict({name: own.apply(x[name], dtype) for name, own in inputs.items()})


def _finite(x: Tensor) -> Tensor:
    if not x.isfinite().all():
        raise InputError(
            f"An input is NaN or too large for {x.dtype}. Correct it, or set standardize=true."
        )
    return x


def read_preprocessing(source: str | Path | dict[str, Any]) -> Preprocessing:
    """Read a preprocessing.json, or its contents."""
    fix = "Give a run's preprocessing.json."
    with reading("the preprocessing", fix):
        values = source if isinstance(source, dict) else json.loads(Path(source).read_bytes())
    try:
        fitted = Preprocessing.model_validate(values)
        cause = _inconsistency(fitted)
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    if cause:
        raise InputError(f"Cannot read the preprocessing ({cause}). {fix}")
    return fitted


def _inconsistency(fitted: Preprocessing) -> str | None:
    """Say what is wrong with a preprocessing that was edited, if anything is."""
    classes, scaling = fitted.target.classes, fitted.scaling
    if classes is not None and not 2 <= len(set(classes)) == len(classes):
        return "it needs two or more classes, each listed once"
    if not 0 < fitted.width < 2**40 or (scaling and min(scaling.shape, default=0) < 1):
        return "its samples have no values, or too many"
    return fitted.scaling_fault()


def mean_and_std(values: np.ndarray) -> tuple[float, float]:
    """Return the mean and the standard deviation, which is taken as 1 for a constant."""
    if values.dtype == np.uint8:
        counts = torch.bincount(torch.from_numpy(np.ascontiguousarray(values)).ravel()).numpy()
        levels = np.arange(len(counts))
        mean = float(np.average(levels, weights=counts))
        std = math.sqrt(np.average((levels - mean) ** 2, weights=counts))
    else:
        with np.errstate(over="ignore", invalid="ignore"):
            mean, std = float(values.mean(dtype=np.float64)), float(values.std(dtype=np.float64))
    if not math.isfinite(std):
        raise InputError(f"A value as large as {np.abs(values).max():g} cannot be scaled.")
    return mean, std if std > 1e-12 * abs(mean) else 1.0
