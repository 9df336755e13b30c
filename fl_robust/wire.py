"""What both sides of Flower need: record keys, and models to and from `ArrayRecord`s."""

import io
import math
import warnings
from collections.abc import Collection, Iterator, Mapping
from functools import cache, lru_cache
from typing import Any, TypeVar

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from torch import Tensor

from fl_robust.errors import InputError
from fl_robust.layout import Layout, Parts, Slot, all_finite

ARRAYS, CONFIG, METRICS = "arrays", "config", "metrics"
"""Keys of a message's records."""

ROUND, LR, WANTS_GRADIENT, BUFFERS = "server-round", "lr", "wants-gradient", "buffers"
"""Keys of a request's config."""

MOMENTUM = "fl-robust.momentum"
"""The key of a client's momentum in its `Context.state`."""

Form = tuple[tuple[str, tuple[int, ...], str], ...]
"""The name, shape and dtype of each of a record's arrays."""

R = TypeVar("R", ConfigRecord, RecordDict)

_MAX_HEADER = 1024
_FLOATS = ("float16", "float32", "float64")
_DTYPES = (*_FLOATS, "bool", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)))

# Arrays are read in place from immutable bytes, and never written.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)


class Malformed(ValueError):
    """A record that does not hold the model. The message says how, and is safe to print."""


class TensorRecord(ArrayRecord):
    """A read-only `ArrayRecord` that holds a model's parts, uncopied and on their device.

    It is for Grids that stay in this process or carry tensors themselves. Flower's own
    transport needs plain records.
    """

    layout: Layout
    parts: Parts

    def __init__(self, layout: Layout, parts: Parts) -> None:
        self.__dict__.update(layout=layout, parts=parts, _data=_ArraysOnDemand(layout, parts))

    def __setitem__(self, key: str, value: Array) -> None:
        raise TypeError("A TensorRecord is read-only: copy it with ArrayRecord(dict(record)).")

    def __reduce__(self) -> tuple[Any, ...]:
        # Ray carries numpy arrays through shared memory. A tensor would take all its storage along.
        return _from_numpy, (self.layout, [part.cpu().numpy() for part in self.parts])


def _from_numpy(layout: Layout, arrays: list[np.ndarray]) -> TensorRecord:
    return TensorRecord(layout, tuple(map(shared_tensor, arrays)))


def shared_tensor(array: np.ndarray) -> Tensor:
    """View an array that may be read-only as a tensor, which the caller must not write to."""
    return torch.from_numpy(array)


class _ArraysOnDemand(Mapping[str, Array]):
    def __init__(self, layout: Layout, parts: Parts) -> None:
        self._layout, self._parts = layout, parts

    def __getitem__(self, name: str) -> Array:
        for slot in self._layout.slots:
            if slot.name == name:
                return _encode(slot, self._parts)
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return (slot.name for slot in self._layout.slots)

    def __len__(self) -> int:
        return len(self._layout.slots)


def _encode(slot: Slot, parts: Parts) -> Array:
    return Array.from_numpy_ndarray(slot.view(parts).to("cpu", slot.dtype).numpy())


def write(layout: Layout, parts: Parts, *, like: ArrayRecord | None = None) -> ArrayRecord:
    """Return a record of the same kind as `like`: by default, one that Flower can send."""
    if isinstance(like, TensorRecord):
        return TensorRecord(layout, parts)
    record = ArrayRecord()
    for slot in layout.slots:
        record[slot.name] = _encode(slot, parts)
    return record


def layout_of(record: ArrayRecord, buffers: Collection[str] | None = None) -> Layout:
    """Return the layout of a trusted record, such as the server's own model."""
    if isinstance(record, TensorRecord) and buffers in (None, record.layout.buffers):
        return record.layout
    entries = []
    for name, array in record.items():
        try:
            dtype = torch.from_numpy(np.empty(0, np.dtype(array.dtype).newbyteorder("="))).dtype
        except TypeError:
            dtype = None
        if dtype is None or dtype.is_complex:
            raise InputError(f"The array {name!r} has dtype {array.dtype}. Send real numbers.")
        entries.append((name, array.shape, dtype))
    return Layout(entries, buffers)


def read_model(
    record: ArrayRecord, buffers: Collection[str] | None = None, also: Collection[str] = ()
) -> tuple[Layout, Parts]:
    """Read a trusted model of whose module nothing is known.

    Its buffers include those named in `also`, and any array that is not finite, such as a mask.
    """
    layout = layout_of(record, buffers)
    if isinstance(record, TensorRecord):
        return layout, read(record, layout)
    if more := [slot.name for slot in layout.slots if not slot.part and slot.name in also]:
        layout = layout_of(record, [*layout.buffers, *more])
    parts = read(record, layout)
    if all_finite(parts[0]):
        return layout, parts
    infinite = [slot.name for slot in layout.slots if not slot.view(parts).isfinite().all()]
    return read_model(record, layout.buffers, infinite)


def form_of(record: ArrayRecord) -> Form:
    """Return what an untrusted record says that it holds, or nothing if it cannot be so."""
    if isinstance(record, TensorRecord):
        return ()
    for array in record.values():
        shape = array.shape
        if not (
            array.dtype in _DTYPES
            and isinstance(shape, tuple)
            and all(type(side) is int and side >= 0 for side in shape)
            and len(shape) <= 32
            and math.prod(side or 1 for side in shape) <= (len(array.data) if all(shape) else 2**31)
        ):
            return ()
    return tuple((name, array.shape, array.dtype) for name, array in record.items())


def adapted(model: ArrayRecord, form: Form) -> ArrayRecord:
    """Return `model` in a reply's form, or `model` itself if such a reply fits it.

    An array takes the reply's kind of number. One of a new name or shape starts at zero.
    """
    arrays, changed = {}, len(form) != len(model)
    for name, shape, dtype in form:
        own = model.get(name)
        if own is None or own.shape != shape:
            own, changed = Array(np.zeros(shape, dtype)), True
        elif (kind := np.dtype(own.dtype).name) != dtype and not {kind, dtype} <= set(_FLOATS):
            values = own.numpy() if dtype in _FLOATS else np.rint(own.numpy())
            own, changed = Array(np.asarray(values, dtype)), True
        arrays[name] = own
    return ArrayRecord(arrays) if changed and form else model


def unchecked(kind: type[R], values: dict[str, Any]) -> R:
    """Return a Flower record of values that are known to be valid, in a tenth of the usual time.

    Its checks of each value would be a tenth of a small model's round.
    """
    record = object.__new__(kind)
    vars(record).update(_empty(kind), _data=values)
    return record


@cache
def _empty(kind: type) -> dict[str, Any]:
    return vars(kind())


def without(record: ArrayRecord, names: Collection[str]) -> ArrayRecord:
    """Return a record less some of its arrays. The others are not copied."""
    if not names:
        return record
    return ArrayRecord({name: array for name, array in record.items() if name not in names})


def config_in(content: RecordDict) -> Any:
    """Return a request's settings, whatever the key of their record."""
    for record in content.values():
        if type(record) is ConfigRecord:
            return record
    return {}


def fill_config(content: RecordDict, key: str, defaults: Mapping[str, Any]) -> None:
    """Add to a request's config the settings that it lacks."""
    config: Any = content.setdefault(key, ConfigRecord())
    config.update({**defaults, **config})


def only_arrays(content: RecordDict) -> tuple[str, ArrayRecord]:
    """Return a message's one `ArrayRecord` and its key, whatever that is."""
    found = [(key, record) for key, record in content.items() if isinstance(record, ArrayRecord)]
    if len(found) != 1:
        raise Malformed(f"{len(found)} array records, not 1")
    return found[0]


def read(
    record: ArrayRecord, layout: Layout, *, out: Parts | None = None, minus: Tensor | None = None
) -> Parts:
    """Return an untrusted record's parts, or raise `Malformed`. Values may be NaN.

    The parameters come less `minus`. With neither `out` nor `minus`, a `TensorRecord` is not
    copied. The size that a header claims is checked before anything is allocated.
    """
    if isinstance(record, TensorRecord) and record.layout == layout:
        if out is None and minus is None:
            return record.parts
        out = out or layout.empty(record.parts[0].device)
        _store(record.parts[0], minus, out[0])
        for target, source in zip(out[1:], record.parts[1:], strict=True):
            target.copy_(source)
        return out
    if len(record) != len(layout.slots) or any(slot.name not in record for slot in layout.slots):
        missing = [slot.name for slot in layout.slots if slot.name not in record]
        raise Malformed(f"array {missing[0]!r} is missing" if missing else "unrequested arrays")
    out = out or layout.empty("cpu" if minus is None else minus.device)
    for slot in layout.slots:
        base = None if minus is None or slot.part else slot.view((minus,))
        _store(_decode(record[slot.name], slot), base, slot.view(out))
    return out


def _store(source: Tensor, minus: Tensor | None, out: Tensor) -> None:
    if minus is None:
        out.copy_(source)
    else:
        torch.sub(source.to(out.device), minus, out=out)


def _decode(array: Array, slot: Slot) -> Tensor:
    data = array.data
    try:
        start = 10 + int.from_bytes(data[8:10], "little")
        shape, fortran, dtype = _header(bytes(data[: min(start, _MAX_HEADER)]))
    except Exception:  # numpy's parser raises many kinds on hostile text
        raise Malformed(f"array {slot.name!r} has no valid npy header") from None
    if shape != slot.shape or not isinstance(array.shape, tuple) or array.shape != shape:
        raise Malformed(f"array {slot.name!r} is not of shape {slot.shape}")
    if array.stype != "numpy.ndarray" or not _suits(dtype, array.dtype, slot.dtype):
        raise Malformed(f"array {slot.name!r} is not of dtype {_name(slot.dtype)}")
    if len(data) != start + slot.size * dtype.itemsize:
        raise Malformed(f"array {slot.name!r} has {len(data)} bytes, not what its shape needs")
    values = np.ndarray(slot.shape, dtype, data, start, order="F" if fortran else "C")
    return shared_tensor(values.astype(dtype.newbyteorder("="), copy=False))


@lru_cache(maxsize=1024)
def _header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    stream = io.BytesIO(header)
    if np.lib.format.read_magic(stream) != (1, 0):
        raise ValueError
    return np.lib.format.read_array_header_1_0(stream)


def _suits(found: np.dtype[Any], declared: object, wanted: torch.dtype) -> bool:
    """Frameworks differ in the width of their floats, so any will do. Other kinds must match."""
    kinds = _FLOATS if wanted.is_floating_point else (_name(wanted),)
    name, text = _names(found)
    return declared == text and name in kinds


@lru_cache(maxsize=64)
def _names(dtype: np.dtype[Any]) -> tuple[str, str]:
    return dtype.name, str(dtype)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def retyped(record: ArrayRecord, layout: Layout) -> bool:
    """Tell whether a record that `read` accepted holds floats of another width than the model's."""
    return not isinstance(record, TensorRecord) and any(
        record[slot.name].dtype != _name(slot.dtype) for slot in layout.slots
    )


def vector_layout(vector: Tensor) -> Layout:
    """Return the layout of a record that holds one vector, such as a client's momentum."""
    return Layout([("vector", vector.shape, vector.dtype)])


def vector_record(vector: Tensor) -> TensorRecord:
    """Return a record that shares its memory with one vector."""
    return TensorRecord(vector_layout(vector), (vector,))
