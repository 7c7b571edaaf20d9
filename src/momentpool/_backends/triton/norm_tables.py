"""Computes batch norm's channel tables with the kernels of `norm_kernels`."""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._geometry import Geometry
from .. import fusion, table_layout
from .launch_config import LaunchConfig, to_constexpr
from .launcher import Launcher
from .norm_kernels import PARTIAL_SUM_ROW_COUNT, backward_table_kernel, channel_sums_kernel, forward_table_kernel
from .parameters import SumsConfig

_BLOCK_ELEMENTS = 2048
_MAX_BLOCK_CHANNELS = 64
_MAX_PROGRAM_COUNT = 1024  # several for each multiprocessor of a large GPU


class _TableLaunchers(NamedTuple):
    sums: Launcher
    table: Launcher
    partial_sum_count: int


def compute_forward_table(input: Tensor, parameters: fusion.NormParameters, eps: float, geometry: Geometry) -> Tensor:
    dtypes = tuple(None if tensor is None else tensor.dtype for tensor in (input, *parameters))
    launchers = _get_launchers(geometry, dtypes, is_backward=False)
    partial_sums = None
    if parameters.mean is None:
        partial_sums = input.new_empty(launchers.partial_sum_count, dtype=torch.float64)
        grad_output = gated_offsets = forward_table = None
        launchers.sums.launch(input, partial_sums, grad_output, gated_offsets, forward_table)
    table = fusion.allocate_table(input, table_layout.FORWARD_ROW_COUNT)
    launchers.table.launch(table, partial_sums, *parameters, eps)
    return table


def compute_backward_table(
    grad_output: Tensor, gated_offsets: Tensor, selected_input: Tensor, forward_table: Tensor, geometry: Geometry
) -> Tensor:
    launchers = _get_launchers(geometry, (grad_output.dtype,), is_backward=True)
    partial_sums = grad_output.new_empty(launchers.partial_sum_count, dtype=torch.float64)
    launchers.sums.launch(selected_input, partial_sums, grad_output, gated_offsets, forward_table)
    table = fusion.allocate_table(grad_output, table_layout.BACKWARD_ROW_COUNT)
    launchers.table.launch(table, partial_sums, forward_table)
    return table


@functools.lru_cache(maxsize=1024)
def _get_launchers(geometry: Geometry, dtypes: tuple[torch.dtype | None, ...], *, is_backward: bool) -> _TableLaunchers:
    """`dtypes` is only a cache key: a launcher is bound to the dtypes of its first call."""
    shape = geometry.output_shape if is_backward else geometry.input_shape
    channel_count = geometry.channel_count
    position_count = math.prod(shape) // channel_count
    inner_size = 1 if geometry.channels_last else math.prod(shape[2:])
    block_channel_count = min(triton.next_power_of_2(channel_count), _MAX_BLOCK_CHANNELS) if inner_size == 1 else 1
    config = SumsConfig(
        channel_count=block_channel_count,
        position_count=_BLOCK_ELEMENTS // block_channel_count,
        channel_alignment=math.gcd(channel_count, 16),
        inner_alignment=math.gcd(inner_size, 16),
        unroll_factor=2,
        needs_int64_offsets=math.prod(shape) >= 2**30,
    )
    channel_block_count = triton.cdiv(channel_count, config.channel_count)
    position_block_count = triton.cdiv(position_count, config.position_count)
    blocks_per_split = triton.cdiv(position_block_count, max(_MAX_PROGRAM_COUNT // channel_block_count, 1))
    split_count = triton.cdiv(position_block_count, blocks_per_split)
    sums_arguments = (
        channel_count // config.channel_alignment,
        inner_size // config.inner_alignment,
        position_count // config.inner_alignment,
        blocks_per_split,
        split_count,
        geometry.tap_count,
        to_constexpr(config),
    )
    element_count = math.prod(geometry.input_shape) // channel_count
    table_arguments = (channel_count, element_count, split_count, tl.constexpr(_MAX_PROGRAM_COUNT))
    table_kernel = backward_table_kernel if is_backward else forward_table_kernel
    return _TableLaunchers(
        sums=Launcher(channel_sums_kernel, LaunchConfig(channel_block_count * split_count, sums_arguments, options={})),
        table=Launcher(
            table_kernel, LaunchConfig(channel_count + table_layout.TABLE_PADDING, table_arguments, options={})
        ),
        partial_sum_count=channel_count * PARTIAL_SUM_ROW_COUNT.value * split_count,
    )
