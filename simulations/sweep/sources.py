"""The user's files behind a sweep, and whether they have changed under its finished runs."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from simulations.config import Experiment, built_in_name, split_reference
from simulations.storage.sweep_file import Cell


def files_of(experiment: Experiment) -> list[str]:
    """Return all the files and folders that an experiment names."""
    named = (getattr(experiment, key) for key in Experiment.keys_with("path", without="placement"))
    data = ((split_reference(t) or [t])[0] for t in named if t and not built_in_name(t))
    return [*data, *(str(file.path) for file in experiment.code_files())]


def stamps(cells: Iterable[Cell]) -> dict[str, str]:
    """Return a digest of each source's sizes and times, which takes no reading of it."""
    paths = dict.fromkeys(path for cell in cells for path in files_of(cell.experiment))
    return {path: _stamp(Path(path)) for path in paths if Path(path).exists()}


def _stamp(path: Path) -> str:
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    facts = [(str(f), f.stat().st_size, f.stat().st_mtime_ns) for f in files if f.is_file()]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
