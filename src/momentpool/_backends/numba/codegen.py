"""The entry point of every kernel: reads its arguments, and selects the loops for the variant."""

import functools
from collections.abc import Iterator

from ..._simd.memory import Array
from ..._simd.vector import F64, Value
from ..fusion import Fusion
from . import backward_gather, backward_scatter
from .forward_kernel import emit_forward
from .staging import KernelBody, TensorArgument, emit_staged
from .tiles import iterate_tiles
from .variant import KernelKind, KernelSpec, Sizes, Variant


def list_tensor_arguments(spec: KernelSpec) -> list[TensorArgument]:
    """Return the tensors whose addresses are the kernel's first arguments."""
    is_forward = spec.kind == KernelKind.FORWARD
    input = TensorArgument(spec.dtype_name, shaped_like="input")
    window_offsets = TensorArgument(spec.offset_dtype_name, shaped_like="output", is_written=is_forward)
    has_norm = spec.fusion == Fusion.NORM_RELU
    table = TensorArgument("float64" if spec.dtype_name == "float64" else "float32", shaped_like=None)
    if is_forward:
        output = TensorArgument(spec.dtype_name, shaped_like="output", is_written=True)
        indices = TensorArgument("int64" if spec.has_indices else None, shaped_like="output", is_written=True)
        seed = TensorArgument("int64", shaped_like=None)
        arguments = [input, output, window_offsets, indices, seed]
        if spec.fusion != Fusion.NONE:
            selected_input = output if spec.stores_selected_input else output._replace(dtype_name=None)
            arguments += [table, selected_input]
        return arguments
    grad_output = TensorArgument(spec.dtype_name, shaped_like="output")
    grad_input = TensorArgument(spec.dtype_name, shaped_like="input", is_written=True)
    arguments = [grad_output, grad_input, window_offsets if spec.kind == KernelKind.INDEX_BACKWARD else input]
    if has_norm:
        arguments += [input, table, table]
    return arguments


def emit_kernel(variant: Variant, begin: Value, end: Value, arguments: Iterator[Value]) -> None:
    tensor_arguments = list_tensor_arguments(variant.spec)
    arrays = [
        Array(next(arguments), tensor.dtype_name or "uint8", variant.spec.computes_in_float64)
        for tensor in tensor_arguments
    ]
    strength = next(arguments).bitcast(F64)
    sizes = Sizes.unflatten(arguments, variant)
    emit_body = _select_kernel_body(variant, strength)
    tiles = iterate_tiles(variant, sizes, begin, end)
    if variant.layout.is_staged:
        emit_staged(emit_body, variant, sizes, tiles, tensor_arguments, arrays)
    else:
        emit_body(variant, sizes, tiles, arrays)


def _select_kernel_body(variant: Variant, strength: Value) -> KernelBody:
    if variant.spec.kind == KernelKind.FORWARD:
        return functools.partial(emit_forward, strength=strength)
    if variant.spec.kind == KernelKind.EXPECTED_BACKWARD:
        return functools.partial(backward_scatter.emit_expected_backward, strength=strength)
    return backward_gather.emit_index_backward if variant.patch_axes else backward_scatter.emit_index_backward
