"""Pointers and short vectors for numba, so that kernels do not depend on its auto-vectoriser.

The vectors are LLVM's portable ones, with a fixed number of lanes. They become AVX on x86 and
NEON on Arm. Kernels import this module as `v`, and write `v.load`, `v.fma` and so on.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
from llvmlite import ir
from numba import extending
from numba.core import cgutils, types
from numba.extending import lower_builtin, models, register_model, type_callable

from fl_robust.primitives.caching import cached

intrinsic: Any = extending.intrinsic  # its annotations describe the typer, not the call
_BYTE, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_CACHE_LINE = 64  # bytes
REGISTER_BITS = 256


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` at its first call, to run without the GIL."""
    return cached(numba.njit, function, nogil=True, error_model="numpy", no_cfunc_wrapper=True)


def part(function: Callable[..., Any]) -> Any:
    """Compile `function` as a helper that only kernels can call."""
    no_wrappers: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(error_model="numpy", **no_wrappers)(function)


class Vector(types.Type):
    """numba's type for `lanes` floats in registers."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, _llvm(kind.dtype, kind.lanes))


def _llvm(dtype: Any, lanes: int) -> Any:
    return ir.VectorType(ir.FloatType() if dtype.bitwidth == 32 else ir.DoubleType(), lanes)


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _suffix(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    one = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, _I32(0))
    return builder.shuffle_vector(one, one, ir.VectorType(_I32, lanes)(None))


def _convert(builder: Any, value: Any, source: Any, target: Any) -> Any:
    if source == target:
        return value
    convert = builder.fpext if target.bitwidth > source.bitwidth else builder.fptrunc
    return convert(value, _llvm(target, value.type.count))


def _address(builder: Any, base: Any, index: Any, vector: Any) -> Any:
    return builder.bitcast(builder.gep(base, [index]), vector.as_pointer())


def _typed(signature: Any, emit: Callable[..., Any]) -> Any:
    """Return what `@intrinsic` expects, for an `emit(builder, *arguments)`."""
    return signature, lambda context, builder, _, args: emit(builder, *args)


def _if_whole(builder: Any, left: Any, lanes: int) -> Any:
    """Branch on whether `left` elements fill a vector."""
    return builder.if_else(builder.icmp_signed(">=", left, _I64(lanes)), likely=True)


def _mask(builder: Any, left: Any, vector: Any) -> Any:
    positions = ir.VectorType(_I32, vector.count)(list(range(vector.count)))
    limit = _broadcast(builder, builder.trunc(left, _I32), vector.count)
    return builder.icmp_signed("<", positions, limit)


@intrinsic
def pointer(_: Any, array: Any) -> Any:
    """Return the address of a contiguous array's first element."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(array.dtype)(array), emit


@intrinsic
def at(_: Any, base: Any, index: Any) -> Any:
    """Return the address of `base[index]`."""
    return _typed(base(base, types.intp), lambda builder, p, i: builder.gep(p, [i]))


@intrinsic
def aligned(_: Any, base: Any) -> Any:
    """Round an address up to a cache line."""

    def emit(builder: Any, p: Any) -> Any:
        address = builder.add(builder.ptrtoint(p, _I64), _I64(_CACHE_LINE - 1))
        return builder.inttoptr(builder.and_(address, _I64(-_CACHE_LINE)), p.type)

    return _typed(base(base), emit)


@intrinsic
def prefetch(_: Any, base: Any, index: Any) -> Any:
    """Start to bring `base[index]` into the second-level cache. Any address is safe."""

    def emit(builder: Any, p: Any, i: Any) -> Any:
        address, (read, level_two, data) = _address(builder, p, i, _BYTE), map(_I32, (0, 2, 1))
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, read, level_two, data)

    return _typed(types.void(base, types.intp), emit)


@intrinsic(prefer_literal=True)
def zeros(_: Any, base: Any, registers: Any) -> Any:
    """Return zeros of the type that `base` points to, filling so many 256-bit registers."""
    kind = Vector(base.dtype, REGISTER_BITS * registers.literal_value // base.dtype.bitwidth)
    return kind(base, registers), lambda *_: _llvm(kind.dtype, kind.lanes)(None)


@intrinsic
def lanes(_: Any, vector: Any) -> Any:
    """Return the number of lanes."""
    return types.intp(vector), lambda *_: _I64(vector.lanes)


@intrinsic
def splat(_: Any, scalar: Any, like: Any) -> Any:
    """Return a vector of `like`'s type with `scalar` in every lane."""
    return _typed(like(like.dtype, like), lambda b, value, _: _broadcast(b, value, like.lanes))


@intrinsic
def widen(_: Any, vector: Any) -> Any:
    """Convert to float64."""
    wide = Vector(types.float64, vector.lanes)
    return _typed(wide(vector), lambda b, value: _convert(b, value, vector.dtype, wide.dtype))


@intrinsic
def load(_: Any, base: Any, index: Any, like: Any) -> Any:
    """Read from `base[index]` on, converting to `like`'s type."""

    def emit(builder: Any, p: Any, i: Any, _: Any) -> Any:
        stored = _llvm(base.dtype, like.lanes)
        value = builder.load(_address(builder, p, i, stored), align=4, typ=stored)
        return _convert(builder, value, base.dtype, like.dtype)

    return _typed(like(base, types.intp, like), emit)


@intrinsic
def store(_: Any, base: Any, index: Any, vector: Any) -> Any:
    """Write from `base[index]` on, converting to the type stored there."""

    def emit(builder: Any, p: Any, i: Any, value: Any) -> Any:
        value = _convert(builder, value, vector.dtype, base.dtype)
        builder.store(value, _address(builder, p, i, value.type), align=4)

    return _typed(types.void(base, types.intp, vector), emit)


@intrinsic
def load_before(_: Any, base: Any, index: Any, end: Any, like: Any) -> Any:
    """Like `load`, but lanes from `base[end]` on are zero, and their memory is not touched."""

    def emit(builder: Any, p: Any, i: Any, stop: Any, _: Any) -> Any:
        stored = _llvm(base.dtype, like.lanes)
        address, slot = _address(builder, p, i, stored), cgutils.alloca_once(builder, stored)
        with _if_whole(builder, left := builder.sub(stop, i), like.lanes) as (then, otherwise):
            with then:
                builder.store(builder.load(address, align=4, typ=stored), slot)
            with otherwise:
                name, mask = f"llvm.masked.load.{_suffix(stored)}.p0", _mask(builder, left, stored)
                value = _call(builder, name, stored, address, _I32(4), mask, stored(None))
                builder.store(value, slot)
        return _convert(builder, builder.load(slot), base.dtype, like.dtype)

    return _typed(like(base, types.intp, types.intp, like), emit)


@intrinsic
def store_before(_: Any, base: Any, index: Any, end: Any, vector: Any) -> Any:
    """Like `store`, but nothing is written from `base[end]` on."""

    def emit(builder: Any, p: Any, i: Any, stop: Any, value: Any) -> Any:
        stored = _llvm(base.dtype, vector.lanes)
        value = _convert(builder, value, vector.dtype, base.dtype)
        address = _address(builder, p, i, stored)
        with _if_whole(builder, left := builder.sub(stop, i), vector.lanes) as (then, otherwise):
            with then:
                builder.store(value, address, align=4)
            with otherwise:
                name, mask = f"llvm.masked.store.{_suffix(stored)}.p0", _mask(builder, left, stored)
                _call(builder, name, ir.VoidType(), value, address, _I32(4), mask)

    return _typed(types.void(base, types.intp, types.intp, vector), emit)


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """Add up the lanes, pairwise and always in the same order."""

    def emit(builder: Any, value: Any) -> Any:
        while (half := value.type.count // 2) >= 1:
            masks = [ir.VectorType(_I32, half)(list(range(s, s + half))) for s in (0, half)]
            value = builder.fadd(*(builder.shuffle_vector(value, value, mask) for mask in masks))
        return builder.extract_element(value, _I32(0))

    return _typed(vector.dtype(vector), emit)


def _lanewise(emit: Callable[..., Any], operation: Any = None) -> Any:
    """Define an operator, or a new function for kernels, on vectors of one type."""
    operation = operation or (lambda *_: NotImplemented)

    def typer(a: Any, b: Any = None, c: Any = None, d: Any = None) -> Any:
        return a if isinstance(a, Vector) and {b, c, d} <= {a, None} else None

    type_callable(operation)(lambda _: typer)
    lower_builtin(operation, Vector, types.VarArg(Vector))(lambda c, b, s, args: emit(b, *args))
    return operation


def _math(name: str, builder: Any, x: Any, *more: Any) -> Any:
    return _call(builder, f"llvm.{name}.{_suffix(x.type)}", x.type, x, *more)


def _choice(test: str) -> Any:
    return _lanewise(lambda b, x, y, yes, no: b.select(b.fcmp_ordered(test, x, y), yes, no))


_lanewise(ir.IRBuilder.fadd, operator.add)
_lanewise(ir.IRBuilder.fsub, operator.sub)
_lanewise(ir.IRBuilder.fmul, operator.mul)
_lanewise(ir.IRBuilder.fdiv, operator.truediv)
fma = _lanewise(partial(_math, "fmuladd"))  # a * b + c
sqrt = _lanewise(partial(_math, "sqrt"))
absolute = _lanewise(partial(_math, "fabs"))
if_less = _choice("<")  # c where a < b, else d
if_equal = _choice("==")
# Where either is NaN, these two give the second.
lower = _lanewise(lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y))
upper = _lanewise(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))


def emit_exchange(builder: Any, x: Any, y: Any) -> tuple[Any, Any]:
    """Emit the lesser and the greater of two vectors that hold no NaN.

    Not with `lower` and `upper`: LLVM turns those into masked stores, which are slow.
    """
    low, high = _math("minnum", builder, x, y), _math("maxnum", builder, x, y)
    low.fastmath.add("nnan")
    high.fastmath.add("nnan")
    return low, high


@intrinsic
def exchange(_: Any, x: Any, y: Any) -> Any:
    """Return the lesser and the greater of two vectors that hold no NaN."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_tuple(builder, signature.return_type, emit_exchange(builder, *args))

    return types.UniTuple(x, 2)(x, y), emit
