"""A block of windows, and loads of their taps."""

from typing import NamedTuple

import triton
import triton.language as tl

from .indexing import convert_float, divmod_unsigned, unravel_index
from .parameters import KernelAxis


class AxisBounds(NamedTuple):
    start: tl.tensor  # the input coordinate of tap 0
    first_tap: tl.tensor  # the first in-bounds tap
    last_tap: tl.tensor


class WindowBlock(NamedTuple):
    origin_ptr: tl.tensor  # to tap (0, 0, 0), which may be out of bounds
    mask: tl.tensor
    bounds: tl.tuple
    axes: tl.tuple
    strides: tl.tuple
    zero: tl.tensor  # a block of zeros in the accumulation dtype
    affine: tl.tuple  # the scale and shift of a fused batch norm, or empty
    has_relu: tl.constexpr


@triton.jit
def compute_adaptive_start(axis: KernelAxis, window_index: tl.tensor) -> tl.tensor:
    start, _ = divmod_unsigned(window_index * axis.size, axis.window_count)
    return start


@triton.jit
def compute_bounds(axis: KernelAxis, window_index: tl.tensor) -> AxisBounds:
    if axis.is_adaptive:
        start = compute_adaptive_start(axis, window_index)
        stop, _ = divmod_unsigned((window_index + 1) * axis.size + axis.window_count - 1, axis.window_count)
        remaining_length = stop - start
    else:
        start = window_index * axis.stride - axis.padding
        remaining_length = axis.size - start
    first_tap = tl.zeros(start.shape, tl.int32)
    last_tap = tl.full(start.shape, axis.kernel_size - 1, tl.int32)
    if axis.is_clipped:
        first_tap = tl.cdiv(tl.maximum(-start, 0), axis.dilation).to(tl.int32)
        last_tap = tl.minimum((remaining_length - 1) // axis.dilation, axis.kernel_size - 1).to(tl.int32)
    return AxisBounds(start, first_tap, last_tap)


@triton.jit
def count_taps(axes: tl.tuple) -> tl.tensor:
    return tl.cast(axes[0].kernel_size, tl.int32) * axes[1].kernel_size * axes[2].kernel_size


@triton.jit
def ravel_tap(tap: tl.tuple, axes: tl.tuple) -> tl.tensor:
    """Return the window offset of `tap`: its row-major index in the window."""
    return (tap[0] * axes[1].kernel_size + tap[1]) * axes[2].kernel_size + tap[2]


@triton.jit
def unravel_tap(window_offset: tl.tensor, axes: tl.tuple) -> tl.tuple:
    return unravel_index(window_offset, axes[1].kernel_size, axes[2].kernel_size)


@triton.jit
def is_in_bounds(windows: WindowBlock, tap: tl.tuple) -> tl.tensor:
    result = windows.mask
    for dim in tl.static_range(3):
        result &= (windows.bounds[dim].first_tap <= tap[dim]) & (windows.bounds[dim].last_tap >= tap[dim])
    return result


@triton.jit
def load_tap(windows: WindowBlock, tap: tl.tuple) -> tl.tensor:
    """Return the value of `tap` in the accumulation dtype, after any fused operations. Out of bounds, it is 0."""
    tap_ptr = windows.origin_ptr
    for dim in tl.static_range(3):
        position = tl.cast(tap[dim], windows.bounds[dim].start.dtype)
        tap_ptr += position * windows.axes[dim].dilation * windows.strides[dim + 2]
    mask = is_in_bounds(windows, tap)
    value = convert_float(tl.load(tap_ptr, mask, other=0.0), windows.zero.dtype)
    if len(windows.affine) > 0:
        scale, shift = windows.affine
        value = tl.where(mask, value * scale + shift, 0.0)
    return tl.where(windows.has_relu, tl.maximum(value, 0.0, propagate_nan=tl.PropagateNan.ALL), value)


@triton.jit
def remove_fusion(windows: WindowBlock) -> WindowBlock:
    """Return the same windows, with loads that give the input's own values."""
    return WindowBlock(
        windows.origin_ptr,
        windows.mask,
        windows.bounds,
        windows.axes,
        windows.strides,
        windows.zero,
        affine=(),
        has_relu=False,
    )
