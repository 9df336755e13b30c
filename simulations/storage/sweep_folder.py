"""A sweep's folder: whose it is, and the table of its runs."""

import csv
import itertools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fl_robust.errors import InputError
from simulations.config import Experiment
from simulations.storage.files import csv_text, write_text
from simulations.storage.run_folder import (
    CHECKPOINT,
    CLIENTS,
    EXPERIMENT,
    INPUT_KEYS,
    LOGS,
    MODEL,
    PREPROCESSING,
    SUMMARY,
    RunFolder,
    with_defaults,
)
from simulations.storage.sweep_file import Cell, Sweep

FORMAT = 1

MANIFEST, RESULTS, EARLIER, RUNS = "sweep.json", "results.csv", "earlier.csv", "runs"
REPORT, FIGURES = "report.html", "figures"

ENDED = ("completed", "diverged")

Row = dict[str, Any]
"""The swept keys, `status`, the summary's figures, `reason` and `run`."""

Outcome = dict[str, Any]
"""A run's summary, or a `status` of `failed`, `impossible` or `pending`, with any `reason`."""


class SweepFolder:
    """Reads and writes a sweep's own files. The caller holds the folder's lock while it writes."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).absolute()

    def run(self, name: str) -> RunFolder:
        return RunFolder(self.path / RUNS / name)

    def begun(self) -> set[str]:
        """Return the names of the runs that have saved anything, in the present grid or not."""
        saved = (self.path.glob(f"{RUNS}/*/{name}") for name in (CHECKPOINT, MODEL))
        return {path.parent.name for paths in saved for path in paths}

    def lost_models(self, cells: Iterable[Cell]) -> set[str]:
        """Return the names of the runs that have a checkpoint, but no model."""
        paths = (self.run(cell.name).path for cell in cells)
        return {p.name for p in paths if not (p / MODEL).exists() and (p / CHECKPOINT).exists()}

    def clear_false_starts(self, cells: Iterable[Cell]) -> None:
        """Empty the folders of runs that saved nothing, so that mended code may run in them."""
        begun = self.begun()
        for path in (self.run(cell.name).path for cell in cells if cell.name not in begun):
            for name in (*LOGS, CLIENTS, PREPROCESSING, EXPERIMENT):
                (path / name).unlink(missing_ok=True)

    def manifest(self) -> dict[str, Any] | None:
        """Return what `save` recorded, if a sweep has begun here."""
        path = self.path / MANIFEST
        if not path.exists():
            return None
        try:
            manifest = json.loads(path.read_bytes())
            newer = manifest["format"] > FORMAT
            complete = {"name", "keys", "base", "cells", "problems", "sources"} <= manifest.keys()
        except (ValueError, KeyError, TypeError):
            newer = complete = False
        if newer:
            raise InputError(f"{self.path} was written by a newer fl-robust. Upgrade to read it.")
        if not complete:
            raise InputError(f"{path} is not a sweep's record. Choose another --out.")
        return manifest

    def sweep(self) -> Sweep:
        """Return the sweep that last ran here."""
        manifest = self.manifest()
        if manifest is None:
            raise InputError(f"{self.path} holds no sweep.")
        base = manifest["base"]
        cells = (
            Cell(name, values, Experiment.of(base | values))
            for name, values in manifest["cells"].items()
        )
        return Sweep(manifest["name"], tuple(manifest["keys"]), Experiment.of(base), tuple(cells))

    def objection(self, sweep: Sweep) -> str | None:
        """Say why `sweep` may not use this folder.

        It may if it shares a run with the sweep here, or differs only in its lists' values.
        """
        manifest = self.manifest()
        if manifest is None:
            ours = (SUMMARY, RESULTS, EARLIER, REPORT, FIGURES, RUNS)
            taken = [name for name in ours if (self.path / name).exists()]
            return f"{self.path} has a {taken[0]} that no sweep wrote." if taken else None
        begun = self.begun()
        if not begun or any(cell.name in begun for cell in sweep.cells):
            return None
        new, old = (
            with_defaults(e.identity()) for e in (sweep.base, Experiment.of(manifest["base"]))
        )
        if set(sweep.keys) != set(manifest["keys"]):
            return f"{self.path} holds another sweep, over {', '.join(manifest['keys'])}."
        for key in new:
            if new[key] != old[key]:
                return (
                    f"{self.path} holds another sweep: its {key} is {old[key]!r}, not {new[key]!r}."
                )
        return None

    def outcomes(self, sweep: Sweep) -> dict[str, Outcome]:
        """Return how each cell stands, by its name. No data is loaded."""
        problems = (self.manifest() or {}).get("problems", {})
        outcomes = {}
        for cell in sweep.cells:
            try:
                summary = self.run(cell.name).finished(cell.experiment)
            except InputError as error:
                summary = {"status": "failed", "reason": str(error)}
            outcomes[cell.name] = summary or problems.get(cell.name) or {"status": "pending"}
        return outcomes

    def rows(self) -> list[Row]:
        """Return the rows of `results.csv`, as the runs' folders have them now."""
        sweep = self.sweep()
        return rows_of(sweep, self.outcomes(sweep))

    def set_aside(self, sweep: Sweep) -> None:
        """Move the rows of ended runs that `sweep` no longer has to `earlier.csv`."""
        names = {cell.name for cell in sweep.cells}
        rows: dict[str | None, Row] = {}
        for path in (self.path / EARLIER, self.path / RESULTS):
            if path.exists():
                with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
                    ended = (row for row in csv.DictReader(file) if row.get("status") in ENDED)
                    rows |= {row.get("run"): row for row in ended}
        if left := [row for name, row in rows.items() if name not in names]:
            write_text(
                self.path / EARLIER, _table({k: _number(v) for k, v in r.items()} for r in left)
            )
        else:
            (self.path / EARLIER).unlink(missing_ok=True)

    def save(
        self, sweep: Sweep, outcomes: Mapping[str, Outcome], sources: Mapping[str, str]
    ) -> None:
        """Record the grid, and write `results.csv`."""
        manifest = {
            "format": FORMAT,
            "name": sweep.name,
            "keys": sweep.keys,
            "base": _shared(sweep),
            "sources": sources,
            "problems": {name: o for name, o in outcomes.items() if "reason" in o},
            "cells": {cell.name: cell.values for cell in sweep.cells},
        }
        write_text(self.path / MANIFEST, json.dumps(manifest, ensure_ascii=False) + "\n")
        write_text(self.path / RESULTS, _table(rows_of(sweep, outcomes)))


def default_folder(sweep: Sweep) -> Path:
    """Return `runs/NAME`, or if another sweep has that, the first of `NAME-2`... that is free."""
    names = itertools.chain([sweep.name], (f"{sweep.name}-{i}" for i in itertools.count(2)))
    paths = (Path(RUNS) / name for name in names)
    return next(path for path in paths if not SweepFolder(path).objection(sweep))


def rows_of(sweep: Sweep, outcomes: Mapping[str, Outcome]) -> list[Row]:
    """Return a row for each cell, all with the same keys."""
    hidden = (*INPUT_KEYS, "versions", "status", "reason")
    figures = dict.fromkeys(k for outcome in outcomes.values() for k in outcome if k not in hidden)
    # A swept `rounds` is what was asked for. A run that diverged trained fewer.
    columns = {f"{key}_reached" if key in sweep.keys else key: key for key in figures}
    return [
        {
            **cell.values,
            "status": outcome["status"],
            **{column: outcome.get(key) for column, key in columns.items()},
            "reason": outcome.get("reason"),
            "run": cell.name,
        }
        for cell, outcome in ((cell, outcomes[cell.name]) for cell in sweep.cells)
    ]


def _shared(sweep: Sweep) -> dict[str, Any]:
    return {key: value for key, value in sweep.base.values().items() if key not in sweep.keys}


def _number(text: Any) -> Any:
    """Read a negative number back, which as text would be quoted against spreadsheets."""
    try:
        return float(text) if text.startswith("-") else text
    except (ValueError, AttributeError):
        return text


def _table(rows: Iterable[Row]) -> str:
    rows = list(rows)
    columns = list(dict.fromkeys(key for row in rows for key in row))
    cells = ([row.get(column) for column in columns] for row in rows)
    return csv_text(
        [columns, *([json.dumps(c) if isinstance(c, list) else c for c in r] for r in cells)]
    )
