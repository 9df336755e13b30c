"""What a run's folder says, as numbers. A table that is missing or cut short reads as shorter."""

import csv
import io
import math
from functools import cached_property
from pathlib import Path

import numpy as np

from fl_robust.errors import InputError
from simulations.storage.run_folder import CLIENTS, INCIDENTS, METRICS, WEIGHTS

_LABEL = "label "


class Record:
    """One run's tables, each read when it is first needed."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def metrics(self) -> dict[str, np.ndarray]:
        """The columns of `metrics.csv` that hold anything. An empty cell is NaN."""
        header, values = self._numbers(METRICS)
        columns = dict(zip(header, values.T, strict=True))
        return {name: column for name, column in columns.items() if not np.isnan(column).all()}

    @cached_property
    def weights(self) -> tuple[np.ndarray, np.ndarray]:
        """The rounds that end each stretch, and a row of the clients' weights for each."""
        header, values = self._numbers(WEIGHTS)
        return (values[:, 0], values[:, 1:]) if header else (np.empty(0), np.empty((0, 0)))

    @cached_property
    def mean_weights(self) -> np.ndarray | None:
        rounds, weights = self.weights
        lengths = np.diff(rounds, prepend=0)
        return np.average(weights, axis=0, weights=lengths) if lengths.sum() > 0 else None

    @cached_property
    def clients(self) -> list[dict[str, str]]:
        if rows := self._dicts(CLIENTS):
            return rows
        return [{"name": f"client {i}"} for i in range(self.weights[1].shape[1])]

    @cached_property
    def incidents(self) -> list[dict[str, str]]:
        return self._dicts(INCIDENTS)

    @property
    def names(self) -> list[str]:
        return [client.get("name", "") for client in self.clients]

    @cached_property
    def byzantine(self) -> np.ndarray:
        return np.array([client.get("byzantine") == "1" for client in self.clients], dtype=bool)

    @cached_property
    def labels(self) -> tuple[list[str], np.ndarray]:
        """The classes' names, and each class's share of each client's rows."""
        keys = [key for key in (self.clients or [{}])[0] if key.startswith(_LABEL)]
        counts = self._floats(CLIENTS, [[client[key] for key in keys] for client in self.clients])
        counts = np.nan_to_num(counts).reshape(len(self.clients), len(keys))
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
        """The part of an equal share among the honest that the minority did not get."""
        weights = self.mean_weights
        if weights is None or len(weights) != len(self.minority) or not self.minority.any():
            return None
        return 1 - float(weights[self.minority].mean()) * int((~self.byzantine).sum())

    def _rows(self, name: str) -> list[list[str]]:
        path = self.path / name
        text = path.read_text("utf-8-sig", errors="replace") if path.exists() else ""
        whole = text[: text.rfind("\n") + 1]  # a run under way may have written half a line
        rows = list(csv.reader(io.StringIO(whole)))
        return [row for row in rows if row and len(row) == len(rows[0])]

    def _dicts(self, name: str) -> list[dict[str, str]]:
        header, *rows = self._rows(name) or [[]]
        return [dict(zip(header, map(_unquoted, row), strict=True)) for row in rows]

    def _numbers(self, name: str) -> tuple[list[str], np.ndarray]:
        header, *rows = self._rows(name) or [[]]
        if header and header[0] != "round":
            raise InputError(f"{self.path / name} is not as the run wrote it. Restore it.")
        return header, self._floats(name, rows).reshape(len(rows), len(header))

    def _floats(self, name: str, rows: list[list[str]]) -> np.ndarray:
        try:
            return np.array([[float(cell or "nan") for cell in row] for row in rows])
        except ValueError as error:
            raise InputError(f"{self.path / name} is damaged ({error}). Restore it.") from None


def _unquoted(cell: str) -> str:
    """Take off the quote that keeps a spreadsheet from running the text."""
    return cell[1:] if cell[:1] == "'" and cell[1:].lstrip()[:1] in tuple("=+-@") else cell
