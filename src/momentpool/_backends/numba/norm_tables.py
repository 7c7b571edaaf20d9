"""Computes batch norm's channel tables: launches `channel_sums`, and then one of `table_kernels`."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._geometry import Geometry
from ..._simd import compiler
from ..._simd.vector import Value
from .. import fusion, table_layout
from .channel_sums import ChannelSumsVariant, emit_channel_sums
from .launcher import compile_kernel, get_address, to_float_argument
from .table_kernels import TableVariant, emit_backward_table, emit_forward_table
from .variant import ceil_div

_MIN_TILE_ELEMENTS = 2**15
_MAX_TILE_COUNT = 64


class _Reduction(NamedTuple):
    """The launch parameters of `channel_sums` for one shape."""

    outer_size: int
    inner_size: int
    split_size: int
    split_count: int
    tile_count: int


def compute_forward_table(input: Tensor, parameters: fusion.NormParameters, eps: float, geometry: Geometry) -> Tensor:
    table = fusion.allocate_table(input, table_layout.FORWARD_ROW_COUNT)
    reduction = _plan_reduction(geometry.input_shape, geometry.channels_last)
    # The first element of each channel is the origin of its sums.
    partial_sums = _sum_channels(reduction, input, input, reduction.inner_size) if parameters.mean is None else None
    sizes = (reduction.outer_size * reduction.inner_size, reduction.split_count, reduction.inner_size)
    _fill_table(emit_forward_table, table, partial_sums, (input, *parameters), (*sizes, to_float_argument(eps)))
    return table


def compute_backward_table(
    grad_output: Tensor, gated_offsets: Tensor, selected_input: Tensor, forward_table: Tensor, geometry: Geometry
) -> Tensor:
    table = fusion.allocate_table(grad_output, table_layout.BACKWARD_ROW_COUNT)
    reduction = _plan_reduction(geometry.output_shape, geometry.channels_last)
    partial_sums = _sum_channels(
        reduction,
        selected_input,
        centers=forward_table,  # starts with MEAN_ROW
        center_stride=1,
        grad_output=grad_output,
        gated_offsets=gated_offsets,
        tap_count=geometry.tap_count,
    )
    element_count = math.prod(geometry.input_shape) // geometry.channel_count
    _fill_table(emit_backward_table, table, partial_sums, (forward_table,), (element_count, reduction.split_count))
    return table


@functools.lru_cache(maxsize=1024)
def _plan_reduction(shape: tuple[int, ...], channels_last: bool) -> _Reduction:
    batch_size, channel_count, *spatial_shape = shape
    inner_size = 1 if channels_last else math.prod(spatial_shape)
    outer_size = batch_size * math.prod(spatial_shape) // inner_size
    tiles_per_split = 1 if inner_size == 1 else channel_count
    max_tile_count = min(math.prod(shape) // _MIN_TILE_ELEMENTS, _MAX_TILE_COUNT)
    split_size = ceil_div(outer_size, max(max_tile_count // tiles_per_split, 1))
    split_count = ceil_div(outer_size, split_size)
    return _Reduction(outer_size, inner_size, split_size, split_count, tile_count=split_count * tiles_per_split)


def _sum_channels(
    reduction: _Reduction,
    values: Tensor,
    centers: Tensor,
    center_stride: int,
    grad_output: Tensor | None = None,
    gated_offsets: Tensor | None = None,
    tap_count: int = 0,
) -> Tensor:
    """Return the partial sums, of shape (splits, 2, padded channels)."""
    variant = ChannelSumsVariant(
        dtype_name=compiler.get_dtype_name(values.dtype),
        center_dtype_name=compiler.get_dtype_name(centers.dtype),
        offset_dtype_name=None if gated_offsets is None else compiler.get_dtype_name(gated_offsets.dtype),
        lane_count=compiler.get_lane_count(torch.float32),
        channels_last=reduction.inner_size == 1,
    )
    channel_count = values.shape[1]
    column_count = channel_count + table_layout.TABLE_PADDING
    partial_sums = values.new_empty((reduction.split_count, 2, column_count), dtype=torch.float64)
    addresses = map(get_address, (values, centers, grad_output, gated_offsets, partial_sums))
    sizes = (reduction.outer_size, channel_count, reduction.inner_size, reduction.split_size)
    kernel = compile_kernel(emit_channel_sums, variant)
    kernel(reduction.tile_count, [*addresses, tap_count, *sizes, center_stride, column_count])
    return partial_sums


def _fill_table(
    emit_body: Callable[[TableVariant, Value, Value, Iterator[Value]], None],
    table: Tensor,
    partial_sums: Tensor | None,
    sources: Sequence[Tensor | None],
    scalar_arguments: Sequence[int],
) -> None:
    source_dtype_names = [None if source is None else compiler.get_dtype_name(source.dtype) for source in sources]
    kernel = compile_kernel(emit_body, TableVariant(compiler.get_dtype_name(table.dtype), tuple(source_dtype_names)))
    addresses = map(get_address, (table, partial_sums, *sources))
    channel_count = table.shape[1] - table_layout.TABLE_PADDING
    kernel(1, [*addresses, channel_count, *scalar_arguments])
