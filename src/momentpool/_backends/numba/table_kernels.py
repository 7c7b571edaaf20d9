"""The kernels that fill a channel table from the partial sums of `channel_sums`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..._simd.control_flow import emit_loop
from ..._simd.memory import Array, make_prefix_mask
from ..._simd.vector import F64, I64, Operand, Value, Variable, arange, full
from .. import table_layout
from .shared_math import kernel_math

_LANE_COUNT = 4


class TableVariant(NamedTuple):
    table_dtype_name: str
    source_dtype_names: tuple[str | None, ...]  # of the per-channel inputs, with None for those that are absent


class _TableBuilder:
    """Reads the arguments that both kernels have."""

    def __init__(self, variant: TableVariant, arguments: Iterator[Value]) -> None:
        self._table = Array(next(arguments), variant.table_dtype_name, computes_in_float64=True)
        self._partial_sums = Array(next(arguments), "float64")
        addresses = [next(arguments) for _ in variant.source_dtype_names]
        self.sources = [
            Array(address, dtype_name, computes_in_float64=True) if dtype_name else None
            for address, dtype_name in zip(addresses, variant.source_dtype_names, strict=True)
        ]
        self.channel_count = next(arguments)
        self.column_count = self.channel_count + table_layout.TABLE_PADDING
        self.element_count = next(arguments).to(F64)  # per channel
        self._split_count = next(arguments)

    def load(self, source: Array, channel: Value, stride: Operand = 1) -> Value:
        mask = make_prefix_mask(self.channel_count - channel, _LANE_COUNT)
        return source.gather((arange(_LANE_COUNT, I64) + channel) * stride, mask)

    def add_partial_sums(self, channel: Value) -> list[Variable]:
        totals = [Variable(full(0, F64, _LANE_COUNT)) for _ in range(2)]
        for split in emit_loop(0, self._split_count):
            for term, total in enumerate(totals):
                total += (self._partial_sums + ((2 * split + term) * self.column_count + channel)).load(_LANE_COUNT)
        return totals

    def store(self, channel: Value, rows: Sequence[Value]) -> None:
        for row_index, row in enumerate(rows):
            (self._table + (row_index * self.column_count + channel)).store(row)

    def wrap_columns(self, row_count: int) -> None:
        for row_index in range(row_count):
            row = self._table + row_index * self.column_count
            for column in emit_loop(0, table_layout.TABLE_PADDING):
                (row + (self.channel_count + column)).store((row + column).load())


def emit_forward_table(variant: TableVariant, begin: Value, end: Value, arguments: Iterator[Value]) -> None:
    builder = _TableBuilder(variant, arguments)
    input, weights, biases, means, variances = builder.sources
    channel_stride = next(arguments)
    eps = next(arguments).bitcast(F64)
    for channel in emit_loop(0, builder.channel_count, _LANE_COUNT):
        if means and variances:
            mean = builder.load(means, channel)
            variance = builder.load(variances, channel)
        else:
            assert input is not None
            origin = builder.load(input, channel, channel_stride)
            total, square_total = builder.add_partial_sums(channel)
            mean, variance = kernel_math.compute_mean_and_variance(origin, total, square_total, builder.element_count)
        weight = builder.load(weights, channel) if weights else 1.0
        bias = builder.load(biases, channel) if biases else 0.0
        builder.store(
            channel, kernel_math.compute_forward_rows(mean, variance, weight, bias, eps, builder.element_count)
        )
    builder.wrap_columns(table_layout.FORWARD_ROW_COUNT)


def emit_backward_table(variant: TableVariant, begin: Value, end: Value, arguments: Iterator[Value]) -> None:
    builder = _TableBuilder(variant, arguments)
    (forward_table,) = builder.sources
    assert forward_table is not None
    for channel in emit_loop(0, builder.channel_count, _LANE_COUNT):
        grad_total, product_total = builder.add_partial_sums(channel)
        inverse_std = (forward_table + (table_layout.INVERSE_STD_ROW * builder.column_count + channel)).load(
            _LANE_COUNT
        )
        scale = (forward_table + (table_layout.SCALE_ROW * builder.column_count + channel)).load(_LANE_COUNT)
        rows = kernel_math.compute_backward_rows(grad_total, product_total, inverse_std, scale, builder.element_count)
        builder.store(channel, rows)
    builder.wrap_columns(table_layout.BACKWARD_ROW_COUNT)
