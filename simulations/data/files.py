"""Data files: telling their kind, listing a folder, and opening them safely. Light to import."""

import bz2
import gzip
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Literal

from fl_robust.errors import InputError, unknown
from simulations.config import BUILT_IN, DataSettings
from simulations.data.names import natural_order, some

Kind = Literal["tables", "images", "arrays", "LIBSVM lines"]

_TEXT_TABLES, _TYPED_TABLES = (".csv", ".tsv", ".tab"), (".xlsx", ".xlsm", ".parquet")
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open}
_TO_CONVERT = {".xls", ".xlsb", ".ods", ".json", ".jsonl", ".zip", ".xz", ".zst", ".feather"}
_TO_CONVERT |= {".npy", ".pt", ".pth", ".pkl", ".pickle", ".h5", ".mat"}
_ZIPPED = (".xlsx", ".xlsm", ".npz")
_HIDDEN = (".", "~$")


def data_paths(settings: DataSettings) -> list[Path]:
    """Return the path of `data`, and then that of `test_data` if it is set."""
    paths = [settings.data, settings.test_data] if settings.test_data else [settings.data]
    return [Path(path).expanduser() for path in paths]


def kind_of(path: Path, table_wanted: bool) -> Kind:
    """Tell what a file or folder holds. With `table_wanted`, an unclear one is a table."""
    suffix = path.suffix.lower()
    if not path.exists():
        hint = "Check the path." if suffix else unknown("data set", path.name, BUILT_IN)
        raise InputError(f"There is no file or folder {path}. {hint}")
    if path.is_dir():
        # A folder of images often has a table of notes in it too; only tables have a target.
        has_folders = any(child.is_dir() for child in visible(path))
        return "tables" if (table_wanted or not has_folders) and tables_in(path) else "images"
    if suffix == ".py":
        raise InputError(f"Name the function that returns the data too, as in {path.name}:load.")
    if suffix in _TO_CONVERT:
        raise InputError(
            f"{suffix} files are not read. Save {path.name} as .csv, .xlsx, .parquet or .npz, or "
            "load it in a function and give data=file.py:function."
        )
    if suffix == ".npz":
        return "arrays"
    return "tables" if _is_table(path) or table_wanted else "LIBSVM lines"


def tables_in(path: Path) -> list[Path]:
    """Return a folder's tables, or the one file."""
    if not path.is_dir():
        return [path]
    return [file for file in visible(path) if _is_table(file) and not file.is_dir()]


def table_files(paths: list[Path]) -> tuple[list[Path], list[Path], list[str]]:
    """Return the tables to train on, those to test on, and notes on the files left out."""
    files, tests = tables_in(paths[0]), tables_in(paths[1]) if paths[1:] else []
    why = "only the .csv, .tsv, .xlsx and .parquet files directly in the folder are read"
    notes = [note for path in paths if path.is_dir() for note in unread(path, files + tests, why)]
    if paths[0].is_dir():  # A table named test holds the test rows, and is not a client.
        own_tests = [file for file in files if stem(file).lower() == "test"]
        tests = tests or own_tests
        held = {file.resolve() for file in tests}
        if replaced := [file.name for file in own_tests if file.resolve() not in held]:
            notes.append(left_out(replaced, "test_data gives the test rows"))
        files = [file for file in files if file.resolve() not in held and file not in own_tests]
    if not files:
        raise InputError(f"{paths[0]} holds only test rows. Add tables to train on.")
    return files, tests, notes


def is_text(table: Path) -> bool:
    """Tell whether a table is a text file, with an encoding and a separator."""
    return table.suffix.lower() not in _TYPED_TABLES


def stem(table: Path) -> str:
    """Return a table's name without its format.

    >>> stem(Path("St. Mary.csv.gz")), stem(Path("test.xlsx"))
    ('St. Mary', 'test')
    """
    return _uncompressed(table).stem


def _uncompressed(file: Path) -> Path:
    return file.with_suffix("") if file.suffix.lower() in _OPENERS else file


def _is_table(file: Path) -> bool:
    return _uncompressed(file).suffix.lower() in _TEXT_TABLES or not is_text(file)


def visible(folder: Path) -> list[Path]:
    """List a folder in natural order, without hidden files and the lock files of spreadsheets."""
    paths = (path for path in folder.iterdir() if not path.name.startswith((*_HIDDEN, "__")))
    return sorted(paths, key=lambda path: natural_order(path.name))


def unread(folder: Path, read: Iterable[Path], why: str) -> list[str]:
    """Return notes on the visible files under `folder` that were not `read`, one per suffix."""
    files = {file.absolute() for file in read}
    entered = {parent for inner in {f.parent for f in files} for parent in (inner, *inner.parents)}
    by_type: dict[str, list[str]] = defaultdict(list)
    root = folder.absolute()
    for inner in [root, *sorted(inner for inner in entered if root in inner.parents)]:
        for path in sorted(set(inner.iterdir()) - files - entered):
            if not path.name.startswith(_HIDDEN):
                slash = "/" * path.is_dir()
                by_type[slash or path.suffix.lower()].append(f"{path.relative_to(root)}{slash}")
    return [left_out(names, why) for names in by_type.values()]


def left_out(names: list[str], why: str) -> str:
    """Say that these files, sheets or arrays are not used.

    >>> left_out(["a.xls", "b.xls"], "only tables are read")
    'a.xls, b.xls: left out, as only tables are read'
    """
    count = f" ({len(names):,} in all)" if len(names) > 30 else ""
    return f"{some(names, 30, 200)}{count}: left out, as {why}"


@contextmanager
def reading(what: str, fix: str) -> Iterator[None]:
    """Turn any exception into an `InputError`, since a damaged file can raise any type."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise InputError(f"Cannot read {what} ({cause}). {fix}") from error


def open_uncompressed(file: Path) -> BinaryIO:
    """Open a file for its bytes, through gzip or bzip2 if its name says so."""
    return _OPENERS.get(file.suffix.lower(), open)(file, "rb")


def unpacked_size(file: Path, most: float) -> int:
    """Return a file's uncompressed size without holding it. Counting stops soon after `most`."""
    if file.suffix.lower() in _ZIPPED:  # zipfile gives no more of a member than it declares.
        with zipfile.ZipFile(file) as archive:
            return sum(item.file_size for item in archive.infolist())
    if file.suffix.lower() not in _OPENERS:
        return file.stat().st_size
    with open_uncompressed(file) as stream:
        return stream.seek(int(min(1.1 * most + 1, 2**62)))
