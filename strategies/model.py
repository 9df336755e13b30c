"""The server's model during a round, in the form in which the nodes return it."""

from collections import Counter
from collections.abc import Collection, Iterable

import torch
from flwr.app import ArrayRecord

from fl_robust import wire
from fl_robust.errors import unknown
from fl_robust.layout import Parts


class GlobalModel:
    """A record, and the `layout` and `parts` of those of its arrays that the nodes train.

    Args:
        buffers: The arrays that the user calls buffers, if not those with BatchNorm's names.
        found: Arrays that proved to be buffers in earlier rounds.
        constants: Arrays that stay as they are.
    """

    def __init__(
        self,
        arrays: ArrayRecord,
        buffers: Collection[str] | None,
        found: Collection[str],
        constants: Collection[str],
        device: str | torch.device | None,
    ) -> None:
        for name in constants:
            if name not in arrays:
                raise unknown("constant", name, arrays)
        self.arrays, self._declared, self._device = arrays, buffers, device
        self._variables = wire.without(arrays, constants)
        self._kept = set(constants)
        self.buffers = set(found)
        self._read(self._variables, buffers)

    def follow(
        self, replies: Iterable[ArrayRecord | Parts], quorum: int, *, resizable: bool
    ) -> None:
        """Take the names, shapes and kinds of number that `quorum` or more replies share.

        So many include an honest node's. Unless `resizable`, only buffers may be new in shape.
        """
        forms = [wire.form_of(reply) for reply in replies if not isinstance(reply, tuple)]
        form, count = Counter(filter(None, forms)).most_common(1)[0] if any(forms) else ((), 0)
        if count < quorum or (adapted := wire.adapted(self._variables, form)) is self._variables:
            return
        shapes = {name: array.shape for name, array in self._variables.items()}
        unlike = {name for name, shape, _ in form if shapes.get(name) != shape}
        if resizable or unlike <= self.buffers:
            self.buffers |= unlike & shapes.keys()  # no optimizer resizes a parameter
            if adapted.keys() <= shapes.keys():  # arrays that no node returned stay as they were
                self._kept = set(self.arrays)
            self._read(adapted, self._declared and [n for n in self._declared if n in adapted])

    def record(self, parts: Parts) -> ArrayRecord:
        """Return the model with new `parts`. Arrays that are kept also keep their places."""
        written = wire.write(self.layout, parts, like=self.arrays)
        if not self._kept:
            return written
        old = {k: v for k, v in self.arrays.items() if k in self._kept or k in written}
        return ArrayRecord({**old, **written})

    def _read(self, arrays: ArrayRecord, buffers: Collection[str] | None) -> None:
        self.layout, self.parts = wire.read_model(arrays, buffers, self.buffers)
        self.buffers.update(self.layout.buffers)
        if self._device is not None:
            self.parts = tuple(part.to(self._device) for part in self.parts)
