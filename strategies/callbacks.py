"""Calling a user's metrics callback so that a few odd replies neither crash it nor blank it."""

import contextlib
import math
from collections.abc import Callable, Hashable, Mapping
from functools import cache
from itertools import chain
from typing import Any

from flwr.app import MetricRecord, RecordDict

Callback = Callable[[list[RecordDict], str], MetricRecord]


def call_guarded(
    callback: Callback,
    replies: Mapping[int, RecordDict],
    oddities: Mapping[int, Hashable],
    size_key: str,
    f: int,
) -> MetricRecord | None:
    """Return the callback's result on all `replies`, as far as it has one.

    Where it raises or gives NaN, each of its values comes from the regular replies and those kinds
    of odd reply that do not spoil that value. `oddities` has each odd node's kind.
    """

    @cache
    def attempt(*kinds: Hashable) -> MetricRecord | None:
        chosen = [r for n, r in replies.items() if n not in oddities or oddities[n] in kinds]
        if not kinds:
            return _without_culprits(callback, chosen, size_key, f)
        with contextlib.suppress(Exception):
            return callback(chosen, size_key) if len(chosen) > f else None
        return None

    def usable(*kinds: Hashable) -> dict[str, Any]:
        return {key: value for key, value in (attempt(*kinds) or {}).items() if all_finite(value)}

    kinds = list(dict.fromkeys(oddities.values()))
    whole, values = attempt(*kinds), usable(*kinds)
    if not kinds or (whole is not None and len(values) == len(whole)):
        return whole
    regular, alone = usable(), {kind: usable(kind) for kind in kinds}
    for key in dict.fromkeys(chain(regular, *alone.values())):
        if key not in values:
            found = regular | usable(*(kind for kind in kinds if key in alone[kind]))
            values |= {key: found[key]} if key in found else {}
    return MetricRecord(values) or None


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


def all_finite(value: float | list[int] | list[float]) -> bool:
    """Tell whether a metric, or each entry of it, is a finite number."""
    return all(map(math.isfinite, value if isinstance(value, list) else [value]))
