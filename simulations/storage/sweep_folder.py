"""A sweep's folder: its record of the grid, and the table of its runs."""

import csv
import itertools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fl_robust.errors import InputError
from simulations.config import Experiment
from simulations.storage import run_folder
from simulations.storage.files import write_table, write_text
from simulations.storage.folders import FolderKind
from simulations.storage.metrics import DECLARED
from simulations.storage.run_folder import CHECKPOINT, ENDED, MODEL, RunFolder
from simulations.storage.sweep_file import Cell, Sweep

MANIFEST, RESULTS, EARLIER, RUNS = "sweep.json", "results.csv", "earlier.csv", "runs"
REPORT, FIGURES = "report.html", "figures"

_KIND = FolderKind(
    "sweep",
    MANIFEST,
    format=1,
    required={"name": str, "keys": list}
    | dict.fromkeys(["base", "cells", "problems", "sources"], dict),
    results=(run_folder.SUMMARY, RESULTS, EARLIER, REPORT, FIGURES, RUNS),
)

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

    def runs_with(self, *files: str) -> set[str]:
        """Return the names of the runs that have any of these files, in the present grid or not."""
        return {path.parent.name for name in files for path in self.path.glob(f"{RUNS}/*/{name}")}

    def begun(self) -> set[str]:
        """Return the names of the runs that have saved any training."""
        return self.runs_with(CHECKPOINT, MODEL)

    def reset_unsaved(self, cells: Iterable[Cell]) -> None:
        """Clear the runs that failed before their first checkpoint, so fixed code may run there."""
        files = (*run_folder.LOGS, run_folder.CLIENTS, run_folder.PREPROCESSING)
        for name in {cell.name for cell in cells} - self.begun():
            for file in (*files, run_folder.EXPERIMENT):
                (self.run(name).path / file).unlink(missing_ok=True)

    def manifest(self) -> dict[str, Any] | None:
        """Return what `save` recorded, if a sweep has begun here."""
        return _KIND.read(self.path)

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

    def conflict(self, sweep: Sweep) -> str | None:
        """Say why `sweep` may not use this folder, if it may not.

        It may if it shares a run with the sweep here, or differs only in its lists' values.
        """
        manifest, theirs = self.manifest(), None
        if manifest:
            begun = self.begun()
            if not begun or any(cell.name in begun for cell in sweep.cells):
                return None
            if set(sweep.keys) != set(manifest["keys"]):
                return f"{self.path} holds another sweep, over {', '.join(manifest['keys'])}."
            theirs = Experiment.of(manifest["base"]).identity()
        return _KIND.conflict(self.path, sweep.base.identity(), theirs)

    def outcomes(self, sweep: Sweep) -> dict[str, Outcome]:
        """Return the outcome of each cell so far, by its name. No data is loaded."""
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
            write_table(self.path / EARLIER, [{k: _number(v) for k, v in r.items()} for r in left])
        else:
            (self.path / EARLIER).unlink(missing_ok=True)

    def save(
        self, sweep: Sweep, outcomes: Mapping[str, Outcome], sources: Mapping[str, str]
    ) -> None:
        """Record the grid, and write `results.csv`."""
        manifest = {
            "format": _KIND.format,
            "name": sweep.name,
            "keys": sweep.keys,
            "base": {k: v for k, v in sweep.base.values().items() if k not in sweep.keys},
            "sources": sources,
            "problems": {name: o for name, o in outcomes.items() if "reason" in o},
            "cells": {cell.name: cell.values for cell in sweep.cells},
        }
        write_text(self.path / MANIFEST, json.dumps(manifest, ensure_ascii=False) + "\n")
        write_table(self.path / RESULTS, rows_of(sweep, outcomes))


def default_folder(sweep: Sweep) -> Path:
    """Return `runs/NAME`, or if another sweep has that, the first of `NAME-2`... that is free."""
    names = itertools.chain([sweep.name], (f"{sweep.name}-{i}" for i in itertools.count(2)))
    paths = (Path(RUNS) / name for name in names)
    return next(path for path in paths if not SweepFolder(path).conflict(sweep))


def rows_of(sweep: Sweep, outcomes: Mapping[str, Outcome]) -> list[Row]:
    """Return a row for each cell, all with the same keys."""
    hidden = (*run_folder.INPUT_KEYS, DECLARED, "versions", "status", "reason")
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


def _number(text: Any) -> Any:
    """Parse a negative number. Left as text, it would be escaped like a spreadsheet formula."""
    try:
        return float(text) if text.startswith("-") else text
    except (ValueError, AttributeError):
        return text
