"""Reading a table's columns as numbers, with either decimal mark, or as categories."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from fl_robust.errors import InputError
from simulations.config import DataSettings
from simulations.data.names import column_key, fold, tidy
from simulations.data.table import Table

Kind = Literal["numbers", "words"] | None
"""How to read a column. With None, its cells decide."""

EMPTY = frozenset({"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "?", "\\n"})
# These are empty only among numbers. Among words they may be a category: "complications: none".
_EMPTY_AMONG_NUMBERS = EMPTY | {"none", "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}"}
_CURRENCY = "[$€£¥₹]"
_WITH_SYMBOLS = re.compile(rf"([-+]?) ?{_CURRENCY}? ?([-+]?)(.*?) ?(?:(%)|{_CURRENCY})?")
_DIGITS = {
    mark: re.compile(
        rf"(?:\d+|[1-9]\d{{0,2}}(?:[{group} ']\d{{3}})+|[1-9]\d?(?:{group}\d\d)+{group}\d{{3}})"
        rf"(?:{point}\d*)?(?:e[-+]?\d+)?|{point}\d+(?:e[-+]?\d+)?",
        re.ASCII,
    )
    for mark, point, group in ((".", r"\.", ","), (",", ",", r"\."))
}
_PLAIN = re.compile(r"[-+.\deE \n]*", re.ASCII)


@dataclass(frozen=True)
class Numbers:
    """A column read as numbers."""

    values: np.ndarray
    """NaN where a cell is empty or holds something else."""
    other: np.ndarray
    """Marks the cells that hold something else."""


def stacked(tables: Sequence[Table], key: str) -> np.ndarray:
    """Return one column's cells from all the tables."""
    return np.concatenate([table.text(key).to_numpy() for table in tables])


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
        # A column of words may hold a few numeric codes, but not many different numbers, and no
        # table may have mostly numbers in it. Dates and errors like #REF! are damaged numbers.
        few_codes = values.nunique() <= max(2, len(counts)) and all(
            4 * n < other or not n for n, other in zip(numbers, others, strict=True)
        )
        damaged = sum(n for text, n in counts.items() if re.search(r"^#|\d", text))
        if not sum(numbers) or (few_codes and 2 * damaged < len(texts)):
            return False
    table, part = next(pair for pair in zip(tables, read, strict=True) if pair[1].other.any())
    raise InputError(
        f"{table.cell(key, int(part.other.argmax()))}, which is not a number "
        f"({sum(others):,} such cells, {sum(numbers):,} numbers). Repair the cells, add the value "
        "to missing, or add the column to ignore or categorical."
    )


def read_number(text: str, mark: str) -> float:
    """Read a number whose decimal mark is `mark`; NaN if `text` is none.

    >>> read_number("1.234,5 €", ","), read_number("(12.5%)", "."), read_number("0,7", ".")
    (1234.5, -0.125, nan)
    """
    text = fold(text).replace("\N{MINUS SIGN}", "-").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    if text.startswith("(") and text.endswith(")"):
        text = f"-{text[1:-1]}"
    elif text.endswith("-"):
        text = f"-{text[:-1]}"
    match = _WITH_SYMBOLS.fullmatch(text)
    if not match or (match[1] and match[2]) or not _DIGITS[mark].fullmatch(match[3]):
        return np.nan
    digits = re.sub(rf"[^-+\de{mark}]", "", match[3]).replace(",", ".")
    value = float(match[1] + match[2] + digits)
    return np.nan if np.isinf(value) else value / 100 if match[4] else value


def read_numbers(table: Table, keys: Iterable[str], settings: DataSettings) -> dict[str, Numbers]:
    """Read columns as numbers. If `1,234` is ambiguous, the other columns give the mark."""
    result, readings = {}, {}
    for key in keys:
        cells = table.cells[key].to_numpy()
        if cells.dtype == object:
            readings[key] = _TextNumbers(cells, settings)
        else:
            empty = np.isin(cells, [read_number(text, ".") for text in settings.missing])
            result[key] = Numbers(np.where(empty, np.nan, cells), np.zeros(len(cells), dtype=bool))
    written = (reading for key, reading in readings.items() if key not in table.typed)
    proven = {reading.mark for reading in written if reading.mark and reading.is_clean()}
    proven |= {table.decimal} if result.keys() - table.typed else set()
    for key, reading in readings.items():
        mark = reading.mark or settings.decimal or (min(proven) if len(proven) == 1 else None)
        position = None if mark else reading.first_ambiguous()
        if key in table.typed:  # Stored numbers print with a point, whatever the text cells use.
            mark, position = ".", None if settings.decimal == "." else reading.first_ambiguous(",")
        # Where commas or tabs separate cells, 1.234 is taken as a fraction.
        if position is not None and (
            table.separator == ";" or "," in table.cells[key].iloc[position]
        ):
            fix = "Set decimal=. or decimal=, to say which mark starts the fraction."
            fix = "Store it as a number." if key in table.typed else fix
            raise InputError(
                f"{table.cell(key, position)}, which may be a fraction or thousands. {fix}"
            )
        result[key] = reading.numbers(mark or ".")
    return result


class _TextNumbers:
    """A text column's distinct cells, each read with a decimal point and with a decimal comma."""

    def __init__(self, cells: np.ndarray, settings: DataSettings) -> None:
        self.codes, self.texts = pd.factorize(cells)
        self.by_mark: dict[str, np.ndarray] = {}
        self.empty = self.texts == ""
        if not self._read_quickly():
            self.empty = np.array([fold(text) in _EMPTY_AMONG_NUMBERS for text in self.texts])
            for mark in _DIGITS:
                self.by_mark[mark] = np.array([read_number(text, mark) for text in self.texts])
        for text in settings.missing:
            self.empty |= np.array([fold(cell) == fold(text) for cell in self.texts])
            for values in self.by_mark.values():
                self.empty |= values == read_number(text, ".")
        dots, commas = (np.isfinite(self.by_mark[mark]) & ~self.empty for mark in ".,")
        votes = int((dots & ~commas)[self.codes].sum()) - int((commas & ~dots)[self.codes].sum())
        self.mark = "." if votes > 0 else "," if votes < 0 else None
        """The decimal mark that reads more of the cells than the other, if there is one."""

    def _read_quickly(self) -> bool:
        """Read a column of plain numbers at once, if it has one mark and that is surely decimal."""
        joined = "\n".join(self.texts)
        mark, other = ",." if "," in joined else ".,"
        if other in joined or not _PLAIN.fullmatch(joined := joined.replace(mark, ".")):
            return False
        fractions = np.array([mark in text for text in self.texts])
        if fractions.any() and all(
            np.isfinite(read_number(text, other)) for text in self.texts[fractions][:20]
        ):
            return False
        try:
            values = np.array([text or "nan" for text in joined.split("\n")], dtype=np.float64)
        except ValueError:
            return False
        if len(values) != len(self.texts) or np.isinf(values).any():
            return False
        self.by_mark = {mark: values, other: np.where(fractions, np.nan, values)}
        return True

    def is_clean(self) -> bool:
        return bool((self.empty | np.isfinite(self.by_mark[self.mark or "."])).all())

    def first_ambiguous(self, holding: str = "") -> int | None:
        differ = (np.abs(self.by_mark["."] - self.by_mark[","]) > 0) & ~self.empty
        differ[differ] = [holding in text for text in self.texts[differ]]
        return int(differ[self.codes].argmax()) if differ.any() and self.is_clean() else None

    def numbers(self, mark: str) -> Numbers:
        values = np.where(self.empty, np.nan, self.by_mark[mark])
        return Numbers(values[self.codes], (np.isnan(values) & ~self.empty)[self.codes])


def read_words(cells: np.ndarray, empty: Iterable[str]) -> np.ndarray:
    """Read cells as categories, with "" for those in `empty`.

    Case and stray spaces don't count, and a category takes its most common spelling.

    >>> read_words(np.array(["No", " no", "No ", "2.0", "NA"], dtype=object), EMPTY).tolist()
    ['No', 'No', 'No', '2', '']
    """
    codes, texts = pd.factorize(cells)
    words = [_tidy_word(text) for text in texts]
    counts: Counter[str] = Counter()
    for text, count in zip(words, np.bincount(codes), strict=True):
        counts[text] += count
    spelling = {fold(text): text for text in sorted(counts, key=lambda t: (counts[t], t))}
    spelling |= {fold(_tidy_word(text)): "" for text in empty}
    return np.array([spelling[fold(text)] for text in words], dtype=object)[codes]


def _tidy_word(text: str) -> str:
    """Drop a word's full stop, and the `.0` that a spreadsheet or pandas adds to a whole number."""
    return re.sub(r"^([-+]?\d+)[.,]00?$|(?<=[^\W\d])\.$", r"\1", tidy(text))
