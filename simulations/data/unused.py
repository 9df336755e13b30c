"""Which keys have no effect on which data. They are refused, never ignored. Light to import."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from fl_robust.errors import InputError
from fl_robust.spec import parse_spec
from simulations.config import DataSettings, built_in_name, split_reference
from simulations.data.files import is_text, kind_of, tables_in
from simulations.data.names import column_key

if TYPE_CHECKING:
    from simulations.data.preprocessing import Preprocessing

CELL_KEYS = ("missing", "encoding", "separator", "decimal")
"""They say how a table's cells are written."""
FUNCTION_KEYS = ("data_dir", "target", "features", "ignore")
"""Whether a function has a use for them shows only when it is called."""

_COLUMN_KEYS = ("target", "features", "ignore", "categorical")
_FITTING_KEYS = ("features", "ignore", "categorical", "task", "standardize", "image_size")
_PARTICULAR = (*_COLUMN_KEYS, *CELL_KEYS, "image_size", "distinct")
_KINDS = {  # what to call each, and which of the particular keys it uses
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
    """A key that would have no effect. The message quotes none of the data."""


def unused_keys(settings: DataSettings, kind: str | None = None) -> dict[str, str]:
    """Return the keys that are set but may have no effect on this data, each with the reason.

    No file is opened, so this includes keys that loading may still accept: `FUNCTION_KEYS` for a
    function, and with a `preprocessing` those that it agrees with. `kind` is a path's, if known.

    >>> unused_keys(DataSettings(data="mnist", target="y", data_dir="data"))
    {'target': 'target has no effect on a published data set'}
    """
    kind = _kind(settings, kind)
    what, used = _KINDS[kind]
    unused = {key: f"{key} has no effect on {what}" for key in _PARTICULAR if key not in used}
    if kind == "function":
        for key in FUNCTION_KEYS[1:]:
            unused[key] += ", whose samples have no such fields"
        unused["data_dir"] = "data_dir has no effect on a function that does not take it"
    if settings.preprocessing:
        for key in _FITTING_KEYS:
            unused.setdefault(key, _overruled(key))
    only_target = {*map(column_key, settings.categorical)} == {column_key(settings.target or "")}
    if only_target and settings.task == "regression":
        unused["categorical"] = "categorical has no effect on the target of a regression"
    if kind not in ("tables", "typed") and parse_spec(settings.partition)[0].name == "column":
        unused["partition"] = "partition names a column, and only a table has those"
    return {key: why for key, why in unused.items() if _is_set(settings, key)}


def agreed_keys(
    settings: DataSettings, given: "Preprocessing | None", kind: str | None
) -> set[str]:
    """Return the keys that are unused only because `given` has done what they ask."""
    if given is None:
        return set()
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
    unused = unused_keys(settings, kind)
    return {key for key in agrees if agrees[key] and unused.get(key) == _overruled(key)}


def refuse_unused(unused: Mapping[str, str], spared: Collection[str] = ()) -> None:
    """Raise an error that names each of the `unused` keys that is not `spared`."""
    if keys := [key for key in unused if key not in spared]:
        raise UnusedKey(
            f"{'; '.join(unused[key] for key in keys)}. Remove {'them' if keys[1:] else 'it'}, "
            f"or unset {'them' if keys[1:] else 'it'} on the command line with {'= '.join(keys)}="
        )


def check_shared(loaded: Iterable[tuple[DataSettings, Mapping[str, str]]]) -> None:
    """Refuse a value that none of several data sets uses. Each comes with its `Data.unused`."""
    loaded = list(loaded)
    for settings, unused in loaded:
        spared = {
            key
            for key in unused
            for other, theirs in loaded
            if key not in theirs and getattr(other, key) == getattr(settings, key)
        }
        refuse_unused(unused, spared)


def _kind(settings: DataSettings, kind: str | None) -> str:
    if name := built_in_name(settings.data):
        return "digits" if name == "digits" else "published"
    if split_reference(settings.data):
        return "function"
    paths = [Path(path).expanduser() for path in (settings.data, settings.test_data) if path]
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
