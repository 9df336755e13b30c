"""Telling a quoted cell of several lines from the rows that two stray quotes have swallowed."""

import re
from collections.abc import Iterator

import pandas as pd

from fl_robust.errors import InputError
from simulations.data.names import fold
from simulations.data.table import Header, as_text

_ROWS_SAMPLED = 2000
_NUMBER = re.compile(r"[-+]?\d[\d.,]*")


def check_quotes(file: str, frame: pd.DataFrame, header: Header, separator: str) -> None:
    """Refuse a record whose lines would be ordinary rows without its quotes.

    Most of them then have a cell for each column. And most, or both the first and the last, are
    like the other rows outside the quoted column. Of a real cell's lines only one is like that,
    when the cell starts or ends the row.
    """
    width, usual = len(header.names), None
    for row, record in _broken_records(frame, header):
        lines = [line for line in _unquoted(record, separator) if "".join(line).strip()]
        whole = [len(line) >= width and not "".join(line[width:]).strip() for line in lines]
        if sum(whole) <= max(1, len(lines) / 2):
            continue
        usual = _usual_forms(frame.iloc[:, :width]) if usual is None else usual
        column = next(i for i, cell in enumerate(record) if "\n" in cell)
        known = {i: forms | {_form(record[i])} for i, forms in usual.items() if i != column}
        alike = [fits and _is_like(line, known) for line, fits in zip(lines, whole, strict=True)]
        too_few_to_compare = all(whole) and len(lines) > len(frame)
        if (alike[0] and alike[-1]) or sum(alike) > len(lines) / 2 or too_few_to_compare:
            start, below = record[column].partition("\n")[0][:40], "".join(record).count("\n")
            raise InputError(
                f"{file}, row {row}: the quote before {start!r} is closed only {below:,} lines "
                "further down, and the lines between look like rows. Delete the stray quotes. "
                "If it really is one cell, remove its line breaks."
            )


def _broken_records(frame: pd.DataFrame, header: Header) -> Iterator[tuple[int, list[str]]]:
    """Yield the header and the rows that hold a line break, each with its number."""
    if "\n" in "".join(header.cells):
        yield header.row, header.cells + [""] * len(frame.columns)
    rows = {
        row
        for _, cells in frame.items()
        if cells.dtype == object
        for row, cell in cells.items()
        if "\n" in cell
    }
    broken = frame.loc[sorted(rows)]
    records = zip(*(as_text(cells) for _, cells in broken.items()), strict=True)
    yield from zip(broken.index, map(list, records), strict=True)


def _unquoted(record: list[str], separator: str) -> list[list[str]]:
    """Return a record's lines as they would be read if no quote held them together."""
    text = "\0".join(cell.replace(separator, "\0") if "\n" in cell else cell for cell in record)
    return [line.split("\0") for line in text.split("\n")]


def _usual_forms(frame: pd.DataFrame) -> dict[int, set[str]]:
    """Return the forms of each column's cells, for the columns in which they repeat."""
    sample = frame.iloc[:: len(frame) // _ROWS_SAMPLED + 1]
    forms = {i: set(map(_form, as_text(sample[i]))) for i in sample}
    return {i: own for i, own in forms.items() if 0 < len(own) <= max(2, len(sample) // 2)}


def _is_like(line: list[str], known: dict[int, set[str]]) -> bool:
    """Tell whether over two thirds of the cells have a form that is known in their column."""
    return 3 * sum(_form(line[i]) in known[i] for i in known) > 2 * len(known) or not known


def _form(cell: str) -> str:
    """Return what a cell has in common with its like: all numbers count as one."""
    return _NUMBER.sub("0", fold(cell).strip('"'))
