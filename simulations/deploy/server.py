"""The server's side: the SuperLink on loopback, and the proxy in front of it."""

import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path

from simulations.deploy import proxy
from simulations.deploy.federation import PORT, SECRET, Endpoint, ServerFolder, new_secret
from simulations.deploy.processes import LOOPBACK, PYTHON, Program, free_port, listening, running
from simulations.deploy.runtime import register
from simulations.storage.files import write_text


@contextlib.contextmanager
def serving(
    folder: ServerFolder, listen: str | None = None, logs: Path | None = None
) -> Iterator[list[Program]]:
    """Run the server for the length of the block. No site can connect before all are registered."""
    proxy.find_haproxy()
    host, port = proxy.listen_address(folder.address, listen)
    keys, logs = folder.site_keys(), logs or folder.path
    with folder.only_one("server"), contextlib.ExitStack() as stack:
        proxy.check_free(host, port)
        (folder.path / PORT).unlink(missing_ok=True)
        secret = new_secret(folder.path / SECRET)
        stack.callback((folder.path / SECRET).unlink, missing_ok=True)
        endpoint = Endpoint(free_port(), secret, folder.authority.read_bytes())
        link = stack.enter_context(_superlink(folder, endpoint.port, logs))
        link.wait_until(lambda: listening(LOOPBACK, endpoint.port))
        register(endpoint, keys.values())
        haproxy = stack.enter_context(proxy.serving(folder, host, port, endpoint.port, logs))
        write_text(folder.path / PORT, json.dumps(endpoint.port))
        stack.callback((folder.path / PORT).unlink, missing_ok=True)
        stack.callback(link.process.kill)  # it has no state, and SIGTERM would wait for open polls
        yield [link, haproxy]


def watch(programs: list[Program]) -> None:
    """Block until one of `programs` ends, and then raise."""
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
        *("--isolation", "process", "--superexec-auth-secret-file", folder.path / SECRET),
        "--disable-runtime-dependency-installation",
    ]
    return running("The SuperLink", command, logs / "superlink.log", FLWR_LOG_LEVEL="WARNING")
