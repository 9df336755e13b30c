"""Specs such as `arc+nnm+trimmed_mean` or `alie(z=0.25)`, and the registries that they name."""

import ast
import inspect
import math
import re
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from fl_robust.errors import InputError, unknown

T = TypeVar("T")
Factory = TypeVar("Factory", bound=Callable[..., Any])

MOST_LEVELS = 50
MOST_DIGITS = 100

_LONG_NUMBER = re.compile(rf"[0-9]{{{MOST_DIGITS + 1}}}")
_WORDS = {"true": True, "false": False, "none": None}


@dataclass(frozen=True)
class Call:
    """One stage of a spec: `name(*args, **kwargs)`."""

    name: str
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        values = [*map(repr, self.args), *(f"{k}={v!r}" for k, v in self.kwargs.items())]
        return f"{self.name}({', '.join(values)})" if values else self.name


def parse_spec(text: str) -> list[Call]:
    """Parse stages joined by `+`. Nothing is evaluated.

    >>> [str(call) for call in parse_spec(" Bucketing(2, Strict=false) + median")]
    ['bucketing(2, strict=False)', 'median']
    """
    shown = repr(text)[:200]
    what = f"The spec {shown}"
    check_limits(text, what)
    try:
        tree = ast.parse(" ".join(text.split()), mode="eval").body
        check_limits(tree, what)
        return _stages(tree)
    except InputError:
        raise
    except (RecursionError, MemoryError):  # how Python's parser says that its stack is full
        raise too_deep(what) from None
    except (SyntaxError, ValueError, TypeError, AttributeError):
        raise InputError(
            f"Cannot read the spec {shown}. Write name or name(value, key=value), "
            "with each key once, and join stages with +."
        ) from None


def check_limits(value: Any, what: str, level: int = 0) -> None:
    """Refuse a parsed value that is too deep, or has too long a number, to print or compute with.

    >>> check_limits({"seed": [10**100]}, "The file")
    Traceback (most recent call last):
    fl_robust.errors.InputError: The file has a number of over 100 digits. Shorten it.
    """
    if level > MOST_LEVELS:
        raise too_deep(what)
    parts: list[Any] = []
    match value:
        case int() if abs(value) >= 10**MOST_DIGITS:
            raise too_long(what)
        case str() if _LONG_NUMBER.search(value):
            raise too_long(what)
        case ast.Constant():
            parts = [value.value]
        case ast.AST():
            parts = list(ast.iter_child_nodes(value))
        case Mapping():
            parts = list(value.values())
        case list() | tuple():
            parts = list(value)
    for part in parts:
        check_limits(part, what, level + 1)


def too_deep(what: str) -> InputError:
    return InputError(f"{what} is nested over {MOST_LEVELS} levels deep. Flatten it.")


def too_long(what: str) -> InputError:
    return InputError(f"{what} has a number of over {MOST_DIGITS} digits. Shorten it.")


def _stages(node: ast.expr) -> list[Call]:
    match node:
        case ast.BinOp(left=left, op=ast.Add(), right=right):
            return _stages(left) + _stages(right)
        case ast.Name(id=name):
            return [Call(name.lower())]
        case ast.Constant(value=None):
            return [Call("none")]
        case ast.Call(func=ast.Name(id=name), args=args, keywords=keywords):
            kwargs = {word.arg.lower(): _value(word.value) for word in keywords if word.arg}
            if len(kwargs) == len(keywords):
                return [Call(name.lower(), tuple(map(_value, args)), kwargs)]
    raise ValueError


def _value(node: ast.expr) -> Any:
    if isinstance(node, ast.Name):
        return _WORDS.get(node.id.lower(), node.id)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        return ast.unparse(node)  # a spec within a spec, which its reader parses in turn
    return ast.literal_eval(node)


class Registry(Mapping[str, Callable[..., T]], Generic[T]):
    """Names of one kind of thing, each with the class or function that builds it."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._factories: dict[str, Callable[..., T]] = {}

    def __getitem__(self, name: str) -> Callable[..., T]:
        return self._factories[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._factories)

    def __len__(self) -> int:
        return len(self._factories)

    def register(self, name: str) -> Callable[[Factory], Factory]:
        """Return a decorator that files a class or function under `name`.

        Running the same definition again, as a notebook does, replaces it. Another one may not.
        """
        if not name.isidentifier():
            raise InputError(f"A {self.kind}'s name must be one word, such as my_name: {name!r}.")

        def add(factory: Factory) -> Factory:
            known = self._factories.get(name.lower(), factory)
            if _origin(known) != _origin(factory):
                raise InputError(f"The {self.kind} name {name!r} is taken. Choose another.")
            self._factories[name.lower()] = factory
            return factory

        return add

    def build(self, spec: str | Call) -> T:
        """Build what a one-stage spec names, after checking its keys and its values' types."""
        calls = parse_spec(spec) if isinstance(spec, str) else [spec]
        if len(calls) != 1:
            raise InputError(f"Give one {self.kind}, not several joined by +: {spec!r}.")
        (call,) = calls
        if call.name not in self:
            raise unknown(self.kind, call.name, self)
        factory = self[call.name]
        signature = inspect.signature(factory, eval_str=True)
        # Positional values fill keyword-only parameters too, in their order.
        keys = list(signature.parameters)
        values = dict(zip(keys, call.args, strict=False))
        if len(call.args) > len(keys) or values.keys() & call.kwargs.keys():
            raise InputError(f"Too many values in {call}. Write {self.usage(call.name)}.")
        for key, value in (values | dict(call.kwargs)).items():
            if key not in keys:
                raise unknown(f"{call.name} option", key, keys)
            if not _fits(value, signature.parameters[key].annotation):
                wanted = inspect.formatannotation(signature.parameters[key].annotation)
                raise InputError(
                    f"{call.name}: {key} must be {wanted}, not {value!r}. "
                    f"Write {self.usage(call.name)}."
                )
            values[key] = value
        for key, parameter in signature.parameters.items():
            if key not in values and parameter.default is parameter.empty:
                raise InputError(f"{call.name} needs {key}. Write {self.usage(call.name)}.")
        return factory(**values)

    def usage(self, name: str) -> str:
        """Return `name` with its options and their defaults, as one would write it in a spec."""
        options = [
            f"{key}={'...' if option.default is option.empty else option.default}"
            for key, option in inspect.signature(self[name]).parameters.items()
        ]
        return f"{name}({', '.join(options)})" if options else name


def _origin(factory: Callable[..., Any]) -> tuple[Any, Any]:
    return getattr(factory, "__module__", None), getattr(factory, "__qualname__", None)


def _fits(value: Any, annotation: Any) -> bool:
    """Tell whether a spec's literal suits a plain annotation. Other annotations accept anything."""
    if typing.get_origin(annotation) is typing.Literal:
        return value in typing.get_args(annotation)
    if typing.get_origin(annotation) in (typing.Union, type(int | str)):
        return any(_fits(value, option) for option in typing.get_args(annotation))
    if annotation is float:
        return type(value) is int or (type(value) is float and math.isfinite(value))
    return type(value) is annotation if annotation in (int, bool, str, type(None)) else True
