"""Sorting networks: fixed lists of exchanges that sort any input."""

import functools
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import types

from fl_robust.primitives.caching import cached
from fl_robust.primitives.simd import REGISTER_BITS, emit_exchange, intrinsic


def merge_exchange(size: int) -> list[tuple[int, int]]:
    """Return Batcher's odd-even merge sort for `size` wires, as (lower, higher) pairs.

    >>> merge_exchange(4)
    [(0, 1), (2, 3), (0, 2), (1, 3), (1, 2)]
    """
    pairs: list[tuple[int, int]] = []

    def merge(left: list[int], right: list[int]) -> list[int]:
        if not left or not right:
            return left + right
        if len(left) == len(right) == 1:
            pairs.append((left[0], right[0]))
            return left + right
        even, odd = merge(left[::2], right[::2]), merge(left[1::2], right[1::2])
        wires = sorted(even + odd)
        pairs.extend(zip(wires[1::2], wires[2::2], strict=False))
        return wires

    def sort(wires: list[int]) -> list[int]:
        if len(wires) < 2:
            return wires
        half = 1 << (len(wires) - 1).bit_length() - 1
        return merge(sort(wires[:half]), sort(wires[half:]))

    sort(list(range(size)))
    return pairs


@functools.lru_cache(maxsize=256)
def merges_of_fours(m: int, drop: int | None) -> np.ndarray:
    """Return which groups of four sorted values to merge, in order, to sort `m` values.

    A trimmed mean needs only the values between ranks `drop` and `m - drop - 1`, in any order.
    Given `drop`, final merges that move no value across either of those ranks are left out.
    """
    fours = -(-m // 4)
    pairs = merge_exchange(fours)
    if drop is not None:
        edges = (drop // 4, (m - drop - 1) // 4)
        side = {k: (k > edges[0]) + (k > edges[1]) for k in range(fours) if k not in edges}
        needed = []
        for a, b in reversed(pairs):
            if side.get(a, -1) != side.get(b, -2):
                needed.append((a, b))
                side.pop(a, None)
                side.pop(b, None)
        pairs = needed[::-1]
    return np.array(pairs, dtype=np.intp).reshape(-1, 2)


@functools.cache
def unrolled_sorter(m: int, drop: int, stride: int, dtype: np.dtype) -> Any:
    """Compile `sorter(rows, out)`, which sorts one register's columns of `m` rows in registers.

    It writes all but the `drop` lowest and highest ranks, and LLVM removes what those alone need.
    """

    def sorter(rows: Any, out: Any) -> None:
        _network(rows, out, m, drop, stride)

    sorter.__qualname__ = f"sorter_{m}_{drop}_{stride}_{dtype}"  # a cache file of its own
    address = types.CPointer(numba.from_dtype(dtype))
    return cached(functools.partial(numba.cfunc, types.void(address, address)), sorter)


@intrinsic(prefer_literal=True)
def _network(_: Any, rows: Any, out: Any, m: Any, drop: Any, stride: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        size, dropped = m.literal_value, drop.literal_value
        lanes = REGISTER_BITS // rows.dtype.bitwidth
        vector = ir.VectorType(context.get_value_type(rows.dtype), lanes)

        def address(base: Any, row: int) -> Any:
            element = builder.gep(base, [ir.IntType(64)(row * stride.literal_value)])
            return builder.bitcast(element, vector.as_pointer())

        wires: dict[int, Any] = {}  # each is read when first needed, to spare registers
        for pair in merge_exchange(size):
            values = [wires.get(k) or builder.load(address(args[0], k), typ=vector) for k in pair]
            wires.update(zip(pair, emit_exchange(builder, *values), strict=True))
        for rank in range(dropped, size - dropped):
            builder.store(wires[rank], address(args[1], rank))

    return types.void(rows, out, m, drop, stride), emit


@intrinsic
def call_sorter(_: Any, address: Any, rows: Any, out: Any) -> Any:
    """Call an `unrolled_sorter` by its address, so that one compiled kernel serves them all."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [args[1].type, args[2].type])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return types.void(types.intp, rows, out), emit
