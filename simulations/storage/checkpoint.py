"""Checkpoints, and how far a run's logs reached at each. torch is imported only when needed."""

import codecs
import csv
import json
import os
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from safetensors import SafetensorError, safe_open

from fl_robust.errors import InputError
from simulations.storage.files import replacing
from simulations.storage.folders import unusable

if TYPE_CHECKING:
    from torch import Tensor


class _Extent(NamedTuple):
    """A CSV log's header, its number of lines, and the round in the last of them."""

    header: list[str]
    lines: int
    last: str


@dataclass
class Checkpoint:
    """All the state of a run between two rounds: tensors, and what JSON can hold."""

    tensors: dict[str, "Tensor"]
    state: dict[str, Any]

    def under(self, prefix: str) -> dict[str, "Tensor"]:
        return {k.removeprefix(prefix): v for k, v in self.tensors.items() if k.startswith(prefix)}

    def save(self, path: Path, logs: Iterable[Path], **more_state: Any) -> None:
        """Force the `logs` to disk, and write the checkpoint with how far each of them reaches."""
        extents = {}
        for log in logs:
            with log.open("ab") as file:
                os.fsync(file.fileno())
            extents[log.name] = _extent(log.read_bytes())
        state = json.dumps(self.state | more_state | {"extents": extents})
        tensors = {key: tensor.contiguous().cpu() for key, tensor in self.tensors.items()}
        write_tensors(path, tensors, {"state": state, "crc32": _checksum(tensors, state)})

    @classmethod
    def load(cls, path: Path, run: int) -> "Checkpoint":
        """Read a checkpoint. Refuse one that is damaged, or that a different `run` saved."""
        try:
            with safe_open(path, "pt") as file:
                tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
                metadata = file.metadata()
            # Older checkpoints have no checksum, and do not name their run.
            if "crc32" in metadata and metadata["crc32"] != _checksum(tensors, metadata["state"]):
                raise ValueError("its contents do not match their checksum")
            state = json.loads(metadata["state"])
            if "run" in state and state["run"] != run:
                raise ValueError("it belongs to another run")
            return cls(tensors, state)
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise unusable(f"{path} is damaged ({error}).") from None

    def cut_back(self, path: Path) -> bytes:
        """Return a log as it was at this checkpoint.

        An editor or a spreadsheet may have saved it since, with other line endings or blank rows.
        """
        text = path.read_bytes().removeprefix(codecs.BOM_UTF8) if path.exists() else b""
        lines = [line + b"\n" for line in text.splitlines() if line.strip(b", ")]
        if "extents" in self.state:
            extent = _Extent(*self.state["extents"][path.name])
            found = _extent(text := b"".join(lines[: extent.lines]))
            columns = found.lines and found.header != extent.header
            intact = found == extent
            cause = "has other columns or separators" if columns else "has lost rows or their order"
        else:  # an older checkpoint has only the length in bytes
            text = b"".join(lines)[: (length := self.state["logs"][path.name])]
            intact, cause = len(text) == length and text[-1:] in b"\n", "has lost rows or digits"
        if not intact:
            raise InputError(f"{path} {cause}. Restore it, or choose another --out.")
        return text


def write_tensors(
    path: Path, tensors: Mapping[str, "Tensor"], metadata: dict[str, str] | None = None
) -> None:
    from safetensors.torch import save_file

    with replacing(path) as temporary:
        try:
            save_file({k: v.contiguous().cpu() for k, v in tensors.items()}, temporary, metadata)
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from None
        # safetensors would leave the file private, whatever the user's umask.
        temporary.chmod(temporary.parent.stat().st_mode & 0o666)


def _checksum(tensors: Mapping[str, "Tensor"], state: str) -> str:
    import torch

    total = zlib.crc32(state.encode())
    for key in sorted(tensors):
        total = zlib.crc32(key.encode(), total)
        if tensors[key].numel():
            total = zlib.crc32(tensors[key].reshape(-1).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


def _extent(text: bytes) -> _Extent:
    first, last = text[: text.find(b"\n")], text[text.rfind(b"\n", 0, -1) + 1 :]
    return _Extent(_cells(first), text.count(b"\n"), "".join(_cells(last)[:1]))


def _cells(line: bytes) -> list[str]:
    return next(csv.reader([line.decode(errors="replace").strip()]))
