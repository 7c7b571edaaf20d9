"""Compiles a kernel with Numba on first use, and caches it on disk."""

import array
import functools
import hashlib
import itertools
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path

import numba
import torch
from llvmlite import ir
from numba.core.ccallback import CFunc
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from .cache import compile_cached_cfunc
from .ir_builder import use_builder
from .memory import Array
from .threads import CALLBACK_TYPE, Callback, run_tiles
from .vector import Value

# Called as `kernel(tile_count, arguments)`. An int64 array with further arguments may follow, which is faster to pass.
Kernel = Callable[..., None]

_emitters_by_kernel_id: dict[str, Callable[[Value, Value, Iterator[Value]], None]] = {}


@functools.cache
def get_target_cpu() -> tuple[str, str, str]:
    """Return the target triple, CPU name and CPU features that Numba compiles for."""
    return cpu_target.target_context.codegen().magic_tuple()


def has_avx512() -> bool:
    _, _, features = get_target_cpu()
    return "+avx512f" in features


def get_lane_count(dtype: torch.dtype) -> int:
    """Return the number of lanes in a vector register. 16-bit floats are computed as float32."""
    register_bytes = 64 if has_avx512() else 32
    return register_bytes // max(dtype.itemsize, 4)


def get_dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def compile_kernel[Variant: Hashable](
    emit_body: Callable[[Variant, Value, Value, Iterator[Value]], None],
    variant: Variant,
    source_files: tuple[Path, ...],
) -> Kernel:
    """Compile a kernel, or load it from the disk cache.

    Args:
        emit_body: Called as `emit_body(variant, begin, end, arguments)` to emit the code for the tiles
            `range(begin, end)`. `arguments` yields the kernel's int64 arguments.
        variant: The compile-time parameters. Their `repr` is part of the cache key.
        source_files: The files outside this package whose code `emit_body` runs. An edit invalidates the cache.
    """
    cache_key = (emit_body.__qualname__, variant, get_target_cpu(), _hash_source_files(source_files))
    kernel_id = hashlib.sha256(repr(cache_key).encode()).hexdigest()[:32]
    _emitters_by_kernel_id[kernel_id] = functools.partial(emit_body, variant)

    def kernel(begin: int, end: int, arguments_address: int) -> None:
        _insert_kernel_body(kernel_id, begin, end, arguments_address)

    kernel.__name__ = kernel.__qualname__ = f"kernel_{kernel_id}"  # names the symbol and the cache file
    cfunc = compile_cached_cfunc(kernel, numba.void(numba.int64, numba.int64, numba.intp))
    assert cfunc.address is not None
    return functools.partial(_run_kernel, cfunc, CALLBACK_TYPE(cfunc.address))


@functools.cache
def _hash_source_files(source_files: tuple[Path, ...]) -> str:
    # Numba itself checks only the file that defines the compiled function.
    paths = [*sorted(Path(__file__).parent.glob("*.py")), *source_files]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


@intrinsic
def _insert_kernel_body(
    typing_context: object,
    kernel_id: numba.types.Type,
    begin: numba.types.Type,
    end: numba.types.Type,
    arguments_address: numba.types.Type,
) -> tuple[object, Callable[..., ir.Value]] | None:
    if not isinstance(kernel_id, numba.types.StringLiteral):
        return None  # Numba retries with the literal type

    def generate_code(
        context: numba.core.base.BaseContext, builder: ir.IRBuilder, signature: object, values: list[ir.Value]
    ) -> ir.Value:
        _, begin_value, end_value, address = values
        with use_builder(builder, status_address=address):
            buffer = Array(Value(address), "int64")
            arguments = ((buffer + index).load() for index in itertools.count(1))
            _emitters_by_kernel_id[kernel_id.literal_value](Value(begin_value), Value(end_value), arguments)
        return context.get_dummy_value()

    return numba.void(kernel_id, begin, end, arguments_address), generate_code


def _run_kernel(
    cfunc: CFunc,
    callback: Callback,
    tile_count: int,
    arguments: list[int],
    constant_arguments: "array.array[int] | None" = None,
) -> None:
    """`cfunc` is passed only to keep the machine code of `callback` alive."""
    buffer = array.array("q", [0, *arguments])  # element 0 receives the size of a failed allocation
    if constant_arguments:
        buffer += constant_arguments
    address, _ = buffer.buffer_info()
    run_tiles(callback, tile_count, address)
    if buffer[0]:
        raise torch.OutOfMemoryError(f"momentpool could not allocate {buffer[0]:,} bytes of scratch memory")
