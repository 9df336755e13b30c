"""Refusing keys that would have no effect on the data, such as `target` on MNIST. Light import."""

from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING

from fl_robust.errors import InputError
from fl_robust.spec import parse_spec
from simulations.config import DataSettings, built_in_name, split_reference
from simulations.data.files import data_paths, is_text, kind_of, tables_in
from simulations.data.names import column_key

if TYPE_CHECKING:
    from simulations.data.preprocessing import Preprocessing

CELL_KEYS = DataSettings.keys_with("cells")
FUNCTION_KEYS = ("data_dir", "target", "features", "ignore")
"""Whether a data function uses these is known only after it is called."""

_COLUMN_KEYS = DataSettings.keys_with("columns")
_KIND_SPECIFIC_KEYS = (*_COLUMN_KEYS, *CELL_KEYS, "image_size", "distinct")
_KINDS = {  # Each kind of data: its name in messages, and the kind-specific keys that it uses.
    "digits": ("digits, which comes with scikit-learn", ()),
    "published": ("a published data set", ()),
    "function": ("this function's data", ("distinct",)),
    "tables": ("tables", (*_COLUMN_KEYS, *CELL_KEYS, "distinct")),
    "typed": ("Excel and Parquet tables", (*_COLUMN_KEYS, "missing", "decimal", "distinct")),
    "images": ("a folder of images, whose subfolders are the classes", ("image_size", "distinct")),
    "arrays": ("an .npz, whose inputs and targets are x and y", ("features", "ignore", "distinct")),
    "LIBSVM lines": ("LIBSVM lines", ("features", "ignore", "distinct")),
    "elsewhere": ("data that is not on this machine", (*CELL_KEYS, "distinct")),
}


class UnusedKey(InputError):
    """A key that would have no effect. The message holds no data, so a site may send it on."""


def unused_keys(settings: DataSettings, kind: str | None = None) -> dict[str, str]:
    """Return the keys that are set but may have no effect on this data, each with the reason.

    No file is opened, so loading may still accept some of them: `FUNCTION_KEYS` that a function
    uses, and keys that agree with a given `preprocessing`. Pass `kind` if it is already known.

    >>> unused_keys(DataSettings(data="mnist", target="y", data_dir="data"))
    {'target': 'target has no effect on a published data set'}
    """
    kind = _kind(settings, kind)
    what, used = _KINDS[kind]
    unused = {k: f"{k} has no effect on {what}" for k in _KIND_SPECIFIC_KEYS if k not in used}
    if kind == "function":
        for key in FUNCTION_KEYS[1:]:
            unused[key] += ", whose samples have no such fields"
        unused["data_dir"] = "data_dir has no effect on a function that does not take it"
    if settings.preprocessing:
        for key in DataSettings.keys_with("fitting"):
            unused.setdefault(key, _overruled(key))
    only_target = {*map(column_key, settings.categorical)} == {column_key(settings.target or "")}
    if only_target and settings.task == "regression":
        unused["categorical"] = "categorical has no effect on the target of a regression"
    if kind not in ("tables", "typed") and parse_spec(settings.partition)[0].name == "column":
        unused["partition"] = "partition names a column, and only a table has those"
    return {key: why for key, why in unused.items() if _is_set(settings, key)}


def agreed_keys(settings: DataSettings, given: "Preprocessing", unused: dict[str, str]) -> set[str]:
    """Return the keys that a `given` preprocessing overrides but agrees with. They may stay set."""
    target, scaling = given.target, given.scaling
    columns = {column_key(column.name): column for column in given.columns or ()}
    numbers = {key: column for key, column in columns.items() if column.categories is None}
    features, ignore, categorical = (
        set(map(column_key, names))
        for names in (settings.features, settings.ignore, settings.categorical)
    )
    stats = [(column.mean, column.std) for column in numbers.values()]
    stats += [] if target.classes else [(target.mean, target.std)]
    floats = [own for own in (given.inputs or {}).values() if own.dtype is None]
    stats += [pair for own in floats for pair in zip(own.mean, own.std, strict=False)]
    kept = set(columns)
    if scaling:
        stats += zip(scaling.mean, scaling.std, strict=False)
        kept = {str(i + 1) for i in scaling.keep or range(min(scaling.shape[0], 10**6))}
    agrees = {
        "features": kept <= features,
        "ignore": not kept & ignore,
        "categorical": not numbers.keys() & categorical,
        "task": (settings.task == "regression") == (target.classes is None),
        "standardize": not stats or settings.standardize == (set(stats) != {(0, 1)}),
        "image_size": scaling is not None and set(scaling.shape[1:]) == {settings.image_size},
    }
    return {key for key in agrees if agrees[key] and unused.get(key) == _overruled(key)}


def refuse_unused(unused: Mapping[str, str], allowed: Collection[str] = ()) -> None:
    """Raise an error that names each of the `unused` keys that is not `allowed`."""
    if keys := [key for key in unused if key not in allowed]:
        raise UnusedKey(
            f"{'; '.join(unused[key] for key in keys)}. Remove {'them' if keys[1:] else 'it'}, "
            f"or unset {'them' if keys[1:] else 'it'} on the command line with {'= '.join(keys)}="
        )


def check_shared(loaded: Iterable[tuple[DataSettings, Mapping[str, str]]]) -> None:
    """Refuse a key that no data set of a sweep uses. Pass each one's settings and `Data.unused`."""
    loaded = list(loaded)
    for settings, unused in loaded:
        allowed = {
            key
            for key in unused
            for other, theirs in loaded
            if key not in theirs and getattr(other, key) == getattr(settings, key)
        }
        refuse_unused(unused, allowed)


def _kind(settings: DataSettings, kind: str | None) -> str:
    if name := built_in_name(settings.data):
        return "digits" if name == "digits" else "published"
    if split_reference(settings.data):
        return "function"
    paths = data_paths(settings)
    try:
        kind = kind or kind_of(paths[0], bool(settings.target))
        tables = (table for path in paths for table in tables_in(path))
        return "typed" if kind == "tables" and not any(map(is_text, tables)) else kind
    except (InputError, OSError):
        return "elsewhere"


def _overruled(key: str) -> str:
    return f"{key} disagrees with the preprocessing, which is applied as it is"


def _is_set(settings: DataSettings, key: str) -> bool:
    return getattr(settings, key) not in (DataSettings.model_fields[key].default, "")
