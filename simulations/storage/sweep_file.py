"""From a `[sweep]` table and overrides to the cells of a grid. Light to import."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fl_robust.errors import InputError
from simulations.config import DataSettings, Experiment, split_commas, takes_list
from simulations.storage import axes
from simulations.storage.axes import Values
from simulations.storage.experiment_file import merge, parse_overrides, read_values, resolved
from simulations.storage.identity import folder_name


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
        base = resolved(values, folder or Path.cwd())
        table = base.pop("sweep", None) or {}
        extras, exclusions = (_tables(table.pop(key, []), key) for key in axes.NOT_AXES)
        grid = [axes.axis_of(key, entries) for key, entries in table.items()]
        for key, count in Counter(key for axis in grid for key in axes.keys_of(axis)).items():
            if count > 1:
                raise InputError(f"{key} is swept twice under [sweep]. Keep one of its lists.")
        for key, options in map(_override, overrides):
            if len(options) == 1 and not any(key in axes.replaced_by(e) for a in grid for e in a):
                base = merge(base, {key: options[0]})
            else:
                grid = axes.overridden(grid, key, options)
        grids = [grid]
        for extra in extras:  # each repeats the grid, with its keys overridden
            grids.append(grid)
            for key, options in extra.items():
                grids[-1] = axes.overridden(grids[-1], key, options)
        keys = tuple(
            dict.fromkeys(k for each in grids for axis in each for k in axes.keys_of(axis))
        )
        _check_keys(keys, base)
        points = [point for each in grids for point in axes.product(each)]
        # With `honest` swept, the base's `clients` still holds for the cells that set neither.
        rivals = (axes.replaced_by(keys) - set(keys)) & base.keys()
        if rivals and any(rivals.isdisjoint(axes.replaced_by(point)) for point in points):
            keys += tuple(rivals)
        cells = _cells(base, keys, points, exclusions)
        fixed = {key: value for key, value in base.items() if key not in axes.replaced_by(keys)}
        return cls(name, keys, Experiment.of(fixed), cells)


def load_sweep(file: Path | str | None = None, overrides: Iterable[str] = ()) -> Sweep:
    """Read a sweep from a file, if there is one, and then from KEY=VALUE overrides."""
    if file is None:
        return Sweep.of({}, overrides)
    return Sweep.of(read_values(Path(file)), overrides, name=Path(file).stem)


def _check_keys(keys: tuple[str, ...], base: Values) -> None:
    for key, value in base.items():
        if isinstance(value, list) and key in Experiment.model_fields and not takes_list(key):
            raise InputError(f"{key} is a list. To sweep it, move it under [sweep].")
    if not keys:
        raise InputError(
            "There is nothing to sweep. Put lists under [sweep] in the file, "
            "or give one here, as in 'seed=[0,1,2]'."
        )
    if "extends" in keys:
        raise InputError("extends cannot be swept. Write it once, above [sweep].")
    Experiment.check_keys(keys)
    for key in keys:
        if key in Experiment.keys_with("placement") and key not in DataSettings.model_fields:
            raise InputError(f"{key} holds for a whole sweep. Give it one value, above [sweep].")


def _tables(entries: Any, name: str) -> list[dict[str, list[Any]]]:
    if not all(isinstance(table, Mapping) for table in axes.as_list(entries)):
        raise InputError(f'{name} takes tables, as in {name} = [{{attack = "none"}}].')
    return [axes.options_in(table) for table in axes.as_list(entries)]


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
    return key, [None if value == "" else value for value in axes.not_empty(key, values)]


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
