"""Vector loads and stores on raw tensor memory. Loads widen float16 and bfloat16 to float32."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from llvmlite import ir
from numba.core import cgutils

from .control_flow import emit_branches
from .ir_builder import call_function, call_intrinsic, get_bit_width, get_builder, get_status_address
from .vector import BOOL, F16, F32, F64, I8, I16, I32, I64, Operand, Value, Variable, arange, full, make_ir_type, where

_ALIGNMENT = 64  # bytes: a cache line, and the widest vector
_STORAGE_DTYPES = {
    "float32": F32,
    "float64": F64,
    "float16": F16,
    "bfloat16": I16,
    "uint8": I8,
    "int32": I32,
    "int64": I64,
}
_WIDENED_DTYPE_NAMES = {"float16": "float32", "bfloat16": "float32", "uint8": "int32"}


@dataclass
class Array:
    """A typed pointer. `array + offset` advances it by `offset` elements."""

    address: Value
    dtype_name: str
    computes_in_float64: bool = False

    def __post_init__(self) -> None:
        self.compute_dtype_name = _WIDENED_DTYPE_NAMES.get(self.dtype_name, self.dtype_name)
        if self.computes_in_float64 and self.compute_dtype_name == "float32":
            self.compute_dtype_name = "float64"
        self.compute_dtype = _STORAGE_DTYPES[self.compute_dtype_name]
        self.storage_dtype = _STORAGE_DTYPES[self.dtype_name]
        self.itemsize = get_bit_width(self.storage_dtype) // 8

    @staticmethod
    def allocate_on_stack(dtype_name: str, length: int) -> "Array":
        stack_slot = cgutils.alloca_once(get_builder(), _STORAGE_DTYPES[dtype_name], length)
        stack_slot.align = _ALIGNMENT
        return Array(Value(get_builder().ptrtoint(stack_slot, I64)), dtype_name)

    @staticmethod
    @contextlib.contextmanager
    def allocate_on_heap(dtype_name: str, length: Value) -> Iterator["Array"]:
        """If `malloc` fails, the body of the `with` block is skipped and the kernel's caller raises."""
        byte_count = length * (get_bit_width(_STORAGE_DTYPES[dtype_name]) // 8) + _ALIGNMENT
        pointer = call_function("malloc", I8.as_pointer(), byte_count.ir_value)
        address = Value(get_builder().ptrtoint(pointer, I64))
        for is_allocated in emit_branches(~(address == 0)):
            if is_allocated:
                yield Array((address + (_ALIGNMENT - 1)) & -_ALIGNMENT, dtype_name)
                call_function("free", ir.VoidType(), pointer)
            else:
                Array(Value(get_status_address()), "int64").store(byte_count)

    def __add__(self, offset: Operand) -> "Array":
        return replace(self, address=self.address + offset * self.itemsize)

    def select_address(self, condition: Operand, other_address: Value) -> "Array":
        """Point to `other_address` unless `condition` is true, which is cheaper than masking a vector."""
        return replace(self, address=where(condition, self.address, other_address))

    def load(self, lane_count: int = 0, mask: Value | None = None, step: int = 1, start: int = 0) -> Value:
        """Load the elements `[start::step]`. Without a `mask`, all `lane_count * step` elements must be readable."""
        element_count = lane_count * step
        pointer = self._get_pointer(element_count)
        if self.dtype_name == "bfloat16" and step % 2 == 0 and mask is None:
            # Each element is one half of a 32-bit word, so a shift or a mask replaces a shuffle.
            word_count = element_count // 2
            word_pointer = get_builder().bitcast(pointer, make_ir_type(I32, word_count).as_pointer())
            words = Value(get_builder().load(word_pointer, align=2))
            float_bits = words & 0xFFFF0000 if start % 2 else words << 16
            return float_bits.bitcast(F32).shuffle(range(start // 2, word_count, step // 2)).to(self.compute_dtype)
        if mask is None:
            stored = Value(get_builder().load(pointer, align=self.itemsize))
        else:
            indices = [index // step if index % step == start else lane_count for index in range(element_count)]
            element_mask = mask.shuffle(indices, full(0, BOOL, lane_count))
            stored = self._load_masked("masked.load", pointer, element_mask)
        elements = self._to_compute_dtype(stored)
        return elements.shuffle(range(start, element_count, step)) if step > 1 else elements

    def load_prefix(self, count: Value, lane_count: int) -> Value:
        """Load `count` elements, and fill the remaining lanes with zeros."""
        result = Variable(full(0, self.compute_dtype, lane_count))
        for is_full_vector in emit_branches(count >= lane_count):
            mask = None if is_full_vector else make_prefix_mask(count, lane_count)
            result.set(self.load(lane_count, mask))
        return result.get()

    def gather(self, offsets: Value, mask: Value) -> Value:
        addresses = offsets * self.itemsize + self.address
        pointer_type = ir.VectorType(self.storage_dtype.as_pointer(), offsets.lane_count)
        pointers = get_builder().inttoptr(addresses.ir_value, pointer_type)
        return self._to_compute_dtype(self._load_masked("masked.gather", pointers, mask))

    def gather_unmasked(self, offsets: Value) -> Value:
        """Load each lane as a scalar, which is faster than a masked gather. All `offsets` must be readable."""
        builder = get_builder()
        offset_buffer = Array.allocate_on_stack("int32" if offsets.dtype == I32 else "int64", offsets.lane_count)
        offset_buffer.store(offsets)
        offset_buffer.address = offset_buffer.address.make_opaque()  # reloading is cheaper than extracting each lane
        stored = full(0, self.storage_dtype, offsets.lane_count).ir_value
        for lane in range(offsets.lane_count):
            element = self + (offset_buffer + lane).load().to(I64)
            stored = builder.insert_element(stored, builder.load(element._get_pointer(0)), I32(lane))
        return self._to_compute_dtype(Value(stored))

    def prefetch(self) -> None:
        pointer = get_builder().inttoptr(self.address.ir_value, I8.as_pointer())
        options = (I32(0), I32(2), I32(1))  # for reading, into the L2 cache, as data
        call_intrinsic("prefetch", [pointer.type], ir.VoidType(), pointer, *options)

    def store(self, value: Value, mask: Value | None = None, *, is_exact: bool = False) -> None:
        """`is_exact` asserts that the storage dtype represents `value` exactly, which skips the rounding."""
        stored = self._to_storage_dtype(value, is_exact=is_exact)
        pointer = self._get_pointer(value.lane_count)
        if mask is None:
            get_builder().store(stored.ir_value, pointer, align=self.itemsize)
        else:
            arguments = (stored.ir_value, pointer, I32(self.itemsize), mask.ir_value)
            call_intrinsic("masked.store", [stored.ir_type, pointer.type], ir.VoidType(), *arguments)

    def store_prefix(self, count: Value, value: Value, *, is_exact: bool = False) -> None:
        """Store the first `count` lanes of `value`."""
        for is_full_vector in emit_branches(count >= value.lane_count):  # masked stores are slow without AVX-512
            mask = None if is_full_vector else make_prefix_mask(count, value.lane_count)
            self.store(value, mask, is_exact=is_exact)

    def accumulate(self, value: Value) -> None:
        self.store(self.load(value.lane_count) + value)

    def _get_pointer(self, lane_count: int) -> ir.Value:
        return get_builder().inttoptr(self.address.ir_value, make_ir_type(self.storage_dtype, lane_count).as_pointer())

    def _load_masked(self, intrinsic_name: str, pointer: ir.Value, mask: Value) -> Value:
        zeros = full(0, self.storage_dtype, mask.lane_count)
        arguments = (pointer, I32(self.itemsize), mask.ir_value, zeros.ir_value)
        return Value(call_intrinsic(intrinsic_name, [zeros.ir_type, pointer.type], zeros.ir_type, *arguments))

    def _to_compute_dtype(self, stored: Value) -> Value:
        if self.dtype_name == "float16":
            stored = stored.to(F32)
        elif self.dtype_name == "bfloat16":  # the upper half of a float32
            lane_count = stored.lane_count
            indices = [index for lane in range(lane_count) for index in (lane_count + lane, lane)]
            halves = stored.shuffle(indices, full(0, I16, lane_count))
            stored = Value(get_builder().bitcast(halves.ir_value, make_ir_type(F32, lane_count)))
        return stored.to(self.compute_dtype)

    def _to_storage_dtype(self, value: Value, *, is_exact: bool) -> Value:
        if self.itemsize == 2:
            value = value.to(F32)  # few CPUs convert float64 to 16 bits directly
        if self.dtype_name != "bfloat16":
            return value.to(self.storage_dtype)
        bits = value.bitcast(I32)
        if not is_exact:  # round to nearest even; these NaNs have no low bits that could carry
            bits = bits + 0x7FFF + ((bits >> 16) & 1)
        return (bits >> 16).to(I16)


def make_prefix_mask(count: Value, lane_count: int) -> Value:
    """Return a mask that is true in the first `count` lanes."""
    return arange(lane_count, I32) < count.to(I32)
