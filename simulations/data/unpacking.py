"""Opening data files that may be compressed, too large once unpacked, or damaged."""

import bz2
import gzip
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from fl_robust.errors import InputError

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open}


@contextmanager
def reading(what: str, fix: str) -> Iterator[None]:
    """Refuse a file that its library cannot read. Damage may surface as any type of exception."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise InputError(f"Cannot read {what} ({cause}). {fix}") from error


def unpacking(file: Path) -> BinaryIO:
    """Open a file for its bytes, through gzip or bzip2 if its name says so."""
    return _OPENERS.get(file.suffix.lower(), open)(file, "rb")


def unpacked_size(file: Path, most: float) -> int:
    """Count the bytes that `unpacking` gives, without holding them, and stop soon after `most`."""
    if file.suffix.lower() not in _OPENERS:
        return file.stat().st_size
    with unpacking(file) as stream:
        return stream.seek(int(min(1.1 * most + 1, 2**62)))


def zipped_size(file: Path) -> int:
    """Return the bytes in a zip archive. zipfile gives no more of a member than it declares."""
    with zipfile.ZipFile(file) as archive:
        return sum(item.file_size for item in archive.infolist())
