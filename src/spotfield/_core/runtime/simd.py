"""Sixteen float32 lanes as one value in numba.

LLVM will not vectorise our inner loops, which are a few lanes long and may alias. It lowers these portable vectors
to whatever the processor has, and every lane is computed alike, so a pixel's value does not depend on its place in
a tile. Nothing here checks bounds: use `buffer` for arrays that are read past their end.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
#: Values past the end of a `buffer` that a loop may touch.
SPARE = 5 * LANES
#: For lanes of padding that must not be the highest.
NEVER = -1e30

_TAG_BITS = 2047
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(ir.IntType(32), LANES)


def padded(n: int) -> int:
    """`n` rounded up to whole vectors."""
    return -(-n // LANES) * LANES


def buffer(size: int) -> np.ndarray:
    """At least `size` zeros that start on a cache line, with room for loops that overshoot."""
    raw = np.zeros(size + SPARE + LANES, np.float32)
    return raw[-raw.ctypes.data % 64 // 4 :]


def lanes_of(table: np.ndarray, fill: float = 0.0, together: int = 1) -> np.ndarray:
    """A matrix with each row padded to whole vectors, which come in runs of `together`."""
    n_rows, width = len(table), together * padded(-(-table.shape[1] // together))
    result = buffer(n_rows * width)[: n_rows * width].reshape(n_rows, width)
    result[:, : table.shape[1]] = table
    result[:, table.shape[1] :] = fill
    return result


class _Vector(types.Type):
    def __init__(self) -> None:
        super().__init__(name="float32x16")


_vector = _Vector()


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _call(builder: Any, name: str, *values: Any) -> Any:
    signature = ir.FunctionType(_FLOATS, [_FLOATS] * len(values))
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v16f32"), values)


def _pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), _FLOATS.as_pointer())


def _is_floats(array: Any) -> bool:
    return isinstance(array, types.Array) and array.dtype == types.float32 and array.layout == "C"


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """The lanes that start at a flat index."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_pointer(context, builder, signature.args[0], *values), align=4)

    return (_vector(array, types.intp), emit) if _is_floats(array) else None


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Write lanes at a flat index."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _pointer(context, builder, signature.args[0], *values[:2]), align=4)

    return (types.void(array, types.intp, _vector), emit) if _is_floats(array) else None


def _shuffled(builder: Any, value: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(value, value, ir.Constant(_INTS, lanes))


@intrinsic
def splat(_: Any, number: Any) -> Any:
    """One number in every lane."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = builder.insert_element(ir.Constant(_FLOATS, None), values[0], ir.IntType(32)(0))
        return _shuffled(builder, first, [0] * LANES)

    return _vector(types.float32), emit


def _emitting(body: Callable[..., Any]) -> Callable[..., Any]:
    return lambda context, builder, signature, values: body(builder, *values)


def _unary(body: Callable[..., Any], result: Any = _vector) -> Any:
    return intrinsic(lambda _, a: (result(_vector), _emitting(body)))


def _binary(body: Callable[..., Any]) -> Any:
    return intrinsic(lambda _, a, b: (_vector(_vector, _vector), _emitting(body)))


def _ternary(body: Callable[..., Any]) -> Any:
    return intrinsic(lambda _, a, b, c: (_vector(_vector, _vector, _vector), _emitting(body)))


def _constant(number: float) -> Any:
    return ir.Constant(_FLOATS, [float(np.float32(number))] * LANES)


def _whole(number: int) -> Any:
    return ir.Constant(_INTS, [number] * LANES)


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _smaller(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def _folded(builder: Any, value: Any, combine: Callable[..., Any]) -> Any:
    for step in (8, 4, 2, 1):
        value = combine(value, _shuffled(builder, value, [lane ^ step for lane in range(LANES)]))
    return builder.extract_element(value, ir.IntType(32)(0))


def _polynomial(builder: Any, x: Any, coefficients: np.ndarray) -> Any:
    result = _constant(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = _call(builder, "fmuladd", result, x, _constant(coefficient))
    return result


def _fitted(function: Callable[..., Any], degree: int, low: float, high: float) -> np.ndarray:
    series = np.polynomial.Chebyshev.interpolate(function, degree, domain=[low, high])
    return series.convert(kind=np.polynomial.Polynomial).coef


def _exp(builder: Any, x: Any) -> Any:
    # The floor keeps products of results away from denormal numbers, which are slow.
    power = builder.fmul(_larger(builder, x, _constant(-40)), _constant(np.log2(np.e)))
    exponent = _call(builder, "floor", power)
    scale = builder.shl(builder.add(builder.fptosi(exponent, _INTS), _whole(127)), _whole(23))
    fraction = _polynomial(builder, builder.fsub(power, exponent), _fitted(np.exp2, 5, 0, 1))
    return builder.fmul(fraction, builder.bitcast(scale, _FLOATS))


def _log(builder: Any, x: Any) -> Any:
    bits = builder.bitcast(x, _INTS)
    exponent = builder.sitofp(builder.sub(builder.ashr(bits, _whole(23)), _whole(127)), _FLOATS)
    mantissa = builder.bitcast(builder.or_(builder.and_(bits, _whole(2**23 - 1)), _whole(127 << 23)), _FLOATS)
    above_one = builder.fsub(mantissa, _constant(1))
    ratio = _polynomial(builder, above_one, _fitted(lambda u: np.log1p(u) / u, 6, 0, 1))
    return _call(builder, "fmuladd", exponent, _constant(np.log(2)), builder.fmul(above_one, ratio))


@intrinsic
def tagged(_: Any, value: Any, first: Any) -> Any:
    """Lanes with their numbers, from `first` and under 2,048, in their last bits. A maximum then says where it was."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = builder.insert_element(ir.Constant(_INTS, None), values[1], ir.IntType(32)(0))
        numbers = builder.add(_shuffled(builder, first, [0] * LANES), ir.Constant(_INTS, list(range(LANES))))
        kept = builder.and_(builder.bitcast(values[0], _INTS), _whole(~_TAG_BITS))
        return builder.bitcast(builder.or_(kept, numbers), _FLOATS)

    return _vector(_vector, types.int32), emit


@intrinsic
def tag_of(_: Any, number: Any) -> Any:
    """The number of a `tagged` lane."""
    whole = ir.IntType(32)
    return types.int32(types.float32), _emitting(
        lambda builder, a: builder.and_(builder.bitcast(a, whole), whole(_TAG_BITS))
    )


@intrinsic
def add_eight(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Add the first eight lanes at a flat index. A whole vector would nearly always straddle two cache lines."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        half = builder.shuffle_vector(values[2], values[2], ir.Constant(ir.VectorType(ir.IntType(32), 8), [*range(8)]))
        pointer = builder.bitcast(_pointer(context, builder, signature.args[0], *values[:2]), half.type.as_pointer())
        builder.store(builder.fadd(builder.load(pointer, align=4), half), pointer, align=4)

    return (types.void(array, types.intp, _vector), emit) if _is_floats(array) else None


@intrinsic
def pick(_: Any, raster: Any, rows: Any, columns: Any) -> Any:
    """The pixels of a matrix in which the lanes lie, or those at its edge."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array, whole = context.make_array(signature.args[0])(context, builder, values[0]), ir.IntType(32)
        index, picked = _whole(0), ir.Constant(_FLOATS, None)
        for length, lanes in zip(cgutils.unpack_tuple(builder, array.shape), values[1:], strict=True):
            length = builder.insert_element(ir.Constant(_INTS, None), builder.trunc(length, whole), whole(0))
            length = _shuffled(builder, length, [0] * LANES)
            last = builder.sitofp(builder.sub(length, _whole(1)), _FLOATS)
            lanes = _smaller(builder, _larger(builder, lanes, _constant(0)), last)
            index = builder.add(builder.mul(index, length), builder.fptosi(lanes, _INTS))
        for lane in map(whole, range(LANES)):
            pixel = builder.load(builder.gep(array.data, [builder.extract_element(index, lane)]))
            picked = builder.insert_element(picked, pixel, lane)
        return picked

    return (_vector(raster, _vector, _vector), emit) if _is_floats(raster) and raster.ndim == 2 else None


def _outer_product(builder: Any, a: Any, b: Any) -> Any:
    lanes = range(LANES)
    return builder.fmul(_shuffled(builder, a, [i // 4 for i in lanes]), _shuffled(builder, b, [i % 4 for i in lanes]))


outer_product = _binary(_outer_product)  # of the first four lanes of each, row by row
maximum = _binary(_larger)
minimum = _binary(_smaller)
sqrt = _unary(lambda builder, a: _call(builder, "sqrt", a))
exp = _unary(_exp)  # to 1e-6, and never under exp(-40)
log = _unary(_log)  # of positive numbers, to 2e-6
lane_sum = _unary(lambda builder, a: _folded(builder, a, builder.fadd), types.float32)
lane_max = _unary(lambda builder, a: _folded(builder, a, lambda x, y: _larger(builder, x, y)), types.float32)
multiply_add = _ternary(lambda builder, a, b, c: _call(builder, "fmuladd", a, b, c))


def _define(operation: Callable[..., Any], instruction: str) -> None:
    type_callable(operation)(lambda _: lambda a, b: _vector if a == b == _vector else None)
    lower_builtin(operation, _Vector, _Vector)(_emitting(lambda builder, a, b: getattr(builder, instruction)(a, b)))


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
_define(operator.iadd, "fadd")
