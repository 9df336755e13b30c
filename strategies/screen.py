"""From untrusted replies to a matrix of finite updates."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, Error, Message, RecordDict
from torch import Tensor

from fl_robust import primitives, wire
from fl_robust.layout import Layout, Parts, Slot, all_finite, stack_rows
from strategies.incidents import Kind, Report, printable
from strategies.protocol import Replies, Requests

MAX_EXTRA_BYTES = 16 * 2**20
"""The most that a reply may carry beside the model."""

Contents = dict[int, RecordDict | Parts]


def received(requests: Requests, replies: Iterable[Message], report: Report) -> Contents:
    """Return what each node answered, sorted by node, and report those that failed to."""
    impersonated = set()

    def note(node: int, kind: Kind, reason: str) -> None:
        impersonated.add(node)
        report(node, kind, reason)

    answers, contents = Replies.of(requests, replies, note).answers, Contents()
    for node in sorted(requests.nodes):
        answer = answers.get(node)
        if isinstance(answer, tuple):
            contents[node] = answer
        elif answer is None:
            if node not in impersonated:
                report(node, "missing", "no reply in time")
        elif isinstance(answer, Error):
            report(node, "error", printable(answer.reason))
        elif _extra_bytes(answer) > MAX_EXTRA_BYTES:
            report(node, "malformed", f"over {MAX_EXTRA_BYTES >> 20} MiB beside the model")
        else:
            contents[node] = answer
    return contents


def records_in(contents: Contents) -> dict[int, RecordDict]:
    """Return the answers that came as messages. Only they can hold metrics."""
    return {node: found for node, found in contents.items() if not isinstance(found, tuple)}


def arrays_in(
    contents: Contents, report: Report, constants: Collection[str] = ()
) -> dict[int, ArrayRecord | Parts]:
    """Return each answer's arrays, without the `constants`."""
    arrays: dict[int, ArrayRecord | Parts] = {}
    for node, content in contents.items():
        try:
            arrays[node] = (
                content
                if isinstance(content, tuple)
                else wire.without(wire.only_arrays(content)[1], constants)
            )
        except wire.Malformed as error:
            report(node, "malformed", str(error))
    return arrays


def _extra_bytes(content: RecordDict) -> int:
    # Flower's count_bytes raises on an empty string or list, which any node can send.
    total = 0
    for name, record in content.items():
        total += len(name)
        if not isinstance(record, ArrayRecord):
            for key, value in record.items():
                items = value if isinstance(value, list) else [value]
                total += len(key) + sum(len(v) if isinstance(v, str | bytes) else 8 for v in items)
    return total


@dataclass
class Updates:
    """Accepted replies: a matrix for each part of the layout, with a row for each node."""

    nodes: list[int]
    matrices: list[Tensor]

    def median_buffers(self, model: Parts, pads: int = 0) -> Parts:
        """Return the coordinate medians of the buffers, with `pads` copies of the model's."""
        if len(model) == 1:
            return ()
        return tuple(
            _median(torch.cat([matrix, own.expand(pads, -1)]) if pads else matrix)
            for matrix, own in zip(self.matrices[1:], model[1:], strict=True)
        )


def _median(matrix: Tensor) -> Tensor:
    """Where a midpoint would be no whole or no finite number, take the lower middle value."""
    median = None
    if matrix.is_floating_point() and matrix.numel():
        median = primitives.column_median(matrix)
        if all_finite(median):
            return median
    ordered = np.sort(matrix.cpu().numpy(), axis=0)
    lower = torch.from_numpy(ordered[(len(matrix) - 1) // 2].copy()).to(matrix.device)
    return lower if median is None else median.where(median.isfinite(), lower)


class Screen:
    """Checks replies against the server's own model, and gathers them in reused matrices."""

    def __init__(self) -> None:
        self._layout: Layout | None = None
        self._scratch: list[Tensor] = []

    def __call__(
        self,
        arrays: Mapping[int, Any],
        layout: Layout,
        model: Parts,
        report: Report,
        *,
        relative: bool,
    ) -> Updates:
        """Return the finite updates: what `arrays_in` found, less `model` if `relative`."""
        if not relative and set(map(type, arrays.values())) == {tuple}:  # nothing to decode
            matrices = [stack_rows(part) for part in zip(*arrays.values(), strict=True)]
            return _finite(Updates(list(arrays), matrices), layout, model, report)
        if self._layout != layout or len(self._scratch[0]) < len(arrays):
            self._layout = layout
            self._scratch = [part.new_empty(len(arrays), len(part)) for part in model]
        nodes: list[int] = []
        for node, found in arrays.items():
            record = wire.TensorRecord(layout, found) if isinstance(found, tuple) else found
            row = tuple(matrix[len(nodes)] for matrix in self._scratch)
            try:
                wire.read(record, layout, out=row, minus=model[0] if relative else None)
            except wire.Malformed as error:
                report(node, "malformed", str(error))
                continue
            if wire.retyped(record, layout):
                report(node, "converted", "floats of another width than the model's")
            nodes.append(node)
        matrices = [matrix[: len(nodes)] for matrix in self._scratch]
        return _finite(Updates(nodes, matrices), layout, model, report)


def _finite(updates: Updates, layout: Layout, model: Parts, report: Report) -> Updates:
    if all(map(all_finite, updates.matrices)):
        return updates
    kept = []
    for i, node in enumerate(updates.nodes):
        row = tuple(matrix[i] for matrix in updates.matrices)
        if all(map(all_finite, row)) or (slot := _nonfinite_slot(row, layout, model)) is None:
            kept.append(i)
        else:
            report(node, "nonfinite", f"NaN or infinite values in {slot.name!r}")
    if len(kept) == len(updates.nodes):
        return updates
    return Updates([updates.nodes[i] for i in kept], [m[kept] for m in updates.matrices])


def _nonfinite_slot(row: Parts, layout: Layout, model: Parts) -> Slot | None:
    """Find an array that should be finite and is not. A mask or a bound may be infinite."""
    for slot in layout.slots:
        values = slot.view(row)
        wrong = values.isnan() if slot.part and not slot.is_statistic else ~values.isfinite()
        if wrong.any() and (not slot.part or slot.view(model).isfinite().all()):
            return slot
    return None
