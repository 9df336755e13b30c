"""Files of numbers: NumPy's .npz, and LIBSVM's text format."""

import math
import zipfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_robust.errors import InputError
from simulations.config import DataSettings
from simulations.data.dataset import Samples, Source, check_size, sample_shape
from simulations.data.files import left_out, open_uncompressed, reading, unpacked_size
from simulations.data.names import some


def read_npz(paths: list[Path], settings: DataSettings) -> Source:
    """Read `x` and `y`, or `x_train` to `y_test`. A second file is the test set."""
    wanted = [slice(0, 1), slice(-1, None)] if paths[1:] else [slice(None)]
    parts, notes = [], []
    for path, splits in zip(paths, wanted, strict=True):
        with reading(path.name, "If it is not damaged, save plain arrays with numpy.savez."):
            check_size(unpacked_size(path, settings.max_data_gb * 1e9), path.name, settings)
            with zipfile.ZipFile(path) as archive:
                members = {name.removesuffix(".npy"): name for name in archive.namelist()}
                pairs = _npz_pairs(list(members), path.name)[splits]
                read = {key: _array(archive, members[key]) for pair in pairs for key in pair}
        if any(array.dtype.names for array in read.values()):
            raise InputError(f"{path.name} holds a structured array. Save plain arrays of numbers.")
        parts += [checked_samples(as_images(read[x]), read[y], path.name) for x, y in pairs]
        if rest := [key for key in members if key not in read]:
            notes.append(left_out(rest, f"only {', '.join(read)} of {path.name} are read"))
    return replace(array_source(*parts), left_out=notes)


def _npz_pairs(names: list[str], file: str) -> list[tuple[str, str]]:
    """Return the names of the training inputs and targets, and then of any to test on."""
    keys = {name.lower(): name for name in names}
    ends = ["_train" if "x_train" in keys else "", *["_test"] * ("x_test" in keys)]
    if any(letter + end not in keys for end in ends for letter in "xy"):
        raise InputError(
            f"{file} holds {some(names) or 'nothing'}. Save the arrays as x and y, or as "
            "x_train, y_train, x_test and y_test."
        )
    return [(keys[f"x{end}"], keys[f"y{end}"]) for end in ends]


def _array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
        member.read()  # zipfile verifies the checksum only at the end of a member.
    return array


def as_images(x: np.ndarray) -> np.ndarray:
    """Give images, which are mostly saved as NHW or NHWC, the NCHW shape of torch's layers."""
    if x.ndim == 3 and (x.dtype == np.uint8 or x.shape[1] == x.shape[2]):
        return x[:, None]
    if x.ndim == 4 and x.shape[3] <= 4 < x.shape[1]:
        return x.transpose(0, 3, 1, 2)
    return x


def read_libsvm(paths: list[Path], settings: DataSettings) -> Source:
    """Read `label index:value ...` lines into dense rows. A second file is the test set."""
    from sklearn.datasets import load_svmlight_files

    names = " or ".join(path.name for path in paths)
    what = f"{names} as LIBSVM lines of `label index:value ...`"
    with reading(what, "If it is a table, set target."), ExitStack() as stack:
        most = settings.max_data_gb * 1e9
        check_size(sum(unpacked_size(path, most) for path in paths), names, settings)
        found = load_svmlight_files(
            [stack.enter_context(open_uncompressed(path)) for path in paths]
        )
    check_size(sum(8 * math.prod(x.shape) for x in found[::2]), names, settings)
    parts = [
        checked_samples(x.toarray(), _as_labels(y), path.name)
        for x, y, path in zip(found[::2], found[1::2], paths, strict=True)
    ]
    return array_source(*parts)


def _as_labels(y: np.ndarray) -> np.ndarray:
    return y.astype(np.int64) if (np.abs(y) < 2**53).all() and (y == y.round()).all() else y


def array_source(train: Samples, test: Samples | None = None) -> Source:
    """Return a source of arrays. Four dimensions mean images; others in [-1, 1] count as scaled."""
    x = train.x
    if test is not None and sample_shape(test.x) != sample_shape(x):
        raise InputError(
            f"The test samples have shape {sample_shape(test.x)} and the training samples "
            f"{sample_shape(x)}. Prepare both alike."
        )
    if x.ndim == 4:
        return Source(train, test, pixel_max=255 if x.dtype == np.uint8 else 1)
    return Source(train, test, scaled=bool(x.dtype.names or (x.min() >= -1 and x.max() <= 1)))


def as_array(value: Any) -> np.ndarray:
    """Convert a tensor, array or list. A dict of them becomes a structured array."""
    if isinstance(value, Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if not isinstance(value, Mapping):
        return np.asarray(value)
    arrays = {name: as_array(part) for name, part in value.items()}
    rows = {array.shape[:1] for array in arrays.values()}
    if len(rows) != 1 or () in rows or not all(name and isinstance(name, str) for name in arrays):
        shapes = {name: array.shape for name, array in arrays.items()}
        raise InputError(
            "A dict of inputs needs text keys, and under each an array with one row per sample, "
            f"but its shapes are {shapes}."
        )
    x = np.empty(rows.pop(), [(name, a.dtype, a.shape[1:]) for name, a in arrays.items()])
    for name, array in arrays.items():
        x[name] = array
    return x


def checked_samples(x: np.ndarray, y: np.ndarray, where: str) -> Samples:
    """Pair inputs with one target each, refusing what no model could learn from."""
    inputs = {f"input {name!r}": x[name] for name in x.dtype.names or ()} or {"input": x}
    if any(v.dtype.kind not in "biuf" for v in inputs.values()) or y.dtype.kind not in "biufUS":
        raise InputError(f"{where}: the inputs must be numbers, and the targets numbers or text.")
    if x.ndim == 0 or y.ndim == 0 or len(x) != len(y) or x.size == 0:
        raise InputError(
            f"{where}: the inputs have shape {x.shape} and the targets {y.shape}. "
            "Give one or more samples, with one target each."
        )
    y = y.reshape(len(y), -1)
    if y.shape[1] > 1 and not (np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all()):
        raise InputError(
            f"{where}: each sample has {y.shape[1]} targets. Give one label or number."
        )
    y = y.argmax(axis=1) if y.shape[1] > 1 else y[:, 0]
    for name, values in (*inputs.items(), ("target", y)):
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            row = np.argwhere(~np.isfinite(values))[0][0]
            raise InputError(
                f"{where}: the {name} of sample {row} (from 0) holds NaN or an infinity. "
                "Fill it in or leave the sample out."
            )
    x = x[:, None] if x.ndim == 1 and not x.dtype.names else x
    return Samples(x, y.astype(str) if y.dtype.kind == "S" else y)
