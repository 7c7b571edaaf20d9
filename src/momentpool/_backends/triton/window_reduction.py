"""The reductions over a block of windows that all methods use."""

from typing import NamedTuple

import triton
import triton.language as tl

from .parameters import KernelAxis, KernelSpec
from .shared_math import kernel_math
from .windows import WindowBlock, count_taps, is_in_bounds, load_tap, ravel_tap, unravel_tap


class MassSums(NamedTuple):
    total: tl.tensor
    moments: tl.tuple  # about the center of each axis, times `get_moment_scale`
    scale: tl.tensor  # the factor in each mass
    min_value: tl.tensor


class MaxResult(NamedTuple):
    value: tl.tensor
    window_offset: tl.tensor
    is_exceptional: tl.tensor  # the window has a non-finite or masked value, so it is max pooled at any strength


@triton.jit
def sum_mass(windows: WindowBlock, scale: tl.tensor, unroll_factors: tl.tuple) -> MassSums:
    """If `scale` is None, the result is valid only where `kernel_math.is_fast_path_eligible`."""
    # Summing row by row makes the moment of a symmetric window exactly zero.
    axes = windows.axes
    negative_zero = windows.zero * -1.0  # the compiler eliminates an addition to -0.0, but not to 0.0
    total = negative_zero
    depth_moment = negative_zero
    height_moment = negative_zero
    width_moment = negative_zero
    min_value = windows.zero
    for layer in tl.range(axes[0].kernel_size, loop_unroll_factor=unroll_factors[0]):
        layer_mass = negative_zero
        layer_moment = negative_zero
        for row in tl.range(axes[1].kernel_size, loop_unroll_factor=unroll_factors[1]):
            row_mass = negative_zero
            row_moment = negative_zero
            for column in tl.range(axes[2].kernel_size, loop_unroll_factor=unroll_factors[2]):
                value = load_tap(windows, (layer, row, column))
                mass = (
                    kernel_math.compute_doubled_mass(value) if scale is None else kernel_math.compute_mass(value, scale)
                )
                min_value = tl.minimum(min_value, value)
                row_mass += mass
                row_moment = _add_moment(row_moment, mass, column, axes[2])
            layer_mass += row_mass
            layer_moment = _add_moment(layer_moment, row_mass, row, axes[1])
            width_moment += row_moment
        total += layer_mass
        depth_moment = _add_moment(depth_moment, layer_mass, layer, axes[0])
        height_moment += layer_moment
    moments = (depth_moment, height_moment, width_moment)
    return MassSums(total, moments, windows.zero + 2 if scale is None else scale, min_value)


@triton.jit
def sum_scaled_mass(windows: WindowBlock, max_result: MaxResult) -> MassSums:
    """The general path of `sum_mass`."""
    scale = kernel_math.compute_mass_scale(max_result.value, windows.zero + 1)
    return sum_mass(windows, scale, unroll_factors=(1, 1, 1))


@triton.jit
def get_moment_scale(axis: KernelAxis) -> tl.tensor:
    """Return the factor that makes offsets from the center integers. Multiplying a subnormal by 0.5 would round."""
    return 2 - tl.cast(axis.kernel_size % 2, tl.int32)


@triton.jit
def _add_moment(moment: tl.tensor, mass: tl.tensor, position: tl.tensor, axis: KernelAxis) -> tl.tensor:
    center_offset = get_moment_scale(axis) * (2 * position + 1 - axis.kernel_size) // 2
    return tl.where(center_offset == 0, moment, moment + mass * center_offset)


@triton.jit
def reduce_max(windows: WindowBlock, unroll_factor: tl.constexpr) -> MaxResult:
    first_tap = (windows.bounds[0].first_tap, windows.bounds[1].first_tap, windows.bounds[2].first_tap)
    max_offset = ravel_tap(first_tap, windows.axes) + windows.zero.to(tl.int32)
    max_value = windows.zero - kernel_math.INFINITY
    is_exceptional = windows.zero != 0
    for window_offset in tl.range(count_taps(windows.axes), loop_unroll_factor=unroll_factor):
        tap = unravel_tap(window_offset, windows.axes)
        value = load_tap(windows, tap)
        is_new_max = is_in_bounds(windows, tap) & kernel_math.is_new_max(value, max_value)
        max_offset = tl.where(is_new_max, window_offset, max_offset)
        max_value = tl.where(is_new_max, value, max_value)
        is_exceptional |= kernel_math.is_nonfinite_or_masked(value)
    return MaxResult(max_value, max_offset, is_exceptional)


@triton.jit
def clamp_to_finite(value: tl.tensor, spec: KernelSpec) -> tl.tensor:
    max_finite = tl.full((), spec.max_finite, value.dtype)
    return kernel_math.clamp(value, -max_finite, max_finite)


@triton.jit
def load_selected_tap(
    windows: WindowBlock, tap: tl.tuple, register_tap_count: tl.constexpr, kernel_size: tl.tuple
) -> tl.tensor:
    """Select among the taps if they are in registers, and otherwise load `tap` again."""
    if register_tap_count > 1:
        for layer in tl.static_range(kernel_size[0]):
            for row in tl.static_range(kernel_size[1]):
                row_value = load_tap(windows, (layer, row, 0))
                for column in tl.static_range(1, kernel_size[2]):
                    row_value = tl.where(tap[2] == column, load_tap(windows, (layer, row, column)), row_value)
                if row == 0:
                    layer_value = row_value
                layer_value = tl.where(tap[1] == row, row_value, layer_value)
            if layer == 0:
                value = layer_value
            value = tl.where(tap[0] == layer, layer_value, value)
    else:
        value = load_tap(windows, tap)
    return value
