"""Starting Ray, or joining a cluster, and leaving nothing behind."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from typing import Any

import psutil

from fl_robust.errors import InputError
from simulations.engines.private import keep_ray_private
from simulations.engines.signals import signals_held


@contextlib.contextmanager
def ray_session(address: str | None = None, *, cpus: int | None = None) -> Iterator[None]:
    """Join the cluster at `address`, or start a private one. A running Ray is used as it is.

    Ray can crash the process if its start is interrupted, and it replaces the SIGTERM handler.
    """
    import ray

    if ray.is_initialized():
        yield
        return
    if address is None:
        keep_ray_private()
    else:
        _check_listening(address)
    with no_processes_left(), tempfile.TemporaryDirectory() as empty:
        try:
            # Ray puts the working folder first on its workers' import path, where a user's own
            # clients.py would hide our package.
            with contextlib.chdir(empty), signals_held():
                _start(address, cpus)
            yield
        finally:
            with signals_held():
                ray.shutdown()


def _start(address: str | None, cpus: int | None) -> None:
    import ray

    options: dict[str, Any] = {} if address else {"include_dashboard": False, "num_cpus": cpus}
    try:
        ray.init(address or "local", logging_level=logging.ERROR, log_to_driver=False, **options)
    except ConnectionError as error:
        raise InputError(f"No Ray cluster answers at ray_address = {address!r}: {error}") from None


def _check_listening(address: str) -> None:
    """Ray retries a dead address for many minutes."""
    import socket

    host, _, port = address.removeprefix("ray://").rpartition(":")
    if address == "auto":
        return
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Ray cluster answers at ray_address = {address!r} ({error}). "
            "Give its head as HOST:PORT, or leave the key out to use this machine."
        ) from None


@contextlib.contextmanager
def no_processes_left(titled: str = "") -> Iterator[None]:
    """End the processes that the block started, and those that they started in turn.

    With `titled`, end only those whose command line begins so.
    """
    before = _descendants(titled)
    try:
        yield
    finally:
        end_processes(_descendants(titled) - before)


def _descendants(titled: str) -> set[psutil.Process]:
    found = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if not titled or " ".join(process.cmdline()).startswith(titled):
                found.add(process)
    return found


def end_processes(processes: set[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=2)
