"""Vectors and raw memory for Numba code. Addresses are integers, and offsets count elements."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.core.config import CPU_FEATURES
from numba.extending import intrinsic, models, overload, register_model

_LISTED = CPU_FEATURES if CPU_FEATURES is not None else get_host_cpu_features()
FEATURES = {name[1:] for name in _LISTED.split(",") if name.startswith("+")}
# LLVM splits a vector that is wider than the machine's, so 8 also suits NEON and SSE.
LANES = 16 if "avx512f" in FEATURES else 8

FLOAT = ir.FloatType()
INT = ir.IntType(64)
VECTOR = ir.VectorType(FLOAT, LANES)
_I32 = ir.IntType(32)
WORDS = ir.VectorType(_I32, LANES)

# Compiles a function that only other compiled functions call.
compiled = njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")


class _Vector(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


_vector = _Vector()


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, VECTOR)


def primitive(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes `emit(builder, *llvm_values)` callable from compiled code."""

    def register(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, called: Any, packed: Any) -> Any:
            values = cgutils.unpack_tuple(builder, packed[0])
            given = zip(values, called.args[0], signature.args, strict=True)
            result = emit(builder, *(context.cast(builder, *argument) for argument in given))
            return context.get_dummy_value() if result is None else result

        def infer(context: Any, *arguments: Any) -> Any:
            return signature.return_type(types.StarArgTuple.from_types(arguments)), generate

        infer.__name__ = emit.__name__
        return intrinsic(infer)

    return register


class Emitter:
    """Writes LLVM instructions on vectors of LANES floats."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def call(self, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
        shape = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, shape, name)
        return self.builder.call(function, arguments, **options)

    def pointer(self, address: Any, offset: Any = 0, element: Any = FLOAT) -> Any:
        if address.type == INT:
            address = self.builder.inttoptr(address, element.as_pointer())
        return self.builder.gep(address, [INT(offset) if isinstance(offset, int) else offset])

    def splat(self, value: Any) -> Any:
        empty = ir.VectorType(value.type, LANES)(ir.Undefined)
        first = self.builder.insert_element(empty, value, _I32(0))
        return self.builder.shuffle_vector(first, empty, WORDS(None))

    def pick(self, a: Any, b: Any, lanes: list[int]) -> Any:
        """These lanes of a and b, laid end to end."""
        return self.builder.shuffle_vector(a, b, ir.VectorType(_I32, len(lanes))(lanes))

    def read(self, address: Any, offset: Any, kind: Any) -> Any:
        """A value of any type, `offset` bytes on."""
        pointer = self.pointer(address, offset, ir.IntType(8))
        return self.builder.load(self.builder.bitcast(pointer, kind.as_pointer()), align=1)

    def smaller(self, a: Any, b: Any) -> Any:
        return self.builder.select(self.builder.icmp_signed("<", a, b), a, b)

    def mask(self, count: Any) -> Any:
        lanes = WORDS(list(range(LANES)))
        return self.builder.icmp_signed("<", lanes, self.splat(self.builder.trunc(count, _I32)))

    def load(self, pointer: Any, mask: Any = None, fill: Any = None) -> Any:
        pointer = self.builder.bitcast(pointer, VECTOR.as_pointer())
        if mask is None:
            return self.builder.load(pointer, align=4)
        rest = VECTOR(None) if fill is None else fill
        return self.call(f"llvm.masked.load.v{LANES}f32.p0", VECTOR, pointer, _I32(4), mask, rest)

    def store(self, value: Any, pointer: Any, mask: Any = None) -> None:
        pointer = self.builder.bitcast(pointer, VECTOR.as_pointer())
        if mask is None:
            self.builder.store(value, pointer, align=4)
        else:
            name = f"llvm.masked.store.v{LANES}f32.p0"
            self.call(name, ir.VoidType(), value, pointer, _I32(4), mask)

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        return self.call(f"llvm.fmuladd.v{LANES}f32", VECTOR, a, b, c)

    def settle(self, value: Any) -> Any:
        """Makes LLVM compute `value` before it loads more, which would spill registers."""
        if LANES != 16 and "avx2" not in FEATURES:
            return value
        shape = ir.FunctionType(value.type, [value.type])
        constraints = f"={'v' if LANES == 16 else 'x'},0,~{{memory}}"
        return self.builder.asm(shape, "", constraints, [value], side_effect=True)

    def total(self, value: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.v{LANES}f32"
        return self.call(name, FLOAT, FLOAT(-0.0), value, fastmath=("reassoc",))

    def prefetch(self, pointer: Any) -> None:
        """Start moving a cache line into L2. A bad address is harmless."""
        line = self.builder.bitcast(pointer, ir.IntType(8).as_pointer())
        self.call("llvm.prefetch.p0", ir.VoidType(), line, _I32(0), _I32(2), _I32(1))


_int, _float = types.int64, types.float32
_EACH = range(LANES)


@primitive(_vector(_int, _int, _int, _float))
def load(builder: Any, address: Any, offset: Any, count: Any, fill: Any) -> Any:
    """The first `count` lanes from memory, and `fill` in the rest."""
    emit = Emitter(builder)
    pointer, result = emit.pointer(address, offset), cgutils.alloca_once(builder, VECTOR)
    with builder.if_else(builder.icmp_signed(">=", count, INT(LANES))) as (whole, partial):
        with whole:
            builder.store(emit.load(pointer), result)
        with partial:
            builder.store(emit.load(pointer, emit.mask(count), emit.splat(fill)), result)
    return builder.load(result)


@primitive(types.void(_int, _int, _int, _vector))
def store(builder: Any, address: Any, offset: Any, count: Any, value: Any) -> None:
    emit = Emitter(builder)
    pointer = emit.pointer(address, offset)
    with builder.if_else(builder.icmp_signed(">=", count, INT(LANES))) as (whole, partial):
        with whole:
            emit.store(value, pointer)
        with partial:
            emit.store(value, pointer, emit.mask(count))


@primitive(_vector(_int, _int))
def load_whole(builder: Any, address: Any, offset: Any) -> Any:
    emit = Emitter(builder)
    return emit.load(emit.pointer(address, offset))


@primitive(types.void(_int, _int, _vector))
def store_whole(builder: Any, address: Any, offset: Any, value: Any) -> None:
    emit = Emitter(builder)
    emit.store(value, emit.pointer(address, offset))


@primitive(types.void(*[_int] * 6))
def transpose(builder: Any, *arguments: Any) -> None:
    """target[:LANES, :LANES] = source[:rows, :columns].T, padded with its last row and zeros."""
    target, target_stride, source, source_stride, rows, columns = arguments
    emit, last = Emitter(builder), builder.sub(rows, INT(1))
    starts = [builder.mul(emit.smaller(INT(row), last), source_stride) for row in range(LANES)]
    vectors = [emit.load(emit.pointer(source, start), emit.mask(columns)) for start in starts]
    half = LANES // 2
    # Each round of interleaving moves one bit of the row's number into the column's.
    for _ in range(LANES.bit_length() - 1):
        vectors = [
            emit.pick(vectors[i], vectors[i + half], [low + j // 2 + j % 2 * LANES for j in _EACH])
            for i in range(half)
            for low in (0, half)
        ]
    for row, vector in enumerate(vectors):
        emit.store(vector, emit.pointer(target, builder.mul(INT(row), target_stride)))


@primitive(types.CPointer(_float)(_int))
def floats(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, FLOAT.as_pointer())


@primitive(types.CPointer(types.int16)(_int))
def shorts(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, ir.IntType(16).as_pointer())


@primitive(types.CPointer(_int)(_int))
def integers(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, INT.as_pointer())


@primitive(_int(_int))
def take_next(builder: Any, address: Any) -> Any:
    """Atomically count up the integer at `address`, and return what it was."""
    return builder.atomic_rmw(
        "add", builder.inttoptr(address, INT.as_pointer()), INT(1), "monotonic"
    )


@primitive(types.void(_int))
def prefetch(builder: Any, address: Any) -> None:
    emit = Emitter(builder)
    emit.prefetch(emit.pointer(address))


@primitive(_vector(_float))
def splat(builder: Any, value: Any) -> Any:
    return Emitter(builder).splat(value)


@primitive(_float(_vector))
def total(builder: Any, value: Any) -> Any:
    return Emitter(builder).total(value)


@primitive(_vector(_vector, _vector))
def larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@primitive(_float(_vector))
def largest(builder: Any, value: Any) -> Any:
    name = f"llvm.vector.reduce.fmax.v{LANES}f32"
    return Emitter(builder).call(name, FLOAT, value, fastmath=("nnan",))


@primitive(_vector(_vector))
def exp(builder: Any, x: Any) -> Any:
    """e^x to about one unit in the last place; 0 below -87, and capped at e^88."""
    emit = Emitter(builder)

    def constant(value: float) -> Any:
        return VECTOR([value] * LANES)

    tiny = builder.fcmp_ordered("<", x, constant(-87.0))
    x = builder.select(builder.fcmp_ordered(">", x, constant(88.0)), constant(88.0), x)
    # x = n ln 2 + r. Adding 1.5 * 2^23 rounds to the integer n and leaves it in the low bits.
    shifted = emit.multiply_add(x, constant(1.4426950408889634), constant(12582912.0))
    n = builder.fsub(shifted, constant(12582912.0))
    r = emit.multiply_add(n, constant(-0.693359375), x)
    r = emit.multiply_add(n, constant(2.1219444005469057e-4), r)
    series = constant(1 / 5040)
    for factorial in (720, 120, 24, 6, 2, 1, 1):
        series = emit.multiply_add(series, r, constant(1 / factorial))
    biased = builder.add(builder.bitcast(shifted, WORDS), WORDS([127] * LANES))
    power = builder.bitcast(builder.shl(biased, WORDS([23] * LANES)), VECTOR)
    return builder.select(tiny, constant(0.0), builder.fmul(series, power))


@compiled
def copy(target: int, source: int, count: int) -> None:
    for i in range(0, count, LANES):
        store(target, i, count - i, load(source, i, count - i, 0.0))


@compiled
def clear(target: int, count: int) -> None:
    for i in range(0, count, LANES):
        store(target, i, count - i, splat(0.0))


def _define_operator(function: Any, instruction: str) -> None:
    @primitive(_vector(_vector, _vector))
    def apply(builder: Any, a: Any, b: Any) -> Any:
        return getattr(builder, instruction)(a, b, flags=("contract",))

    @overload(function)
    def on_vectors(a, b):  # type: ignore[no-untyped-def]  # Numba wants the lambda's signature.
        if a == _vector and b == _vector:
            return lambda a, b: apply(a, b)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
