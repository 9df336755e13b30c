"""Reported metrics, screened and averaged so that f nodes cannot choose the result."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from flwr.app import MetricRecord, RecordDict

from strategies.callbacks import Callback, all_finite, call_guarded
from strategies.incidents import Report, printable

_Column = dict[int, list[float]]
"""One metric by node. A single number is a list of one."""

_IMPLAUSIBLE = 1e6
"""A value is ignored when it exceeds this many times both 1 and all but f nodes' sizes."""

_AGREEMENT = 0.1
"""Among 2f values or fewer, f + 1 must lie within this share of their size from each other."""


def aggregate_metrics(
    contents: Mapping[int, RecordDict],
    *,
    f: int,
    size_key: str,
    callback: Callback | None,
    report: Report,
) -> MetricRecord | None:
    """Return each metric's trimmed mean, or what `callback` makes of the screened replies."""
    screened = _Screened(contents, f, size_key)
    if callback is None:
        result = screened.averaged()
    else:
        result = call_guarded(callback, screened.replies(), screened.oddities(), size_key, f)
    for node, reason in sorted(screened.faults.items()):
        report(node, "metrics", reason)
    return result


class _Screened:
    """The metrics that over f nodes report, with NaN in place of each value that is unusable."""

    def __init__(self, contents: Mapping[int, RecordDict], f: int, size_key: str) -> None:
        self._contents, self._f, self._size_key = contents, f, size_key
        self.faults: dict[int, str] = {}
        self._altered: dict[int, frozenset[str]] = defaultdict(frozenset)
        self._columns: dict[str, _Column] = {}
        self._lengths: dict[str, int | None] = {}  # the commonest, or None for a single number
        found: dict[tuple[str, bool], _Column] = defaultdict(dict)
        for node, content in contents.items():
            for record in (r for r in content.values() if isinstance(r, MetricRecord)):
                for key, value in record.items():
                    values: list[float] = [*value] if isinstance(value, list) else [value]
                    found[key, isinstance(value, list)][node] = values
        # The commoner form of a metric comes first, and takes its name.
        for (key, listed), column in sorted(found.items(), key=lambda item: -len(item[1])):
            if len(column) <= f or key in self._columns:
                self._blame(column, key, "is not as the others report")
                continue
            length = Counter(map(len, column.values())).most_common(1)[0][0]
            self._columns[key], self._lengths[key] = column, length if listed else None
            self._blank_implausible(key)
            if 2 * len(column) > len(contents):
                absent = {node: [math.nan] * length for node in contents if node not in column}
                self._blame(absent, key, "is missing")
                column.update(absent)

    def averaged(self) -> MetricRecord | None:
        result = MetricRecord()
        for key, column in self._columns.items():
            if key == self._size_key:
                continue
            unlike = self._of_own_length(key)
            self._blame(unlike, key, "is not as the others report")
            usable = {n: v for n, v in column.items() if n not in unlike and all_finite(v)}
            centre = [_centre(values, self._f) for values in zip(*usable.values(), strict=True)]
            if len(usable) > self._f and all_finite(centre):
                result[key] = centre[0] if self._lengths[key] is None else centre
            else:
                self._blame(usable, key, f"is left out, as fewer than {self._f + 1} nodes agree")
        return result or None

    def replies(self) -> dict[int, RecordDict]:
        """Return the replies with their metrics as one record, under the name that most use."""
        names = Counter(name for c in self._contents.values() for name in c.metric_records)
        usual = [name for name, count in names.most_common(1) if count > self._f]
        replies = {}
        for node, content in self._contents.items():
            own, merged = content.metric_records, MetricRecord()
            for key, column in self._columns.items():
                if node in column:
                    merged[key] = column[node][0] if self._lengths[key] is None else column[node]
            others = {name: record for name, record in content.items() if name not in own}
            replies[node] = RecordDict({**others, [*usual, *own, "metrics"][0]: merged})
        return replies

    def oddities(self) -> dict[int, frozenset[str]]:
        """Return, by node, the metrics that were altered or are lists of an unusual length."""
        odd = defaultdict(frozenset[str], self._altered)
        for key in self._columns:
            for node in self._of_own_length(key):
                odd[node] |= {key}
        return odd

    def _of_own_length(self, key: str) -> _Column:
        length = self._lengths[key]
        return {n: v for n, v in self._columns[key].items() if length not in (None, len(v))}

    def _blank_implausible(self, key: str) -> None:
        column = self._columns[key]
        sizes = sorted(
            max((abs(value) for value in values if abs(value) < 1e300), default=0.0)
            for values in column.values()
        )
        high = min(_IMPLAUSIBLE * max(1.0, sizes[-1 - self._f]), 1e300)
        low = 0 if key == self._size_key else -high
        odd = {n: v for n, v in column.items() if not all(low < value <= high for value in v)}
        self._blame(odd, key, "is out of range")
        for node, values in odd.items():
            column[node] = [value if low < value <= high else math.nan for value in values]

    def _blame(self, nodes: _Column, key: str, fault: str) -> None:
        for node in nodes:
            self._altered[node] |= {key}
            self.faults.setdefault(node, f"metric {printable(key, 40)!r} {fault}")


def _centre(values: Sequence[float], f: int) -> float:
    """Return a value among or near the honest ones, or NaN if the reports allow none.

    >>> _centre([1, 2, 4, 90], f=1), _centre([0.5, 0.52], f=1), _centre([0.5, 0.9], f=1)
    (3.0, 0.51, nan)
    """
    ordered = sorted(values)
    if len(ordered) > 2 * f:
        kept = ordered[f : len(ordered) - f]
    else:  # any f + 1 values include an honest one
        groups = (ordered[i : i + f + 1] for i in range(len(ordered) - f))
        close = (g for g in groups if g[-1] - g[0] <= _AGREEMENT * min(abs(g[0]), abs(g[-1])))
        kept = min(close, key=lambda group: group[-1] - group[0], default=[math.nan])
    return math.fsum(kept) / len(kept)
