"""Atomic writes, so that a crash or a full disk leaves the old file intact, and the lock."""

import contextlib
import csv
import io
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fl_robust.errors import InputError


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` once it is written and on disk."""
    # A folder, since a writer may make files of its own beside its target, and a kill leave them.
    folder = path.with_name(f".{path.name}.partial")
    folder.mkdir(exist_ok=True)
    temporary = folder / path.name
    try:
        temporary.unlink(missing_ok=True)
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    """Write strict JSON, in which a top-level number that is not finite is null."""
    finite = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()
    }
    write_text(path, json.dumps(finite, indent=2, ensure_ascii=False) + "\n")


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    """Return rows as CSV. Text that a spreadsheet would run as a formula gets a leading quote.

    >>> csv_text([["=1+1", -1, None]])
    "'=1+1,-1,\\n"
    """
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_inert, row) for row in rows)
    return text.getvalue()


def write_table(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Write a CSV file with a column for each key of any row. A list is written as JSON."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = (
        [json.dumps(c) if isinstance(c, list) else c for c in map(r.get, columns)] for r in rows
    )
    write_text(path, csv_text([columns, *lines]))


def _inert(cell: Any) -> Any:
    runs = isinstance(cell, str) and (
        cell.lstrip()[:1] in tuple("=+-@") or cell[:1] in tuple("\t\r")
    )
    return f"'{cell}" if runs else cell


@contextlib.contextmanager
def locked(folder: Path, name: str = ".lock", busy: str | None = None) -> Iterator[None]:
    """Make `folder`, and hold the lock file `name` in it until the block or the process ends.

    `busy` is the error message for a command that finds the lock taken.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot make the folder {folder}: {error.strerror}. Choose another --out."
        ) from None
    try:
        lock = FileLock(folder / name, blocking=False, thread_local=False).acquire()
    except Timeout:
        raise InputError(
            busy or f"Another command is working in {folder}. Wait for it, or choose another --out."
        ) from None
    with lock:
        yield
