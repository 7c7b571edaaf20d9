"""The LLVM IR builder of the kernel that is being compiled, and calls of external functions."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils


class _KernelContext(NamedTuple):
    builder: ir.IRBuilder
    status_address: ir.Value


# Numba compiles under a global lock, so one stack serves all threads.
_context_stack: list[_KernelContext] = []


@contextlib.contextmanager
def use_builder(builder: ir.IRBuilder, status_address: ir.Value) -> Iterator[None]:
    """Emit into `builder` for the duration of the block."""
    _context_stack.append(_KernelContext(builder, status_address))
    try:
        yield
    finally:
        _context_stack.pop()


def get_builder() -> ir.IRBuilder:
    return _context_stack[-1].builder


def get_status_address() -> ir.Value:
    """Return the address of the int64 in which the kernel stores the size of a failed allocation."""
    return _context_stack[-1].status_address


def get_bit_width(dtype: ir.Type) -> int:
    if isinstance(dtype, ir.IntType):
        return dtype.width
    return {"half": 16, "float": 32, "double": 64}[str(dtype)]


def call_function(name: str, return_type: ir.Type, *arguments: ir.Value) -> ir.Value:
    builder = get_builder()
    signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def call_intrinsic(
    name: str, overload_types: Sequence[ir.Type], return_type: ir.Type, *arguments: ir.Value
) -> ir.Value:
    """Call `llvm.<name>`. LLVM selects the overload by the types that are appended to the name."""
    full_name = ".".join(["llvm", name, *map(_mangle_type, overload_types)])
    return call_function(full_name, return_type, *arguments)


def _mangle_type(ir_type: ir.Type) -> str:
    if isinstance(ir_type, ir.VectorType):
        return f"v{ir_type.count}{_mangle_type(ir_type.element)}"
    if isinstance(ir_type, ir.PointerType):
        return "p0"
    if isinstance(ir_type, ir.IntType):
        return str(ir_type)
    return f"f{get_bit_width(ir_type)}"
