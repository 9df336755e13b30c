"""From a `[sweep]` table and overrides to the cells of a grid. Light to import."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fl_robust.errors import InputError, unknown
from simulations.config import DataSettings, Experiment, split_commas, takes_list
from simulations.storage.experiment_file import anchored, merge, parse_overrides, read_values
from simulations.storage.run_folder import folder_name

Values = dict[str, Any]
Axis = list[Values]
"""Alternatives, each of which sets one key or several."""

MOST_CELLS = 200_000

_SIZES = {"clients", "honest"}


@dataclass(frozen=True)
class Cell:
    """One run of a sweep."""

    name: str
    """Its folder's name, which depends on nothing but the experiment."""
    values: Values
    """The swept keys."""
    experiment: Experiment


@dataclass(frozen=True)
class Sweep:
    """A grid of experiments. `keys` are the swept ones, and `base` has the others."""

    name: str
    keys: tuple[str, ...]
    base: Experiment
    cells: tuple[Cell, ...]

    @classmethod
    def of(
        cls,
        values: Mapping[str, Any],
        overrides: Iterable[str] = (),
        *,
        name: str = "sweep",
        folder: Path | None = None,
    ) -> "Sweep":
        """Build a sweep from what a file would hold. Its paths are relative to `folder`.

        >>> sweep = Sweep.of({"sweep": {"attack": ["alie", "ipm"]}}, ["seed=[0, 1, 2]"])
        >>> len(sweep.cells), sweep.cells[1].values
        (6, {'attack': 'alie', 'seed': 1})
        """
        folder = folder or Path.cwd()
        base = anchored(values, folder)
        table = base.pop("sweep", {})
        if not isinstance(table, Mapping):
            raise InputError("Write the lists to sweep under a line that says [sweep].")
        table = dict(table)
        extras, exclusions = (_tables(table.pop(key, []), key) for key in ("also", "exclude"))
        axes = [_axis(key, entries, folder) for key, entries in table.items()]
        for key, count in Counter(key for axis in axes for key in _keys(axis)).items():
            if count > 1:
                raise InputError(f"{key} is swept twice under [sweep]. Keep one of its lists.")
        for key, options in map(_override, overrides):
            if len(options) == 1 and not any({key} & _rivals(_keys(axis)) for axis in axes):
                base = merge(base, {key: options[0]})
            else:
                axes = _laid_over(axes, key, options)
        grids = [axes]
        for extra in extras:
            grids.append(axes)
            for key, options in _options(extra, folder).items():
                grids[-1] = _laid_over(grids[-1], key, options)
        keys = tuple(dict.fromkeys(k for grid in grids for axis in grid for k in _keys(axis)))
        _check_keys(keys, base)
        points = [point for grid in grids for point in _product(grid)]
        if base_sizes := (_rivals(keys) - set(keys)) & base.keys():  # where a cell keeps it
            keys += tuple(base_sizes) * any(not point.keys() & _SIZES for point in points)
        cells = _cells(base, keys, points, [_options(table, folder) for table in exclusions])
        fixed = {key: value for key, value in base.items() if key not in _rivals(keys)}
        return cls(name, keys, Experiment.of(fixed), cells)


def load_sweep(file: Path | str | None = None, overrides: Iterable[str] = ()) -> Sweep:
    """Read a sweep from a file, if there is one, and then from KEY=VALUE overrides."""
    if file is None:
        return Sweep.of({}, overrides)
    file = Path(file)
    return Sweep.of(read_values(file), overrides, name=file.stem, folder=file.parent)


def _check_keys(keys: tuple[str, ...], base: Values) -> None:
    for key, value in base.items():
        if isinstance(value, list) and key in Experiment.model_fields and not takes_list(key):
            raise InputError(f"{key} is a list. To sweep it, move it under [sweep].")
    if not keys:
        raise InputError(
            "There is nothing to sweep. Put lists under [sweep] in the file, "
            "or give one here, as in 'seed=[0,1,2]'."
        )
    for key in keys:
        if key not in Experiment.model_fields:
            raise unknown("key", key, Experiment.model_fields)
        if key in Experiment.keys_with("placement") and key not in DataSettings.model_fields:
            raise InputError(f"{key} holds for a whole sweep. Give it one value, above [sweep].")


def _tables(entries: Any, name: str) -> list[Mapping[str, Any]]:
    tables = entries if isinstance(entries, list) else [entries]
    if not all(isinstance(table, Mapping) for table in tables):
        raise InputError(f'{name} takes tables, as in {name} = [{{attack = "none"}}].')
    return tables


def _one(key: str, value: Any, folder: Path) -> Values:
    """Return the key in its one spelling with its value. An empty text unsets it."""
    return anchored({key: None if value == "" else value}, folder)


def _is_several(key: str, value: Any) -> bool:
    """For a key whose value is a list anyway, only a list of lists is."""
    if not isinstance(value, list):
        return False
    return not takes_list(key) or any(isinstance(entry, list) for entry in value)


def _options(table: Mapping[str, Any], folder: Path) -> dict[str, list[Any]]:
    """Return the values that an inner table gives each of its keys."""
    options = {}
    for spelt, value in table.items():
        (key,) = _one(spelt, None, folder)
        if key not in Experiment.model_fields:
            raise unknown("key", key, Experiment.model_fields)
        entries = value if _is_several(key, value) else [value]
        options[key] = [_one(key, entry, folder)[key] for entry in _filled(key, entries)]
    return options


def _filled(key: str, entries: list[Any]) -> list[Any]:
    if not entries:
        raise InputError(f"The list of {key} is empty. Give it a value, or leave it out.")
    return entries


def _axis(key: str, entries: Any, folder: Path) -> Axis:
    axis = []
    for entry in _filled(key, entries if isinstance(entries, list) else [entries]):
        if isinstance(entry, Mapping):
            options = _options(entry, folder).items()
            axis += _product([[{k: value} for value in values] for k, values in options])
        else:
            axis.append(_one(key, entry, folder))
    return axis


def _override(word: str) -> tuple[str, list[Any]]:
    """Read KEY=VALUE or KEY=[VALUE, ...], where text needs no quotes.

    >>> _override("attack=[alie, ipm(epsilon=2, x=[1, 2])]"), _override("lr-milestones=[2, 4]")
    (('attack', ['alie', 'ipm(epsilon=2, x=[1, 2])']), ('lr_milestones', [[2, 4]]))
    """
    spelt, equals, text = (part.strip() for part in word.partition("="))
    (key,) = parse_overrides([spelt + equals])
    listed = text.startswith("[") and text.endswith("]")
    if not listed or (takes_list(key) and not text[1:].lstrip().startswith("[")):
        return key, [parse_overrides([word])[key]]
    items = split_commas(text[1:-1].rstrip(", "))
    values = [parse_overrides([f"{key}={item}"])[key] for item in items if items != [""]]
    return key, [None if value == "" else value for value in _filled(key, values)]


def _keys(axis: Axis) -> list[str]:
    return list(dict.fromkeys(key for entry in axis for key in entry))


def _rivals(keys: Iterable[str]) -> set[str]:
    """Either of `clients` and `honest` replaces both."""
    keys = set(keys)
    return keys | _SIZES if keys & _SIZES else keys


def _laid_over(axes: list[Axis], key: str, options: list[Any]) -> list[Axis]:
    """Give `key` these values. Where it is the first key of tables, they choose among those."""
    result, placed, gone = [], False, _rivals([key])
    for axis in axes:
        if _keys(axis)[:1] == [key]:
            chosen = ([e for e in axis if e.get(key) == v] or [{key: v}] for v in options)
            result.append(list(itertools.chain.from_iterable(chosen)))
            placed = True
        else:
            rest = [{k: v for k, v in entry.items() if k not in gone} for entry in axis]
            result.append([entry for i, entry in enumerate(rest) if entry not in rest[:i]])
    return result if placed else [*result, [{key: option} for option in options]]


def _product(axes: list[Axis]) -> list[Values]:
    entries = list(itertools.islice(itertools.product(*axes), MOST_CELLS + 1))
    if len(entries) > MOST_CELLS:
        raise InputError(f"The grid has over {MOST_CELLS:,} cells. Split it into several sweeps.")
    return [{key: value for part in parts for key, value in part.items()} for parts in entries]


def _cells(
    base: Values,
    keys: tuple[str, ...],
    points: list[Values],
    exclusions: list[dict[str, list[Any]]],
) -> tuple[Cell, ...]:
    cells: dict[tuple[str, int], Cell] = {}
    for point in points:
        experiment = Experiment.of(merge(base, point))
        every = experiment.model_dump(mode="json")
        if not any(all(every[k] in options for k, options in x.items()) for x in exclusions):
            cell = Cell(folder_name(experiment), {key: every[key] for key in keys}, experiment)
            cells.setdefault((cell.name, experiment.rounds), cell)
    if not cells:
        raise InputError("exclude leaves no cell of the grid. Exclude less.")
    lengths = Counter(name for name, _ in cells)
    return tuple(
        replace(cell, name=f"{name}-{rounds}") if lengths[name] > 1 else cell
        for (name, rounds), cell in cells.items()
    )
