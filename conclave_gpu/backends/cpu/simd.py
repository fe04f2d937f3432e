"""A vector of 16 floats for Numba, which LLVM maps to native SIMD registers (AVX2, AVX-512, NEON).

Numba's automatic vectorizer does not keep a tile of accumulators in registers, which makes the distance
loops much slower. Loads and stores take a C-ordered array and a flat offset, and check no bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending
from numba.core import cgutils, types
from numba.extending import lower_builtin, models, register_model, type_callable

intrinsic: Any = extending.intrinsic  # its annotations would require callers to pass the typing context

LANES = 16
KEY_LANES = 4
"""The number of int64 keys that `insert_sorted` processes per call."""
_FLOAT32_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INT32 = ir.IntType(32)
_INT32_VECTOR = ir.VectorType(_INT32, LANES)
_MANTISSA_BITS = 23
_SQRT_HALF_BITS = 0x3F3504F3


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


_VECTOR = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOAT32_VECTOR)


def _emit_call(builder: Any, name: str, return_type: Any, *args: Any) -> Any:
    function_type = ir.FunctionType(return_type, [value.type for value in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


def _emit_address(context: Any, builder: Any, signature: Any, args: Any, pointee_type: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, args[0])
    return builder.bitcast(builder.gep(array.data, [args[1]]), pointee_type.as_pointer())


def _get_type_suffix(value: Any) -> str:
    return f"v{LANES}f32" if isinstance(value.type, ir.VectorType) else "f32"


def emit_broadcast(builder: Any, number: Any) -> Any:
    """Emit the IR for a vector with `number` in every lane."""
    first_lane = builder.insert_element(ir.VectorType(number.type, LANES)(None), number, _INT32(0))
    return builder.shuffle_vector(first_lane, first_lane, _INT32_VECTOR(None))


def emit_fma(builder: Any, *args: Any) -> Any:
    """Emit the IR for `fma`."""
    return _emit_call(builder, f"llvm.fma.{_get_type_suffix(args[0])}", args[0].type, *args)


def emit_abs(builder: Any, value: Any) -> Any:
    """Emit the IR for `vector_abs`, on a vector of any length."""
    return _emit_call(builder, f"llvm.fabs.{_get_type_suffix(value)}", value.type, value)


@intrinsic
def load(typing_context: Any, array: Any, offset: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_emit_address(context, builder, signature, args, _FLOAT32_VECTOR), align=4)

    return _VECTOR(array, types.intp), emit_code


@intrinsic
def load_masked(typing_context: Any, array: Any, offset: Any, count: Any) -> Any:
    """Load the first `count` lanes, or all if it is larger. The others are 0, and are not read."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        counts = emit_broadcast(builder, builder.trunc(args[2], _INT32))
        mask = builder.icmp_signed("<", _INT32_VECTOR(list(range(LANES))), counts)
        address = _emit_address(context, builder, signature, args, _FLOAT32_VECTOR)
        return _emit_call(
            builder,
            f"llvm.masked.load.v{LANES}f32.p0",
            _FLOAT32_VECTOR,
            address,
            _INT32(4),
            mask,
            _FLOAT32_VECTOR(None),
        )

    return _VECTOR(array, types.intp, types.intp), emit_code


@intrinsic
def transpose(typing_context: Any, source: Any, offset: Any, target: Any, target_offset: Any) -> Any:
    """Copy a 16 × 16 tile between two 2-D arrays, with its rows as columns."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def get_row_addresses(argument_index: int) -> list[Any]:
            array = context.make_array(signature.args[argument_index])(context, builder, args[argument_index])
            base_address = builder.gep(array.data, [args[argument_index + 1]])
            stride = builder.extract_value(array.shape, 1)
            rows = (
                builder.gep(base_address, [builder.mul(stride, stride.type(row))]) for row in range(LANES)
            )
            return [builder.bitcast(row, _FLOAT32_VECTOR.as_pointer()) for row in rows]

        rows = [builder.load(address, align=4) for address in get_row_addresses(0)]
        # Each round exchanges one bit of the row index with the same bit of the lane index.
        for bit in 1, 2, 4, 8:
            low_mask = _INT32_VECTOR([LANES + lane - bit if lane & bit else lane for lane in range(LANES)])
            high_mask = _INT32_VECTOR([LANES + lane if lane & bit else lane + bit for lane in range(LANES)])
            rows = [
                builder.shuffle_vector(
                    rows[row & ~bit], rows[row | bit], high_mask if row & bit else low_mask
                )
                for row in range(LANES)
            ]
        for row, address in zip(rows, get_row_addresses(2), strict=True):
            builder.store(row, address, align=4)

    return types.void(source, types.intp, target, types.intp), emit_code


@intrinsic
def store(typing_context: Any, array: Any, offset: Any, lanes: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _emit_address(context, builder, signature, args, _FLOAT32_VECTOR), align=4)

    return types.void(array, types.intp, _VECTOR), emit_code


@intrinsic
def add_rounded(typing_context: Any, array: Any, offset: Any, lanes: Any) -> Any:
    """Add each lane, rounded to the nearest int32, to an int64 array."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        int64_vector = ir.VectorType(ir.IntType(64), LANES)
        rounded = _emit_call(builder, f"llvm.rint.v{LANES}f32", _FLOAT32_VECTOR, args[2])
        integers = builder.sext(builder.fptosi(rounded, _INT32_VECTOR), int64_vector)
        address = _emit_address(context, builder, signature, args, int64_vector)
        builder.store(builder.add(builder.load(address, align=8), integers), address, align=8)

    return types.void(array, types.intp, _VECTOR), emit_code


@intrinsic
def insert_sorted(typing_context: Any, array: Any, offset: Any, preceding_key: Any, key: Any) -> Any:
    """Insert `key` into `KEY_LANES` ascending int64 values that follow `preceding_key`, without a branch.

    Larger values shift right. Return the previous last value, which is `preceding_key` for the next call.
    """

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        key_vector = ir.VectorType(ir.IntType(64), KEY_LANES)
        address = _emit_address(context, builder, signature, args, key_vector)
        old_keys, shuffle_mask = builder.load(address, align=8), ir.VectorType(_INT32, KEY_LANES)
        preceding_key, key = (
            builder.insert_element(key_vector(None), value, _INT32(0)) for value in args[2:]
        )
        shifted_keys = builder.shuffle_vector(
            old_keys, preceding_key, shuffle_mask([KEY_LANES, *range(KEY_LANES - 1)])
        )
        minima = _emit_call(
            builder,
            f"llvm.smin.v{KEY_LANES}i64",
            key_vector,
            old_keys,
            builder.shuffle_vector(key, key, shuffle_mask(None)),
        )
        builder.store(
            _emit_call(builder, f"llvm.smax.v{KEY_LANES}i64", key_vector, shifted_keys, minima),
            address,
            align=8,
        )
        return builder.extract_element(old_keys, _INT32(KEY_LANES - 1))

    return types.int64(array, types.intp, types.int64, types.int64), emit_code


@intrinsic
def prefetch(typing_context: Any, array: Any, offset: Any) -> Any:
    """Start loading a cache line that will be read soon."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _emit_address(context, builder, signature, args, ir.IntType(8))
        _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _INT32(0), _INT32(3), _INT32(1))

    return types.void(array, types.intp), emit_code


@intrinsic
def splat(typing_context: Any, number: Any) -> Any:
    """Return a vector with `number` in every lane."""
    return _VECTOR(types.float32), lambda _, builder, __, args: emit_broadcast(builder, args[0])


@intrinsic
def fma(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a * b + c with one rounding, for vectors or float32 scalars."""
    return a(a, a, a), lambda _, builder, __, args: emit_fma(builder, *args)


@intrinsic
def vector_abs(typing_context: Any, a: Any) -> Any:
    return _VECTOR(_VECTOR), lambda _, builder, __, args: emit_abs(builder, *args)


@intrinsic
def vector_sqrt(typing_context: Any, a: Any) -> Any:
    return _VECTOR(_VECTOR), lambda _, builder, __, args: _emit_call(
        builder, f"llvm.sqrt.{_get_type_suffix(args[0])}", _FLOAT32_VECTOR, *args
    )


def _define_select(comparison: str) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(comparison, *args[:2]), *args[2:])

    return _VECTOR(_VECTOR, _VECTOR, _VECTOR, _VECTOR), emit_code


@intrinsic
def select_if_less(typing_context: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true if a < b else if_false` per lane."""
    return _define_select("<")


@intrinsic
def select_if_equal(typing_context: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true if a == b else if_false` per lane."""
    return _define_select("==")


@intrinsic
def add_exponent(typing_context: Any, a: Any, b: Any) -> Any:
    """Return a * 2**n per lane, where n is the signed integer in the low bits of `b`."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b = (builder.bitcast(value, _INT32_VECTOR) for value in args)
        return builder.bitcast(builder.add(a, builder.shl(b, _INT32_VECTOR(_MANTISSA_BITS))), _FLOAT32_VECTOR)

    return _VECTOR(_VECTOR, _VECTOR), emit_code


@intrinsic
def split_exponent(typing_context: Any, a: Any) -> Any:
    """Return m in [sqrt(0.5), sqrt(2)) and the integer e with a = m * 2**e, per positive, normal lane."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits, shift = builder.bitcast(args[0], _INT32_VECTOR), _INT32_VECTOR(_MANTISSA_BITS)
        exponent = builder.ashr(builder.sub(bits, _INT32_VECTOR(_SQRT_HALF_BITS)), shift)
        mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, shift)), _FLOAT32_VECTOR)
        return context.make_tuple(
            builder, signature.return_type, [mantissa, builder.sitofp(exponent, _FLOAT32_VECTOR)]
        )

    return types.UniTuple(_VECTOR, 2)(_VECTOR), emit_code


@intrinsic
def mask_less_equal(typing_context: Any, a: Any, b: Any) -> Any:
    """Return the bit mask of the lanes in which a <= b."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered("<=", *args), ir.IntType(LANES))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(_VECTOR, _VECTOR), emit_code


@intrinsic
def count_trailing_zeros(typing_context: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda _, builder, __, args: builder.cttz(args[0], ir.IntType(1)(0))


@intrinsic
def reduce_min(typing_context: Any, a: Any) -> Any:
    """Return the minimum over the lanes of `a`, which must not be NaN."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        minimum = _emit_call(builder, f"llvm.vector.reduce.fmin.v{LANES}f32", ir.FloatType(), args[0])
        minimum.fastmath.add("nnan")
        minimum.fastmath.add("nsz")
        return minimum

    return types.float32(_VECTOR), emit_code


def _register_operator(operation: Callable[..., Any], instruction: str) -> None:
    type_callable(operation)(lambda _: lambda a, b: _VECTOR if a == b == _VECTOR else None)
    lower_builtin(operation, _VECTOR, _VECTOR)(
        lambda _, builder, __, args: getattr(builder, instruction)(*args)
    )


_register_operator(operator.add, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")
_register_operator(operator.truediv, "fdiv")
