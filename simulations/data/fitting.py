"""Finding the classes, and the scaling of arrays, from the training rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fl_robust.errors import InputError
from simulations.config import DataSettings, split_reference
from simulations.data.dataset import Source
from simulations.data.names import label_name, natural_order
from simulations.data.preprocessing import Input, Scaling, mean_and_std

MOST_GUESSED_CLASSES = 20
MOST_CLASSES = 10_000


def class_names(y: np.ndarray, settings: DataSettings) -> tuple[str, ...] | None:
    """Return the classes among the targets `y` in order, or None if the task is regression."""
    values = np.unique(y)
    text = y.dtype.kind in "USO"
    if settings.task == "regression":
        if text:
            raise InputError(f"Regression needs numbers, but one target is {str(values[0])!r}.")
        return None
    if settings.task is None and not text:
        whole = y.dtype.kind != "f" or bool((values == np.round(values)).all())
        # Many distinct integers count as classes only if they run from 0 or 1 without gaps.
        numbered = y.dtype.kind in "iu" and values[0] in (0, 1) and values[-1] <= len(values)
        few = len(values) <= MOST_GUESSED_CLASSES
        if not (whole and (few or numbered) and len(values) <= max(3, len(y) // 2)):
            return None
    if len(values) < 2:
        raise InputError(f"Every target is {label_name(values[0])!r}: there is nothing to learn.")
    if len(values) > MOST_CLASSES or (
        settings.task is None and text and len(values) == len(y) > 20
    ):
        raise InputError(
            f"The target has {len(values):,} different values in {len(y):,} rows, too many for "
            "classes. Check target and task."
        )
    names = [label_name(value) for value in values]
    return tuple(sorted(names, key=natural_order) if text else names)


def fit_scaling(x: np.ndarray, source: Source, scale: bool, settings: DataSettings) -> Scaling:
    """Choose the features to keep and, if `scale`, find the mean and std of each, or by channel."""
    shape, keep, pixel_max = x.shape[1:], None, source.pixel_max
    picks = {key for key in ("features", "ignore") if getattr(settings, key)} - source.unused.keys()
    if picks and not split_reference(settings.data):
        wanted = _positions(settings.features, shape) or range(shape[0])
        keep = tuple(i for i in wanted if i not in _positions(settings.ignore, shape))
        if not keep:
            raise InputError("No feature is left. Check features and ignore.")
    if not scale:
        return Scaling(shape=shape, keep=keep, pixel_max=pixel_max, indices=source.indices)
    stats = np.array([mean_and_std(x[:, i]) for i in keep or range(shape[0])]) / pixel_max
    mean, std = map(tuple, stats.T.tolist())
    return Scaling(shape=shape, keep=keep, pixel_max=pixel_max, mean=mean, std=std)


def fit_input(x: np.ndarray, scale: bool) -> Input:
    """Record the shape and type of one tensor of a dict. If `scale`, measure a float one."""
    if x.dtype.kind != "f":
        # torch can hardly compute with unsigned integers wider than a byte.
        dtype: Any = "int64" if x.dtype.kind == "u" and x.itemsize > 1 else x.dtype.name
        return Input(shape=x.shape[1:], dtype=dtype)
    if not scale:
        return Input(shape=x.shape[1:])
    mean, std = zip(*map(mean_and_std, x.swapaxes(0, 1) if x.ndim > 1 else [x]), strict=True)
    return Input(shape=x.shape[1:], mean=mean, std=std)


def _positions(names: Sequence[str], shape: tuple[int, ...]) -> list[int]:
    for name in names:
        if len(shape) > 1:
            raise InputError(f"features and ignore pick columns, but a sample has shape {shape}.")
        if not name.isdecimal() or not 1 <= int(name) <= shape[0]:
            raise InputError(f"This data's features are numbered 1 to {shape[0]}, not {name!r}.")
    return [int(name) - 1 for name in names]
