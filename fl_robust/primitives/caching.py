"""Keeping compiled kernels on disk, for as long as the code that went into them stays the same.

numba checks a kernel against its own file, and not against the files whose functions it inlines.
But it files a kernel under its qualified name, so that name gets a digest of this whole package.
A kernel may therefore use what is in its own file and in this package, and nothing else of ours.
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
