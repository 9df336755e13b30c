"""Experiments as text: TOML files, and KEY=VALUE overrides."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fl_robust.errors import InputError
from fl_robust.spec import check_limits, too_deep, too_long
from simulations.config import Experiment, absolute_paths

# tomllib's time and memory grow with the square of the number of parts in a key such as a.b.c.
_DEEP_KEY = re.compile(r"(?:\.[\w\-\"' \t]++){500}")


def load_experiment(file: Path | None = None, overrides: Iterable[str] = ()) -> Experiment:
    """Read an experiment from a file, if there is one, and then from overrides."""
    values = read_values(file) if file else {}
    if "sweep" in values:
        raise InputError(f"{file} has a [sweep] table. Run it with: fl-robust sweep {file}")
    return Experiment.of(merge(values, parse_overrides(overrides)))


def read_values(file: Path) -> dict[str, Any]:
    """Read a TOML file. The relative paths among its top-level keys are relative to it."""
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
    return anchored(values, file.parent)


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
    """Return `values` with keys in their one spelling, and paths anchored at `base`."""
    result: dict[str, Any] = {}
    for key, value in values.items():
        name = key.strip().lower().replace("-", "_")
        if name in result:
            raise InputError(f"The key {name} is given twice.")
        check_limits(value, f"The value of {name}")
        if isinstance(value, str) and not value.isprintable() and name != "separator":
            raise InputError(
                f"{name} = {value!r} holds a control character. Between double quotes a backslash "
                "starts an escape: write a Windows path in single quotes, or with /."
            )
        result[name] = value
    return absolute_paths(result, base)


def merge(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Lay `overrides` over `values`. Either of `clients` and `honest` replaces both."""
    sizes = {"clients", "honest"}
    kept = {k: v for k, v in values.items() if not (k in sizes and sizes & overrides.keys())}
    return {key: value for key, value in (kept | dict(overrides)).items() if value is not None}
