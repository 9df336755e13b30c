"""Checkpoints and models as safetensors files. torch is imported only to read or write one."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from simulations.storage.files import replacing
from simulations.storage.folders import unusable

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class Checkpoint:
    """All the state of a run between two rounds: tensors, and what JSON can hold."""

    tensors: dict[str, "Tensor"]
    state: dict[str, Any]

    def under(self, prefix: str) -> dict[str, "Tensor"]:
        return {k.removeprefix(prefix): v for k, v in self.tensors.items() if k.startswith(prefix)}

    def save(self, path: Path, **more_state: Any) -> None:
        state = json.dumps(self.state | more_state)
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
