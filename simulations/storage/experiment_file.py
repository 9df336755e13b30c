"""Experiments as text: TOML files, which may extend one another, and KEY=VALUE overrides."""

import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fl_robust.errors import InputError
from fl_robust.spec import check_limits, too_deep, too_long
from simulations.config import Experiment, built_in_name, split_reference, takes_list
from simulations.storage import axes

_MOST_FILES = 20

# tomllib's time and memory grow with the square of the number of parts in a key such as a.b.c.
_DEEP_KEY = re.compile(r"(?:\.[\w\-\"' \t]++){500}")


def load_experiment(file: Path | None = None, overrides: Iterable[str] = ()) -> Experiment:
    """Read an experiment from a file, if there is one, and then from overrides."""
    values = read_values(file) if file else {}
    if "sweep" in values:
        raise InputError(f"{file} has a [sweep] table. Run it with: fl-robust sweep {file}")
    return Experiment.of(merge(values, parse_overrides(overrides)))


def read_values(file: Path, extended_by: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Read a TOML file, laid over the file that it `extends`, with all paths made absolute."""
    try:
        text = file.read_text(encoding="utf-8-sig")
        values = parse_toml(text, str(file))
    except OSError as error:
        raise InputError(f"Cannot read the experiment file {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{file} is not in UTF-8. Save it in that encoding.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{file} is not valid TOML: {error}.\n"
            'Text goes in straight quotes, as in data = "mnist", '
            "and a path with backslashes in single ones, as in data = 'data\\sites.csv'."
        ) from None
    if not text.strip():
        raise InputError(f"{file} is empty. Write keys in it, or leave it out to use the defaults.")
    return resolved(values, file.parent, (*extended_by, file.resolve()))


def resolved(values: Mapping[str, Any], folder: Path, chain: tuple[Path, ...] = ()) -> dict:
    """Anchor the `values` of a file in `folder`, and lay them over the file that they extend.

    An empty text drops a key of the base file. `chain` holds the files that have led here.
    """
    own = anchored(values, folder)
    if "extends" not in own:
        return own
    file = _base_file(own.pop("extends"), folder, chain)
    base, table = read_values(file, chain), own.pop("sweep", {})
    own = {key: None if value == "" else value for key, value in own.items()}
    Experiment.check_keys(own)
    base_table = base.pop("sweep", None) or {}
    if table is not None:
        table = axes.extended(base_table, table, own)
    return merge(base, own) | ({"sweep": table} if table else {})


def _base_file(name: Any, folder: Path, chain: tuple[Path, ...]) -> Path:
    where = f"In {chain[-1]}, extends" if chain else "extends"
    if not isinstance(name, str) or not name:
        raise InputError(f'{where} must name one file, as in extends = "base.toml".')
    file = Path(absolute_path(name, folder))
    if file in chain:
        circle = " -> ".join(path.name for path in (*chain[chain.index(file) :], file))
        raise InputError(f"{where} forms a circle: {circle}. Remove one of its links.")
    if len(chain) >= _MOST_FILES:
        raise InputError(f"{where} makes a chain of over {_MOST_FILES} files. Shorten it.")
    if not os.path.isfile(file):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
        raise InputError(f"{where} names {file}, and there is no such file. Check the path.")
    return file


def parse_toml(text: str, what: str) -> dict[str, Any]:
    """Parse TOML within the limits on nesting and digits. Bad syntax is a `TOMLDecodeError`."""
    if _DEEP_KEY.search(text):
        raise too_deep(what)
    try:
        values = tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        raise
    except RecursionError:
        raise too_deep(what) from None
    except ValueError:  # Python's own limit on an integer's digits
        raise too_long(what) from None
    check_limits(values, what)
    return values


def parse_overrides(overrides: Iterable[str]) -> dict[str, Any]:
    """Read KEY=VALUE words. A value is TOML or else bare text, and an empty one unsets its key.

    >>> parse_overrides(["rounds=5", "attack=ipm(epsilon=10)", "lr-milestones=[2, 4]", "f="])
    {'rounds': 5, 'attack': 'ipm(epsilon=10)', 'lr_milestones': [2, 4], 'f': None}
    """
    values = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"Cannot read {override!r}. Write KEY=VALUE, such as rounds=100.")
        try:
            value = parse_toml(f"value = {text}", f"The value of {key}")["value"]
        except tomllib.TOMLDecodeError:
            value = text.strip() or None
        values[key] = value
    return anchored(values, Path.cwd())


def anchored(values: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """Return `values` with their keys in the standard spelling, and paths anchored at `base`."""
    result = _respelt(values)
    for name, value in result.items():
        check_limits(value, f"The value of {name}")
        if isinstance(value, str) and not value.isprintable() and name != "separator":
            raise InputError(
                f"{name} = {value!r} holds a control character. Between double quotes a backslash "
                "starts an escape: write a Windows path in single quotes, or with /."
            )
    if (table := result.get("sweep")) not in (None, "") and not isinstance(table, Mapping):
        raise InputError("Write the lists to sweep under a line that says [sweep].")
    if "sweep" in result:
        result["sweep"] = _anchored_lists("sweep", None if table == "" else table, base)
    return absolute_paths(result, base)


def _respelt(values: Mapping[str, Any]) -> dict[str, Any]:
    result = {}
    for key, value in values.items():
        if (name := key.strip().lower().replace("-", "_")) in result:
            raise InputError(f"The key {name} is given twice.")
        result[name] = value
    return result


def _anchored_lists(key: str, value: Any, base: Path, *, is_axis: bool = False) -> Any:
    """Anchor all that stands under `[sweep]`. There, an empty text unsets a key."""
    if isinstance(value, Mapping):
        items = _respelt(value).items()
        return {k: _anchored_lists(k, v, base, is_axis=key == "sweep") for k, v in items}
    if axes.is_several(key, value) or (is_axis and isinstance(value, list)):
        return [_anchored_lists(key, entry, base) for entry in value]
    if value is None or value == "":
        return None
    one = anchored({key: value}, base)[key]
    return [one] if is_axis else one  # so that a list value is not read as alternatives


def merge(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Lay `overrides` over `values`. None unsets a key."""
    rivals = axes.replaced_by(overrides) - overrides.keys()
    kept = {key: value for key, value in values.items() if key not in rivals}
    return {key: value for key, value in (kept | dict(overrides)).items() if value is not None}


def absolute_path(path: str, base: Path) -> str:
    """Resolve `path`, which may have been written on Windows, against the folder `base`."""
    try:
        return str((base / Path(path.replace("\\", "/")).expanduser()).resolve())
    except RuntimeError as error:  # an unknown ~user, or links that form a loop
        raise InputError(f"Cannot follow the path {path}: {error}") from None


def absolute_paths(values: dict[str, Any], base: Path) -> dict[str, Any]:
    """Return `values` with their paths resolved against `base`. Built-in names stay as they are."""

    def absolute(key: str, text: str) -> str:
        if reference := split_reference(text):
            return f"{absolute_path(reference[0], base)}:{reference[1]}"
        is_path = key == "plugins" or key in Experiment.keys_with("path")
        is_name = not is_path or (key == "data" and built_in_name(text))
        return text if is_name else absolute_path(text, base)

    result = dict(values)
    for key in Experiment.keys_with("path", "code"):
        if (value := values.get(key)) and takes_list(key):
            result[key] = [absolute(key, t) for t in getattr(Experiment.of({key: value}), key)]
        elif value and isinstance(value, str):
            result[key] = absolute(key, value)
    return result
