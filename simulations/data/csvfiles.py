"""CSV files as people save them: with any separator, titles above the header, or stray quotes."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fl_robust.errors import InputError
from simulations.config import DataSettings
from simulations.data.files import open_uncompressed
from simulations.data.names import fold
from simulations.data.table import ROWS_SEARCHED, Header, Table, as_text, find_header, named_table

_SEPARATORS = ("\t", ";", ",", "|")
_LONG_TEXT = 200_000
_EMPTY_FLOATS = ["", "NA", "N/A", "NaN", "nan", "null", "NULL", "?"]
# Numbers whose mark cannot separate thousands: a leading zero, or not three digits after it.
_SURE_FRACTION = r"-?(0{0}\d+|\d+{0}(\d\d?|\d{{4,}}))"
_ROWS_SAMPLED = 2000
_NUMBER = re.compile(r"[-+]?\d[\d.,]*")


def read_csv(path: Path, expected: Collection[str], settings: DataSettings) -> Table:
    """Read a delimited text file. The `expected` column names help to find its header."""
    text = _decode(path, settings.encoding)
    given = "\t" if settings.separator in ("\\t", "tab") else settings.separator
    if given and len(given) != 1:
        raise InputError(f"separator must be one character, or tab, not {given!r}.")
    try:
        found = [_find_header(text, mark, expected) for mark in given or _SEPARATORS]
        header, separator, end = max(found, key=lambda candidate: candidate[0].score)
        header.check(path.name, ", or set separator")
        return _read_body(path.name, text[end:], header, separator)
    except (csv.Error, pd.errors.ParserError) as error:
        raise InputError(
            f"Cannot read {path.name} as a table: {str(error).strip()}. Look for an unclosed quote."
        ) from error


def _decode(path: Path, encoding: str) -> str:
    fix = "Set encoding to the one that it was saved in, such as encoding=cp1252, cp1251 or utf-16."
    try:
        with open_uncompressed(path) as content, io.TextIOWrapper(content, encoding) as stream:
            text = stream.read()
    except LookupError as error:
        raise InputError(f"There is no text encoding {encoding!r}. {fix}") from error
    except UnicodeError as error:
        raise InputError(f"{path.name} is not {encoding} text. {fix}") from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path.name} is not {encoding} text: line {line} has a NUL byte. {fix}")
    return text.removeprefix("\ufeff").removesuffix("\x1a")


def _records(stream: io.StringIO, separator: str) -> Iterator[list[str]]:
    return csv.reader(iter(stream.readline, ""), delimiter=separator, skipinitialspace=True)


def _find_header(text: str, separator: str, expected: Collection[str]) -> tuple[Header, str, int]:
    """Return the header that a separator gives, that separator, and where the next row starts."""
    stream, rows, ends = io.StringIO(text[:20_000_000]), [], [0]
    with suppress(csv.Error):  # A stray quote can make a cell too long for csv. It is named later.
        for row in islice(_records(stream, separator), ROWS_SEARCHED):
            rows.append(row)
            ends.append(stream.tell())
    header = find_header(rows, expected)
    return header, separator, ends[header.row]


def _read_body(file: str, text: str, header: Header, separator: str) -> Table:
    def widths() -> pd.Series:
        sizes = [len(row) for row in _records(io.StringIO(text), separator)]
        return pd.Series(sizes, index=np.arange(len(sizes)) + header.row + 1)

    try:
        frame, decimal = _parse(text.encode(), separator, header.width)
    except pd.errors.ParserError:
        frame, decimal = _parse(text.encode(), separator, max(widths().max(), header.width))
    frame.index += header.row + 1
    if len(frame) < text.count("\n") + (not text.endswith("\n")) or "\n" in "".join(header.cells):
        _check_quotes(file, frame, header, separator)
    fix = f"Put quotes around a cell that holds {separator!r}, or name the column."
    table = named_table(file, frame, header.names, fix)
    last, short = table.cells.iloc[:, -1], ()
    if (last.isna() | (last == "")).any():
        sizes = widths()
        short = tuple(sizes.index[sizes < len(header.names)].intersection(table.cells.index))
    return replace(table, separator=separator, decimal=decimal, short_rows=short)


def _parse(content: bytes, separator: str, width: int) -> tuple[pd.DataFrame, str]:
    """Return the cells, and the decimal mark of those columns that could be read as floats."""

    def read(floats: list[int], **options: Any) -> pd.DataFrame:
        return pd.read_csv(
            io.BytesIO(content),
            sep=separator,
            names=range(width),
            dtype={i: float if i in floats else object for i in range(width)},
            na_values=dict.fromkeys(floats, _EMPTY_FLOATS),
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            **options,
        )

    start = read([], nrows=ROWS_SEARCHED) if len(content) > _LONG_TEXT else pd.DataFrame()
    for mark in ".,":
        sure = re.compile(_SURE_FRACTION.format(re.escape(mark)))
        if floats := [i for i in start if any(map(sure.fullmatch, start[i]))]:
            with suppress(ValueError):  # A cell is no number. Reading as text will locate it.
                frame = read(floats, decimal=mark)
                if not np.isinf(frame[floats].to_numpy()).any():
                    return frame, mark
    return read([]), "."


def _check_quotes(file: str, frame: pd.DataFrame, header: Header, separator: str) -> None:
    """Refuse a multi-line cell that is really several rows between two stray quotes.

    Without the quotes, most of such a record's lines have a cell for each column. Also most of
    them, or both the first and the last, resemble the table's other rows outside the quoted
    column. In a true multi-line cell at most one line does, when the cell starts or ends the row.
    """
    width, usual = len(header.names), None
    for row, record in _multiline_records(frame, header):
        lines = [line for line in _unquoted(record, separator) if "".join(line).strip()]
        whole = [len(line) >= width and not "".join(line[width:]).strip() for line in lines]
        if sum(whole) <= max(1, len(lines) / 2):
            continue
        usual = _usual_patterns(frame.iloc[:, :width]) if usual is None else usual
        column = next(i for i, cell in enumerate(record) if "\n" in cell)
        known = {i: seen | {_pattern(record[i])} for i, seen in usual.items() if i != column}
        alike = [fits and _is_like(line, known) for line, fits in zip(lines, whole, strict=True)]
        too_few_to_compare = all(whole) and len(lines) > len(frame)
        if (alike[0] and alike[-1]) or sum(alike) > len(lines) / 2 or too_few_to_compare:
            start, below = record[column].partition("\n")[0][:40], "".join(record).count("\n")
            raise InputError(
                f"{file}, row {row}: the quote before {start!r} is closed only {below:,} lines "
                "further down, and the lines between look like rows. Delete the stray quotes. "
                "If it really is one cell, remove its line breaks."
            )


def _multiline_records(frame: pd.DataFrame, header: Header) -> Iterator[tuple[int, list[str]]]:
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


def _usual_patterns(frame: pd.DataFrame) -> dict[int, set[str]]:
    """Return the patterns of each column's cells, for the columns in which they repeat."""
    sample = frame.iloc[:: len(frame) // _ROWS_SAMPLED + 1]
    patterns = {i: set(map(_pattern, as_text(sample[i]))) for i in sample}
    return {i: own for i, own in patterns.items() if 0 < len(own) <= max(2, len(sample) // 2)}


def _is_like(line: list[str], known: dict[int, set[str]]) -> bool:
    """Tell whether over two thirds of the cells have a pattern that is known in their column."""
    return 3 * sum(_pattern(line[i]) in known[i] for i in known) > 2 * len(known) or not known


def _pattern(cell: str) -> str:
    """Return a cell in lower case with each number replaced by 0, to compare it with others."""
    return _NUMBER.sub("0", fold(cell).strip('"'))
