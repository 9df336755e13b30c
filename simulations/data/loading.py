"""From an experiment's settings to tensors: read, hold out, fit the preprocessing, apply it."""

import hashlib
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from clients.batches import pack_inputs
from fl_robust.errors import InputError
from simulations.config import DataSettings
from simulations.data import partitions
from simulations.data.dataset import Data, Samples, Source, check_size
from simulations.data.files import left_out
from simulations.data.fitting import class_names, fit_input, fit_scaling
from simulations.data.names import some
from simulations.data.prepared import data_of
from simulations.data.preprocessing import (
    Column,
    Preprocessing,
    Target,
    mean_and_std,
    read_preprocessing,
)
from simulations.data.sampling import train_and_test
from simulations.data.sources import read_source
from simulations.data.spellings import check_source


def load_data(settings: DataSettings, shared: Collection[str] = ()) -> Data:
    """Load the data that `settings` names. The same settings and files give the same tensors.

    A key that has no effect on this data is refused, unless it is in `shared`: a sweep or a
    deployment may set it for other data.
    """
    given = read_preprocessing(settings.preprocessing) if settings.preprocessing else None
    natural = partitions.follows_sites(settings)
    source = read_source(settings, given, shared)
    classes = given.target.classes if given else _classes(source, settings)
    check_source(source, classes is not None, given, settings.distinct)
    train, test = train_and_test(source, classes is not None, settings)
    fitted = given or fit_preprocessing(source, train, classes, settings)
    dtype = getattr(torch, settings.dtype)
    check_size((len(train) + len(test)) * fitted.width * dtype.itemsize, "The data", settings)
    x_train, x_test = (fitted.apply(rows.x, dtype) for rows in (train, test))
    y_train, y_test = (_targets(rows, source, fitted.target, dtype) for rows in (train, test))
    # Pixels are hashed as bytes, which are a quarter of the size of the inputs.
    tensors = [tensor for x in (x_train, x_test) for tensor in pack_inputs(x).values()]
    hashed = [train.x, test.x] if fitted.scaling else tensors
    sites, unread = source.sites if natural else None, list(source.left_out)
    if source.test is not None and settings.test_fraction is not None:
        unread.append(left_out(["the data's own test rows"], "test_fraction is set"))
    return replace(
        data_of(fitted, x_train, y_train),
        x_test=x_test,
        y_test=y_test,
        sites=sites,
        site_train=torch.from_numpy(train.site) if sites else None,
        notes=unread + _notes(source, train, fitted),
        left_out=unread,
        unused=source.unused,
        fingerprint=_fingerprint(fitted, *hashed, y_train, y_test, train.site),
    )


def _classes(source: Source, settings: DataSettings) -> tuple[str, ...] | None:
    if source.class_names and settings.task != "regression":
        return source.class_names
    labels = [rows.y for rows in (source.train, source.test) if rows is not None]
    return class_names(np.concatenate(labels), settings)


def fit_preprocessing(
    source: Source, train: Samples, classes: tuple[str, ...] | None, settings: DataSettings
) -> Preprocessing:
    """Fit the scaling or the columns to the training rows of `source`."""
    scale = not source.scaled if settings.standardize is None else settings.standardize
    mean, std = mean_and_std(train.y) if scale and classes is None else (0.0, 1.0)
    target = Target(name=source.target, classes=classes, mean=mean, std=std)
    if not isinstance(x := train.x, np.ndarray):
        return Preprocessing(target=target, columns=tuple(Column.fit(c, x[c], scale) for c in x))
    if names := x.dtype.names:
        return Preprocessing(target=target, inputs={n: fit_input(x[n], scale) for n in names})
    return Preprocessing(target=target, scaling=fit_scaling(x, source, scale, settings))


def _targets(rows: Samples, source: Source, target: Target, dtype: torch.dtype) -> Tensor:
    if target.classes is None:
        y = torch.from_numpy(target.encode(rows.y)).to(dtype)
        if not y.isfinite().all():
            raise InputError(f"A target is too large for {dtype}. Set standardize=true.")
        return y
    if source.class_names == target.classes:
        return torch.from_numpy(rows.y.astype(np.int64))
    labels = np.array(source.class_names)[rows.y] if source.class_names else rows.y
    return torch.from_numpy(target.encode(labels))


def _notes(source: Source, train: Samples, fitted: Preprocessing) -> list[str]:
    """Describe how each column and the target were read, unless the source named its classes."""
    notes, target = list(source.notes), fitted.target
    notes += [f"{c.name}: {c.describe(train.x[c.name])}" for c in fitted.columns or ()]
    name = f"{target.name}: the target," if target.name else "target:"
    if target.classes is None:
        scaled = f", mean {target.mean:g}, sd {target.std:g}" if target.std != 1 else ""
        notes.append(f"{name} a number (regression){scaled}")
    elif not source.class_names:
        notes.append(f"{name} {len(target.classes)} classes ({some(target.classes)})")
    return notes


def _fingerprint(fitted: Preprocessing, *parts: np.ndarray | Tensor | None) -> str:
    digest = hashlib.sha256(fitted.scaling.model_dump_json().encode() if fitted.scaling else b"")
    digest.update("\0".join(fitted.inputs or ()).encode())
    for part in parts:
        if part is not None and len(part):
            digest.update(repr(tuple(part.shape)).encode())
            array = part.flatten().view(torch.uint8) if isinstance(part, Tensor) else part
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:32]
