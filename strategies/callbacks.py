"""Calling a user's metrics callback so that a few odd replies neither crash it nor blank it."""

import contextlib
import math
from collections.abc import Callable

from flwr.app import MetricRecord, RecordDict

Callback = Callable[[list[RecordDict], str], MetricRecord]


def call_guarded(
    callback: Callback, replies: list[RecordDict], regular: list[RecordDict], size_key: str, f: int
) -> MetricRecord | None:
    """Return the callback's result on all `replies`, as far as it has one.

    Where it raises or gives NaN, its result on the `regular` replies stands in.
    """
    result = None
    if len(replies) > max(f, len(regular)):
        with contextlib.suppress(Exception):
            result = callback(replies, size_key)
    if result is None:
        return _without_culprits(callback, regular, size_key, f)
    if spoilt := [key for key, value in result.items() if not _finite(value)]:
        again = _without_culprits(callback, regular, size_key, f) or MetricRecord()
        for key in spoilt:
            del result[key]
            if key in again:
                result[key] = again[key]
    return result


def _without_culprits(
    callback: Callback, replies: list[RecordDict], size_key: str, f: int
) -> MetricRecord | None:
    """Leave out up to f replies on which the callback raises. With more, the fault is its own."""
    if len(replies) <= f:
        return None
    try:
        return callback(replies, size_key)
    except Exception:
        harmless = []
        for reply in replies:
            with contextlib.suppress(Exception):
                callback([reply], size_key)
                harmless.append(reply)
        if not 0 < len(replies) - len(harmless) <= f:
            raise
    return callback(harmless, size_key) if len(harmless) > f else None


def _finite(value: float | list[int] | list[float]) -> bool:
    return all(map(math.isfinite, value if isinstance(value, list) else [value]))
