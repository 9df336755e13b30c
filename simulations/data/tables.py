"""Tables as data: one file, or a folder with one for each client."""

import logging
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from fl_robust.errors import InputError
from simulations.config import DataSettings
from simulations.data.columns import EMPTY, Kind, read_columns, read_numbers, read_words, stacked
from simulations.data.csvfiles import read_csv
from simulations.data.dataset import Samples, Source, check_size
from simulations.data.files import is_text, left_out, reading, stem, table_files, unpacked_size
from simulations.data.names import column_key, fold, natural_order, some
from simulations.data.partitions import site_column
from simulations.data.preprocessing import Preprocessing
from simulations.data.spellings import NEW, check_categories, check_labels, held_by_site
from simulations.data.table import MEMORY_PER_BYTE, Table
from simulations.data.typedfiles import frame_table, parquet_size, read_parquet, read_workbook

MOST_GUESSED_CATEGORIES = 100
_IDENTIFIER = re.compile(r"(?i:(.*[ _.-])?id|index|row|rownames|unnamed(: 0| 1))|.*[a-z]I[dD]")
_REPLACE = "If it is damaged, copy it again, or save it again as .csv."
_TOTAL = re.compile(r"(grand |sub ?)?(totals?|sum|summe|gesamt|average|mean):?")


def read_tables(paths: list[Path], given: Preprocessing | None, settings: DataSettings) -> Source:
    """Read tables that have the same columns, in any order. A second path is the test set."""
    files, test_files, unread = table_files(paths)
    one_site_per_file = paths[0].is_dir() and {stem(file).lower() for file in files} != {"train"}
    target = settings.target or (given.target.name if given else None)
    tables = read_table_files(files + test_files, [target] if target else [], settings)
    unread += [note for table in tables for note in table.left_out]
    named = _without_copies(files, tables[: len(files)], unread, settings)
    tests = _without_copies(test_files, tables[len(files) :], unread, settings)
    tables = [*named.values(), *tests.values()]
    if not target:
        names = ", ".join(tables[0].names.values())
        raise InputError(f"Set target to the column of {tables[0].file} to predict: {names}.")
    notes: list[str] = []
    site = site_column(settings)
    tables = [_labelled_rows(table, target, notes, settings) for table in tables]
    if given:
        x = read_columns(tables, _fitted_kinds(given), settings)
    else:
        x = _chosen_columns(tables, target, site, notes, settings)
    owner = np.repeat(np.arange(len(tables)), [len(table.cells) for table in tables])
    trains = owner < len(named)
    sites, index = (tuple(named), owner[trains]) if one_site_per_file else (None, None)
    if site:
        sites, index = _sites(tables[: len(named)], site)
        notes.append(f"{tables[0].names[column_key(site)]}: the client ({some(sites)})")

    def with_targets(y: np.ndarray) -> Source:
        rows, name = Samples(x, y), tables[0].names[column_key(target)]
        test = rows.take(np.flatnonzero(~trains)) if tests else None
        train = replace(rows.take(np.flatnonzero(trains)) if tests else rows, site=index)
        return Source(train, test, sites, target=name, notes=notes, left_out=unread)

    try:
        return with_targets(_targets(tables, target, given, settings))
    except InputError:  # If one site has words and the others numbers, report that instead.
        if not given and settings.task != "regression":
            words = with_targets(read_words(stacked(tables, column_key(target)), ()))
            check_labels(held_by_site(words, lambda rows: rows.y), settings.distinct)
        raise


def read_new_rows(samples: object, fitted: Preprocessing, settings: DataSettings) -> pd.DataFrame:
    """Read the columns that a trained model takes, from a table's path or a DataFrame."""
    kinds = _fitted_kinds(fitted)
    if isinstance(samples, str | Path):
        (table,) = read_table_files([Path(samples)], kinds, settings)
        table.check_whole_rows()
        for note in table.left_out:
            logging.getLogger(__name__).warning(note)
    elif isinstance(samples, pd.DataFrame):
        table = frame_table("The DataFrame", samples, samples.index)
        settings = settings.model_copy(update={"decimal": settings.decimal or "."})
    else:
        raise InputError("This model was trained on a table. Give a table's path or a DataFrame.")
    x = read_columns([table], kinds, settings)
    for column in fitted.columns or ():
        if column.categories:
            held = {NEW: set(x[column.name]) - {""}}
            check_categories(column.name, held, settings.distinct, column.categories)
    return x


def _fitted_kinds(fitted: Preprocessing) -> dict[str, Kind]:
    if fitted.columns is None:
        raise InputError("The preprocessing was fitted on arrays or images, and this is a table.")
    return {c.name: "numbers" if c.categories is None else "words" for c in fitted.columns}


def read_table_files(
    files: list[Path], expected: Collection[str], settings: DataSettings
) -> list[Table]:
    """Read tables of any format. The `expected` column names help to find their headers."""
    size, tables = 0, []
    for file in files:
        with reading(file.name, _REPLACE):
            size += _content_size(file, settings.max_data_gb * 1e9 / MEMORY_PER_BYTE)
        what = f"Reading {size / 1e6:,.0f} MB of tables, up to {file.name},"
        check_size(size * MEMORY_PER_BYTE, what, settings)
    for file in files:
        with reading(file.name, _REPLACE):
            if file.suffix.lower() == ".parquet":
                tables.append(read_parquet(file))
            else:
                read = read_csv if is_text(file) else read_workbook
                tables.append(read(file, expected, settings))
    return tables


def _content_size(file: Path, most: float) -> int:
    return parquet_size(file) if file.suffix.lower() == ".parquet" else unpacked_size(file, most)


def _without_copies(
    files: list[Path], tables: list[Table], unread: list[str], settings: DataSettings
) -> dict[str, Table]:
    """Return the tables by file stem. A table that is saved in two formats counts once."""
    named: dict[str, Table] = {}
    # Formats may round differently, so always keep the text file, whatever the order.
    for file, table in sorted(zip(files, tables, strict=True), key=lambda p: not is_text(p[0])):
        first = named.setdefault(stem(file), table)
        if first is table:
            continue
        if not _same_cells(first, table, settings):
            raise InputError(
                f"{first.file} and {table.file} have one name but different cells. Move one out "
                "of the folder, or rename it if both are to be read."
            )
        unread.append(left_out([table.file], f"{first.file} holds the same rows"))
    return {stem(file): named[stem(file)] for file in files}


def _same_cells(one: Table, other: Table, settings: DataSettings) -> bool:
    if one.names.keys() != other.names.keys() or len(one.cells) != len(other.cells):
        return False
    numbers = [read_numbers(table, table.names, settings) for table in (one, other)]
    for key in one.names:
        a, b = (read[key] for read in numbers)
        words = np.split(read_words(stacked([one, other], key), ()), 2)
        close = np.isclose(a.values, b.values, rtol=1e-12, atol=0, equal_nan=True)
        if not np.where(a.other | b.other, words[0] == words[1], close).all():
            return False
    return True


def _labelled_rows(table: Table, target: str, notes: list[str], settings: DataSettings) -> Table:
    """Leave out the rows with no target, such as notes under the table, and refuse broken ones."""
    cells = table.text(table.key(target, "target")).to_numpy()
    labelled = read_words(cells, [*EMPTY, *settings.missing]) != ""
    if not labelled.any():
        raise InputError(f"{table.file}: the target column {target!r} is empty.")
    if not labelled.all():
        first = table.cells.index[~labelled][0]
        count = (~labelled).sum()
        notes.append(f"{table.file}: left out {count:,} rows with no target, from row {first} on")
        table = replace(table, cells=table.cells[labelled])
    table.check_whole_rows()
    first_column = table.cells.iloc[:, 0]
    last = first_column.iloc[-1]
    if _TOTAL.fullmatch(fold(str(last))) and (first_column == last).sum() == 1:
        where = table.cell(table.cells.columns[0], -1)
        raise InputError(f"{where}: this looks like a summary and not a sample. Delete the row.")
    return table


def _chosen_columns(
    tables: list[Table], target: str, site: str | None, notes: list[str], settings: DataSettings
) -> pd.DataFrame:
    """Read the columns that the model is to see, and note why the others are left out."""
    first = tables[0]
    names = {key: name for table in reversed(tables) for key, name in table.names.items()}
    everything = Table(first.file, first.cells, names)
    wanted, ignored, categorical = (
        [everything.key(name, role) for name in getattr(settings, role)]
        for role in ("features", "ignore", "categorical")
    )
    reserved = {column_key(target), first.key(site, "partition") if site else None}
    if len(reserved) == 1:
        raise InputError(f"{target!r} is the target. To split by it, use partition=classes(1).")
    kinds: dict[str, Kind] = {}
    for key in {**first.names, **names}:
        if key in reserved:
            continue
        if key in ignored or (wanted and key not in wanted):
            notes.append(f"{names[key]}: left out, as asked")
        elif key not in wanted + categorical and _is_identifier(tables, key, site):
            notes.append(f"{names[key]}: left out, as it only names the rows")
        else:
            kinds[names[key]] = "words" if key in categorical else None
    x = read_columns(tables, kinds, settings)
    for name, column in list(x.items()):
        if (column.isna() | (column == "")).all():
            notes.append(f"{name}: left out, as it is empty")
            del x[name]
        elif column.dtype == object and kinds[name] is None:
            _check_category_count(name, column)
    if x.columns.empty:
        raise InputError("No column is left to learn from. Check features and ignore.")
    return x


def _is_identifier(tables: list[Table], key: str, site: str | None) -> bool:
    """Tell whether a column is named like an id, and hardly repeats within a file and site."""
    return all(
        _IDENTIFIER.fullmatch(table.names[key])
        and table.cells.filter({key, column_key(site or key)}).duplicated().mean() < 0.1
        and not table.text(key).head(100).str.fullmatch(r"-?\d*[.,]\d*[1-9]\d*").any()
        for table in tables
        if key in table.names
    )


def _check_category_count(name: str, words: pd.Series) -> None:
    distinct = words[words != ""].unique()
    if len(distinct) > min(MOST_GUESSED_CATEGORIES, max(20, len(words) // 2)):
        raise InputError(
            f"The column {name!r} holds {len(distinct):,} different texts, such as "
            f"{distinct[0][:60]!r}: too many for categories. Add it to ignore, turn it into "
            "numbers, or add it to categorical."
        )


def _targets(
    tables: list[Table], target: str, given: Preprocessing | None, settings: DataSettings
) -> np.ndarray:
    kind: Kind = "words" if column_key(target) in map(column_key, settings.categorical) else None
    if given and given.target.classes:
        plain = (re.fullmatch(r"-?(0|[1-9]\d*)(\.\d*[1-9])?", c) for c in given.target.classes)
        kind = "numbers" if all(plain) else "words"
    elif given or settings.task == "regression":
        kind = "numbers"
    y = read_columns(tables, {target: kind}, settings)[target].to_numpy()
    if y.dtype == object:
        return y.astype(str)
    ends = np.cumsum([len(table.cells) for table in tables])
    for table, empty in zip(tables, np.split(np.isnan(y), ends[:-1]), strict=True):
        if empty.any():
            raise InputError(
                f"{table.cell(column_key(target), int(empty.argmax()))}, and other targets are "
                "numbers. Add the value to missing, or the target to categorical if it is a class."
            )
    return y


def _sites(tables: list[Table], site: str) -> tuple[tuple[str, ...], np.ndarray]:
    for table in tables:
        blank = table.text(table.key(site, "partition")).str.strip().to_numpy() == ""
        if blank.any():
            where = table.cell(column_key(site), int(blank.argmax()))
            raise InputError(f"{where}, so the row has no client. Fill it in or delete the row.")
    words = read_words(stacked(tables, column_key(site)), ())
    sites = tuple(sorted(set(words), key=natural_order))
    return sites, pd.Index(sites).get_indexer(words).astype(np.int64)
