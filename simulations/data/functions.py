"""Data from the user's function, which returns torch data sets: whole, or one for each client."""

from collections.abc import Iterable, Mapping, Sized
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from fl_robust.errors import InputError, unknown
from simulations.config import DataSettings
from simulations.data.arrays import array_source, as_array, checked_samples
from simulations.data.dataset import Samples, Source, check_size, sample_shape
from simulations.data.files import left_out
from simulations.data.fitting import MOST_CLASSES
from simulations.data.images import as_channels
from simulations.data.names import fold, some
from simulations.plugins.loading import call_with, free_parameters, load_object, seeded, user_code

_FORMS = (
    "Return train or (train, test), where train is a data set of (input, target) pairs, or a "
    "list or dict with one for each client."
)


def read_function(settings: DataSettings, used: set[str]) -> Source:
    """Call the function and read each sample once. Keys that it uses are added to `used`."""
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
        parts = [_samples(dataset, what, settings, used) for what, dataset in sets.items()]
        tests = [] if test is None else list((_by_client(test) or {"": test}).values())
        test_parts = [_samples(dataset, "The test data", settings, used) for dataset in tests]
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
    """Tell whether `value` is `(x, y)` with a row for each sample. `x` may be a dict of arrays."""
    if not isinstance(value, tuple) or len(value) != 2:
        return False
    arrays = value[1:] if isinstance(value[0], Mapping) else value
    return all(getattr(part, "ndim", 0) > 0 for part in arrays)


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


def _samples(dataset: Any, what: str, settings: DataSettings, used: set[str]) -> Samples:
    if not _is_data_set(dataset):
        raise InputError(f"{what} is {type(dataset).__name__}, not a data set. {_FORMS}")
    if isinstance(dataset, DataLoader):
        # Its sampler may pick a client's share of a larger data set.
        order = [] if isinstance(dataset.dataset, IterableDataset) else sorted(dataset.sampler)
        dataset = Subset(dataset.dataset, order) if order else dataset.dataset
    if type(dataset) is TensorDataset and len(dataset.tensors) == 2:
        dataset = dataset.tensors
    if _is_arrays(dataset):
        return checked_samples(as_array(dataset[0]), as_array(dataset[1]), what)
    sized = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    indexed = sized and not isinstance(dataset, IterableDataset)
    xs, ys = [], []
    for sample in map(dataset.__getitem__, range(len(dataset))) if indexed else dataset:
        x, y = map(_one_row, _pair(sample, what, settings, used))
        xs.append(x)
        ys.append(y)
        size = x.nbytes if x.dtype.names else 4 * x.size
        check_size(size * (len(dataset) if indexed else len(xs)), what, settings)
        if sample_shape(x) != sample_shape(xs[0]):
            raise InputError(
                f"{what}: sample {len(xs) - 1} has shape {sample_shape(x)} and the first "
                f"{sample_shape(xs[0])}. Resize or pad them to one shape."
            )
    return checked_samples(_concatenate(xs), _concatenate(ys), what)


def _pair(sample: Any, what: str, settings: DataSettings, used: set[str]) -> tuple[Any, Any]:
    """Return the input and target of a pair, or of a dict of fields as Flower Datasets gives."""
    if isinstance(sample, Mapping):
        target = settings.target or "label"
        inputs = [k for k in settings.features or sample if k not in (target, *settings.ignore)]
        used |= {"target", "features", *["ignore"] * any(k in sample for k in settings.ignore)}
        for key in (target, *inputs):
            if key not in sample:
                raise unknown("target or features key", key, sample)
        if len(inputs) == 1:
            return sample[inputs[0]], sample[target]
        if not inputs or not settings.features:
            raise InputError(
                f"{what} has the inputs {some(inputs) or 'none'}. Set features to one, or to "
                "several for a model that takes a dict."
            )
        return {key: sample[key] for key in inputs}, sample[target]
    if not isinstance(sample, tuple | list) or len(sample) != 2:
        raise InputError(f"{what} has a sample that is not an (input, target) pair. {_FORMS}")
    return sample[0], sample[1]


def _one_row(value: Any) -> np.ndarray:
    """Return one sample's input or target as an array of one row."""
    if isinstance(value, Mapping):
        # Only floats are scaled in a dict, so its images become floats here.
        images = {
            name: np.divide(as_channels(part), 255, dtype=np.float32)
            for name, part in value.items()
            if isinstance(part, Image.Image)
        }
        return as_array({name: as_array(part)[None] for name, part in {**value, **images}.items()})
    return (as_channels(value) if isinstance(value, Image.Image) else as_array(value))[None]


def _concatenate(arrays: list[np.ndarray]) -> np.ndarray:
    """Join arrays of samples. Dicts of inputs may differ in the order of their keys."""
    if arrays and (names := arrays[0].dtype.names):
        return as_array({name: np.concatenate([x[name] for x in arrays]) for name in names})
    return np.concatenate(arrays or [np.empty(0)])


def _joined(parts: list[Samples]) -> Samples:
    for other in parts[1:]:
        if sample_shape(other.x) != sample_shape(parts[0].x):
            raise InputError(
                f"Clients' samples have the shapes {sample_shape(parts[0].x)} and "
                f"{sample_shape(other.x)}. Resize or pad them to one shape."
            )
    site = np.repeat(np.arange(len(parts)), [len(rows) for rows in parts])
    return Samples(_concatenate([r.x for r in parts]), np.concatenate([r.y for r in parts]), site)


def _check_numbering(sets: Iterable[tuple[str, Any, Samples]]) -> None:
    """Refuse data sets, such as ImageFolders, whose `classes` give one label different names."""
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
    """Name the classes so that integer labels keep their values, even if some never occur."""
    if labels.dtype.kind not in "iu" or labels.min() < 0 or labels.max() >= MOST_CLASSES:
        return None
    count, names = max(2, int(labels.max()) + 1), getattr(dataset, "classes", ())
    named = isinstance(names, list | tuple) and len(set(names)) == len(names) >= count
    return tuple(map(str, names if named else range(count)))
