"""Max pooling of a vector of windows."""

import math
from typing import NamedTuple

from ..._simd.vector import BOOL, I32, Value, Variable, full, maximum, where
from .shared_math import kernel_math
from .tap_reader import TapReader
from .windows import Tap, ravel_tap


class MaxResult(NamedTuple):
    value: Value
    window_offset: Value
    # General path: the window has a non-finite or masked value. Fast path: it may have a NaN, so the result is invalid.
    is_exceptional: Value


def reduce_max(reader: TapReader) -> MaxResult:
    """The padding of `reader` must be -inf."""
    if not reader.is_fast_path:
        return _reduce_general_path(reader)
    max_value, window_offset, total = _reduce_fast_path(reader, outer_positions=())
    return MaxResult(max_value, window_offset, is_exceptional=~(total == total))


def _reduce_fast_path(reader: TapReader, outer_positions: Tap) -> tuple[Value, Value, Value]:
    """Return the maximum, its window offset and the sum, over the axes after `outer_positions`.

    The sum is the cheapest way to detect NaN. Reducing axis by axis shortens the dependency chains.
    """
    windows = reader.windows
    axis_index = len(outer_positions)
    if axis_index == len(windows.axes):
        value = reader.load_tap(outer_positions)
        return value, _broadcast_window_offset(reader, outer_positions), value

    max_value = Variable(full(-math.inf, reader.input.compute_dtype, windows.lane_count))
    total = Variable(full(-0.0, reader.input.compute_dtype, windows.lane_count))
    first_tap = (*outer_positions, *[bounds.first_tap for bounds in windows.bounds[axis_index:]])
    window_offset = Variable(_broadcast_window_offset(reader, first_tap))
    for position in reader.iterate_positions(axis_index):
        inner_max, inner_offset, inner_total = _reduce_fast_path(reader, (*outer_positions, position))
        total += inner_total
        if reader.is_unrolled and position == 0:
            max_value.set(inner_max)
            # If position 0 is out of bounds, the first in-bounds tap remains selected.
            window_offset.set(where(windows.bounds[axis_index].first_tap == 0, inner_offset, window_offset))
        else:
            window_offset.set(where(inner_max > max_value, inner_offset, window_offset))
            max_value.set(maximum(inner_max, max_value))
    return max_value.get(), window_offset.get(), total.get()


def _reduce_general_path(reader: TapReader) -> MaxResult:
    windows = reader.windows
    first_tap = tuple(bounds.first_tap for bounds in windows.bounds)
    window_offset = Variable(_broadcast_window_offset(reader, first_tap))
    max_value = Variable(full(-math.inf, reader.input.compute_dtype, windows.lane_count))
    is_exceptional = Variable(full(0, BOOL, windows.lane_count))
    for tap in reader.iterate_taps():
        value = reader.load_tap(tap)
        is_new_max = kernel_math.is_new_max(value, max_value)
        is_exceptional.set(is_exceptional | (reader.is_in_bounds(tap) & kernel_math.is_nonfinite_or_masked(value)))
        window_offset.set(where(is_new_max, _broadcast_window_offset(reader, tap), window_offset))
        max_value.set(where(is_new_max, value, max_value))
    return MaxResult(max_value.get(), window_offset.get(), is_exceptional.get())


def _broadcast_window_offset(reader: TapReader, tap: Tap) -> Value:
    return full(ravel_tap(tap, reader.windows.axes), I32, reader.windows.lane_count)
