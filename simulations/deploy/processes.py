"""Child programs that log to a file, and end with this process however it ends."""

import contextlib
import ctypes
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from fl_robust.errors import InputError

LOOPBACK = "127.0.0.1"

PYTHON = (sys.executable, "-P")
"""With -P, a clients.py in the working folder does not shadow our package."""

_START_SECONDS = 300
_PR_SET_PDEATHSIG = 1


def find_program(name: str, advice: str) -> str:
    folders = [sysconfig.get_path("scripts"), *os.get_exec_path(), "/usr/sbin"]
    if path := shutil.which(name, path=os.pathsep.join(folders)):
        return path
    raise InputError(f"Deployment needs the program {name}, which is not on PATH. {advice}")


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]


def listening(host: str, port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((host, port), timeout=1):
        return True
    return False


@dataclass
class Program:
    """A child process, with its name for messages and its log file."""

    name: str
    process: subprocess.Popen[bytes]
    log: Path

    def check(self) -> None:
        """Raise if it has ended."""
        if self.process.poll() is not None:
            words = self.log.read_text(errors="replace").strip().splitlines()[-3:]
            raise ChildProcessError(
                "\n".join([f"{self.name} ended with status {self.process.returncode}.", *words])
            )

    def wait_until(self, ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not ready():
            self.check()
            if time.monotonic() > deadline:
                raise TimeoutError(f"{self.name} did not start. See {self.log}.")
            time.sleep(0.05)
        self.check()


@contextlib.contextmanager
def running(name: str, command: Sequence[Any], log: Path, **env: str) -> Iterator[Program]:
    """Run a program for the length of the block."""
    with log.open("ab") as file, child(command, file, **env) as process:
        yield Program(name, process, log)


@contextlib.contextmanager
def child(
    command: Sequence[Any], output: IO[bytes] | int, **env: str
) -> Iterator[subprocess.Popen[bytes]]:
    """Run a command in its own session, so that Ctrl-C reaches only this process, its parent."""
    process = subprocess.Popen(
        [str(word) for word in command],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        env=os.environ | env,
        start_new_session=True,
        preexec_fn=_end_with_parent(),
    )
    try:
        yield process
    finally:
        try:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(3)
        finally:
            process.kill()
            process.wait()


def _end_with_parent() -> Callable[[], Any] | None:
    if sys.platform != "linux":
        return None
    return partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL)
