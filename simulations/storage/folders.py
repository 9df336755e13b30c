"""The checks that run, sweep and diagnosis folders share: their format, and whose they are."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fl_robust.errors import InputError
from simulations.storage.identity import first_difference


def unusable(reason: str) -> InputError:
    """Build the error for a folder that this command must not write to."""
    return InputError(f"{reason} Choose another --out.")


@dataclass(frozen=True)
class FolderKind:
    """A kind of results folder, which is recognised by one JSON file: its record."""

    name: str
    record: str
    format: int
    """The version that this release writes. It also reads all earlier ones."""
    required: Mapping[str, type]
    """The entries that every record has, with their types."""
    results: Sequence[str]
    """The other files that a command would overwrite."""

    def read(self, folder: Path) -> dict[str, Any] | None:
        """Return the record, if there is one. Refuse a newer format, or another program's file."""
        path = folder / self.record
        if not path.exists():
            return None
        try:
            record = json.loads(path.read_bytes())
            newer = record["format"] > self.format
            complete = all(isinstance(record.get(k), kind) for k, kind in self.required.items())
        except (ValueError, KeyError, TypeError, RecursionError, IsADirectoryError):
            newer = complete = False
        if newer:
            raise InputError(f"{folder} was written by a newer fl-robust. Upgrade to read it.")
        if not complete:
            raise unusable(f"{path} is not the record of a {self.name}.")
        return record

    def conflict(self, folder: Path, ours: dict, theirs: dict | None) -> str | None:
        """Say why work with the identity `ours` may not use `folder`, if it may not.

        `theirs` is the identity of the work that is stored there, or None if there is no record.
        """
        if theirs is not None:
            difference = first_difference(theirs, ours)
            return difference and f"{folder} holds another {self.name}: its {difference}."
        taken = [name for name in self.results if (folder / name).exists()]
        return f"{folder} has a {taken[0]} that no {self.name} wrote." if taken else None
