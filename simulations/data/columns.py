"""A table's columns: decide what each is, fit it on the training rows, and encode it."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
import pandas as pd

from fl_robust.errors import InputError
from simulations.config import DataSettings
from simulations.data.cells import EMPTY, Numbers, read_numbers, read_words
from simulations.data.names import column_key, fold, natural_order, some
from simulations.data.preprocessing import Column, Preprocessing, mean_and_std
from simulations.data.table import Table

Kind = Literal["numbers", "words"] | None
"""How to read a column. None: as its cells suggest."""


def stacked(tables: Sequence[Table], key: str) -> np.ndarray:
    """Return one column's cells from all the tables."""
    return np.concatenate([table.text(key).to_numpy() for table in tables])


def fitted_kinds(fitted: Preprocessing) -> dict[str, Kind]:
    """Return how to read the columns that a preprocessing was fitted on."""
    if fitted.columns is None:
        raise InputError("The preprocessing was fitted on arrays or images, and this is a table.")
    return {c.name: "numbers" if c.categories is None else "words" for c in fitted.columns}


def read_columns(
    tables: Sequence[Table], kinds: Mapping[str, Kind], settings: DataSettings
) -> pd.DataFrame:
    """Stack the named columns: floats with NaN for an empty cell, or words with "" for one."""
    for table in tables:
        if absent := [name for name in kinds if column_key(name) not in table.names]:
            # A deployed site recognises this wording, and passes the column's name on.
            raise InputError(
                f"{table.file} has no column {absent[0]!r}, which the model takes. Add or rename "
                "it there, or train with it in ignore."
            )
    keys = [column_key(name) for name, kind in kinds.items() if kind != "words"]
    numbers = [read_numbers(table, keys, settings) for table in tables]
    columns = {}
    for name, kind in kinds.items():
        key = column_key(name)
        if kind != "words" and _is_numeric(tables, [read[key] for read in numbers], key, kind):
            columns[name] = pd.Series(np.concatenate([read[key].values for read in numbers]))
        else:
            words = read_words(stacked(tables, key), [*EMPTY, *settings.missing])
            columns[name] = pd.Series(words, dtype=object)
    return pd.DataFrame(columns)


def _is_numeric(tables: Sequence[Table], read: list[Numbers], key: str, kind: Kind) -> bool:
    """Tell numbers from words, and refuse a column that is part one and part the other."""
    others = [int(part.other.sum()) for part in read]
    if not any(others):
        return True
    numbers = [int(np.isfinite(part.values).sum()) for part in read]
    if kind is None:
        texts = pd.Series(stacked(tables, key)[np.concatenate([part.other for part in read])])
        counts, values = texts.value_counts(), pd.Series(np.concatenate([p.values for p in read]))
        # Words may have a few codes among them, but not a range of measurements, nor a site that
        # wrote numbers. What a spreadsheet made a date or an error still looks like a number.
        few_codes = values.nunique() <= max(2, len(counts)) and all(
            4 * n < other or not n for n, other in zip(numbers, others, strict=True)
        )
        if not sum(numbers) or (few_codes and 2 * _damaged(counts) < len(texts)):
            return False
    table, part = next(pair for pair in zip(tables, read, strict=True) if pair[1].other.any())
    raise InputError(
        f"{table.cell(key, int(part.other.argmax()))}, which is not a number "
        f"({sum(others):,} such cells, {sum(numbers):,} numbers). Repair the cells, add the value "
        "to missing, or add the column to ignore or categorical."
    )


def _damaged(counts: pd.Series) -> int:
    return sum(n for text, n in counts.items() if re.search(r"^#|\d", text))


def fit_columns(x: pd.DataFrame, scale: bool) -> tuple[Column, ...]:
    """Find each column's categories, or its median, mean and spread."""
    columns = []
    for name, cells in x.items():
        if cells.dtype == object:
            categories = sorted(set(cells.unique()) - {""}, key=natural_order)
            columns.append(Column(name=name, categories=tuple(categories)))
        else:
            fill = float(cells.median()) if cells.notna().any() else 0.0
            mean, std = mean_and_std(cells.fillna(fill).to_numpy()) if scale else (0.0, 1.0)
            columns.append(Column(name=name, fill=fill, mean=mean, std=std))
    return tuple(columns)


def encode_columns(x: pd.DataFrame, columns: Sequence[Column], dtype: type) -> np.ndarray:
    """Return the model's inputs. An empty or unknown category is all zeros."""
    inputs: np.ndarray = np.zeros((sum(column.width for column in columns), len(x)), dtype=dtype)
    at = 0
    for column in columns:
        cells = x[column.name]
        if column.categories is None:
            with np.errstate(over="ignore"):
                inputs[at] = (cells.fillna(column.fill).to_numpy() - column.mean) / column.std
        else:
            index = _category_index(cells, column.categories)
            inputs[at + index[index >= 0], np.flatnonzero(index >= 0)] = 1
        at += column.width
    return np.ascontiguousarray(inputs.T)


def _category_index(cells: pd.Series, categories: Sequence[str]) -> np.ndarray:
    codes, words = pd.factorize(cells)
    index = {fold(category): i for i, category in enumerate(categories)}
    return np.array([index.get(fold(word), -1) for word in words], dtype=np.int64)[codes]


def describe_columns(x: pd.DataFrame, columns: Sequence[Column]) -> list[str]:
    """Say how each column of the training rows is read. Refuse one that matches no category."""
    notes = []
    for column in columns:
        cells = x[column.name]
        if column.categories is None:
            note = "number" + (f", {cells.min():g} to {cells.max():g}" if cells.count() else "")
            if empty := cells.isna().sum():
                note += f"; {empty:,} empty cells count as {column.fill:g}"
        else:
            note = f"{len(column.categories)} categories ({some(column.categories)})"
            filled = cells[cells != ""]
            strange = filled[_category_index(filled, column.categories) < 0]
            if len(strange) == len(filled) > 0 and column.categories:
                raise InputError(
                    f"The column {column.name!r} holds {some(strange.unique())}, but the "
                    f"preprocessing knows only {some(column.categories)}. Use its spellings, or "
                    "add these to its categories."
                )
            if len(filled) < len(cells):
                note += f"; {len(cells) - len(filled):,} empty cells count as none of them"
            if len(strange):
                note += f"; {len(strange):,} cells ({some(strange.unique())}) count as empty"
        notes.append(f"{column.name}: {note}")
    return notes
