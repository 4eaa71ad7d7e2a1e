"""Vector primitives for Numba.

A function marked `@vectorised` runs once, while Numba compiles its caller, and emits LLVM IR.
Python loops and lists are therefore unrolled into registers, and `loop` emits a run-time loop.
`FLOATS` has 16 lanes on every CPU, and LLVM splits it where registers are narrower. Matmul and
attention, which need every register, take their width from the target.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from flashstream.kernels.cpu.runtime.abi import CACHE_LINE_BYTES
from flashstream.store.layouts import LANES

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
FLOATS = ir.VectorType(F32, LANES)
REGISTER_BYTES = 4 * LANES

_builders: list[ir.IRBuilder] = []


def get_builder() -> ir.IRBuilder:
    return _builders[-1]


@contextmanager
def use_builder(ir_builder: ir.IRBuilder) -> Iterator[None]:
    _builders.append(ir_builder)
    try:
        yield
    finally:
        _builders.pop()


def _get_element_type(value_type: ir.Type) -> ir.Type:
    return value_type.element if isinstance(value_type, ir.VectorType) else value_type


def _get_element_bits(value_type: ir.Type) -> int:
    element = _get_element_type(value_type)
    return element.width if isinstance(element, ir.IntType) else 16 if element == F16 else 32


def _make_operator(
    int_instruction: str, float_instruction: str = ""
) -> Callable[[Value, Any], Value]:
    def apply(left: Value, right: Any) -> Value:
        emit = getattr(get_builder(), float_instruction if left.is_float else int_instruction)
        return Value(emit(left.ir, left.coerce(right).ir))

    return apply


class Value:
    """A scalar or vector in a register. A scalar operand is broadcast to a vector's lanes."""

    def __init__(self, value: ir.Value) -> None:
        self.ir = value
        self.type = value.type
        self.is_float = not isinstance(_get_element_type(value.type), ir.IntType)

    __add__ = __radd__ = _make_operator("add", "fadd")
    __mul__ = __rmul__ = _make_operator("mul", "fmul")
    __sub__ = _make_operator("sub", "fsub")
    __truediv__ = _make_operator("", "fdiv")
    __floordiv__ = _make_operator("udiv")
    __mod__ = _make_operator("urem")
    __and__ = _make_operator("and_")
    __or__ = _make_operator("or_")
    __xor__ = _make_operator("xor")
    __lshift__ = _make_operator("shl")
    __rshift__ = _make_operator("lshr")

    def __lt__(self, other: Any) -> Value:
        compare = get_builder().fcmp_ordered if self.is_float else get_builder().icmp_signed
        return Value(compare("<", self.ir, self.coerce(other).ir))

    def equals(self, other: Value | int) -> Value:
        return Value(get_builder().icmp_signed("==", self.ir, self.coerce(other).ir))

    def shift_left(self, bits: int) -> Value:
        """Shift left by `bits`, or right if `bits` is negative."""
        return self if bits == 0 else self << bits if bits > 0 else self >> -bits

    def __getitem__(self, lane: int) -> Value:
        return Value(get_builder().extract_element(self.ir, I32(lane)))

    def coerce(self, other: Value | float) -> Value:
        """Return `other` in this value's type, broadcasting a scalar."""
        if not isinstance(other, Value):
            return constant(self.type, other)
        if other.type == self.type:
            return other
        first = get_builder().insert_element(self.type(None), other.ir, I32(0))
        return Value(first).shuffle([0] * self.type.count)

    def shuffle(self, lanes: Iterable[int], second: Value | None = None) -> Value:
        """Select `lanes` from the concatenation of this vector and `second`."""
        order = list(lanes)
        mask = ir.VectorType(I32, len(order))(order)
        return Value(get_builder().shuffle_vector(self.ir, (second or self).ir, mask))

    def view(self, value_type: ir.Type) -> Value:
        """Reinterpret the bits. A vector stays a vector, with elements of a scalar `value_type`."""
        if isinstance(self.type, ir.VectorType) and not isinstance(value_type, ir.VectorType):
            bit_count = self.type.count * _get_element_bits(self.type)
            value_type = ir.VectorType(value_type, bit_count // _get_element_bits(value_type))
        return Value(get_builder().bitcast(self.ir, value_type))

    def cast(self, instruction: str, value_type: ir.Type) -> Value:
        """Convert each lane to `value_type` with the LLVM `instruction`."""
        if isinstance(self.type, ir.VectorType):
            value_type = ir.VectorType(_get_element_type(value_type), self.type.count)
        return Value(getattr(get_builder(), instruction)(self.ir, value_type))


class Variable:
    """A mutable value, which a run-time loop carries between iterations."""

    def __init__(self, initial: Value) -> None:
        self._slot = cgutils.alloca_once(get_builder(), initial.type)
        self.set(initial)

    def get(self) -> Value:
        return Value(get_builder().load(self._slot))

    def set(self, value: Value) -> None:
        get_builder().store(value.ir, self._slot)


class Strided(NamedTuple):
    """Rows that are `stride` bytes apart: integers in Numba code, and `Value`s in an emitter."""

    address: Any
    stride: Any

    def get_row(self, index: Value | int) -> Value:
        return self.address + self.stride * index


def constant(value_type: ir.Type, value: float) -> Value:
    return Value(
        value_type([value] * value_type.count if isinstance(value_type, ir.VectorType) else value)
    )


def loop(stop: Value, step: int = 1) -> Iterator[Value]:
    """Emit a run-time loop from 0 to `stop`, and yield its index once."""
    with cgutils.for_range_slice(get_builder(), I64(0), stop.ir, I64(step)) as (index, _):
        yield Value(index)


def if_then(condition: Value) -> AbstractContextManager[object]:
    return get_builder().if_then(condition.ir)


def build_vector(scalars: list[Value]) -> Value:
    vector = ir.VectorType(scalars[0].type, len(scalars))(None)
    for lane, scalar in enumerate(scalars):
        vector = get_builder().insert_element(vector, scalar.ir, I32(lane))
    return Value(vector)


def broadcast(scalar: Value, lanes: int) -> Value:
    return constant(ir.VectorType(scalar.type, lanes), 0).coerce(scalar)


def make_byte_table(values: list[int], lanes: int) -> Value:
    """Pad `values` to 16 bytes and repeat them, as `Target.lookup_levels` requires."""
    padded = [value % 256 for value in values] + [0] * (16 - len(values))
    return Value(ir.VectorType(I8, 4 * lanes)(padded * (lanes // 4)))


def unsigned_minimum(left: Value, right: Value) -> Value:
    """Return the minimum of each pair of unsigned bytes."""
    return call(f"llvm.umin.v{left.type.count}i8", left.type, left, right)


def allocate_stack(nbytes: int) -> Value:
    """Return the address of `nbytes` on the stack, uninitialised and aligned to 64 bytes."""
    # Numba's `alloca_once` would clear it on every call, and LLVM takes seconds to optimise that.
    with get_builder().goto_entry_block():
        slot = get_builder().alloca(ir.ArrayType(I8, nbytes))
    slot.align = 64
    return Value(get_builder().ptrtoint(slot, I64))


def define_constant_bytes(name: str, data: bytes) -> Value:
    """Return the address of the module's constant `name`, defined as `data` on first use."""
    module = get_builder().module
    if name not in module.globals:
        array = cgutils.global_constant(module, name, cgutils.make_bytearray(data))
        array.align = 64
    return Value(get_builder().ptrtoint(module.globals[name], I64))


def fence() -> None:
    """Stop LLVM from moving or merging loads across this point, which would spill registers."""
    get_builder().asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


def to_pointer(address: Value, value_type: ir.Type) -> ir.Value:
    return get_builder().inttoptr(address.ir, value_type.as_pointer())


def load(value_type: ir.Type, address: Value) -> Value:
    return Value(get_builder().load(to_pointer(address, value_type), align=1, typ=value_type))


def store(address: Value, value: Value) -> None:
    get_builder().store(value.ir, to_pointer(address, value.type), align=1)


def call(name: str, return_type: ir.Type, *arguments: Value) -> Value:
    signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(get_builder().module, signature, name)
    return Value(get_builder().call(function, [argument.ir for argument in arguments]))


def call_indirect(function: Value, *items: Value | tuple[Value, ...]) -> None:
    """Call the void function at address `function`. Tuples in `items` are flattened."""
    arguments = [
        member for item in items for member in (item if isinstance(item, tuple) else [item])
    ]
    signature = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
    get_builder().call(to_pointer(function, signature), [value.ir for value in arguments])


def define_function(
    module: ir.Module, name: str, argument_count: int, emit: Callable[..., object]
) -> ir.Function:
    """Add a void function of int64 arguments to `module`, with the body that `emit` generates."""
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * argument_count), name)
    function.attributes.add("nounwind")
    with use_builder(ir.IRBuilder(function.append_basic_block())):
        emit(*map(Value, function.args))
        get_builder().ret_void()
    return function


def _call_float_intrinsic(name: str, vector: Value, *others: Value) -> Value:
    return call(f"llvm.{name}.v{vector.type.count}f32", vector.type, vector, *others)


def prefetch(address: Value) -> None:
    is_write, locality, cache_type = (constant(I32, flag) for flag in (0, 3, 1))
    call(
        "llvm.prefetch.p0",
        ir.VoidType(),
        Value(to_pointer(address, I8)),
        is_write,
        locality,
        cache_type,
    )


def prefetch_range(address: Value, nbytes: int) -> None:
    for offset in range(0, nbytes, CACHE_LINE_BYTES):
        prefetch(address + offset)


def select(condition: Value, if_true: Value, if_false: Value | float) -> Value:
    return Value(get_builder().select(condition.ir, if_true.ir, if_true.coerce(if_false).ir))


def minimum(left: Value, right: Value | float) -> Value:
    return select(left < right, left, right)


def maximum(left: Value, right: Value | float) -> Value:
    return select(left.coerce(right) < left, left, right)


def clamp_min(vector: Value, floor: Value | float) -> Value:
    """Return at least `floor`. NaN propagates, as it does in `maximum`'s right operand only."""
    return maximum(vector.coerce(floor), vector)


def clamp_max(vector: Value, ceiling: Value | float) -> Value:
    return minimum(vector.coerce(ceiling), vector)


def mask_lanes(vector: Value, count: Value, fill: Value | float = 0.0) -> Value:
    """Replace the lanes from index `count` on, which may hold NaN, by `fill`."""
    lanes = Value(ir.VectorType(I32, vector.type.count)(list(range(vector.type.count))))
    return select(lanes < count.cast("trunc", I32), vector, fill)


def store_masked(address: Value, vector: Value, count: Value) -> None:
    """Store only the first `count` lanes, as another thread may be writing what follows."""
    with get_builder().if_else((count < vector.type.count).ir) as (partial, full):
        with partial:
            store(buffer := allocate_stack(4 * vector.type.count), vector)
            for offset in loop(count * 4, 4):
                store(address + offset, load(F32, buffer + offset))
        with full:
            store(address, vector)


def fma(left: Value, right: Value | float, addend: Value | float) -> Value:
    return _call_float_intrinsic("fma", left, left.coerce(right), left.coerce(addend))


def absolute(vector: Value) -> Value:
    return _call_float_intrinsic("fabs", vector)


def round_to_nearest(vector: Value) -> Value:
    return _call_float_intrinsic("rint", vector)


def load_float16(address: Value, lanes: int = LANES) -> Value:
    return load(ir.VectorType(F16, lanes), address).cast("fpext", F32)


def concatenate(vectors: list[Value]) -> Value:
    """Join `vectors`, whose count must be a power of two."""
    while len(vectors) > 1:
        lanes = range(2 * vectors[0].type.count)
        vectors = [a.shuffle(lanes, b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def split(vector: Value, part_count: int) -> list[Value]:
    size = vector.type.count // part_count
    return [vector.shuffle(range(part * size, (part + 1) * size)) for part in range(part_count)]


def reduce_lanes(vectors: list[Value], combine: Callable[..., Value] = Value.__add__) -> Value:
    """Reduce each of `vectors` to one lane of the result with `combine`, in a fixed order."""
    remaining, width = concatenate(vectors), vectors[0].type.count
    while width > 1:
        width //= 2
        low = [lane for lane in range(remaining.type.count) if lane // width % 2 == 0]
        remaining = combine(remaining.shuffle(low), remaining.shuffle(lane + width for lane in low))
    return remaining


def exp(x: Value) -> Value:
    return exp_unbounded(clamp_max(clamp_min(x, -87.0), 87.0))


def exp_unbounded(x: Value) -> Value:
    """Compute e**x as 2**n * e**r with |r| <= ln(2)/2, to within a few ULP."""
    rounding = 1.5 * 2**23 + 127  # a sum with this has n, and the exponent's bias, in its low bits
    biased = fma(x, 1.4426950408889634, rounding)
    n = biased - rounding
    r = fma(n, 2.12194440e-4, fma(n, -0.693359375, x))
    series = r.coerce(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = fma(series, r, coefficient)
    return series * (biased.view(I32) << 23).view(F32)


def _convert_argument(context: Any, ir_builder: Any, value: ir.Value, numba_type: Any) -> Any:
    if isinstance(numba_type, types.BaseTuple):
        fields = zip(cgutils.unpack_tuple(ir_builder, value), numba_type, strict=True)
        values = tuple(_convert_argument(context, ir_builder, *field) for field in fields)
        return (
            numba_type.instance_class(*values)
            if isinstance(numba_type, types.BaseNamedTuple)
            else values
        )
    target_type = types.float32 if isinstance(numba_type, types.Float) else types.int64
    return Value(context.cast(ir_builder, value, numba_type, target_type))


def vectorised(emit: Callable[..., Value | None], return_type: Any = types.void) -> Any:
    """Make `emit` callable from Numba code.

    Integers arrive as int64, floats as float32, and a tuple of them as that tuple of values.
    """

    def typer(typing_context: Any, *arguments: Any) -> Any:
        def generate(context: Any, ir_builder: Any, signature: Any, packed: Any) -> Any:
            pairs = zip(cgutils.unpack_tuple(ir_builder, packed[0]), arguments, strict=True)
            values = [
                _convert_argument(context, ir_builder, value, value_type)
                for value, value_type in pairs
            ]
            with use_builder(ir_builder):
                result = emit(*values)
            return result.ir if result else context.get_dummy_value()

        return return_type(types.StarArgTuple.from_types(arguments)), generate

    return intrinsic(typer)


def specialise_by_count(emit: Callable[..., None], max_count: int) -> Any:
    """Like `vectorised`, with an unrolled copy for each first argument from 1 to `max_count`."""

    def dispatch(actual_count: Value, *arguments: Any) -> None:
        for count in range(1, max_count + 1):
            with if_then(actual_count.equals(count)):
                emit(count, *arguments)

    return vectorised(dispatch)


def make_address_cast(value_type: Any) -> Any:
    """Return an intrinsic that casts an address to the Numba pointer or record `value_type`."""

    @intrinsic
    def convert(typing_context: Any, address: Any) -> Any:
        def generate(context: Any, ir_builder: Any, signature: Any, arguments: Any) -> Any:
            return ir_builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

        return value_type(types.int64), generate

    return convert


# The decorator of functions that only kernels call. Omitting the wrappers saves compile time.
_NO_WRAPPERS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
kernel_helper = njit(error_model="numpy", _nrt=False, **_NO_WRAPPERS)


@kernel_helper
def get_row(rows: Strided, index: int) -> int:
    """`Strided.get_row` for Numba code."""
    return rows.address + index * rows.stride


@kernel_helper
def strided_range(start: int, end: int, step: int) -> range:
    """Return a `range` that cannot raise for `step` 0, as a kernel must not raise."""
    return range(start, end, max(step, 1))


# Kernels take only integers: addresses, sizes, and floats by their bits.
as_float_pointer = make_address_cast(types.CPointer(types.float32))
as_byte_pointer = make_address_cast(types.CPointer(types.uint8))
as_int_pointer = make_address_cast(types.CPointer(types.int64))
as_int32_pointer = make_address_cast(types.CPointer(types.int32))
scalar_sqrt = vectorised(lambda x: call("llvm.sqrt.f32", F32, x), types.float32)
scalar_exp = vectorised(lambda x: exp(constant(FLOATS, 0).coerce(x))[0], types.float32)
call_routine = vectorised(call_indirect)
prefetch_address = vectorised(prefetch)
bits_to_float = vectorised(lambda bits: bits.cast("trunc", I32).view(F32), types.float32)
