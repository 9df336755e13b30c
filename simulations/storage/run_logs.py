"""A run's growing tables: how far they reach at a checkpoint, and cutting them back to that."""

import codecs
import csv
from pathlib import Path
from typing import NamedTuple

from fl_robust.errors import InputError


class Extent(NamedTuple):
    """A table's header, its number of lines, and the round in the last of them."""

    header: list[str]
    lines: int
    last: str


def plain_text(path: Path) -> bytes:
    """Return a table with the line endings that a run writes, whatever has saved it since."""
    text = path.read_bytes().removeprefix(codecs.BOM_UTF8) if path.exists() else b""
    return b"".join(line + b"\n" for line in text.splitlines() if line.strip(b", "))


def extent_of(text: bytes) -> Extent:
    first, last = text[: text.find(b"\n")], text[text.rfind(b"\n", 0, -1) + 1 :]
    return Extent(_cells(first), text.count(b"\n"), "".join(_cells(last)[:1]))


def cut_back(path: Path, extent: Extent) -> bytes:
    """Return the lines that a table had when it reached `extent`."""
    text = b"".join(plain_text(path).splitlines(keepends=True)[: extent.lines])
    found = extent_of(text)
    if found != extent:
        columns = found.lines and found.header != extent.header
        cause = "has other columns or separators" if columns else "has lost rows or their order"
        raise InputError(f"{path} {cause}. Restore it, or choose another --out.")
    return text


def _cells(line: bytes) -> list[str]:
    return next(csv.reader([line.decode(errors="replace").strip()]))
