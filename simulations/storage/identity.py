"""Recognising a run by its keys and its fingerprint, and naming what differs. Light to import."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from simulations.config import Experiment, built_in_name, split_reference

DATA, CODE = "data_fingerprint", "code_fingerprints"
"""The keys under which a run's summary holds its `Fingerprint`."""

_DEFAULTS = Experiment().model_dump(mode="json")


def folder_name(experiment: Experiment) -> str:
    """Return the name of an experiment's folder, which depends only on its identity."""
    own = dict(item for item in experiment.identity().items() if item not in _DEFAULTS.items())
    digest = hashlib.sha256(json.dumps(own, sort_keys=True).encode()).hexdigest()[:8]
    words = (Path(experiment.data).stem, experiment.aggregator, experiment.attack)
    return "-".join([*(re.sub(r"[^\w+]+", "_", word).strip("_")[:32] for word in words), digest])


def first_difference(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> str | None:
    """Describe a key in which two identities differ. A key that is left out has its default.

    >>> first_difference({"lr": 0.1}, {"lr": 0.1, "server_samples": 5})
    'server_samples is 0, not 5'
    """
    for key, default in _DEFAULTS.items():
        if (old := stored.get(key, default)) != (new := wanted.get(key, default)):
            return f"{key} is {old!r}, not {new!r}"
    return None


@dataclass(frozen=True)
class Fingerprint:
    """Digests of the inputs that must not change between the start of a run and its end."""

    data: str
    """Covers the data, and the Python files that the experiment names."""
    code: dict[str, str]
    """One digest for each piece of the user's code, under a label such as `the module utils`."""

    def values(self) -> dict[str, Any]:
        """Return the entries for the run's summary."""
        return {DATA: self.data} | ({CODE: self.code} if self.code else {})

    def change_since(self, summary: Mapping[str, Any]) -> str | None:
        """Name an input that has changed since the summary was written."""
        code = changed_code(summary.get(CODE, self.code), self.code)  # older summaries have none
        return code or ("The data or code" if summary[DATA] != self.data else None)


def changed_code(before: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    """Name a piece of code whose digest differs, or that only one side has."""
    return _first(label for label in (*before, *now) if before.get(label) != now.get(label))


def changed_files(summary: Mapping[str, Any], files: Mapping[str, str]) -> str | None:
    """Name one of `files` that has changed since a run, which may have used other files too."""
    stored = summary.get(CODE, {})  # it joins the digests of files that have the same name
    return _first(label for label, now in files.items() if now not in stored.get(label, now))


def _first(labels: Iterable[str]) -> str | None:
    """Return the first label, capitalised to begin a sentence."""
    return next((re.sub("^the ", "The ", label) for label in labels), None)


def files_of(experiment: Experiment) -> list[str]:
    """Return all the files and folders that an experiment names."""
    named = (getattr(experiment, key) for key in Experiment.keys_with("path", without="placement"))
    data = ((split_reference(t) or [t])[0] for t in named if t and not built_in_name(t))
    return [*data, *(str(file.path) for file in experiment.code_files())]


def stamps(experiments: Iterable[Experiment]) -> dict[str, str]:
    """Return a digest of the sizes and modification times under each path. No file is read."""
    paths = dict.fromkeys(path for experiment in experiments for path in files_of(experiment))
    return {path: _stamp(Path(path)) for path in paths if Path(path).exists()}


def _stamp(path: Path) -> str:
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    facts = [(str(f), f.stat().st_size, f.stat().st_mtime_ns) for f in files if f.is_file()]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
