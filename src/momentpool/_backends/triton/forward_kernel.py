"""The kernel over windows. It pools, or stores the coefficients from which the gradient of `"expected"` is computed."""

from typing import NamedTuple

import triton
import triton.language as tl

from . import methods
from .indexing import compute_offset, convert_float, get_block_coordinates, make_accumulator, restore_strides
from .norm_kernels import load_table_row
from .parameters import BlockConfig, KernelSpec, TapLoops
from .shared_math import kernel_math, rng, table_layout
from .window_reduction import MaxResult, clamp_to_finite, load_selected_tap, reduce_max, sum_mass, sum_scaled_mass
from .windows import WindowBlock, compute_bounds, count_taps, remove_fusion, unravel_tap


class _Sizes(NamedTuple):
    axes: tl.tuple
    channel_count: tl.tensor
    position_count: tl.tensor
    input_strides: tl.tuple
    output_strides: tl.tuple


class _BlockSlice(NamedTuple):
    """Some or all channels of a program's block."""

    windows: WindowBlock
    uniforms: tl.tuple  # 0.5 if the mode does not sample
    output_offset: tl.tensor


@triton.jit
def forward_kernel(
    input_ptr: tl.tensor,
    output_ptr: tl.tensor,
    window_offsets_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    forward_table_ptr: tl.tensor,
    selected_input_ptr: tl.tensor,
    strength_ptr: tl.tensor,
    strength_value: tl.float64,
    axes: tl.tuple,
    channel_count: tl.tensor,
    position_count: tl.tensor,
    input_strides: tl.tuple,
    output_strides: tl.tuple,
    output_numel: tl.tensor,
    spec: KernelSpec,
    block: BlockConfig,
    loops: TapLoops,
) -> None:
    """`strength_value` applies if `strength_ptr` is None. Channels and strides are divided by `block.alignment`."""
    sizes = _Sizes(
        axes,
        channel_count * block.alignment,
        position_count,
        restore_strides(input_strides, block),
        restore_strides(output_strides, block),
    )
    strength_dtype: tl.constexpr = tl.float64 if spec.computes_in_float64 else tl.float32
    strength = tl.full((), strength_value if strength_ptr is None else tl.load(strength_ptr), strength_dtype)

    is_done = False
    if not spec.coefficient_count:
        full_block = _get_block_slice(
            input_ptr, seed_ptr, forward_table_ptr, sizes, spec, block, first_channel=0, slice_size=block.channel_count
        )
        windows = full_block.windows
        if strength > 0:
            sums = sum_mass(windows, scale=None, unroll_factors=loops.unroll_factors)
            value, window_offset = methods.compute_output(
                windows, sums, full_block.uniforms, loops.register_tap_count, spec, loops
            )
            if strength < 1:
                max_result = reduce_max(windows, loops.register_tap_count)
                value, window_offset = _apply_strength(value, window_offset, max_result, strength, full_block, spec)
            is_done = tl.min(kernel_math.is_fast_path_eligible(sums.total, sums.min_value).to(tl.int32)) == 1
        else:
            value, window_offset, _ = reduce_max(windows, loops.register_tap_count)
            is_done = True
        _store_output(
            output_ptr,
            window_offsets_ptr,
            indices_ptr,
            selected_input_ptr,
            full_block,
            value,
            window_offset,
            loops.register_tap_count,
            spec,
            loops,
        )

    if not is_done:
        tl.debug_barrier()  # other threads wrote these outputs above
        # This rare path takes a few channels at a time, or its register use would slow down the fast path.
        for first_channel in range(0, block.channel_count, block.general_path_channel_count):
            block_slice = _get_block_slice(
                input_ptr,
                seed_ptr,
                forward_table_ptr,
                sizes,
                spec,
                block,
                first_channel,
                block.general_path_channel_count,
            )
            if spec.coefficient_count:
                _store_coefficients(output_ptr, output_numel * block.alignment, block_slice, strength, spec)
            else:
                _pool_general_path(
                    output_ptr, window_offsets_ptr, indices_ptr, selected_input_ptr, block_slice, strength, spec, loops
                )


@triton.jit
def _get_block_slice(
    input_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    forward_table_ptr: tl.tensor,
    sizes: _Sizes,
    spec: KernelSpec,
    block: BlockConfig,
    first_channel: tl.tensor,
    slice_size: tl.constexpr,
) -> _BlockSlice:
    axes = sizes.axes
    grid_shape = (axes[0].window_count, axes[1].window_count, axes[2].window_count)
    coordinates = get_block_coordinates(
        grid_shape, sizes.channel_count, sizes.position_count, first_channel, slice_size, block
    )
    spatial = coordinates.spatial
    bounds = (
        compute_bounds(axes[0], spatial[0]),
        compute_bounds(axes[1], spatial[1]),
        compute_bounds(axes[2], spatial[2]),
    )
    origin = (bounds[0].start, bounds[1].start, bounds[2].start)
    origin_ptr = input_ptr + compute_offset(coordinates, origin, sizes.input_strides)
    if spec.mode == "sample":
        output_index = coordinates.batch * sizes.channel_count + coordinates.channel
        for dim in tl.static_range(3):
            output_index = output_index * grid_shape[dim] + spatial[dim]
        seed = tl.load(seed_ptr)
        keys = rng.derive_keys(seed.to(tl.uint32), (seed >> 32).to(tl.uint32))
        uniforms = rng.generate_uniforms(output_index.to(tl.uint32) * rng.COUNTER_MULTIPLIER, keys, tl.float32)
    else:
        uniforms = (0.5, 0.5, 0.5, 0.5)
    output_offset = compute_offset(coordinates, spatial, sizes.output_strides)
    zero = make_accumulator(output_offset, spec)
    affine: tl.tuple = ()
    if forward_table_ptr is not None:
        scale = load_table_row(forward_table_ptr, table_layout.SCALE_ROW, coordinates.channel, sizes.channel_count)
        shift = load_table_row(forward_table_ptr, table_layout.SHIFT_ROW, coordinates.channel, sizes.channel_count)
        affine = (scale.to(zero.dtype), shift.to(zero.dtype))
    windows = WindowBlock(origin_ptr, coordinates.mask, bounds, axes, sizes.input_strides, zero, affine, spec.has_relu)
    return _BlockSlice(windows, uniforms, output_offset)


@triton.jit
def _apply_strength(
    value: tl.tensor,
    window_offset: tl.tensor,
    max_result: MaxResult,
    strength: tl.tensor,
    block_slice: _BlockSlice,
    spec: KernelSpec,
) -> tl.tuple:
    is_method_selected = kernel_math.is_method_selected(strength, block_slice.uniforms[3])
    if spec.mode == "expected":
        blended = clamp_to_finite(kernel_math.blend_with_max(strength, value, max_result.value), spec)
        value = tl.where(strength == 0, max_result.value, blended)
    else:
        value = tl.where(is_method_selected, value, max_result.value)
    return value, tl.where(is_method_selected, window_offset, max_result.window_offset)


@triton.jit
def _pool_general_path(
    output_ptr: tl.tensor,
    window_offsets_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    selected_input_ptr: tl.tensor,
    block_slice: _BlockSlice,
    strength: tl.tensor,
    spec: KernelSpec,
    loops: TapLoops,
) -> None:
    windows = block_slice.windows
    max_result = reduce_max(windows, unroll_factor=1)
    sums = sum_scaled_mass(windows, max_result)
    value, window_offset = methods.compute_output(
        windows, sums, block_slice.uniforms, register_tap_count=1, spec=spec, loops=loops
    )
    window_strength = tl.where(max_result.is_exceptional, 0.0, strength)
    value, window_offset = _apply_strength(value, window_offset, max_result, window_strength, block_slice, spec)
    _store_output(
        output_ptr,
        window_offsets_ptr,
        indices_ptr,
        selected_input_ptr,
        block_slice,
        value,
        window_offset,
        register_tap_count=1,
        spec=spec,
        loops=loops,
    )


@triton.jit
def _store_output(
    output_ptr: tl.tensor,
    window_offsets_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    selected_input_ptr: tl.tensor,
    block_slice: _BlockSlice,
    value: tl.tensor,
    window_offset: tl.tensor,
    register_tap_count: tl.constexpr,
    spec: KernelSpec,
    loops: TapLoops,
) -> None:
    windows = block_slice.windows
    tl.store(output_ptr + block_slice.output_offset, convert_float(value, output_ptr.dtype.element_ty), windows.mask)
    if selected_input_ptr is not None:
        tap = unravel_tap(window_offset, windows.axes)
        selected_input = load_selected_tap(remove_fusion(windows), tap, register_tap_count, loops.unroll_factors)
        selected_input = convert_float(selected_input, selected_input_ptr.dtype.element_ty)
        tl.store(selected_input_ptr + block_slice.output_offset, selected_input, windows.mask)
    if window_offsets_ptr is not None:
        if spec.has_relu:
            window_offset = kernel_math.gate_window_offset(window_offset, value, count_taps(windows.axes))
        tl.store(window_offsets_ptr + block_slice.output_offset, window_offset, windows.mask)
    if indices_ptr is not None:
        tap = unravel_tap(window_offset, windows.axes)
        flat_index = tl.zeros(window_offset.shape, tl.int64)
        for dim in tl.static_range(3):
            axis = windows.axes[dim]
            flat_index = flat_index * axis.size + windows.bounds[dim].start + tap[dim].to(tl.int64) * axis.dilation
        tl.store(indices_ptr + block_slice.output_offset, flat_index, windows.mask)


@triton.jit
def _store_coefficients(
    coefficients_ptr: tl.tensor,
    output_numel: tl.tensor,
    block_slice: _BlockSlice,
    strength: tl.tensor,
    spec: KernelSpec,
) -> None:
    """Store each coefficient in its own tensor of the output's shape, one after another."""
    windows = block_slice.windows
    coefficients_ptr += block_slice.output_offset
    max_result = reduce_max(windows, unroll_factor=1)
    coefficients = (max_result.window_offset.to(windows.zero.dtype), tl.where(max_result.is_exceptional, 0.0, strength))
    coefficients += methods.compute_coefficients(windows, sum_scaled_mass(windows, max_result), spec)
    for index in tl.static_range(len(coefficients)):
        tl.store(coefficients_ptr, coefficients[index], windows.mask)
        coefficients_ptr += output_numel
