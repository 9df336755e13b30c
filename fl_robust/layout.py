"""How a model's named tensors map to flat vectors, and back."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from fl_robust.errors import InputError, unknown

Parts = tuple[Tensor, ...]
"""A model as flat vectors: all its parameters first, then its buffers, one vector a dtype."""

_VARIANCES = ("running_var", "moving_variance")
_STATISTICS = ("running_mean", "moving_mean", "num_batches_tracked", *_VARIANCES)


@dataclass(frozen=True)
class Slot:
    """Where one named tensor lies among the parts."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    part: int
    start: int

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_statistic(self) -> bool:
        """Whether it has one of BatchNorm's names."""
        return self.name.endswith(_STATISTICS)

    def view(self, parts: Parts) -> Tensor:
        return parts[self.part][self.start : self.start + self.size].view(self.shape)


class Layout:
    """The names, shapes and dtypes of a model. Only part 0 takes part in distances.

    `buffers` names the entries that are no parameters. By default they are those with
    BatchNorm's names. An entry that is not floating-point is always a buffer.

    >>> layout = Layout.of_module(nn.BatchNorm1d(3))
    >>> layout.sizes, layout.buffers
    ((6, 6, 1), ('running_mean', 'running_var', 'num_batches_tracked'))
    """

    def __init__(
        self,
        entries: Iterable[tuple[str, Sequence[int], torch.dtype]],
        buffers: Collection[str] | None = None,
    ) -> None:
        entries = list(entries)
        names = [name for name, _, _ in entries]
        if buffers is None:
            buffers = [name for name in names if name.endswith(_STATISTICS)]
        for name in sorted(set(buffers).difference(names)):
            raise unknown("buffer", name, names)
        learned = {n: t for n, _, t in entries if t.is_floating_point and n not in buffers}
        dtypes = [torch.float64 if torch.float64 in learned.values() else torch.float32]
        sizes = [0]
        slots = []
        for name, shape, dtype in entries:
            if name not in learned and dtype not in dtypes[1:]:
                dtypes.append(dtype)
                sizes.append(0)
            part = 0 if name in learned else dtypes.index(dtype, 1)
            slots.append(Slot(name, tuple(shape), dtype, part, sizes[part]))
            sizes[part] += slots[-1].size
        if not sizes[0]:
            raise InputError("The model has no floating-point parameter to train.")
        self.slots = tuple(slots)
        self.dtypes = tuple(dtypes)
        self.sizes = tuple(sizes)
        self.parameters = tuple(slot for slot in slots if not slot.part)
        self._narrower = [slot for slot in self.parameters if slot.dtype != dtypes[0]]
        self.buffers = tuple(slot.name for slot in slots if slot.part)
        self.variances = tuple(slot for slot in slots if slot.name.endswith(_VARIANCES))

    @classmethod
    def of_module(cls, module: nn.Module, constants: Collection[str] = ()) -> "Layout":
        """Lay out a module without its `constants`. Tied tensors count once.

        Other frozen tensors are buffers, and half precision is widened.
        """
        unique: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in module.state_dict(keep_vars=True).items():
            if name not in constants:
                unique.setdefault(id(tensor), (name, tensor))
        return cls(
            ((name, t.shape, _widened(t.dtype)) for name, t in unique.values()),
            [name for name, t in unique.values() if not t.requires_grad],
        )

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Layout) and self.slots == other.slots)

    def __hash__(self) -> int:
        return hash(self.sizes)

    def empty(self, device: torch.device | str = "cpu") -> Parts:
        """Allocate parts."""
        return tuple(
            torch.empty(size, dtype=dtype, device=device)
            for size, dtype in zip(self.sizes, self.dtypes, strict=True)
        )

    def pack(self, named: Mapping[str, Tensor], device: torch.device | str = "cpu") -> Parts:
        """Copy named tensors, such as a state dict, into new parts."""
        parts = self.empty(device)
        for slot in self.slots:
            slot.view(parts).copy_(named[slot.name].detach())
        return parts

    def unpack(self, parts: Parts) -> dict[str, Tensor]:
        """Name the parts' contents, each in its own dtype. They are views where that allows."""
        return {slot.name: slot.view(parts).to(slot.dtype) for slot in self.slots}

    def can_hold(self, parameters: Tensor) -> bool:
        """Tell whether all of `parameters` is finite, each tensor in its own dtype."""
        narrowed = (slot.view((parameters,)).to(slot.dtype) for slot in self._narrower)
        return all_finite(parameters) and all(map(all_finite, narrowed))


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def stack_rows(rows: Sequence[Tensor]) -> Tensor:
    """Stack vectors, with no copy where they already are successive rows of one matrix."""
    first = rows[0]
    start, step = first.data_ptr(), first.nbytes
    room = first.untyped_storage().nbytes() - first.storage_offset() * first.element_size()
    if (
        room >= len(rows) * step
        and list(map(Tensor.data_ptr, rows)) == [start + i * step for i in range(len(rows))]
        and all(map(Tensor.is_contiguous, rows))
    ):
        return first.as_strided((len(rows), first.numel()), (first.numel(), 1))
    return torch.stack(list(rows))


def all_finite(values: Tensor) -> bool:
    """Tell whether all numbers are finite, in one pass unless their sum overflows."""
    return math.isfinite(values.sum().item()) or bool(values.isfinite().all())
