"""Keeping compiled kernels on disk, for as long as the code that went into them stays the same.

numba recompiles a kernel when its own file changes, but not when a function that it inlines from
another file does. Its cache key includes the kernel's qualified name, so we append a digest of
this package to that name. A kernel must therefore use only its own file and this package.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

_SOURCES = sorted(Path(__file__).parent.glob("[!.]*.py"))
_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()[:16]


def cached(compiler: Any, function: Callable[..., Any], **options: Any) -> Any:
    """Apply a numba decorator, keeping the machine code on disk where that is possible."""
    function.__qualname__ += f"_{_DIGEST}"
    try:
        return compiler(cache=True, **options)(function)
    except RuntimeError:  # neither the package's folder nor the user's cache is writable
        return compiler(**options)(function)
