"""Where a SuperLink or SuperNode listens on this host."""

import contextlib
import json
import secrets
import time
from dataclasses import dataclass
from pathlib import Path

from fl_robust.errors import InputError
from simulations.deploy.federation import LOOPBACK, ServerFolder, write_private
from simulations.deploy.processes import listening

PORT, SECRET = ".superlink.json", ".superlink.secret"
"""Files in the folder of a server that is running."""


@dataclass(frozen=True)
class Endpoint:
    """A SuperLink or SuperNode on this host, and the secret by which it hands out its tasks."""

    port: int
    secret: bytes
    authority: bytes | None = None

    @classmethod
    def of_server(cls, folder: ServerFolder) -> "Endpoint":
        starting, end = folder.path / SECRET, time.monotonic() + 60
        while starting.exists() and not (folder.path / PORT).exists() and time.monotonic() < end:
            time.sleep(0.1)
        with contextlib.suppress(FileNotFoundError):
            port = json.loads((folder.path / PORT).read_bytes())
            if listening(LOOPBACK, port):
                secret = (folder.path / SECRET).read_bytes()
                return cls(port, secret, folder.authority.read_bytes())
        raise InputError(
            f"No server runs here for {folder.path}. Submit on the server's own host, after "
            f"starting it with: fl-robust deploy server {folder.path}"
        )


def new_secret(path: Path) -> bytes:
    secret = secrets.token_bytes(32)
    path.unlink(missing_ok=True)
    write_private(path, secret)
    return secret
