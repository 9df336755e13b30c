"""A run's CSV logs: how far they reach at a checkpoint, and cutting them back to resume."""

import codecs
import csv
import os
from pathlib import Path
from typing import Any, NamedTuple

from fl_robust.errors import InputError


class Extent(NamedTuple):
    """A table's header, its number of lines, and the round in the last of them."""

    header: list[str]
    lines: int
    last: str


def sync(path: Path) -> Extent:
    """Force a log to disk, and return how far it reaches."""
    with path.open("ab") as file:
        os.fsync(file.fileno())
    return _extent(path.read_bytes())


def cut_back(path: Path, state: dict[str, Any]) -> bytes:
    """Return a log as it was at the checkpoint with this `state`.

    An editor or a spreadsheet may have saved it since, with other line endings or blank rows.
    """
    text = path.read_bytes().removeprefix(codecs.BOM_UTF8) if path.exists() else b""
    lines = [line + b"\n" for line in text.splitlines() if line.strip(b", ")]
    if "extents" in state:
        extent = Extent(*state["extents"][path.name])
        found = _extent(text := b"".join(lines[: extent.lines]))
        columns = found.lines and found.header != extent.header
        intact = found == extent
        cause = "has other columns or separators" if columns else "has lost rows or their order"
    else:  # an older checkpoint has only the length in bytes
        text = b"".join(lines)[: (length := state["logs"][path.name])]
        intact, cause = len(text) == length and text[-1:] in b"\n", "has lost rows or digits"
    if not intact:
        raise InputError(f"{path} {cause}. Restore it, or choose another --out.")
    return text


def _extent(text: bytes) -> Extent:
    first, last = text[: text.find(b"\n")], text[text.rfind(b"\n", 0, -1) + 1 :]
    return Extent(_cells(first), text.count(b"\n"), "".join(_cells(last)[:1]))


def _cells(line: bytes) -> list[str]:
    return next(csv.reader([line.decode(errors="replace").strip()]))
