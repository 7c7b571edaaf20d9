"""The forward kernel."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..._simd.compiler import has_avx512
from ..._simd.control_flow import emit_branches
from ..._simd.memory import Array
from ..._simd.vector import I32, Value, cast, maximum
from ..fusion import Fusion
from ..rng import derive_keys, generate_uniforms
from .channel_table import ChannelTable
from .code_paths import PathEmitter
from .max_reduction import MaxResult
from .shared_math import kernel_math
from .tap_reader import TapReader
from .tiles import Tile, compute_dot_product
from .variant import Sizes, Variant
from .window_reduction import WindowReduction
from .windows import WindowVector, iterate_windows, unravel_tap

_CACHE_LINE_BYTES = 64
_MIN_PREFETCH_DISTANCE_BYTES = 4096


def emit_forward(
    variant: Variant, sizes: Sizes, tiles: Iterable[Tile], arrays: Sequence[Array], strength: Value
) -> None:
    input, output, window_offsets, indices, seed, *fusion_arrays = arrays
    forward_table = None
    if variant.spec.fusion == Fusion.NORM_RELU:
        table_array, selected_input = fusion_arrays
        forward_table = ChannelTable(table_array, variant, sizes)
    assert variant.spec.config is not None
    mode = variant.spec.config.mode
    paths = PathEmitter(variant, input, strength, forward_table)
    if mode == "sample":
        keys = derive_keys(seed.load().to(I32), (seed.load() >> 32).to(I32))

    def store_output(tile: Tile, reader: TapReader, value: Value, window_offset: Value, *, is_exact: bool) -> None:
        windows = reader.windows
        offset = windows.output_offset
        count = windows.active_count
        if not variant.layout.has_full_vectors:  # inactive lanes may overwrite outputs that this tile writes later
            last_offset = compute_dot_product([dim_range.stop - 1 for dim_range in tile], sizes.strides.output)
            count = last_offset + 1 - offset
        (output + offset).store_prefix(count, value, is_exact=is_exact and forward_table is None)
        if variant.spec.stores_selected_input:
            raw_value = replace(reader, activation=None).load_selected_tap(window_offset)
            (selected_input + offset).store_prefix(count, raw_value, is_exact=True)
        if variant.spec.fusion != Fusion.NONE:
            tap_count = math.prod(cast(axis.kernel_size, I32) for axis in sizes.axes)
            window_offset = kernel_math.gate_window_offset(window_offset, value, tap_count)
        if variant.spec.offset_dtype_name:
            # Without the barrier, LLVM narrows each intermediate result to bytes, which is slow on AVX2.
            (window_offsets + offset).store_prefix(
                count, window_offset if has_avx512() else window_offset.make_opaque()
            )
        if variant.spec.has_indices:
            (indices + offset).store_prefix(count, _compute_flat_indices(windows, window_offset))

    def store_method_result(tile: Tile, reader: TapReader, reduction: WindowReduction) -> None:
        windows = reduction.windows
        uniforms = generate_uniforms(windows.compute_rng_counter(), keys, reduction.dtype) if mode == "sample" else ()
        value, window_offset = reduction.compute_output(mode, uniforms)
        store_output(tile, reader, value, window_offset, is_exact=mode != "expected")

    def store_max_result(tile: Tile, reader: TapReader, result: MaxResult) -> None:
        store_output(tile, reader, result.value, result.window_offset, is_exact=True)

    # The strength is a run-time argument, so that a schedule triggers no compilation.
    for tile in tiles:
        for has_strength in emit_branches(strength > 0):
            for windows in iterate_windows(variant, sizes, tile):
                if has_strength:
                    paths.emit_method(windows, functools.partial(store_method_result, tile))
                else:
                    paths.emit_max_pool(windows, functools.partial(store_max_result, tile))
                _prefetch_next_row(windows, input)


def _compute_flat_indices(windows: WindowVector, window_offset: Value) -> Value:
    """Return the indices that max pooling would: row-major, within one channel of one sample."""
    spatial_sizes = [axis.size for axis in windows.axes]
    strides = [0, 0, *(math.prod(spatial_sizes[index + 1 :]) for index in range(len(spatial_sizes)))]
    tap = unravel_tap(window_offset, windows.axes)
    return windows.compute_tap_offset(tap, strides) + windows.compute_lane_offsets(strides)


def _prefetch_next_row(windows: WindowVector, input: Array) -> None:
    """With this much arithmetic between loads, the hardware prefetcher does not run far enough ahead."""
    layout = windows.variant.layout
    kernel_size = windows.variant.window.unrolled_size
    if not layout.lane_stride or not kernel_size or layout.is_staged:
        return
    strides = windows.sizes.strides.input
    distance = _MIN_PREFETCH_DISTANCE_BYTES // input.itemsize
    if len(kernel_size) > 1:
        distance = maximum(distance, windows.axes[-2].stride * strides[-2])
    uncached_positions = [range(max(size - 2, 0), size) for size in kernel_size]
    if not layout.channels_last:
        uncached_positions[-1] = range(0, layout.lane_stride * windows.lane_count, _CACHE_LINE_BYTES // input.itemsize)
    for tap in itertools.product(*uncached_positions):
        (input + (windows.compute_tap_offset(tap, strides) + distance)).prefetch()
