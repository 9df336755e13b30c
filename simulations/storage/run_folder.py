"""A run's folder: whose it is, its tables, and its checkpoint."""

import hashlib
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tomli_w

from fl_robust.errors import InputError
from simulations.config import Experiment
from simulations.storage.experiment_file import parse_toml
from simulations.storage.files import csv_text, replacing, write_json, write_text
from simulations.storage.run_logs import Extent, cut_back, extent_of, plain_text

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 1

EXPERIMENT, SUMMARY, CHECKPOINT = "experiment.toml", "summary.json", "checkpoint.safetensors"
MODEL, CLIENTS, PREPROCESSING = "model.safetensors", "clients.csv", "preprocessing.json"
METRICS, WEIGHTS, INCIDENTS = LOGS = "metrics.csv", "weights.csv", "incidents.csv"
KEYS, CODE, SITE_DATA = "keys", "code_fingerprints", "site_fingerprints"
INPUT_KEYS = ("format", "data_fingerprint", KEYS, CODE, SITE_DATA)
"""The summary's keys that say what a run was begun with."""
_RESULTS = (
    CHECKPOINT,
    MODEL,
    CLIENTS,
    PREPROCESSING,
    *LOGS,
    "report.html",
    "curves.png",
    "results.csv",
)


@dataclass
class Checkpoint:
    """All the state of a run between two rounds: tensors, and what JSON can hold."""

    tensors: dict[str, "Tensor"]
    state: dict[str, Any]

    def under(self, prefix: str) -> dict[str, "Tensor"]:
        return {k.removeprefix(prefix): v for k, v in self.tensors.items() if k.startswith(prefix)}


@dataclass(frozen=True)
class Fingerprint:
    """What must not change while a run goes on. Its summary holds it."""

    data: str
    """Of the data, and of the Python files that the experiment names."""
    code: dict[str, str]
    """Of each piece of the user's code, by what to call it."""

    def values(self) -> dict[str, Any]:
        return {"data_fingerprint": self.data} | ({CODE: self.code} if self.code else {})

    def change_since(self, summary: Mapping[str, Any]) -> str | None:
        """Name something that is not as it was."""
        unlike = summary["data_fingerprint"] != self.data
        return changed_code(summary, self.code) or ("The data or code" if unlike else None)


def changed_code(summary: Mapping[str, Any], code: Mapping[str, str]) -> str | None:
    """Name a piece of code that is not as a summary has it. Older summaries have none."""
    return first_unlike(summary.get(CODE, code), code)


def changed_files(summary: Mapping[str, Any], files: Mapping[str, str]) -> str | None:
    """Do the same for only some of a run's files. A summary joins the digests of namesakes."""
    stored = summary.get(CODE, {})
    return _first(label for label, now in files.items() if now not in stored.get(label, now))


def first_unlike(before: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    """Name a piece of code whose digest differs, or that only one side has."""
    return _first(label for label in (*before, *now) if before.get(label) != now.get(label))


def _first(labels: Iterable[str]) -> str | None:
    """Return the first label, as it begins a sentence."""
    return next((re.sub("^the ", "The ", label) for label in labels), None)


def code_files(experiment: Experiment) -> list[Path]:
    return [file.path for file in experiment.code_files()]


def with_defaults(identity: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in the keys that an identity leaves out, so that two can be compared key by key."""
    return Experiment().model_dump(mode="json") | dict(identity)


def folder_name(experiment: Experiment) -> str:
    """Return a name that is the same for each sitting of one experiment, and else different."""
    defaults = Experiment().identity().items()
    own = {
        key: value for key, value in experiment.identity().items() if (key, value) not in defaults
    }
    digest = hashlib.sha256(json.dumps(own, sort_keys=True).encode()).hexdigest()[:8]
    words = (Path(experiment.data).stem, experiment.aggregator, experiment.attack)
    return "-".join([*(re.sub(r"[^\w+]+", "_", word).strip("_")[:32] for word in words), digest])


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
        path = self.path / SUMMARY
        if not path.exists():
            return None
        try:
            summary = json.loads(path.read_bytes())
            newer = summary["format"] > FORMAT
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is not a run's summary. Choose another --out.") from None
        if newer:
            raise InputError(f"{self.path} was written by a newer fl-robust. Upgrade to read it.")
        if summary.get("padded_rounds"):  # whatever the release that wrote it claimed
            summary["guaranteed"] = False
        return summary

    def check_owner(
        self,
        experiment: Experiment,
        fingerprint: Fingerprint,
        unused_keys: Callable[[Experiment], Mapping[str, str]],
    ) -> None:
        """Refuse a folder that holds anything but this experiment's results."""
        summary, advice = self.summary(), "Choose another --out."
        if summary is None:
            taken = [name for name in (EXPERIMENT, *_RESULTS) if (self.path / name).exists()]
            if taken:
                raise InputError(f"{self.path} has a {taken[0]}, but no run's {SUMMARY}. {advice}")
            return
        if not (self.path / EXPERIMENT).exists() and not any(
            (self.path / n).exists() for n in _RESULTS
        ):
            return  # the first sitting ended between its first two writes
        stored = self.experiment()
        ours, theirs = (with_defaults(e.identity()) for e in (experiment, stored))
        # Earlier releases stored keys that had no effect, and a run goes on without them.
        dropped = unused_keys(stored).keys() ^ unused_keys(experiment).keys()
        if changed := [key for key in ours if ours[key] != theirs[key] and key not in dropped]:
            key = changed[0]
            raise InputError(
                f"{self.path} holds another experiment: its {key} is {theirs[key]!r}, "
                f"not {ours[key]!r}. {advice}"
            )
        begun = with_defaults(summary[KEYS]) if KEYS in summary else {}  # older ones have none
        for key, value in _without_folders(ours).items():
            if begun.get(key, value) != value and key not in dropped:
                raise InputError(
                    f"{self.path / EXPERIMENT} has been edited: the run's {key} is "
                    f"{begun[key]!r}, not {value!r}. {advice}"
                )
        if summary["status"] != "unfinished" and (self.path / MODEL).exists():
            self.check_model(summary)
        if what := fingerprint.change_since(summary):
            raise InputError(f"{what} has changed since {self.path} was begun. {advice}")

    def finished(self, experiment: Experiment) -> dict[str, Any] | None:
        """Return the summary if nothing is left to do for `experiment`."""
        summary = self.summary()
        if summary is None or summary["status"] == "unfinished":
            return None
        if summary["status"] == "diverged":
            return summary if summary["rounds"] <= experiment.rounds else None
        return summary if summary["rounds"] == experiment.rounds else None

    def is_whole(self) -> bool:
        """Tell whether a finished run has the files that its checkpoint could restore."""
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
        logs = {name: self._log_at(name, checkpoint) if checkpoint else b"" for name in LOGS}
        begun = {"format": FORMAT, "status": "unfinished", **inputs}
        summary = (self.summary() or {}) | begun
        if checkpoint is None or KEYS not in summary:
            summary[KEYS] = _without_folders(experiment.identity())
        write_json(self.path / SUMMARY, summary)
        write_text(self.path / EXPERIMENT, tomli_w.dumps(experiment.values()))
        for name, text in logs.items():
            if text:
                with replacing(self.path / name) as temporary:
                    temporary.write_bytes(text)
            else:
                (self.path / name).write_bytes(b"")

    def _log_at(self, name: str, checkpoint: Checkpoint) -> bytes:
        path, length = self.path / name, checkpoint.state["logs"][name]
        if "extents" in checkpoint.state:
            return cut_back(path, Extent(*checkpoint.state["extents"][name]))
        text = plain_text(path)[:length]  # an older checkpoint has only the length in bytes
        if len(text) < length or text[-1:] not in b"\n":
            raise InputError(
                f"{path} has lost rows or digits. Restore it, or choose another --out."
            )
        return text

    def append(self, name: str, header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
        with (self.path / name).open("a", encoding="utf-8", newline="") as file:
            file.write(csv_text(rows if file.tell() else [header, *rows]))

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        lengths, extents = {}, {}
        for name in LOGS:
            with (self.path / name).open("ab") as file:
                os.fsync(file.fileno())
                lengths[name] = file.tell()
            extents[name] = extent_of((self.path / name).read_bytes())
        logs = {"logs": lengths, "extents": extents}
        state = json.dumps({**checkpoint.state, "format": FORMAT, "run": self._identity(), **logs})
        tensors = {key: tensor.contiguous().cpu() for key, tensor in checkpoint.tensors.items()}
        self.save_tensors(CHECKPOINT, tensors, {"state": state, "crc32": _checksum(tensors, state)})

    def _identity(self) -> int:
        summary = self.summary() or {}
        return zlib.crc32(json.dumps([summary.get(KEYS), summary.get("data_fingerprint")]).encode())

    def save_tensors(
        self, name: str, tensors: Mapping[str, "Tensor"], metadata: dict[str, str] | None = None
    ) -> None:
        from safetensors import SafetensorError
        from safetensors.torch import save_file

        with replacing(self.path / name) as temporary:
            try:
                save_file(
                    {k: v.contiguous().cpu() for k, v in tensors.items()}, temporary, metadata
                )
            except SafetensorError as error:
                raise OSError(f"Cannot write {self.path / name}: {error}") from None
            # safetensors would leave the file private, whatever the user's umask.
            temporary.chmod(temporary.parent.stat().st_mode & 0o666)

    def load_checkpoint(self) -> Checkpoint | None:
        from safetensors import SafetensorError, safe_open

        path = self.path / CHECKPOINT
        if not path.exists():
            summary = self.summary() or {}
            if "model_sha256" in summary and summary["status"] != "diverged":
                raise InputError(f"{path} is gone, so this run cannot go on. Choose another --out.")
            return None
        try:
            with safe_open(path, "pt") as file:
                tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
                metadata = file.metadata()
            # Older checkpoints have no checksum.
            if "crc32" in metadata and metadata["crc32"] != _checksum(tensors, metadata["state"]):
                raise ValueError("its contents do not match their checksum")
            state = json.loads(metadata["state"])
            if "run" in state and state["run"] != self._identity():
                raise ValueError("it belongs to another run")
            return Checkpoint(tensors, state)
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged ({error}). Choose another --out.") from None


def _without_folders(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return keys with files by their names alone. Their contents have fingerprints."""
    return json.loads(re.sub(r'"/(?:[^"/]*/)*', '"', json.dumps(keys)))


def _checksum(tensors: Mapping[str, "Tensor"], state: str) -> str:
    import torch

    total = zlib.crc32(state.encode())
    for key in sorted(tensors):
        total = zlib.crc32(key.encode(), total)
        if tensors[key].numel():
            total = zlib.crc32(tensors[key].reshape(-1).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"
