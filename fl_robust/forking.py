"""Letting a forked child use torch's threads, on which the kernels run too. Light to import.

GNU OpenMP keeps its threads from one operation to the next. A child inherits the list of them but
no thread, and would wait for them for ever. So they end before a fork, and each side starts its
own when it next needs them.
"""

import ctypes
import os
import sys
from typing import Any

_OMP_PAUSE_SOFT = 1


def openmp(function: str) -> Any:
    """Return a function of torch's OpenMP runtime, or None if it is not loaded or has none."""
    library = sys.modules.get("torch._C")
    return library and getattr(ctypes.CDLL(library.__file__), function, None)


def _end_threads() -> None:
    if pause := openmp("omp_pause_resource_all"):
        pause(_OMP_PAUSE_SOFT)


if sys.platform == "linux":
    os.register_at_fork(before=_end_threads)
