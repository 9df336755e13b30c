"""Digests of rules and attacks that were registered in this process, as in a notebook."""

import argparse
import contextlib
import hashlib
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from simulations.plugins.imports import OURS, is_installed

_PLAIN = (bool, int, float, complex, str, bytes, np.generic)
_RECORDS = (SimpleNamespace, argparse.Namespace, torch.nn.Module)

_before_runs: dict[str, str] = {}
"""A definition's digest before a run, by its digest after it."""


def digest_of(definition: Any) -> str:
    """Hash a class's compiled code, and the values and the user's functions that it refers to."""
    digest = _Digest(definition).hexdigest()
    return _before_runs.get(digest, digest)


@contextlib.contextmanager
def running(definitions: Mapping[str, Any]) -> Iterator[None]:
    """Ignore what the definitions do to their own globals in this block, such as logging."""
    before = {name: digest_of(definition) for name, definition in definitions.items()}
    try:
        yield
    finally:
        for name, definition in definitions.items():
            _before_runs[_Digest(definition).hexdigest()] = before[name]


class _Digest:
    def __init__(self, definition: Any) -> None:
        self._hash, self._seen = hashlib.sha256(), dict[int, Any]()
        self._package = definition.__module__.partition(".")[0]
        self._add(definition)

    def hexdigest(self) -> str:
        return self._hash.hexdigest()

    def _add(self, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self._add((str(value.dtype), tuple(value.shape)))
            self._hash.update(value.detach().cpu().flatten().view(torch.uint8).numpy().tobytes())
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._add((str(value.dtype), value.shape, value.tobytes()))
        elif isinstance(value, _PLAIN):
            self._hash.update(value if isinstance(value, bytes) else f"{value!r},".encode())
        elif isinstance(value, tuple) or id(value) not in self._seen:
            self._seen[id(value)] = value
            self._hash.update(f"{type(value).__name__}(".encode())
            for part in self._parts(value):
                self._add(part)
            self._hash.update(b")")

    def _parts(self, value: Any) -> list[Any]:
        match value:
            case tuple() | list():
                return [*value]
            case set() | frozenset():
                return sorted(repr(item) for item in value if isinstance(item, _PLAIN))
            case dict():
                return [*value.items()]
            case CodeType():
                return [value.co_code, value.co_names, value.co_consts]
            case partial():
                return [value.func, value.args, value.keywords]
            case MethodType():
                return [value.__func__, value.__self__]
            case property():
                return [value.fget]
            case FunctionType() if self._is_users(value.__globals__.get("__name__")):
                return self._function_parts(value)
            case type() if self._is_users(value.__module__):
                own = vars(value).items()
                hidden = ("_abc_", "__")
                kept = [v for k, v in own if not k.startswith(hidden) or type(v) is FunctionType]
                return [value.__bases__, *kept]
        if "__wrapped__" in dir(value):  # a decorated function, or a static method
            return [value.__wrapped__]
        if isinstance(value, _RECORDS) or self._is_users(type(value).__module__):
            return [type(value), getattr(value, "__dict__", None)]
        return [value.__name__] if callable(value) and hasattr(value, "__name__") else []

    def _function_parts(self, function: FunctionType) -> list[Any]:
        codes = [function.__code__]
        for code in codes:
            codes += (inner for inner in code.co_consts if isinstance(inner, CodeType))
        names = list(dict.fromkeys(name for code in codes for name in code.co_names))
        used = [function.__globals__[name] for name in names if name in function.__globals__]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                used.append(cell.cell_contents)
        for value in used:
            if isinstance(value, ModuleType) and self._is_users(value.__name__):
                found = (vars(value)[name] for name in names if name in vars(value))
                used += [new for new in found if all(new is not old for old in used)]
        return [function.__code__, function.__defaults__, function.__kwdefaults__, *used]

    def _is_users(self, module: str | None) -> bool:
        package = str(module).partition(".")[0]
        if package in OURS or package == self._package:
            return package not in OURS
        file = getattr(sys.modules.get(str(module)), "__file__", None)
        return package == "__main__" or (file is not None and not is_installed(file))
