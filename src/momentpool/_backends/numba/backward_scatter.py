"""The backward kernels for any geometry: each window adds its contributions to a tile of the input gradient."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..._geometry import Axis
from ..._simd.control_flow import emit_loop
from ..._simd.memory import Array
from ..._simd.vector import I32, I64, Operand, Value, arange, cast, full, maximum, minimum, where
from .channel_table import GradInputWriter
from .code_paths import PathEmitter
from .tap_reader import Padding, TapReader
from .tiles import Range, Tile, compute_dot_product, iterate_rows, iterate_vectors
from .variant import Sizes, Variant
from .window_reduction import WindowReduction
from .windows import Tap, WindowVector, iterate_windows, ravel_tap, unravel_tap

_MAX_VECTORIZED_TAP_COUNT = 16  # up to this, adding a vector to every tap is faster than a scalar addition per lane


def emit_index_backward(variant: Variant, sizes: Sizes, tiles: Iterable[Tile], arrays: Sequence[Array]) -> None:
    grad_outputs, grad_input, window_offsets, *norm_arrays = arrays
    writer = GradInputWriter(variant, sizes, grad_input, norm_arrays)
    kernel_size = variant.window.unrolled_size
    is_vectorized = variant.layout.channels_last and kernel_size and math.prod(kernel_size) <= _MAX_VECTORIZED_TAP_COUNT
    for accumulator, windows in _iterate_tile_windows(variant, sizes, tiles, writer, grad_input.compute_dtype_name):
        grad_output = (grad_outputs + windows.output_offset).load_prefix(windows.active_count, variant.lane_count)
        window_offset = (window_offsets + windows.output_offset).load_prefix(windows.active_count, variant.lane_count)
        if is_vectorized:
            # This reader only enumerates the taps, and loads nothing.
            reader = TapReader(windows, accumulator.sums, Padding(0, accumulator.sums.address), is_fast_path=True)
            for tap in reader.iterate_taps():
                is_selected = window_offset == ravel_tap(tap, sizes.axes)
                accumulator.add_to_tap(reader, tap, where(is_selected, grad_output, 0))
        else:
            tap_count = math.prod(cast(axis.kernel_size, I32) for axis in sizes.axes)
            is_open = window_offset < tap_count  # gated offsets may be out of range
            accumulator.add_by_lane(windows, unravel_tap(window_offset, sizes.axes), grad_output, is_open)


def emit_expected_backward(
    variant: Variant, sizes: Sizes, tiles: Iterable[Tile], arrays: Sequence[Array], strength: Value
) -> None:
    grad_outputs, grad_input, input = arrays
    writer = GradInputWriter(variant, sizes, grad_input)
    paths = PathEmitter(variant, input, strength)

    def add_contributions(
        accumulator: _TileAccumulator, grad_output: Value, reader: TapReader, reduction: WindowReduction
    ) -> None:
        for tap, derivative in reduction.iterate_tap_derivatives():
            contribution = where(reduction.windows.is_active, derivative * grad_output, 0)
            accumulator.add_to_tap(reader, tap, contribution)

    for accumulator, windows in _iterate_tile_windows(variant, sizes, tiles, writer, grad_input.compute_dtype_name):
        grad_output = (grad_outputs + windows.output_offset).load_prefix(windows.active_count, variant.lane_count)
        paths.emit_method(windows, functools.partial(add_contributions, accumulator, grad_output))


@dataclass
class _TileAccumulator:
    """One tile of the input gradient, summed at full precision in scratch memory."""

    sums: Array
    start: Value  # the tile's memory offset in the input gradient
    length: Value
    discard_offset: Value  # of an unused vector in `sums`, which receives the contributions outside the tile

    def add_to_tap(self, reader: TapReader, tap: Tap, contributions: Value) -> None:
        """Add to the same tap of each window."""
        windows = reader.windows
        if not windows.variant.layout.channels_last:
            self.add_by_lane(windows, tap, contributions, is_in_bounds=reader.is_in_bounds(tap))
            return
        offset = windows.compute_tap_offset(tap, windows.sizes.strides.grad_input) - self.start
        is_in_tile = offset.is_in_range(self.length) & reader.is_row_in_bounds(tap)
        (self.sums + where(is_in_tile, offset, self.discard_offset)).accumulate(contributions)

    def add_by_lane(self, windows: WindowVector, tap: Tap, contributions: Value, is_in_bounds: Operand = True) -> None:
        """Add in a scalar loop, so that `tap` may differ between lanes and the lanes may collide."""
        strides = windows.sizes.strides.grad_input
        lane_count = contributions.lane_count
        needs_int64 = windows.variant.layout.needs_int64_offsets
        dtype = I64 if needs_int64 else I32
        origin = windows.compute_tap_offset((0,) * len(tap), strides) - self.start
        offsets = origin.to(dtype) + windows.compute_relative_offsets(tap, strides, dtype)
        discard_offsets = self.discard_offset.to(dtype) + arange(lane_count, dtype)
        is_in_tile = offsets.is_in_range(self.length.to(dtype)) & is_in_bounds

        offset_buffer = Array.allocate_on_stack("int64" if needs_int64 else "int32", lane_count)
        value_buffer = Array.allocate_on_stack(self.sums.dtype_name, lane_count)
        offset_buffer.store(where(is_in_tile, offsets, discard_offsets))
        value_buffer.store(contributions)
        for lane in emit_loop(0, windows.active_count):
            (self.sums + (offset_buffer + lane).load().to(I64)).accumulate((value_buffer + lane).load())


def _iterate_tile_windows(
    variant: Variant, sizes: Sizes, tiles: Iterable[Tile], writer: GradInputWriter, dtype_name: str
) -> Iterator[tuple[_TileAccumulator, WindowVector]]:
    """For each tile of the input, yield the windows that overlap it, and then store the sums with `writer`."""
    lane_count = variant.lane_count
    tile_shape = sizes.tile_shape[1:] if variant.layout.is_staged else sizes.tile_shape
    discard_offset: Operand = math.prod(tile_shape) + lane_count
    with Array.allocate_on_heap(dtype_name, discard_offset + lane_count) as sums:
        for tile in tiles:
            start = compute_dot_product([dim_range.start for dim_range in tile], sizes.strides.grad_input)
            dim_lengths: list[Operand] = [dim_range.stop - dim_range.start for dim_range in tile]
            length: Operand = math.prod(dim_lengths)
            accumulator = _TileAccumulator(sums, start, length, discard_offset)
            for offset in emit_loop(0, length, lane_count):
                (sums + offset).store(full(0, sums.compute_dtype, lane_count))
            output_tile = [*tile[:2], *map(_find_overlapping_windows, sizes.axes, tile[2:])]
            for windows in iterate_windows(variant, sizes, output_tile):
                yield accumulator, windows
            _store_tile(variant, sizes, tile, accumulator, writer)


def _store_tile(
    variant: Variant, sizes: Sizes, tile: Tile, accumulator: _TileAccumulator, writer: GradInputWriter
) -> None:
    def store_vector(coordinates: Sequence[Value], offset: Value, count: Value) -> None:
        grad = (accumulator.sums + (offset - accumulator.start)).load(variant.lane_count)
        writer.store(coordinates, offset, count, grad, is_exact=False)

    if writer.has_norm:  # needs each vector's channel
        for row in iterate_rows(variant, tile):
            for coordinates, active_count in iterate_vectors(variant, tile, row):
                store_vector(coordinates, compute_dot_product(coordinates, sizes.strides.grad_input), active_count)
    else:
        stop = accumulator.start + accumulator.length
        for offset in emit_loop(accumulator.start, stop, variant.lane_count):
            store_vector((), offset, minimum(stop - offset, variant.lane_count))


def _find_overlapping_windows(axis: Axis, elements: Range) -> Range:
    if axis.is_adaptive:
        return Range(
            start=elements.start * axis.window_count // axis.size,
            stop=(elements.stop * axis.window_count + axis.size - 1) // axis.size,
        )
    min_padded_start = maximum(elements.start + axis.padding - (axis.kernel_size - 1) * axis.dilation, 0)
    return Range(
        start=(min_padded_start + axis.stride - 1) // axis.stride,
        stop=minimum((elements.stop - 1 + axis.padding) // axis.stride + 1, axis.window_count),
    )
