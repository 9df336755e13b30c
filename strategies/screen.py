"""From untrusted replies to a matrix of finite updates."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from flwr.app import ArrayRecord, Message, RecordDict
from torch import Tensor

from fl_robust import primitives, wire
from fl_robust.layout import Layout, Parts, Slot, finite_rows, stack_rows
from strategies.incidents import Report, printable

MAX_EXTRA_BYTES = 16 * 2**20
"""The most that a reply may carry beside the model."""

Answers = dict[int, Parts | str]
"""From nodes in this process, with no message: each one's parts, or the reason why it failed."""

_LATE = "no reply in time"


def attribute(
    requests: Mapping[int, Message], replies: Iterable[Message], report: Report
) -> dict[int, RecordDict]:
    """Return one reply's content for each node that was asked and answered, sorted by node."""
    claims = defaultdict(list)
    for reply in replies:
        claims[reply.metadata.src_node_id].append(reply)
    for node in claims.keys() - requests.keys():
        report(node, "sender", "a reply from a node that was not asked")
    contents = {}
    for node in sorted(requests):
        found = claims[node]
        if len(found) > 1:
            report(node, "sender", f"{len(found)} replies claim to come from this node")
            asked = requests[node].metadata.message_id
            found = [reply for reply in found if reply.metadata.reply_to_message_id == asked]
            if len(found) != 1:
                continue
        if not found:
            report(node, "missing", _LATE)
        elif found[0].has_error():
            report(node, "error", printable(found[0].error.reason))
        elif _extra_bytes(found[0].content) > MAX_EXTRA_BYTES:
            report(node, "malformed", f"over {MAX_EXTRA_BYTES >> 20} MiB beside the model")
        else:
            contents[node] = found[0].content
    return contents


def answered(asked: Iterable[int], answers: Answers, report: Report) -> dict[int, Parts]:
    """Return the parts of each node that was asked and answered, sorted by node."""
    found = {}
    for node in sorted(asked):
        answer = answers.get(node)
        if answer is None:
            report(node, "missing", _LATE)
        elif isinstance(answer, str):
            report(node, "error", printable(answer))
        else:
            found[node] = answer
    return found


def arrays_in(contents: Mapping[int, RecordDict], report: Report) -> dict[int, ArrayRecord]:
    """Return each reply's one record of arrays."""
    records = {}
    for node, content in contents.items():
        try:
            records[node] = wire.only_arrays(content)[1]
        except wire.Malformed as error:
            report(node, "malformed", str(error))
    return records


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
        return tuple(
            _median(torch.cat([matrix, own.expand(pads, -1)]) if pads else matrix)
            for matrix, own in zip(self.matrices[1:], model[1:], strict=True)
        )


def _median(matrix: Tensor) -> Tensor:
    """Where a midpoint would be no whole or no finite number, take the lower middle value."""
    median = None
    if matrix.is_floating_point() and matrix.numel():
        median = primitives.column_median(matrix)
        if finite_rows(median[None])[0]:
            return median
    ordered = np.sort(matrix.cpu().numpy(), axis=0)
    lower = torch.from_numpy(ordered[(len(matrix) - 1) // 2].copy()).to(matrix.device)
    return lower if median is None else median.where(median.isfinite(), lower)


class Screen:
    """Checks replies against the server's own model, and gathers them in reused matrices."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._scratch: list[Tensor] = []

    def __call__(
        self, records: Mapping[int, ArrayRecord], model: Parts, report: Report, *, relative: bool
    ) -> Updates:
        """Return the finite updates: the replies themselves, or less `model` if `relative`."""
        if all(map(self._is_native, records.values())):
            rows = {node: wire.read(record, self.layout) for node, record in records.items()}
            return self.of_parts(rows, model, report, relative=relative)
        return self._finite(self._decode(records, model, report, relative), model, report)

    def of_parts(
        self, rows: Mapping[int, Parts], model: Parts, report: Report, *, relative: bool
    ) -> Updates:
        """Return the finite updates among replies that are known to have the model's layout."""
        if rows and not relative:
            matrices = [stack_rows(part) for part in zip(*rows.values(), strict=True)]
            return self._finite(Updates(list(rows), matrices), model, report)
        records = {node: wire.TensorRecord(self.layout, parts) for node, parts in rows.items()}
        return self._finite(self._decode(records, model, report, relative), model, report)

    def _finite(self, updates: Updates, model: Parts, report: Report) -> Updates:
        finite = [all(row) for row in zip(*map(finite_rows, updates.matrices), strict=True)]
        if all(finite):
            return updates
        kept = []
        for i, node in enumerate(updates.nodes):
            slot = None if finite[i] else self._spoilt(tuple(m[i] for m in updates.matrices), model)
            if slot is None:
                kept.append(i)
            else:
                report(node, "nonfinite", f"NaN or infinite values in {slot.name!r}")
        if len(kept) == len(finite):
            return updates
        return Updates([updates.nodes[i] for i in kept], [m[kept] for m in updates.matrices])

    def _spoilt(self, row: Parts, model: Parts) -> Slot | None:
        """Find an array that should be finite and is not. A mask or a bound may be infinite."""
        for slot in self.layout.slots:
            values = slot.view(row)
            wrong = values.isnan() if slot.part and not slot.is_statistic else ~values.isfinite()
            if wrong.any() and (not slot.part or slot.view(model).isfinite().all()):
                return slot
        return None

    def _is_native(self, record: ArrayRecord) -> bool:
        return isinstance(record, wire.TensorRecord) and record.layout == self.layout

    def _decode(
        self, records: Mapping[int, ArrayRecord], model: Parts, report: Report, relative: bool
    ) -> Updates:
        if not self._scratch or len(self._scratch[0]) < len(records):
            self._scratch = [part.new_empty(len(records), len(part)) for part in model]
        nodes: list[int] = []
        for node, record in records.items():
            row = tuple(matrix[len(nodes)] for matrix in self._scratch)
            try:
                wire.read(record, self.layout, out=row, minus=model[0] if relative else None)
            except wire.Malformed as error:
                report(node, "malformed", str(error))
                continue
            if wire.retyped(record, self.layout):
                report(node, "converted", "floats of another width than the model's")
            nodes.append(node)
        return Updates(nodes, [matrix[: len(nodes)] for matrix in self._scratch])
