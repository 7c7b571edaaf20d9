"""Scalars and SIMD vectors that emit LLVM IR when Python operates on them. Python numbers mix freely with both."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from .ir_builder import call_intrinsic, get_bit_width, get_builder

BOOL = ir.IntType(1)
I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F16 = ir.HalfType()
F32 = ir.FloatType()
F64 = ir.DoubleType()

# A `Value`, or a Python number where the kernel is specialized for it. Kernel code treats both alike, and Python folds
# the constants, so the type of a result depends on the kernel variant and cannot be stated statically.
type Operand = Any

_Instruction = Callable[..., ir.Value]


def _make_operator(
    integer_instruction: _Instruction | None = None,
    float_instruction: _Instruction | None = None,
    *,
    is_reflected: bool = False,
) -> Callable[["Value", Operand], "Value"]:
    def emit_operator(self: "Value", other: Operand) -> "Value":
        operands = _broadcast(other, self) if is_reflected else _broadcast(self, other)
        if self.is_float and float_instruction:
            return Value(float_instruction(get_builder(), *operands, flags=("nsz", "contract")))
        if not self.is_float and integer_instruction:
            return Value(integer_instruction(get_builder(), *operands))
        raise TypeError(f"this operator does not support dtype {self.dtype}")

    return emit_operator


def _make_comparison(symbol: str) -> Callable[["Value", Operand], "Value"]:
    def emit_comparison(self: "Value", other: Operand) -> "Value":
        compare = get_builder().fcmp_ordered if self.is_float else get_builder().icmp_signed
        return Value(compare(symbol, *_broadcast(self, other)))

    return emit_comparison


class Value:
    """A run-time scalar or vector. `//` and `%` require non-negative operands, and `>>` is a logical shift."""

    def __init__(self, ir_value: ir.Value) -> None:
        self._ir_value = ir_value
        self.ir_type = ir_value.type

    @property
    def ir_value(self) -> ir.Value:
        return self._ir_value

    @property
    def lane_count(self) -> int:
        """The length of a vector, or 0 for a scalar."""
        return self.ir_type.count if isinstance(self.ir_type, ir.VectorType) else 0

    @property
    def dtype(self) -> ir.Type:
        return self.ir_type.element if self.lane_count else self.ir_type

    @property
    def is_float(self) -> bool:
        return not isinstance(self.dtype, ir.IntType)

    __add__ = __radd__ = _make_operator(ir.IRBuilder.add, ir.IRBuilder.fadd)
    __mul__ = __rmul__ = _make_operator(ir.IRBuilder.mul, ir.IRBuilder.fmul)
    __sub__ = _make_operator(ir.IRBuilder.sub, ir.IRBuilder.fsub)
    __rsub__ = _make_operator(ir.IRBuilder.sub, ir.IRBuilder.fsub, is_reflected=True)
    __truediv__ = _make_operator(float_instruction=ir.IRBuilder.fdiv)
    __rtruediv__ = _make_operator(float_instruction=ir.IRBuilder.fdiv, is_reflected=True)
    __floordiv__ = _make_operator(ir.IRBuilder.udiv)
    __rfloordiv__ = _make_operator(ir.IRBuilder.udiv, is_reflected=True)
    __mod__ = _make_operator(ir.IRBuilder.urem)
    __and__ = __rand__ = _make_operator(ir.IRBuilder.and_)
    __or__ = __ror__ = _make_operator(ir.IRBuilder.or_)
    __xor__ = _make_operator(ir.IRBuilder.xor)
    __lshift__ = _make_operator(ir.IRBuilder.shl)
    __rshift__ = _make_operator(ir.IRBuilder.lshr)
    __lt__ = _make_comparison("<")
    __le__ = _make_comparison("<=")
    __gt__ = _make_comparison(">")
    __ge__ = _make_comparison(">=")
    __eq__ = _make_comparison("==")  # type: ignore[assignment]

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only at run time, so it has no truth value: use emit_if() or where()")

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        return Value(call_intrinsic("fabs", [self.ir_type], self.ir_type, self.ir_value))

    def sqrt(self) -> "Value":
        return Value(call_intrinsic("sqrt", [self.ir_type], self.ir_type, self.ir_value))

    def is_in_range(self, stop: Operand) -> "Value":
        """Return `0 <= self < stop`, in one unsigned comparison."""
        return Value(get_builder().icmp_unsigned("<", *_broadcast(self, stop)))

    def any(self) -> "Value":
        return Value(call_intrinsic("vector.reduce.or", [self.ir_type], BOOL, self.ir_value))

    def bitcast(self, dtype: ir.Type) -> "Value":
        return Value(get_builder().bitcast(self.ir_value, make_ir_type(dtype, self.lane_count)))

    def to(self, dtype: ir.Type) -> "Value":
        """Convert to `dtype`, rounding floats toward zero. Integers of fewer than 32 bits are unsigned."""
        if dtype == self.dtype:
            return self
        is_to_float = not isinstance(dtype, ir.IntType)
        if self.dtype == BOOL and is_to_float:
            return where(self, full(1, dtype, self.lane_count), 0)
        builder = get_builder()
        is_widening = get_bit_width(dtype) > get_bit_width(self.dtype)
        if self.is_float and is_to_float:
            convert = builder.fpext if is_widening else builder.fptrunc
        elif self.is_float:
            convert = builder.fptosi
        elif is_to_float:
            convert = builder.sitofp
        elif is_widening:
            convert = builder.sext if get_bit_width(self.dtype) >= 32 else builder.zext
        else:
            convert = builder.trunc
        return Value(convert(self.ir_value, make_ir_type(dtype, self.lane_count)))

    def make_opaque(self) -> "Value":
        """Return the same value behind an optimization barrier, which costs no instruction."""
        if not self.lane_count:
            signature = ir.FunctionType(self.ir_type, [self.ir_type])
            return Value(get_builder().asm(signature, "", "=r,0", [self.ir_value], side_effect=False))
        floats = self.bitcast({32: F32, 64: F64}[get_bit_width(self.dtype)])
        fenced = call_intrinsic("arithmetic.fence", [floats.ir_type], floats.ir_type, floats.ir_value)
        return Value(fenced).bitcast(self.dtype)

    def shuffle(self, indices: Sequence[int], other: "Value | None" = None) -> "Value":
        """Return the lanes at `indices` of this vector concatenated with `other`."""
        second = self if other is None else other
        return Value(get_builder().shuffle_vector(self.ir_value, second.ir_value, make_vector(indices, I32).ir_value))


class Variable(Value):
    """A mutable value, which run-time loops and branches can assign."""

    def __init__(self, initial_value: Value) -> None:
        self.ir_type = initial_value.ir_type
        self._stack_slot = cgutils.alloca_once(get_builder(), self.ir_type)
        self.set(initial_value)

    @property
    def ir_value(self) -> ir.Value:
        return get_builder().load(self._stack_slot)

    def get(self) -> Value:
        """Return the current value, which later assignments do not change."""
        return Value(self.ir_value)

    def set(self, value: Operand) -> None:
        get_builder().store(_to_ir_value(value, self.ir_type), self._stack_slot)

    def __iadd__(self, other: Operand) -> "Variable":
        self.set(self + other)
        return self


def make_ir_type(dtype: ir.Type, lane_count: int) -> ir.Type:
    return ir.VectorType(dtype, lane_count) if lane_count else dtype


def make_vector(numbers: Sequence[float], dtype: ir.Type) -> Value:
    return Value(ir.Constant(ir.VectorType(dtype, len(numbers)), list(numbers)))


def arange(lane_count: int, dtype: ir.Type) -> Value:
    return make_vector(range(lane_count), dtype)


def full(value: Operand, dtype: ir.Type, lane_count: int = 0) -> Value:
    """Convert `value` to `dtype`, and broadcast it to `lane_count` lanes."""
    return Value(_to_ir_value(cast(value, dtype), make_ir_type(dtype, lane_count)))


def cast(value: Operand, dtype: ir.Type) -> Operand:
    """Convert a `Value` to `dtype`. A Python number stays a compile-time constant."""
    return value.to(dtype) if isinstance(value, Value) else value


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Operand:
    if not isinstance(condition, Value):
        return if_true if condition else if_false
    operands = _broadcast(if_true, if_false, min_lane_count=condition.lane_count)
    return Value(get_builder().select(condition.ir_value, *operands))


def maximum(first: Operand, second: Operand) -> Operand:
    """Return `second` if either is NaN, as x86's instruction does."""
    return where(first > second, first, second)


def minimum(first: Operand, second: Operand) -> Operand:
    """Return `second` if either is NaN, as x86's instruction does."""
    return where(first < second, first, second)


def clamp(value: Operand, min_value: Operand, max_value: Operand) -> Operand:
    return minimum(maximum(value, min_value), max_value)


def interleave(vectors: Sequence[Value]) -> list[Value]:
    """Return lane 0 of each vector, then lane 1 of each, and so on, split into as many vectors."""
    lane_count = vectors[0].lane_count
    parts = list(vectors)
    while len(parts) > 1:
        pairs = zip(parts[::2], [*parts[1::2], None], strict=False)
        parts = [first.shuffle(range(2 * first.lane_count), second) for first, second in pairs]
    concatenated = parts[0]
    indices = [index * lane_count + lane for lane in range(lane_count) for index in range(len(vectors))]
    return [concatenated.shuffle(indices[start : start + lane_count]) for start in range(0, len(indices), lane_count)]


def _broadcast(*operands: Operand, min_lane_count: int = 0) -> list[ir.Value]:
    """Give all operands the dtype of the first `Value` among them, and the largest lane count."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    lane_count = max(min_lane_count, *[value.lane_count for value in values])
    ir_type = make_ir_type(values[0].dtype, lane_count)
    return [_to_ir_value(operand, ir_type) for operand in operands]


def _to_ir_value(operand: Operand, ir_type: ir.Type) -> ir.Value:
    lane_count = ir_type.count if isinstance(ir_type, ir.VectorType) else 0
    dtype = ir_type.element if lane_count else ir_type
    if not isinstance(operand, Value):
        number = int(operand) % 2**dtype.width if isinstance(dtype, ir.IntType) else float(operand)
        return ir.Constant(ir_type, [number] * lane_count if lane_count else number)
    if lane_count and not operand.lane_count:
        first_lane = get_builder().insert_element(ir.Constant(ir_type, ir.Undefined), operand.ir_value, I32(0))
        return Value(first_lane).shuffle([0] * lane_count).ir_value
    return operand.ir_value
