"""Loads the taps of a vector of windows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..._simd.control_flow import emit_loop
from ..._simd.memory import Array
from ..._simd.vector import I32, I64, Operand, Value, Variable, full, where
from .launch_config import MAX_LANE_STRIDE
from .windows import Tap, WindowVector, ravel_tap, unravel_tap

_PREFETCH_DISTANCE_BYTES = 256


class Padding(NamedTuple):
    """What is read in place of an out-of-bounds tap."""

    value: float
    address: Value  # of enough copies of `value` for any load


def allocate_padding(value: float, input: Array, lane_count: int) -> Padding:
    length = lane_count * MAX_LANE_STRIDE
    array = Array.allocate_on_stack(input.dtype_name, length)
    array.store(full(value, array.compute_dtype, length))
    return Padding(value, array.address)


@dataclass
class TapReader:
    """On the fast path, small windows are unrolled and loads are unmasked, so they may extend past the windows."""

    windows: WindowVector
    input: Array
    padding: Padding
    is_fast_path: bool
    activation: Callable[[Value], Value] | None = None  # fused operations that end with ReLU; not applied to padding

    @property
    def is_unrolled(self) -> bool:
        return self.is_fast_path and self.windows.variant.window.unrolled_size is not None

    def are_unmasked_loads_safe(self) -> Operand:
        """Return whether the fast path would access only the input's memory."""
        windows = self.windows
        layout = windows.variant.layout
        if layout.lane_stride is None or layout.has_full_vectors:
            return True
        first_tap = [bounds.first_tap for bounds in windows.bounds]
        last_tap = [bounds.last_tap for bounds in windows.bounds]
        if not layout.channels_last:
            first_tap[-1] = full(0, I32)
            last_tap[-1] = full(windows.axes[-1].kernel_size - 1, I32)
        first_offset = windows.compute_tap_offset(tuple(first_tap), windows.sizes.strides.input)
        last_offset = windows.compute_tap_offset(tuple(last_tap), windows.sizes.strides.input)
        load_length = windows.lane_count * layout.lane_stride
        return (first_offset >= 0) & (last_offset + load_length <= windows.sizes.input_extent)

    def iterate_positions(self, axis_index: int) -> Iterator[Operand]:
        """Yield the positions along one axis: ints if unrolled, and otherwise the index of a run-time loop."""
        kernel_size = self.windows.axes[axis_index].kernel_size
        bounds = self.windows.bounds[axis_index]
        if self.is_unrolled:
            yield from range(kernel_size)
            return
        if self.windows.is_vectorized(axis_index):
            positions = emit_loop(0, kernel_size)
        else:
            positions = emit_loop(bounds.first_tap, bounds.last_tap + 1)
        for position in positions:
            yield position.to(I32)

    def iterate_taps(self, outer_positions: Tap = ()) -> Iterator[Tap]:
        if len(outer_positions) == len(self.windows.axes):
            yield outer_positions
            return
        for position in self.iterate_positions(len(outer_positions)):
            yield from self.iterate_taps((*outer_positions, position))

    def reduce_taps(self, combine: Callable[[int, Operand, Value, Value], Value], outer_positions: Tap = ()) -> Value:
        """Reduce axis by axis, starting from 0, with `combine(axis_index, position, accumulator, inner_result)`."""
        axis_index = len(outer_positions)
        if axis_index == len(self.windows.axes):
            return self.load_tap(outer_positions)
        accumulator = Variable(full(0, self.input.compute_dtype, self.windows.lane_count))
        for position in self.iterate_positions(axis_index):
            inner_result = self.reduce_taps(combine, (*outer_positions, position))
            accumulator.set(combine(axis_index, position, accumulator, inner_result))
        return accumulator.get()

    def is_row_in_bounds(self, tap: Tap) -> Operand:
        """Run-time loops visit only in-bounds positions on the scalar axes, so only unrolled ones need a check."""
        return self.windows.is_in_bounds(tap, vectorized=False) if self.is_unrolled else True

    def is_in_bounds(self, tap: Tap) -> Value:
        return self.windows.is_active & self.windows.is_in_bounds(tap, vectorized=True) & self.is_row_in_bounds(tap)

    def gather_tap(self, tap: Sequence[Value]) -> Value:
        """Load a different tap in each lane. All of them must be in bounds."""
        windows = self.windows
        strides = windows.sizes.strides.input
        dtype = I64 if windows.variant.layout.needs_int64_offsets else I32
        offsets = windows.compute_relative_offsets(tuple(tap), strides, dtype)
        origin = self.input + windows.compute_tap_offset((0,) * len(tap), strides)
        # Inactive lanes repeat the first lane's address.
        value = origin.gather_unmasked(where(windows.is_active, offsets, offsets.shuffle([0] * windows.lane_count)))
        return self.activation(value) if self.activation else value

    def load_selected_tap(self, window_offset: Value) -> Value:
        """Load the tap at a different in-bounds window offset in each lane."""
        axes = self.windows.axes
        if self.windows.variant.window.gathers_taps:
            return self.gather_tap(unravel_tap(window_offset, axes))
        selected = Variable(full(0, self.input.compute_dtype, self.windows.lane_count))
        for index, tap in enumerate(self.iterate_taps()):
            is_selected = True if self.is_unrolled and index == 0 else window_offset == ravel_tap(tap, axes)
            selected.set(where(is_selected, self.load_tap(tap), selected))
        return selected.get()

    def load_tap(self, tap: Tap) -> Value:
        """Load the same tap in all lanes, with the padding value where it is out of bounds."""
        windows = self.windows
        lane_stride = windows.variant.layout.lane_stride
        strides = windows.sizes.strides.input
        source = self.input + windows.compute_tap_offset(tap, strides)
        if lane_stride is None or not self.is_fast_path:
            mask = self.is_in_bounds(tap)
            if lane_stride is None:
                value = source.gather(windows.compute_lane_offsets(strides), mask)
            else:
                value = source.load(windows.lane_count, mask, step=lane_stride)
            if self.activation:
                return where(mask, self.activation(value), self.padding.value)
            return value if self.padding.value == 0 else where(mask, value, self.padding.value)

        layout = windows.variant.layout
        if not self.is_unrolled and layout.channels_last and not layout.is_staged:
            # The hardware prefetcher does not follow a loop over the taps, so request the next channels.
            (source + _PREFETCH_DISTANCE_BYTES // self.input.itemsize).prefetch()
        phase = tap[-1] % lane_stride if self.is_unrolled else 0  # lets adjacent taps share one load
        source = (source + -phase).select_address(self.is_row_in_bounds(tap), self.padding.address)
        value = source.load(windows.lane_count, step=lane_stride, start=phase)
        if self.activation:
            value = where(self.is_row_in_bounds(tap), self.activation(value), self.padding.value)
        return where(windows.is_in_bounds(tap, vectorized=True), value, self.padding.value)
