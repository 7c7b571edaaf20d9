"""The kernels that compute batch norm's channel tables: partial sums over each channel, and then their totals.

A dense tensor is viewed as (outer, channels, inner), and a position is an index into outer times inner. Each program
stores its own partial sums, which are added in a fixed order, so the result is deterministic.
"""

import triton
import triton.language as tl

from .indexing import convert_float, divmod_unsigned
from .parameters import SumsConfig
from .shared_math import kernel_math, table_layout

PARTIAL_SUM_ROW_COUNT = tl.constexpr(3)  # the two sums, and the center


@triton.jit
def channel_sums_kernel(
    values_ptr: tl.tensor,
    partial_sums_ptr: tl.tensor,
    grad_output_ptr: tl.tensor,
    gated_offsets_ptr: tl.tensor,
    forward_table_ptr: tl.tensor,
    channel_count: tl.tensor,
    inner_size: tl.tensor,
    position_count: tl.tensor,
    blocks_per_split: tl.tensor,
    split_count: tl.tensor,
    tap_count: tl.tensor,
    config: SumsConfig,
) -> None:
    """With `d = value - center`, sum `d` and `d * d`; or, given `grad_output_ptr`, `grad` and `grad * d`.

    The partial sums have shape (channels, PARTIAL_SUM_ROW_COUNT, splits). Sizes are divided by their alignments.
    """
    dtype: tl.constexpr = tl.float64 if values_ptr.dtype.element_ty == tl.float64 else tl.float32
    channel_count = channel_count * config.channel_alignment
    inner_size = inner_size * config.inner_alignment
    position_count = position_count * config.inner_alignment
    program = tl.program_id(0).to(tl.int64 if config.needs_int64_offsets else tl.int32)
    split, channel_block = divmod_unsigned(program, tl.cdiv(channel_count, config.channel_count))
    channel = channel_block * config.channel_count + tl.arange(0, config.channel_count)
    channel_mask = channel < channel_count
    block_positions = tl.arange(0, config.position_count).to(program.dtype)

    if grad_output_ptr is None:  # center on the mean of the first block, so that a large mean causes no cancellation
        offset = _compute_offset(block_positions, channel, channel_count, inner_size)
        first_block = tl.load(
            values_ptr + offset, channel_mask[:, None] & (block_positions < position_count), other=0.0
        )
        center = tl.sum(convert_float(first_block, dtype), axis=1) / tl.minimum(position_count, config.position_count)
    else:
        center = tl.load(forward_table_ptr + channel, channel_mask, other=0.0)  # starts with MEAN_ROW

    first_sums = tl.zeros((config.channel_count, config.position_count), dtype)
    second_sums = tl.zeros((config.channel_count, config.position_count), dtype)
    for block_index in tl.range(blocks_per_split, loop_unroll_factor=config.unroll_factor):
        position = (split * blocks_per_split + block_index) * config.position_count + block_positions
        offset = _compute_offset(position, channel, channel_count, inner_size)
        mask = channel_mask[:, None] & (position < position_count)
        value = convert_float(tl.load(values_ptr + offset, mask, other=0.0), dtype)
        difference = tl.where(mask, value - center[:, None], 0.0)
        if grad_output_ptr is None:
            term = difference
        else:
            is_open = tl.load(gated_offsets_ptr + offset, mask, other=0).to(tl.int32) < tap_count
            term = tl.where(is_open, convert_float(tl.load(grad_output_ptr + offset, mask, other=0.0), dtype), 0.0)
        first_sums += term
        second_sums += term * difference

    partial_sums_ptr += channel * PARTIAL_SUM_ROW_COUNT * split_count + split
    tl.store(partial_sums_ptr, tl.sum(first_sums, axis=1), channel_mask)
    tl.store(partial_sums_ptr + split_count, tl.sum(second_sums, axis=1), channel_mask)
    tl.store(partial_sums_ptr + 2 * split_count, center, channel_mask)


@triton.jit
def forward_table_kernel(
    table_ptr: tl.tensor,
    partial_sums_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    variance_ptr: tl.tensor,
    eps: tl.float64,
    channel_count: tl.tensor,
    element_count: tl.tensor,
    split_count: tl.tensor,
    max_split_count: tl.constexpr,
) -> None:
    """One program fills one column. `partial_sums_ptr` is None if the statistics are given."""
    channel = tl.program_id(0) % channel_count
    if partial_sums_ptr is None:
        mean = convert_float(tl.load(mean_ptr + channel), tl.float64)
        variance = convert_float(tl.load(variance_ptr + channel), tl.float64)
    else:
        total, square_total, center = _add_partial_sums(partial_sums_ptr, channel, split_count, max_split_count)
        mean, variance = kernel_math.compute_mean_and_variance(center, total, square_total, element_count)
    weight = 1.0 if weight_ptr is None else convert_float(tl.load(weight_ptr + channel), tl.float64)
    bias = 0.0 if bias_ptr is None else convert_float(tl.load(bias_ptr + channel), tl.float64)
    _store_column(table_ptr, kernel_math.compute_forward_rows(mean, variance, weight, bias, eps, element_count))


@triton.jit
def backward_table_kernel(
    table_ptr: tl.tensor,
    partial_sums_ptr: tl.tensor,
    forward_table_ptr: tl.tensor,
    channel_count: tl.tensor,
    element_count: tl.tensor,
    split_count: tl.tensor,
    max_split_count: tl.constexpr,
) -> None:
    """One program fills one column."""
    channel = tl.program_id(0) % channel_count
    grad_total, product_total, _ = _add_partial_sums(partial_sums_ptr, channel, split_count, max_split_count)
    inverse_std = load_table_row(forward_table_ptr, table_layout.INVERSE_STD_ROW, channel, channel_count)
    scale = load_table_row(forward_table_ptr, table_layout.SCALE_ROW, channel, channel_count)
    rows = kernel_math.compute_backward_rows(grad_total, product_total, inverse_std, scale, element_count)
    _store_column(table_ptr, rows)


@triton.jit
def load_table_row(table_ptr: tl.tensor, row: tl.constexpr, channel: tl.tensor, channel_count: tl.tensor) -> tl.tensor:
    return tl.load(
        table_ptr + row * (channel_count + table_layout.TABLE_PADDING) + channel, channel < channel_count, other=0.0
    )


@triton.jit
def _compute_offset(
    position: tl.tensor, channel: tl.tensor, channel_count: tl.tensor, inner_size: tl.tensor
) -> tl.tensor:
    return (position // inner_size * channel_count + channel[:, None]) * inner_size + position % inner_size


@triton.jit
def _add_partial_sums(
    partial_sums_ptr: tl.tensor, channel: tl.tensor, split_count: tl.tensor, max_split_count: tl.constexpr
) -> tl.tuple:
    partial_sums_ptr += channel * PARTIAL_SUM_ROW_COUNT * split_count
    split = tl.arange(0, max_split_count)
    first_sums = tl.load(partial_sums_ptr + split, split < split_count, other=0.0)
    second_sums = tl.load(partial_sums_ptr + split_count + split, split < split_count, other=0.0)
    return tl.sum(first_sums), tl.sum(second_sums), tl.load(partial_sums_ptr + 2 * split_count)


@triton.jit
def _store_column(table_ptr: tl.tensor, rows: tl.tuple) -> None:
    for row in tl.static_range(len(rows)):
        tl.store(table_ptr + row * tl.num_programs(0) + tl.program_id(0), rows[row])
