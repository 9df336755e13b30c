"""Writing files so that a crash or a full disk leaves the old version whole."""

import contextlib
import csv
import io
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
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


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")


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


def _inert(cell: Any) -> Any:
    runs = isinstance(cell, str) and (
        cell.lstrip()[:1] in tuple("=+-@") or cell[:1] in tuple("\t\r")
    )
    return f"'{cell}" if runs else cell


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make `folder`, and keep other commands out of it. The lock ends with this process."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot make the folder {folder}: {error.strerror}. Choose another --out."
        ) from None
    lock = FileLock(folder / ".lock", blocking=False, thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(
            f"Another command is working in {folder}. Wait for it, or choose another --out."
        ) from None
    try:
        yield
    finally:
        lock.release()
