"""Leaving no process behind."""

import contextlib
from collections.abc import Iterator

import psutil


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
