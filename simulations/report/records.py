"""Reading stored runs. A table that is missing or cut short reads as a shorter one."""

import csv
import io
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from fl_robust.errors import InputError
from simulations.config import Experiment
from simulations.report.wording import NO_ATTACK
from simulations.storage.run_folder import CLIENTS, ENDED, INCIDENTS, METRICS, WEIGHTS
from simulations.storage.sweep_file import Sweep
from simulations.storage.sweep_folder import Outcome, SweepFolder

_LABEL = "label "


class Record:
    """One run's tables, each read when it is first needed."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def metrics(self) -> dict[str, np.ndarray]:
        """The columns of `metrics.csv` that hold anything. An empty cell is NaN."""
        return {k: column for k, column in self._log(METRICS).items() if not np.isnan(column).all()}

    @cached_property
    def weights(self) -> tuple[np.ndarray, np.ndarray]:
        """The logged rounds, and for each the clients' mean weights since the previous one."""
        rounds, *clients = self._log(WEIGHTS).values() or [np.empty(0)]
        return rounds, np.column_stack(clients) if clients else np.empty((len(rounds), 0))

    @cached_property
    def mean_weights(self) -> np.ndarray | None:
        rounds, weights = self.weights
        lengths = np.diff(rounds, prepend=0)
        return np.average(weights, axis=0, weights=lengths) if lengths.sum() > 0 else None

    @cached_property
    def clients(self) -> list[dict[str, str]]:
        rows = self._rows(CLIENTS)
        return rows or [{"name": f"client {i}"} for i in range(self.weights[1].shape[1])]

    @property
    def incidents(self) -> list[dict[str, str]]:
        return [{key: _unquoted(cell) for key, cell in r.items()} for r in self._rows(INCIDENTS)]

    @property
    def names(self) -> list[str]:
        return [_unquoted(client.get("name", "")) for client in self.clients]

    @cached_property
    def byzantine(self) -> np.ndarray:
        return np.array([client.get("byzantine") == "1" for client in self.clients], dtype=bool)

    @cached_property
    def labels(self) -> tuple[list[str], np.ndarray]:
        """The classes' names, and each class's share of each client's rows."""
        keys = [key for key in (self.clients or [{}])[0] if key.startswith(_LABEL)]
        counts = np.nan_to_num(self._numbers(CLIENTS, self.clients, keys))
        shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
        return [key.removeprefix(_LABEL) for key in keys], shares

    @cached_property
    def minority(self) -> np.ndarray:
        """The quarter of the honest clients whose labels are least like the honest average."""
        shares = self.labels[1]
        honest = np.flatnonzero(~self.byzantine & (shares.sum(1) > 0))
        marked = np.zeros(len(shares), dtype=bool)
        if len(honest) > 1:
            distance = np.abs(shares[honest] - shares[honest].mean(0)).sum(1)
            furthest = np.argsort(-distance, kind="stable")[: math.ceil(len(honest) / 4)]
            marked[honest[furthest[distance[furthest] > 0]]] = True
        return marked

    @property
    def minority_loss(self) -> float | None:
        """The share of its weight that the minority lost, against equal weights for the honest."""
        weights = self.mean_weights
        if weights is None or len(weights) != len(self.minority) or not self.minority.any():
            return None
        return 1 - float(weights[self.minority].mean()) * int((~self.byzantine).sum())

    def _rows(self, name: str) -> list[dict[str, str]]:
        path = self.path / name
        text = path.read_text("utf-8-sig", errors="replace") if path.exists() else ""
        # A run in progress may have written half a line.
        reader = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1]))
        if name in (METRICS, WEIGHTS) and reader.fieldnames and reader.fieldnames[0] != "round":
            raise InputError(f"{path} is not as the run wrote it. Restore it.")
        return [row for row in reader if None not in row and None not in row.values()]

    def _log(self, name: str) -> dict[str, np.ndarray]:
        rows = self._rows(name)
        keys = list(rows[0]) if rows else []
        return dict(zip(keys, self._numbers(name, rows, keys).T, strict=True))

    def _numbers(self, name: str, rows: list[dict[str, str]], keys: list[str]) -> np.ndarray:
        try:
            values = [float(row[key] or "nan") for row in rows for key in keys]
        except ValueError as error:
            raise InputError(f"{self.path / name} is damaged ({error}). Restore it.") from None
        return np.reshape(values, (len(rows), len(keys)))


def _unquoted(cell: str) -> str:
    """Remove the quote that keeps a spreadsheet from running the text as a formula."""
    return cell[1:] if cell[:1] == "'" and cell[1:].lstrip()[:1] in tuple("=+-@") else cell


@dataclass(frozen=True)
class Result:
    """One cell of a sweep, whether or not its run has ended."""

    experiment: Experiment
    outcome: Outcome
    record: Record

    @property
    def status(self) -> str:
        return self.outcome["status"]

    @property
    def ended(self) -> bool:
        return self.status in ENDED

    @property
    def attack(self) -> str:
        attack = self.experiment.attack
        return NO_ATTACK if attack.strip().lower() == NO_ATTACK else attack


def read_sweep(path: Path) -> tuple[Sweep, list[Result]]:
    """Return the sweep that last ran in this folder, and a result for each of its cells."""
    folder = SweepFolder(path)
    sweep = folder.sweep()
    outcomes = folder.outcomes(sweep)
    return sweep, [
        Result(cell.experiment, outcomes[cell.name], Record(folder.run(cell.name).path))
        for cell in sweep.cells
    ]
