"""The kernel over input elements. Each gathers from the windows that cover it, so there are no atomics.

For small strides, a thread handles a patch whose size is the stride. The elements of a patch are covered by the same
few windows, and each element's tap in those windows is a compile-time constant.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from . import methods
from .indexing import (
    BlockCoordinates,
    compute_offset,
    convert_float,
    divmod_unsigned,
    get_block_coordinates,
    make_accumulator,
    restore_strides,
    unravel_index,
)
from .norm_kernels import load_table_row
from .parameters import BlockConfig, KernelAxis, KernelSpec, PatchLoops
from .shared_math import kernel_math, table_layout
from .windows import compute_adaptive_start, ravel_tap


class _PatchElement(NamedTuple):
    phase: tl.tuple  # its position in the patch
    spatial: tl.tuple  # its coordinates in the input
    mask: tl.tensor


class _CandidateWindow(NamedTuple):
    """A window that may cover an element, along one axis."""

    window_index: tl.tensor
    position: tl.tensor  # of the element in the window
    exists: tl.tensor
    covers_element: tl.tensor


@triton.jit
def backward_kernel(
    grad_output_ptr: tl.tensor,
    grad_input_ptr: tl.tensor,
    saved_ptr: tl.tensor,
    input_ptr: tl.tensor,
    forward_table_ptr: tl.tensor,
    backward_table_ptr: tl.tensor,
    axes: tl.tuple,
    channel_count: tl.tensor,
    position_count: tl.tensor,
    input_strides: tl.tuple,
    output_strides: tl.tuple,
    output_numel: tl.tensor,
    grad_input_strides: tl.tuple,
    spec: KernelSpec,
    block: BlockConfig,
    loops: PatchLoops,
) -> None:
    """`saved_ptr` holds the coefficients of `"expected"` if `spec.coefficient_count`, and otherwise window offsets.

    If the tables are given, the backward pass of batch norm follows.
    """
    channel_count = channel_count * block.alignment
    grid_shape = (axes[0].patch_count, axes[1].patch_count, axes[2].patch_count)
    patch = get_block_coordinates(
        grid_shape,
        channel_count,
        position_count,
        first_channel=0,
        slice_size=block.channel_count,
        block=block,
    )
    output_strides = restore_strides(output_strides, block)
    grad_input_strides = restore_strides(grad_input_strides, block)
    candidate_count = tl.cast(axes[0].max_overlap, tl.int32) * axes[1].max_overlap * axes[2].max_overlap

    if backward_table_ptr is not None:
        mean = load_table_row(forward_table_ptr, table_layout.MEAN_ROW, patch.channel, channel_count)
        scale = load_table_row(forward_table_ptr, table_layout.SCALE_ROW, patch.channel, channel_count)
        grad_mean = load_table_row(backward_table_ptr, table_layout.GRAD_MEAN_ROW, patch.channel, channel_count)
        grad_variance = load_table_row(backward_table_ptr, table_layout.GRAD_VARIANCE_ROW, patch.channel, channel_count)

    grad_inputs: tl.tuple = ()  # stored only after all loads, so that the compiler can merge the repeated loads
    for element_index in tl.static_range(loops.shape[0] * loops.shape[1] * loops.shape[2]):
        element = _get_patch_element(element_index, patch, axes, loops)
        total = make_accumulator(patch.batch + patch.channel, spec)
        if input_ptr is not None:
            input_offset = compute_offset(patch, element.spatial, restore_strides(input_strides, block))
            value = convert_float(tl.load(input_ptr + input_offset, element.mask), total.dtype)
        for candidate in tl.range(candidate_count, loop_unroll_factor=loops.unroll_factor):
            steps_back = unravel_index(candidate, axes[1].max_overlap, axes[2].max_overlap)
            layer = _get_candidate_window(axes[0], patch.spatial[0], element.phase[0], steps_back[0])
            row = _get_candidate_window(axes[1], patch.spatial[1], element.phase[1], steps_back[1])
            column = _get_candidate_window(axes[2], patch.spatial[2], element.phase[2], steps_back[2])
            window = (layer.window_index, row.window_index, column.window_index)
            output_offset = compute_offset(patch, window, output_strides)
            tap = (layer.position, row.position, column.position)
            mask = patch.mask & layer.exists & row.exists & column.exists
            contribution = convert_float(tl.load(grad_output_ptr + output_offset, mask, other=0.0), total.dtype)
            contributes = layer.covers_element & row.covers_element & column.covers_element
            if spec.coefficient_count:
                contributes &= mask
                contribution *= _compute_tap_derivative(
                    saved_ptr + output_offset, output_numel * block.alignment, mask, value, tap, axes, spec
                )
            else:
                window_offset = tl.load(saved_ptr + output_offset, mask, other=0).to(tl.int32)
                contributes &= window_offset == ravel_tap(tap, axes)
            total = tl.where(contributes, total + contribution, total)
        if backward_table_ptr is not None:
            total = kernel_math.compute_norm_grad_input(total, value - mean, scale, grad_mean, grad_variance)
        grad_inputs += (convert_float(total, grad_input_ptr.dtype.element_ty),)
    _store_patch(grad_input_ptr, grad_input_strides, grad_inputs, patch, axes, loops)


@triton.jit
def _store_patch(
    grad_input_ptr: tl.tensor,
    strides: tl.tuple,
    values: tl.tuple,
    patch: BlockCoordinates,
    axes: tl.tuple,
    loops: PatchLoops,
) -> None:
    for index in tl.static_range(0, len(values), loops.store_width):
        element = _get_patch_element(index, patch, axes, loops)
        offset = compute_offset(patch, element.spatial, strides)
        if loops.store_width == 1:
            tl.store(grad_input_ptr + offset, values[index], element.mask)
        else:  # separate strided stores would write partially filled memory sectors
            if loops.store_width == 2:
                row_values = tl.join(values[index], values[index + 1])
            else:
                even_values = tl.join(values[index], values[index + 2])
                odd_values = tl.join(values[index + 1], values[index + 3])
                row_values = tl.join(even_values, odd_values).reshape(offset.shape[0], offset.shape[1], 4)
            aligned_offset = offset // loops.store_width * loops.store_width  # a no-op that proves the alignment
            row_offsets = aligned_offset[:, :, None] + tl.arange(0, loops.store_width)
            tl.store(grad_input_ptr + row_offsets, row_values, element.mask[:, :, None])


@triton.jit
def _get_patch_element(
    element_index: tl.constexpr, patch: BlockCoordinates, axes: tl.tuple, loops: PatchLoops
) -> _PatchElement:
    phase = unravel_index(element_index, loops.shape[1], loops.shape[2])
    mask = patch.mask
    spatial: tl.tuple = ()
    for dim in tl.static_range(3):
        spatial += (patch.spatial[dim] * loops.shape[dim] + phase[dim],)
        if axes[dim].has_partial_patch:
            mask &= spatial[dim] < axes[dim].size
    return _PatchElement(phase, spatial, mask)


@triton.jit
def _get_candidate_window(
    axis: KernelAxis, patch_index: tl.tensor, phase: tl.tensor, steps_back: tl.tensor
) -> _CandidateWindow:
    """Return the window that is `steps_back` before the last one that starts at or before the element."""
    if axis.is_adaptive:
        last_window, _ = divmod_unsigned((patch_index + 1) * axis.window_count - 1, axis.size)
        window_index = last_window - steps_back
        position = patch_index - compute_adaptive_start(axis, window_index)
        covers_element = (window_index + 1) * axis.size > patch_index * axis.window_count
    else:
        if axis.is_patched:
            last_window = patch_index + (phase + axis.padding) // axis.stride
            remainder = (phase + axis.padding) % axis.stride
        else:
            last_window, remainder = divmod_unsigned(patch_index + axis.padding, axis.stride)
        window_index = last_window - steps_back
        distance = tl.cast(remainder + steps_back * axis.stride, patch_index.dtype)
        position = distance // axis.dilation
        covers_element = (distance % axis.dilation == 0) & (position < axis.kernel_size)
    unsigned_index = window_index.to(tl.uint64 if window_index.dtype == tl.int64 else tl.uint32)
    return _CandidateWindow(window_index, position, unsigned_index < axis.window_count, covers_element)


@triton.jit
def _compute_tap_derivative(
    coefficients_ptr: tl.tensor,
    output_numel: tl.tensor,
    mask: tl.tensor,
    value: tl.tensor,
    tap: tl.tuple,
    axes: tl.tuple,
    spec: KernelSpec,
) -> tl.tensor:
    max_offset = tl.load(coefficients_ptr, mask, other=0.0)
    coefficients_ptr += output_numel
    strength = tl.load(coefficients_ptr, mask, other=0.0)
    method_coefficients: tl.tuple = ()
    for _ in tl.static_range(spec.coefficient_count - 2):
        coefficients_ptr += output_numel
        method_coefficients += (tl.load(coefficients_ptr, mask, other=0.0),)
    is_max = (max_offset == ravel_tap(tap, axes)).to(strength.dtype)
    derivative = methods.compute_tap_derivative(method_coefficients, value, tap, spec)
    return kernel_math.blend_with_max(strength, derivative, is_max)
