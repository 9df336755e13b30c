"""The server's model during a round, in the form in which the nodes return it."""

from collections import Counter
from collections.abc import Collection, Iterable

import torch
from flwr.app import ArrayRecord

from fl_robust import wire
from fl_robust.layout import Parts


class GlobalModel:
    """A record, and the `layout` and `parts` of those of its arrays that the nodes train.

    Args:
        buffers: The arrays that the user calls buffers, if not those with BatchNorm's names.
        found: Arrays that proved to be buffers in earlier rounds.
    """

    def __init__(
        self,
        arrays: ArrayRecord,
        buffers: Collection[str] | None,
        found: Collection[str],
        device: str | torch.device | None,
    ) -> None:
        self.arrays, self._declared, self._device = arrays, buffers, device
        self._others: ArrayRecord | None = None
        self.buffers = set(found)
        self._read(arrays, buffers)

    def follow(self, replies: Iterable[ArrayRecord], quorum: int, *, resizable: bool) -> None:
        """Take the names, shapes and kinds of number that `quorum` or more replies share.

        So many include an honest node's. Unless `resizable`, only buffers may be new in shape.
        """
        forms = Counter(filter(None, map(wire.form_of, replies)))
        form, count = forms.most_common(1)[0] if forms else ((), 0)
        if count < quorum or (adapted := wire.adapted(self.arrays, form)) is self.arrays:
            return
        shapes = {name: array.shape for name, array in self.arrays.items()}
        unlike = {name for name, shape, _ in form if shapes.get(name) != shape}
        if resizable or unlike <= self.buffers:
            self.buffers |= unlike & shapes.keys()  # no optimizer resizes a parameter
            self._others = self.arrays if adapted.keys() <= shapes.keys() else None
            self._read(adapted, self._declared and [n for n in self._declared if n in adapted])

    def record(self, parts: Parts) -> ArrayRecord:
        """Return the model with new `parts`. Arrays that no node returned stay as they were."""
        written = wire.write(self.layout, parts, like=self.arrays)
        return written if self._others is None else ArrayRecord({**self._others, **written})

    def _read(self, arrays: ArrayRecord, buffers: Collection[str] | None) -> None:
        self.layout, self.parts = wire.read_model(arrays, buffers, self.buffers)
        self.buffers.update(self.layout.buffers)
        if self._device is not None:
            self.parts = tuple(part.to(self._device) for part in self.parts)
