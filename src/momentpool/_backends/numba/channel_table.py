"""Loads per-channel values for a vector, and applies the fused batch norm and ReLU with them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..._simd.memory import Array
from ..._simd.vector import Value, maximum
from .. import fusion, table_layout
from .shared_math import kernel_math
from .variant import Sizes, Variant


@dataclass
class ChannelTable:
    array: Array
    variant: Variant
    sizes: Sizes

    def load(self, row: int, coordinates: Sequence[Value]) -> Value:
        """Return the row's value for each lane of the vector at `coordinates`: a scalar if they share a channel."""
        layout = self.variant.layout
        batch_index, channel, *_ = coordinates
        if layout.is_staged:  # the lanes are consecutive planes, and the batch index counts groups of them
            channel = batch_index * self.variant.lane_count % self.sizes.channel_count
        source = self.array + (row * (self.sizes.channel_count + table_layout.TABLE_PADDING) + channel)
        return source.load(self.variant.lane_count if layout.channels_last else 0)


def apply_relu(value: Value) -> Value:
    return maximum(0.0, value)  # this operand order propagates NaN


def make_norm_relu(forward_table: ChannelTable, coordinates: Sequence[Value]) -> Callable[[Value], Value]:
    scale = forward_table.load(table_layout.SCALE_ROW, coordinates)
    shift = forward_table.load(table_layout.SHIFT_ROW, coordinates)
    return lambda value: apply_relu(value * scale + shift)


class GradInputWriter:
    """Stores vectors of the input gradient, after the backward pass of batch norm if that is fused."""

    def __init__(self, variant: Variant, sizes: Sizes, grad_input: Array, norm_arrays: Sequence[Array] = ()) -> None:
        self.has_norm = variant.spec.fusion == fusion.Fusion.NORM_RELU
        self._grad_input = grad_input
        if self.has_norm:
            self._input, forward_table, backward_table = norm_arrays
            self._forward_table = ChannelTable(forward_table, variant, sizes)
            self._backward_table = ChannelTable(backward_table, variant, sizes)

    def store(self, coordinates: Sequence[Value], offset: Value, count: Value, grad: Value, *, is_exact: bool) -> None:
        """Store `count` lanes at `offset`. Only the batch index and the channel of `coordinates` are used."""
        if self.has_norm:
            input = (self._input + offset).load_prefix(count, grad.lane_count)
            grad = kernel_math.compute_norm_grad_input(
                grad_normalized=grad,
                centered_input=input - self._forward_table.load(table_layout.MEAN_ROW, coordinates),
                scale=self._forward_table.load(table_layout.SCALE_ROW, coordinates),
                grad_mean=self._backward_table.load(table_layout.GRAD_MEAN_ROW, coordinates),
                grad_variance=self._backward_table.load(table_layout.GRAD_VARIANCE_ROW, coordinates),
            )
        (self._grad_input + offset).store_prefix(count, grad, is_exact=is_exact and not self.has_norm)
