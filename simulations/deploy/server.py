"""The server's side: the SuperLink on loopback, and the front before it."""

import contextlib
import json
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fl_robust.errors import InputError
from simulations.deploy import front
from simulations.deploy.federation import LOOPBACK, ServerFolder, write_private
from simulations.deploy.processes import PYTHON, Program, free_port, listening, running
from simulations.storage.files import write_text

_PORT, _SECRET = ".superlink.json", ".superlink.secret"


@dataclass(frozen=True)
class Endpoint:
    """A SuperLink or SuperNode on this host, and the secret by which it hands out its tasks."""

    port: int
    secret: bytes
    authority: bytes | None = None

    @classmethod
    def of_server(cls, folder: ServerFolder) -> "Endpoint":
        starting, end = folder.path / _SECRET, time.monotonic() + 60
        while starting.exists() and not (folder.path / _PORT).exists() and time.monotonic() < end:
            time.sleep(0.1)
        with contextlib.suppress(FileNotFoundError):
            port = json.loads((folder.path / _PORT).read_bytes())
            if listening(LOOPBACK, port):
                secret = (folder.path / _SECRET).read_bytes()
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


@contextlib.contextmanager
def serving(
    folder: ServerFolder, listen: str | None = None, logs: Path | None = None
) -> Iterator[list[Program]]:
    """Run the server for the length of the block. No site can connect before all are registered."""
    front.find_haproxy()
    host, port = front.listen_address(folder.address, listen)
    keys, logs = folder.site_keys(), logs or folder.path
    with folder.only_one("server"), contextlib.ExitStack() as stack:
        front.check_free(host, port)
        (folder.path / _PORT).unlink(missing_ok=True)
        secret = new_secret(folder.path / _SECRET)
        stack.callback((folder.path / _SECRET).unlink, missing_ok=True)
        endpoint = Endpoint(free_port(), secret, folder.authority.read_bytes())
        link = stack.enter_context(_superlink(folder, endpoint.port, logs))
        from simulations.deploy.runtime import register

        link.wait_until(lambda: listening(LOOPBACK, endpoint.port))
        register(endpoint, keys.values())
        door = stack.enter_context(front.front(folder, host, port, endpoint.port, logs))
        write_text(folder.path / _PORT, json.dumps(endpoint.port))
        stack.callback((folder.path / _PORT).unlink, missing_ok=True)
        stack.callback(link.process.kill)  # it keeps nothing, and would wait out the held polls
        yield [link, door]


def watch(programs: list[Program]) -> None:
    """Return only by raising, when one of `programs` has ended."""
    while True:
        for program in programs:
            program.check()
        time.sleep(0.5)


def _superlink(
    folder: ServerFolder, port: int, logs: Path
) -> contextlib.AbstractContextManager[Program]:
    command = [
        *(*PYTHON, "-m", "simulations.deploy.superlink", "--host", LOOPBACK, "--port", port),
        *("--ssl-certfile", folder.certificate, "--ssl-keyfile", folder.certificate),
        *("--ssl-ca-certfile", folder.authority, "--enable-supernode-auth"),
        # In this mode it runs no app itself, whoever submits one.
        *("--isolation", "process", "--superexec-auth-secret-file", folder.path / _SECRET),
        "--disable-runtime-dependency-installation",
    ]
    return running("The SuperLink", command, logs / "superlink.log", FLWR_LOG_LEVEL="WARNING")
