"""From a table's file to named columns, and above all from CSV as people really save it."""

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
from simulations.data import typedfiles
from simulations.data.dataset import check_size
from simulations.data.formats import PARQUET, WORKBOOKS
from simulations.data.quotes import check_quotes
from simulations.data.table import (
    MEMORY_PER_BYTE,
    ROWS_SEARCHED,
    Header,
    Table,
    find_header,
    named_table,
)
from simulations.data.unpacking import reading, unpacked_size, unpacking, zipped_size

_SEPARATORS = ("\t", ";", ",", "|")
_LONG_TEXT = 200_000
_EMPTY_FLOATS = ["", "NA", "N/A", "NaN", "nan", "null", "NULL", "?"]
# No thousands are written like these: a leading zero, or anything but three digits after the mark.
_SURE_FRACTION = r"-?(0{0}\d+|\d+{0}(\d\d?|\d{{4,}}))"
_REPLACE = "If it is damaged, copy it again, or save it again as .csv."


def read_table_files(
    files: list[Path], landmarks: Collection[str], settings: DataSettings
) -> list[Table]:
    """Read tables of any format. `landmarks` are names of columns, which help to find a header."""
    size, tables = 0, []
    for file in files:
        with reading(file.name, _REPLACE):
            size += _size(file, settings.max_data_gb * 1e9 / MEMORY_PER_BYTE)
        what = f"Reading {size / 1e6:,.0f} MB of tables, up to {file.name},"
        check_size(size * MEMORY_PER_BYTE, what, settings)
    for file in files:
        with reading(file.name, _REPLACE):
            if file.suffix.lower() in WORKBOOKS:
                tables.append(typedfiles.read_workbook(file, landmarks, settings))
            elif file.suffix.lower() in PARQUET:
                tables.append(typedfiles.read_parquet(file))
            else:
                tables.append(_read_text(file, landmarks, settings))
    return tables


def _size(file: Path, most: float) -> int:
    if file.suffix.lower() in WORKBOOKS:
        return zipped_size(file)
    if file.suffix.lower() in PARQUET:
        return typedfiles.parquet_size(file)
    return unpacked_size(file, most)


def _read_text(path: Path, landmarks: Collection[str], settings: DataSettings) -> Table:
    text = _decode(path, settings.encoding)
    given = settings.separator and {"\\t": "\t", "tab": "\t"}.get(
        settings.separator, settings.separator
    )
    if given and len(given) != 1:
        raise InputError(f"separator must be one character, or tab, not {given!r}.")
    try:
        found = [_find_header(text, mark, landmarks) for mark in given or _SEPARATORS]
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
        with unpacking(path) as content, io.TextIOWrapper(content, encoding) as stream:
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


def _find_header(text: str, separator: str, landmarks: Collection[str]) -> tuple[Header, str, int]:
    """Return the header that a separator gives, that separator, and where the next row starts."""
    stream, rows, ends = io.StringIO(text[:20_000_000]), [], [0]
    with suppress(csv.Error):  # A stray quote can make a cell too long for csv. It is named later.
        for row in islice(_records(stream, separator), ROWS_SEARCHED):
            rows.append(row)
            ends.append(stream.tell())
    header = find_header(rows, landmarks)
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
        check_quotes(file, frame, header, separator)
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
            with suppress(ValueError):  # Any other cell among them: text will tell which.
                frame = read(floats, decimal=mark)
                if not np.isinf(frame[floats].to_numpy()).any():
                    return frame, mark
    return read([]), "."
