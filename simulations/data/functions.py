"""Data from the user's function, which returns torch data sets: whole, or one for each client."""

from collections.abc import Iterable, Mapping, Sized
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from fl_robust.errors import InputError, unknown
from simulations.config import DataSettings
from simulations.data.arrays import array_source, checked_samples
from simulations.data.dataset import Samples, Source, check_size
from simulations.data.files import left_out
from simulations.data.images import as_channels
from simulations.data.names import fold, some
from simulations.data.preprocessing import MOST_CLASSES
from simulations.plugins.loading import call_with, free_parameters, load_object, seeded, user_code

_FORMS = (
    "Return train or (train, test), where train is a data set of (input, target) pairs, or a "
    "list or dict with one for each client."
)


def read_function(settings: DataSettings, used: set[str]) -> Source:
    """Call the function, and read each of its samples once. Keys that take effect join `used`."""
    function = load_object(settings.data)
    offered = {"seed": settings.seed} | (
        {"data_dir": settings.data_dir} if settings.data_dir else {}
    )
    unread: list[str] = []
    with seeded(settings.seed, "data"), user_code("Reading the function's data"):
        train, test = _train_and_test(call_with(function, offered, "The data function"), unread)
        used |= free_parameters(function) & {"data_dir"}
        clients = _by_client(train)
        sets = {f"The data of client {name}": part for name, part in (clients or {}).items()}
        sets = sets or {"The data": train}
        parts = [_rows(dataset, what, settings, used) for what, dataset in sets.items()]
        tests = [] if test is None else list((_by_client(test) or {"": test}).values())
        test_parts = [_rows(dataset, "The test data", settings, used) for dataset in tests]
        owners = [*sets, *["The test data"] * len(tests)]
        _check_numbering(zip(owners, [*sets.values(), *tests], parts + test_parts, strict=True))
    source = array_source(_joined(parts), _joined(test_parts) if test_parts else None)
    labels = np.concatenate([rows.y for rows in parts + test_parts])
    return replace(
        source,
        sites=tuple(clients) if clients else None,
        class_names=_class_names(labels, train) if settings.task != "regression" else None,
        scaled=True,
        indices=source.train.x.dtype in (np.int32, np.int64),
        left_out=[left_out(unread, "one split trains and one tests")] if unread else [],
    )


def _train_and_test(result: Any, unread: list[str]) -> tuple[Any, Any]:
    if isinstance(result, Mapping) and "train" in result:
        test = next((name for name in ("test", "validation", "val") if name in result), None)
        unread += [f"the function's {name}" for name in result if name not in ("train", test)]
        return result["train"], test and result[test]
    if isinstance(result, tuple) and not _is_arrays(result):
        if len(result) != 2:
            raise InputError(f"The data function returned a tuple of {len(result)}. {_FORMS}")
        return result
    if isinstance(result, list) and result and all(map(_is_two_data_sets, result)):
        return [train for train, _ in result], [test for _, test in result]
    return result, None


def _is_arrays(value: Any) -> bool:
    """Tell whether `value` is `(x, y)`, two arrays with a row for each sample."""
    arrays = isinstance(value, tuple) and len(value) == 2
    return arrays and all(getattr(part, "ndim", 0) > 0 for part in value)


def _is_data_set(value: Any) -> bool:
    if isinstance(value, tuple | dict | str) or hasattr(value, "ndim"):
        return _is_arrays(value)
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")


def _is_two_data_sets(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and all(map(_is_data_set, value))


def _by_client(value: Any) -> dict[str, Any] | None:
    if isinstance(value, list) and value and all(map(_is_data_set, value)):
        value = dict(enumerate(value))
    return {str(name): part for name, part in value.items()} if isinstance(value, dict) else None


def _rows(dataset: Any, what: str, settings: DataSettings, used: set[str]) -> Samples:
    if not _is_data_set(dataset):
        raise InputError(f"{what} is {type(dataset).__name__}, not a data set. {_FORMS}")
    if isinstance(dataset, DataLoader):
        # Its sampler may pick a client's share of a larger data set.
        order = [] if isinstance(dataset.dataset, IterableDataset) else sorted(dataset.sampler)
        dataset = Subset(dataset.dataset, order) if order else dataset.dataset
    if type(dataset) is TensorDataset and len(dataset.tensors) == 2:
        dataset = dataset.tensors
    if _is_arrays(dataset):
        return checked_samples(_array(dataset[0]), _array(dataset[1]), what)
    sized = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    indexed = sized and not isinstance(dataset, IterableDataset)
    xs, ys = [], []
    for sample in map(dataset.__getitem__, range(len(dataset))) if indexed else dataset:
        x, y = map(_array, _pair(sample, what, settings, used))
        xs.append(x)
        ys.append(y)
        check_size(4 * x.size * (len(dataset) if indexed else len(xs)), what, settings)
        if x.shape != xs[0].shape:
            raise InputError(
                f"{what}: sample {len(xs) - 1} has shape {x.shape} and the first {xs[0].shape}. "
                "Resize or pad them to one shape."
            )
    return checked_samples(np.array(xs), np.array(ys), what)


def _pair(sample: Any, what: str, settings: DataSettings, used: set[str]) -> tuple[Any, Any]:
    """Split a pair, or a dict of one input and a label as Flower Datasets gives."""
    if isinstance(sample, Mapping):
        target = settings.target or "label"
        inputs = [k for k in settings.features or sample if k not in (target, *settings.ignore)]
        used |= {"target", "features", *["ignore"] * any(k in sample for k in settings.ignore)}
        for key in (target, *inputs):
            if key not in sample:
                raise unknown("target or features key", key, sample)
        if len(inputs) != 1:
            raise InputError(
                f"{what} has the inputs {some(inputs) or 'none'}. Set features to one."
            )
        return sample[inputs[0]], sample[target]
    if not isinstance(sample, tuple | list) or len(sample) != 2:
        raise InputError(f"{what} has a sample that is not an (input, target) pair. {_FORMS}")
    return sample[0], sample[1]


def _array(value: Any) -> np.ndarray:
    if isinstance(value, Image.Image):
        return as_channels(value)
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value)


def _joined(parts: list[Samples]) -> Samples:
    for other in parts[1:]:
        if other.x.shape[1:] != parts[0].x.shape[1:]:
            raise InputError(
                f"Clients' samples have the shapes {parts[0].x.shape[1:]} and "
                f"{other.x.shape[1:]}. Resize or pad them to one shape."
            )
    site = np.repeat(np.arange(len(parts)), [len(rows) for rows in parts])
    return Samples(np.concatenate([r.x for r in parts]), np.concatenate([r.y for r in parts]), site)


def _check_numbering(sets: Iterable[tuple[str, Any, Samples]]) -> None:
    """Refuse data sets that each number their own `classes`, as ImageFolders do, and disagree."""
    meant: dict[int, tuple[str, str]] = {}
    for what, dataset, rows in sets:
        while isinstance(dataset, DataLoader | Subset):
            dataset = dataset.dataset
        names = getattr(dataset, "classes", None)
        if not isinstance(names, list | tuple) or not all(isinstance(n, str) for n in names):
            continue
        if rows.y.dtype.kind in "iu" and 0 <= rows.y.min() <= rows.y.max() < len(names):
            for label in np.unique(rows.y).tolist():
                first, name = meant.setdefault(label, (what, names[label]))
                if fold(name) != fold(names[label]):
                    raise InputError(
                        f"{what} has the label {label} for its class {names[label]!r}. {first} has "
                        f"it for {name!r}. Give all the data sets one list of classes."
                    )


def _class_names(labels: np.ndarray, dataset: Any) -> tuple[str, ...] | None:
    """Integer labels stay the indices that the user's model knows them by, even with gaps."""
    if labels.dtype.kind not in "iu" or labels.min() < 0 or labels.max() >= MOST_CLASSES:
        return None
    count, names = max(2, int(labels.max()) + 1), getattr(dataset, "classes", ())
    named = isinstance(names, list | tuple) and len(set(names)) == len(names) >= count
    return tuple(map(str, names if named else range(count)))
