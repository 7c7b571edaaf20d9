"""The kernel that sums two terms over each channel of dense tensors, in float64, for batch norm and its gradient.

A tensor is viewed as (outer, channels, inner). Each tile sums a range of `outer`, and stores its own partial sums. The
tiles depend only on the shape, so the result does not depend on the thread count.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..._simd.control_flow import emit_branches, emit_loop
from ..._simd.memory import Array, make_prefix_mask
from ..._simd.vector import F64, Operand, Value, Variable, full, minimum, where

# With channels_last, sums stay in registers for this many rows, which then fit in the L1 cache.
_ROWS_PER_BLOCK = 8


class ChannelSumsVariant(NamedTuple):
    dtype_name: str
    center_dtype_name: str
    offset_dtype_name: str | None  # of the gated offsets, or None to sum the statistics
    lane_count: int
    channels_last: bool


class _Sizes(NamedTuple):
    outer_size: Value
    channel_count: Value
    inner_size: Value
    split_size: Value  # the range of `outer` in one tile
    center_stride: Value
    partial_stride: Value  # between the rows of the partial sums, which are padded for full vectors


# Called as `sum_vector(offset, count, center)`, with a `count` of None for a full vector.
_ComputeTerms = Callable[[Value, Value | None, Value], tuple[Value, Value]]


def emit_channel_sums(variant: ChannelSumsVariant, begin: Value, end: Value, arguments: Iterator[Value]) -> None:
    """With `d = value - center`, sum `d` and `d * d`; or, given gated offsets, `grad` and `grad * d`."""
    values = Array(next(arguments), variant.dtype_name, computes_in_float64=True)
    centers = Array(next(arguments), variant.center_dtype_name, computes_in_float64=True)
    grad_outputs = Array(next(arguments), variant.dtype_name, computes_in_float64=True)
    gated_offsets = Array(next(arguments), variant.offset_dtype_name or "uint8")
    partial_sums = Array(next(arguments), "float64")
    tap_count = next(arguments)
    sizes = _Sizes(*[next(arguments) for _ in _Sizes._fields])

    def compute_terms(offset: Value, count: Value | None, center: Value) -> tuple[Value, Value]:
        mask = None if count is None else make_prefix_mask(count, variant.lane_count)
        difference = (values + offset).load(variant.lane_count, mask) - center
        if mask is not None:
            difference = where(mask, difference, 0)
        if not variant.offset_dtype_name:
            return difference, difference * difference
        window_offset = (gated_offsets + offset).load(variant.lane_count, mask)
        is_open = window_offset < tap_count.to(window_offset.dtype)
        grad = where(is_open, (grad_outputs + offset).load(variant.lane_count, mask), 0)
        return grad, grad * difference

    emit_tile = _emit_channels_last_tile if variant.channels_last else _emit_contiguous_tile
    for tile_index in emit_loop(begin, end):
        emit_tile(compute_terms, centers, partial_sums, sizes, tile_index, variant.lane_count)


def _emit_channels_last_tile(
    compute_terms: _ComputeTerms, centers: Array, partial_sums: Array, sizes: _Sizes, split: Value, lane_count: int
) -> None:
    """A tile has all channels."""
    rows = [partial_sums + (2 * split + term) * sizes.partial_stride for term in range(2)]
    for channel in emit_loop(0, sizes.channel_count, lane_count):
        for row in rows:
            (row + channel).store(full(0, F64, lane_count))
    start = split * sizes.split_size
    stop = minimum(start + sizes.split_size, sizes.outer_size)
    for block_start in emit_loop(start, stop, _ROWS_PER_BLOCK):
        for channel, count in _iterate_vectors(sizes.channel_count, lane_count):
            center = (centers + channel).load(
                lane_count, None if count is None else make_prefix_mask(count, lane_count)
            )
            totals = [Variable((row + channel).load(lane_count)) for row in rows]
            for outer_index in emit_loop(block_start, minimum(block_start + _ROWS_PER_BLOCK, stop)):
                _accumulate(totals, compute_terms(outer_index * sizes.channel_count + channel, count, center))
            for row, total in zip(rows, totals, strict=True):
                (row + channel).store(total)


def _emit_contiguous_tile(
    compute_terms: _ComputeTerms, centers: Array, partial_sums: Array, sizes: _Sizes, tile_index: Value, lane_count: int
) -> None:
    """A tile has one channel."""
    channel = tile_index % sizes.channel_count
    split = tile_index // sizes.channel_count
    center = (centers + channel * sizes.center_stride).load(lane_count=1).shuffle([0] * lane_count)
    totals = [Variable(full(0, F64, lane_count)) for _ in range(2)]
    start = split * sizes.split_size
    for outer_index in emit_loop(start, minimum(start + sizes.split_size, sizes.outer_size)):
        plane_offset = (outer_index * sizes.channel_count + channel) * sizes.inner_size
        for inner_index, count in _iterate_vectors(sizes.inner_size, lane_count):
            _accumulate(totals, compute_terms(plane_offset + inner_index, count, center))
    for term, total in enumerate(totals):
        lane_total: Operand = sum(total.shuffle([lane]) for lane in range(lane_count))
        (partial_sums + ((2 * split + term) * sizes.partial_stride + channel)).store(lane_total)


def _iterate_vectors(length: Value, lane_count: int) -> Iterator[tuple[Value, Value | None]]:
    """Yield each vector's start, with None if it is full and otherwise its length."""
    for start in emit_loop(0, length, lane_count):
        for is_full in emit_branches(length - start >= lane_count):
            yield start, None if is_full else length - start


def _accumulate(totals: list[Variable], terms: tuple[Value, Value]) -> None:
    for total, term in zip(totals, terms, strict=True):
        total += term
