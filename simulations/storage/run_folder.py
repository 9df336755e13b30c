"""A run's folder: its summary, logs, checkpoint and model."""

import hashlib
import json
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tomli_w

from fl_robust.errors import InputError
from simulations.config import Experiment
from simulations.storage.checkpoint import Checkpoint, write_tensors
from simulations.storage.experiment_file import parse_toml
from simulations.storage.files import csv_text, write_bytes, write_json, write_text
from simulations.storage.folders import FolderKind, unusable
from simulations.storage.identity import CODE, DATA, Fingerprint, first_difference

if TYPE_CHECKING:
    from torch import Tensor

EXPERIMENT, SUMMARY, CHECKPOINT = "experiment.toml", "summary.json", "checkpoint.safetensors"
MODEL, CLIENTS, PREPROCESSING = "model.safetensors", "clients.csv", "preprocessing.json"
METRICS, WEIGHTS, INCIDENTS = LOGS = "metrics.csv", "weights.csv", "incidents.csv"
KEYS, SITE_DATA = "keys", "site_fingerprints"
INPUT_KEYS = ("format", DATA, KEYS, CODE, SITE_DATA)
"""The entries of the summary that record a run's inputs. The others are its results."""
ENDED = ("completed", "diverged")
"""The final statuses. A run that is `unfinished`, or that a callback has `stopped`, resumes."""

_REPORTS = ("report.html", "curves.png", "results.csv")
_FILES = (EXPERIMENT, CHECKPOINT, MODEL, CLIENTS, PREPROCESSING, *LOGS, *_REPORTS)
_KIND = FolderKind("run", SUMMARY, format=1, required={"status": str}, results=_FILES)


class RunFolder:
    """Reads and writes one run's files. The caller holds the folder's lock while it writes."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    def experiment(self) -> Experiment:
        try:
            return Experiment.of(parse_toml((self.path / EXPERIMENT).read_text("utf-8-sig"), "it"))
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {self.path / EXPERIMENT}: {error}") from None

    def summary(self) -> dict[str, Any] | None:
        """Return the summary, if a run has begun here."""
        summary = _KIND.read(self.path)
        if summary and summary.get("padded_rounds"):  # earlier releases claimed a guarantee here
            summary["guaranteed"] = False
        return summary

    def check_owner(
        self,
        experiment: Experiment,
        fingerprint: Fingerprint,
        unused_keys: Callable[[Experiment], Mapping[str, str]],
    ) -> None:
        """Refuse a folder that holds anything but this experiment's results."""
        summary, ours, theirs = self.summary(), experiment.identity(), None
        if summary:
            if not any((self.path / name).exists() for name in _FILES):
                return  # the run was interrupted between its first two writes
            stored = self.experiment()
            # Earlier releases stored keys that had no effect. A run may resume without them.
            dropped = unused_keys(stored).keys() ^ unused_keys(experiment).keys()
            theirs = stored.identity() | {key: ours[key] for key in dropped if key in ours}
        if conflict := _KIND.conflict(self.path, ours, theirs):
            raise unusable(conflict)
        if not summary:
            return
        now = _without_folders(ours)
        first = summary.get(KEYS, now) | {key: now[key] for key in dropped if key in now}
        if edit := first_difference(first, now):
            raise unusable(f"{self.path / EXPERIMENT} has been edited: the run's {edit}.")
        if summary["status"] != "unfinished" and (self.path / MODEL).exists():
            self.check_model(summary)
        if what := fingerprint.change_since(summary):
            raise unusable(f"{what} has changed since the run in {self.path} started.")

    def finished(self, experiment: Experiment) -> dict[str, Any] | None:
        """Return the summary if nothing is left to do for `experiment`."""
        summary = self.summary()
        if summary is None or summary["status"] not in ENDED:
            return None
        if summary["status"] == "diverged":
            return summary if summary["rounds"] <= experiment.rounds else None
        return summary if summary["rounds"] == experiment.rounds else None

    def is_whole(self) -> bool:
        """Tell whether a finished run still has its outputs. If not, resuming restores them."""
        return all((self.path / name).exists() for name in (MODEL, CLIENTS, PREPROCESSING))

    def check_model(self, summary: Mapping[str, Any]) -> None:
        """Refuse a model that is not the one which the summary describes."""
        if self.model_digest() != summary["model_sha256"]:
            raise InputError(
                f"{self.path / MODEL} is not the model that the run saved. Move it away, and the "
                "run's command restores it from the checkpoint."
            )

    def model_digest(self) -> str:
        with (self.path / MODEL).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def begin(
        self, experiment: Experiment, inputs: Mapping[str, Any], checkpoint: Checkpoint | None
    ) -> None:
        """Mark the run as under way with these `inputs`, and cut its logs back to a checkpoint."""
        logs = {name: checkpoint.cut_back(self.path / name) if checkpoint else b"" for name in LOGS}
        begun = {"format": _KIND.format, "status": "unfinished", **inputs}
        summary = (self.summary() or {}) | begun
        if checkpoint is None or KEYS not in summary:
            summary[KEYS] = _without_folders(experiment.identity())
        write_json(self.path / SUMMARY, summary)
        write_text(self.path / EXPERIMENT, tomli_w.dumps(experiment.values()))
        for name, text in logs.items():
            if text:
                write_bytes(self.path / name, text)
            else:
                (self.path / name).write_bytes(b"")

    def append(self, name: str, header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
        with (self.path / name).open("a", encoding="utf-8", newline="") as file:
            file.write(csv_text(rows if file.tell() else [header, *rows]))

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        logs = (self.path / name for name in LOGS)
        checkpoint.save(self.path / CHECKPOINT, logs, format=_KIND.format, run=self._id())

    def load_checkpoint(self) -> Checkpoint | None:
        if (path := self.path / CHECKPOINT).exists():
            return Checkpoint.load(path, self._id())
        summary = self.summary() or {}
        if "model_sha256" in summary and summary["status"] != "diverged":
            raise unusable(f"{path} is gone, so this run cannot resume.")
        return None

    def save_tensors(self, name: str, tensors: Mapping[str, "Tensor"]) -> None:
        write_tensors(self.path / name, tensors)

    def _id(self) -> int:
        """Return the number by which a checkpoint is known to be this run's."""
        summary = self.summary() or {}
        return zlib.crc32(json.dumps([summary.get(KEYS), summary.get(DATA)]).encode())


def _without_folders(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Shorten paths to file names, so that files may move. Fingerprints cover their contents."""
    return json.loads(re.sub(r'"/(?:[^"/]*/)*', '"', json.dumps(keys)))
