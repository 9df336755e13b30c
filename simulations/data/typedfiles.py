"""Tables whose cells have types: Excel workbooks, Parquet files and DataFrames."""

import re
import warnings
from collections.abc import Collection
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fl_robust.errors import InputError
from simulations.config import DataSettings
from simulations.data.dataset import check_size
from simulations.data.files import left_out
from simulations.data.names import column_key
from simulations.data.table import (
    MEMORY_PER_BYTE,
    ROWS_SEARCHED,
    Table,
    find_header,
    name_at,
    named_table,
    names_by_key,
)

Merged = list[tuple[int, int, int]]
"""Merged cells: the column from 0, and the first and last row from 1."""

_BYTES_PER_CELL = 8
"""What a cell counts as towards the size limit: about its length in a CSV file."""
_MERGED = re.compile(rb'mergeCell ref="([A-Z]+)([0-9]+):[A-Z]+([0-9]+)"')
_FRACTIONS = (float, np.floating, Decimal)


def parquet_size(file: Path) -> int:
    """Estimate a Parquet file's size as a table. The file stores a repeated value only once."""
    from pyarrow.parquet import read_metadata

    about = read_metadata(file)
    groups = [about.row_group(i) for i in range(about.num_row_groups)]
    # Avoid each column's own count: pyarrow aborts the process if that record is damaged.
    values = sum(group.num_rows for group in groups) * about.num_columns
    return max(values * _BYTES_PER_CELL, sum(group.total_byte_size for group in groups))


def read_parquet(file: Path) -> Table:
    """Read a Parquet file. Its rows count from 1, and an index counts as a column if named."""
    from pyarrow.parquet import read_schema

    # As a dictionary, a long text that repeats stays one string.
    frame = pd.read_parquet(
        file, read_dictionary=read_schema(file).names, page_checksum_verification=True
    )
    if frame.empty:
        raise InputError(f"{file.name} has no rows.")
    return frame_table(file.name, frame, np.arange(len(frame)) + 1)


def frame_table(file: str, frame: pd.DataFrame, rows: Any) -> Table:
    """Return a DataFrame as a table. `rows` labels its rows in error messages."""
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(levels) if levels else frame
    written = [" ".join(str(name).split()) for name in frame]
    names = names_by_key(file, [name_at(written, i) for i in range(len(written))])
    columns, typed = {}, set()
    for key, (_, cells) in zip(names, frame.items(), strict=True):
        if cells.dtype == np.float64 and not np.isinf(cells).any():
            columns[key] = pd.Series(cells.to_numpy())
            typed.add(key)
            continue
        # numpy's own scalars print a float32 as it was written: 0.1, not 0.10000000149.
        values = cells.to_numpy() if cells.dtype == np.float32 else cells.to_numpy(object)
        texts = np.full(len(values), "", dtype=object)
        filled = cells.notna().to_numpy()
        texts[filled] = list(map(_text, values[filled]))
        columns[key] = pd.Series(texts, dtype=object)
        if any(isinstance(value, _FRACTIONS) for value in values[filled]):
            typed.add(key)
    return Table(file, pd.DataFrame(columns).set_axis(rows), names, typed=frozenset(typed))


def read_workbook(file: Path, expected: Collection[str], settings: DataSettings) -> Table:
    """Read the sheet that holds the table, and note the others, such as a codebook."""
    sheets, merged = _sheets(file, settings)
    headers = {
        name: find_header([list(map(_text, row)) for row in rows[:ROWS_SEARCHED]], expected)
        for name, rows in sheets.items()
    }
    # A codebook names the target too, but it is smaller than the table that it describes.
    sheet = max(sheets, key=lambda name: (headers[name].score[0], sum(map(len, sheets[name]))))
    header, others = headers[sheet], [name for name in sheets if name != sheet and sheets[name]]
    header.check(file.name)
    names, keys = header.names, set(map(column_key, header.names)) - {""}
    for other in others:
        if len(keys & set(map(column_key, headers[other].names))) > 1:
            raise InputError(
                f"{file.name} has tables of the same columns in the sheets {sheet!r} and "
                f"{other!r}. Put the rows in one sheet, or save each sheet as a file in a folder, "
                "to make it a client."
            )
    body = sheets[sheet][header.row :]
    width = max(map(len, [header.cells, *body]))
    check_size(len(body) * width * _BYTES_PER_CELL * MEMORY_PER_BYTE, file.name, settings)
    texts = [[*map(_text, row), *[""] * (width - len(row))] for row in body]
    rows = np.arange(len(body)) + header.row + 1
    frame = pd.DataFrame(texts, index=rows, columns=range(width), dtype=object)
    for column, top, bottom in merged[sheet]:
        if top in frame.index and column < width:  # Only the top cell stores the value.
            frame.loc[top:bottom, column] = frame.loc[top, column]
    table = named_table(file.name, frame, names, "Name the column, or clear the cell.")
    typed = {i for row in body for i, value in enumerate(row) if isinstance(value, float)}
    unread = [f"{file.name}, sheet {name}" for name in others]
    return replace(
        table,
        typed=frozenset(column_key(name_at(names, i)) for i in typed),
        left_out=(left_out(unread, f"the table is in the sheet {sheet}"),) if others else (),
    )


def _sheets(
    file: Path, settings: DataSettings
) -> tuple[dict[str, list[list[Any]]], dict[str, Merged]]:
    """Return the values in each sheet's rows, up to the last that is filled, and its merged cells.

    They come from pandas' open workbook, since `read_excel` would turn an error such as #REF!
    into an empty cell.
    """
    sheets: dict[str, list[list[Any]]] = {}
    merged, blank, count = {}, set(), 0
    with warnings.catch_warnings(action="ignore"), _workbook(file, data_only=True) as workbook:
        for sheet in workbook.book.worksheets:
            sheet.reset_dimensions()  # Some programs declare too few rows.
            rows = sheets[sheet.title] = []
            for row in sheet.iter_rows():
                count += max(1, len(row))
                check_size(count * _BYTES_PER_CELL * MEMORY_PER_BYTE, file.name, settings)
                blank |= {(sheet.title, c.row, c.column) for c in row if _lacks_value(c)}
                rows.append([cell.value for cell in row])
                while rows[-1] and rows[-1][-1] is None:
                    rows[-1].pop()
            while rows and not rows[-1]:
                rows.pop()
            merged[sheet.title] = _merged(sheet)
        if blank:
            _check_formulas(file, blank)
    return sheets, merged


def _merged(sheet: Any) -> Merged:
    """Find the merged cells in a sheet's XML, as openpyxl lists none while it streams rows."""
    from openpyxl.utils import column_index_from_string

    with sheet._get_source() as source:
        found = _MERGED.findall(source.read())
    return [(column_index_from_string(c.decode()) - 1, int(a), int(b)) for c, a, b in found]


def _workbook(file: Path, *, data_only: bool) -> pd.ExcelFile:
    return pd.ExcelFile(file, "openpyxl", engine_kwargs={"data_only": data_only})


def _lacks_value(cell: Any) -> bool:
    """Tell whether a cell is stored without a value. A formula that gave "" is of type text."""
    return cell.value is None and cell.data_type == "n" and hasattr(cell, "row")


def _check_formulas(file: Path, blank: set[tuple[str, int, int]]) -> None:
    """Refuse a formula that a program wrote and no spreadsheet has computed."""
    with _workbook(file, data_only=False) as workbook:
        for sheet in workbook.book.worksheets:
            sheet.reset_dimensions()
            for cell in (cell for row in sheet.iter_rows() for cell in row):
                if cell.data_type == "f" and (sheet.title, cell.row, cell.column) in blank:
                    raise InputError(
                        f"{file.name}, sheet {sheet.title!r}, cell {cell.coordinate} holds a "
                        "formula without its result. Open the file in a spreadsheet and save it."
                    )


def _text(value: Any) -> str:
    """Write a value as a CSV file would hold it."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if value is None else str(value).removesuffix(" 00:00:00")
