"""A table's cells, and how its header and rows are found among titles and empty rows."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fl_robust.errors import InputError, unknown
from simulations.data.names import column_key

ROWS_SEARCHED = 100
MEMORY_PER_BYTE = 10
"""The memory that reading takes per byte of a file, as each cell becomes a Python string."""


@dataclass(frozen=True)
class Table:
    """A file's cells as text. Columns are labelled by `column_key`, and rows by their row number.

    For speed, a long column of nothing but plain fractions is held as floats.
    """

    file: str
    cells: pd.DataFrame
    names: dict[str, str]
    """Each column's name as the file spells it."""
    separator: str = ","
    decimal: str = "."
    """The decimal mark that the columns of floats were written with."""
    short_rows: tuple[int, ...] = ()
    """Rows that end before the header does."""
    typed: frozenset[str] = frozenset()
    """Columns that a workbook or Parquet file stores as numbers. They print with a point."""
    left_out: tuple[str, ...] = ()
    """Notes on what else the file holds, such as other sheets."""

    def key(self, name: str, role: str) -> str:
        """Return the key of the column that the user calls `name`."""
        if column_key(name) not in self.names:
            raise InputError(f"{self.file}: {unknown(f'{role} column', name, self.names.values())}")
        return column_key(name)

    def text(self, key: str) -> pd.Series:
        """Return a column as text."""
        return as_text(self.cells[key])

    def check_whole_rows(self) -> None:
        """Refuse a row that ends early, as its cells may have slid into the wrong columns."""
        if short := self.cells.index.intersection(self.short_rows).tolist():
            raise InputError(
                f"{self.file}, row {short[0]} has fewer cells than the header, so it is unclear "
                "which are missing. Add the separators of its empty cells."
            )

    def cell(self, key: str, position: int) -> str:
        """Say where a cell is and what it holds, to begin a message."""
        value = self.text(key).iloc[position].strip()
        row = self.cells.index[position]
        return f"{self.file}, row {row}, column {self.names[key]!r} holds {value[:60]!r}"


@dataclass(frozen=True)
class Header:
    """The row that names the columns. It has no cells if none was found."""

    cells: list[str]
    row: int = 0
    """Its number, from 1."""
    width: int = 0
    """The most cells in it or in the rows just below."""
    score: tuple[bool, float] = (False, 0)
    """Whether it names an expected column, and the share of the rows below that have its width."""

    @property
    def names(self) -> list[str]:
        """The cells without stray spaces, up to the last that holds a name."""
        names = [" ".join(cell.split()) for cell in self.cells]
        while names and not names[-1]:
            names.pop()
        return names

    def check(self, file: str, other_fix: str = "") -> None:
        """Refuse a table without a header."""
        if not self.names:
            raise InputError(
                f"{file} has no header with two or more names in its first {ROWS_SEARCHED} "
                f"rows. Name the columns in a row above the data{other_fix}."
            )
        if not self.score[0] and all(re.fullmatch(r"[-+\d.,eE ]*", n) for n in self.names):
            raise InputError(f"{file} starts with numbers. Add a row of column names on top.")


def find_header(rows: list[list[str]], expected: Collection[str]) -> Header:
    """Find the first row that is too full to be a title, preferring one with an expected name."""
    wanted = set(map(column_key, expected))
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    least = max(2, int(np.median([count for count in filled if count] or [0])) // 2 + 1)
    candidates = [i for i, count in enumerate(filled) if count >= least]
    marked = [i for i in candidates if wanted & set(map(column_key, rows[i]))]
    if not candidates:
        return Header([])
    first = (marked or candidates)[0]
    widths = Counter(len(rows[i]) for i in range(first, len(rows)) if filled[i])
    score = bool(marked), widths[len(rows[first])] / widths.total()
    return Header(rows[first], first + 1, max(widths), score)


def named_table(file: str, frame: pd.DataFrame, names: list[str], fix: str) -> Table:
    """Make a table of the non-empty rows below a header. `fix` is the advice for extra cells."""
    for position in frame.columns[len(names) :]:
        extra = as_text(frame[position]).str.strip()
        if (extra != "").any():
            row = (extra != "").idxmax()
            raise InputError(
                f"{file}, row {row} has more cells than the header's {len(names)}: "
                f"{extra[row][:60]!r} is left over. {fix}"
            )
    frame = frame.iloc[:, : len(names)]
    frame = frame[~(_rows_equal_to(frame, [""] * len(names)) | _rows_equal_to(frame, names))]
    if frame.empty:
        raise InputError(f"{file} has a header but no rows below it.")
    # A column with no name is left out if it is empty, and is otherwise named by its place.
    used = [
        i for i, name in enumerate(names) if name or (as_text(frame[i]).str.strip() != "").any()
    ]
    by_key = names_by_key(file, [name_at(names, i) for i in used])
    return Table(file, frame[used].set_axis(list(by_key), axis=1), by_key)


def name_at(names: list[str], position: int) -> str:
    """Return the name of a column, which the header may have left empty."""
    return names[position] or f"unnamed {position + 1}"


def names_by_key(file: str, names: list[str]) -> dict[str, str]:
    """Return each column's name by its key."""
    keys = list(map(column_key, names))
    if len(set(keys)) < len(keys):
        twice = next(name for name in names if keys.count(column_key(name)) > 1)
        raise InputError(f"{file} has two columns called {twice!r}. Rename one.")
    return dict(zip(keys, names, strict=True))


def as_text(cells: pd.Series) -> pd.Series:
    """Return a column of text or floats as text."""
    return cells if cells.dtype == object else cells.astype(str).fillna("").astype(object)


def _rows_equal_to(frame: pd.DataFrame, values: list[str]) -> np.ndarray:
    """Mark the rows that hold just these values, such as empty rows or a repeated header."""
    same = np.ones(len(frame), dtype=bool)
    for position, value in sorted(enumerate(values), key=lambda at: frame[at[0]].dtype != object):
        cells = as_text(frame[position][same])
        same[same] = [" ".join(cell.split()) == value for cell in cells.to_numpy()]
    return same
