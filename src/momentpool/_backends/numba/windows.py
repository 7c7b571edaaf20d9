"""Iterates over the windows of a tile, one vector of windows at a time.

The lanes of a vector run along the dimension with the smallest stride: channels in channels_last, and otherwise the
windows of a row.
"""

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir

from ..._geometry import Axis
from ..._simd.control_flow import emit_branches
from ..._simd.memory import make_prefix_mask
from ..._simd.vector import F64, I32, I64, Operand, Value, arange, cast, full, maximum, minimum
from ..rng import COUNTER_MULTIPLIER
from .tiles import Tile, compute_dot_product, iterate_rows, iterate_vectors
from .variant import Sizes, Variant

Tap = tuple[Operand, ...]  # a position in the window along each axis

_MAX_DISTANCE = 2**30  # distances are clamped to this, to fit in int32 lanes


class AxisBounds(NamedTuple):
    """One axis of a vector of windows. The fields are scalars, except on the vectorized axis."""

    start: Value  # the input coordinate of tap 0, in the first lane
    lane_starts: Operand  # each lane's start, relative to `start`
    first_tap: Value  # the first in-bounds tap
    last_tap: Value


@dataclass
class WindowVector:
    """One window in each of the first `active_count` lanes."""

    variant: Variant
    sizes: Sizes
    coordinates: Sequence[Value]  # of the first lane in the output: batch, channel, then the pooled axes
    active_count: Value
    bounds: Sequence[AxisBounds]

    def __post_init__(self) -> None:
        self.lane_count = self.variant.lane_count
        self.axes = self.sizes.axes
        self.is_active = make_prefix_mask(self.active_count, self.lane_count)
        self.output_offset = compute_dot_product(self.coordinates, self.sizes.strides.output)

    def is_vectorized(self, axis_index: int) -> bool:
        return axis_index + 2 == self.variant.lane_dim

    def compute_rng_counter(self) -> Value:
        """Return the `counter` argument of `generate_uniforms`."""
        strides = [cast(stride, I32) * COUNTER_MULTIPLIER for stride in self.sizes.strides.row_major_output]
        first_counter = compute_dot_product([coordinate.to(I32) for coordinate in self.coordinates], strides)
        return first_counter + arange(self.lane_count, I32) * strides[self.variant.lane_dim]

    def compute_tap_offset(self, tap: Tap, strides: Sequence[Operand]) -> Value:
        """Return the memory offset of the first lane's `tap`, in a tensor of the input's shape."""
        spatial_coordinates = [
            bounds.start + cast(position, I64) * axis.dilation
            for bounds, position, axis in zip(self.bounds, tap, self.axes, strict=True)
        ]
        return compute_dot_product([*self.coordinates[:2], *spatial_coordinates], strides)

    def compute_lane_offsets(self, strides: Sequence[Operand]) -> Value:
        """Return the memory offset of each lane's window, relative to the first lane's."""
        if self.variant.layout.channels_last:
            return arange(self.lane_count, I64) * strides[1]
        return self.bounds[-1].lane_starts * strides[-1]

    def compute_relative_offsets(self, tap: Tap, strides: Sequence[Operand], dtype: ir.Type) -> Value:
        """Return the memory offset of each lane's `tap`, relative to tap 0 of the first lane."""
        tap_strides = [cast(axis.dilation * stride, dtype) for axis, stride in zip(self.axes, strides[2:], strict=True)]
        tap_offsets = compute_dot_product([cast(position, dtype) for position in tap], tap_strides)
        return self.compute_lane_offsets(strides).to(dtype) + tap_offsets

    def is_in_bounds(self, tap: Tap, *, vectorized: bool) -> Operand:
        """Return whether `tap` is in bounds on the vectorized axis, or else on all the scalar axes."""
        result: Operand = True
        for axis_index, (bounds, position) in enumerate(zip(self.bounds, tap, strict=True)):
            if self.is_vectorized(axis_index) == vectorized:
                result = (bounds.first_tap <= cast(position, I32)) & (bounds.last_tap >= cast(position, I32)) & result
        return result


def iterate_windows(variant: Variant, sizes: Sizes, tile: Tile) -> Iterator[WindowVector]:
    """Loop over the outputs in `tile`, in memory order."""
    is_clipped = variant.window.is_clipped
    for row in iterate_rows(variant, tile):
        for row_bounds in _specialize_row_bounds(variant, sizes, row):
            for coordinates, active_count in iterate_vectors(variant, tile, row):
                bounds = list(row_bounds)
                if not variant.layout.channels_last:
                    bounds.append(_compute_bounds(sizes.axes[-1], coordinates[-1], variant.lane_count, is_clipped[-1]))
                yield WindowVector(variant, sizes, coordinates, active_count, bounds)


def _specialize_row_bounds(variant: Variant, sizes: Sizes, row: Sequence[Value]) -> Iterator[list[AxisBounds]]:
    """Yield the bounds on the scalar axes. Unrolled kernels get a second copy of the loop, without bounds checks."""
    is_clipped = variant.window.is_clipped

    def compute_row_bounds(may_clip: bool) -> list[AxisBounds]:
        return [
            _compute_bounds(sizes.axes[index], row[index + 2], lane_count=0, is_clipped=may_clip and is_clipped[index])
            for index in variant.scalar_axes
        ]

    clipped_bounds = compute_row_bounds(may_clip=True)
    conditions = [
        (bounds.first_tap == 0) & (bounds.last_tap == cast(sizes.axes[index].kernel_size, I32) - 1)
        for index, bounds in enumerate(clipped_bounds)
        if is_clipped[index]
    ]
    if not variant.window.unrolled_size or not conditions:
        yield clipped_bounds
        return
    for is_interior in emit_branches(combine_with_and(conditions)):
        yield compute_row_bounds(may_clip=False) if is_interior else clipped_bounds


def _compute_bounds(axis: Axis, window_index: Value, lane_count: int, is_clipped: bool) -> AxisBounds:
    """`lane_count` is 0 on a scalar axis."""
    first_tap = full(0, I32)
    last_tap = full(axis.kernel_size - 1, I32)
    if axis.is_adaptive:
        # Division in float64 is exact here, and much faster than on integer vectors.
        size = cast(axis.size, F64)
        window_count = cast(axis.window_count, F64)
        start = (window_index.to(F64) * size / window_count).to(I64)
        window_indices = (window_index + arange(lane_count, I64) if lane_count else window_index).to(F64)
        starts = (window_indices * size / window_count).to(I64)
        stops = (((window_indices + 1) * size + window_count - 1) / window_count).to(I64)
        if is_clipped:
            last_tap = (stops - starts - 1).to(I32)
        return AxisBounds(start, starts - start, first_tap, last_tap)

    start = window_index * axis.stride - axis.padding
    lane_starts = arange(lane_count, I64) * axis.stride if lane_count else 0
    if is_clipped:
        leading_padding = maximum(0 - start, -_MAX_DISTANCE).to(I32) - cast(lane_starts, I32)
        remaining_length = minimum(axis.size - start, _MAX_DISTANCE).to(I32) - cast(lane_starts, I32)
        dilation = cast(axis.dilation, I32)
        first_tap = _floor_divide(maximum(leading_padding, 0) + dilation - 1, dilation)
        last_tap = minimum(_floor_divide(remaining_length - 1, dilation), last_tap)
    return AxisBounds(start, lane_starts, first_tap, last_tap)


def ravel_tap(tap: Sequence[Operand], axes: Sequence[Axis]) -> Operand:
    """Return the window offset of `tap`: its row-major index in the window."""
    window_offset = tap[0]
    for position, axis in zip(tap[1:], axes[1:], strict=True):
        window_offset = window_offset * cast(axis.kernel_size, I32) + position
    return window_offset


def unravel_tap(window_offset: Value, axes: Sequence[Axis]) -> Tap:
    if len(axes) == 1:
        return (window_offset,)
    kernel_size = cast(axes[-1].kernel_size, I32)
    outer_offset = _floor_divide(window_offset, kernel_size)
    return (*unravel_tap(outer_offset, axes[:-1]), window_offset - outer_offset * kernel_size)


def combine_with_and(conditions: Iterable[Operand]) -> Operand:
    return functools.reduce(operator.and_, conditions, True)


def _floor_divide(dividend: Value, divisor: Operand) -> Value:
    """x86 has no vector instruction that divides integers, so a run-time `divisor` goes through float64."""
    if isinstance(divisor, int):
        return dividend // divisor
    return (dividend.to(F64) / divisor.to(F64)).to(I32)
