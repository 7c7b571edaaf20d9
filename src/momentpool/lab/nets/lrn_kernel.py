"""A fused CPU kernel for both kinds of LRN. As separate torch operations, LRN takes a fifth of a training step."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..._simd import compiler
from ..._simd.control_flow import emit_loop
from ..._simd.memory import Array
from ..._simd.vector import I64, Value, full

_SOURCE_FILES = (Path(__file__),)
_BETA = 0.75  # the kernel computes this power with two square roots


class _KernelConfig(NamedTuple):
    """The compile-time constants of a kernel."""

    dtype: str
    lanes: int
    channels: int
    is_across_channels: bool
    size: int
    square_weight: float  # alpha / the number of elements in a window
    is_backward: bool


def compute_lrn(
    x: Tensor, size: int, alpha: float, *, is_across_channels: bool, grad_output: Tensor | None = None
) -> Tensor:
    """Return the LRN of `x`, of shape (N, C, H, W), or the gradient of `x` if `grad_output` is given."""
    batch_size, channels, height, width = x.shape
    window_element_count = size if is_across_channels else size**2
    config = _KernelConfig(
        dtype=compiler.get_dtype_name(x.dtype),
        lanes=compiler.get_lane_count(x.dtype),
        channels=channels,
        is_across_channels=is_across_channels,
        size=size,
        square_weight=alpha / window_element_count,
        is_backward=grad_output is not None,
    )
    x = x.contiguous(memory_format=torch.channels_last)
    if grad_output is not None:
        grad_output = grad_output.to(x.dtype).contiguous(memory_format=torch.channels_last)
    grad_output_address = 0 if grad_output is None else grad_output.data_ptr()
    result = torch.empty_like(x)
    kernel = compiler.compile_kernel(_emit_kernel, config, _SOURCE_FILES)
    kernel(batch_size, [x.data_ptr(), grad_output_address, result.data_ptr(), height, width])
    return result


def _emit_kernel(config: _KernelConfig, begin: Value, end: Value, arguments: Iterator[Value]) -> None:
    """Emit LRN for the images `begin` to `end`. The terms of window sums go through zero-padded scratch planes."""
    x = Array(next(arguments), config.dtype)
    grad_output = Array(next(arguments), config.dtype)
    result = Array(next(arguments), config.dtype)
    height = next(arguments)
    width = next(arguments)
    lanes = config.lanes
    radius = config.size // 2
    padded_channels = math.ceil(config.channels / lanes) * lanes
    displacements = range(-radius, radius + 1)
    margin: Value | int
    neighbor_offsets: list[Value | int]
    if config.is_across_channels:
        pixel_stride = padded_channels + lanes
        row_stride = width * pixel_stride
        margin = lanes
        neighbor_offsets = list(displacements)
    else:
        pixel_stride = padded_channels
        row_stride = (width + radius) * pixel_stride
        margin = radius * (row_stride + pixel_stride)
        neighbor_offsets = [dy * row_stride + dx * pixel_stride for dy in displacements for dx in displacements]
    plane_size = height * row_stride + 2 * margin

    def iterate_vectors(image: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Yield each vector's offset in the tensors, its offset in a scratch plane, and its channel count."""
        for row in emit_loop(0, height):
            for column in emit_loop(0, width):
                for channel in range(0, config.channels, lanes):
                    offset = ((image * height + row) * width + column) * config.channels + channel
                    scratch_offset = margin + row * row_stride + column * pixel_stride + channel
                    yield offset, scratch_offset, full(min(config.channels - channel, lanes), I64)

    def sum_window(center: Array) -> Value:
        terms = ((center + offset).load(lanes) for offset in neighbor_offsets)
        return sum(terms, start=full(0, center.compute_dtype, lanes))

    with Array.allocate_on_heap("float32", 3 * plane_size) as squares:
        # The gradient of x has a term through the numerator, and a term through each divisor that contains x.
        divisor_terms = squares + plane_size
        numerator_terms = squares + 2 * plane_size
        for offset in emit_loop(0, 2 * plane_size, lanes):
            (squares + offset).store(full(0, squares.compute_dtype, lanes))
        for image in emit_loop(begin, end):
            for offset, scratch_offset, count in iterate_vectors(image):
                value = (x + offset).load_prefix(count, lanes)
                (squares + scratch_offset).store(value * value)

            for offset, scratch_offset, count in iterate_vectors(image):
                value = (x + offset).load_prefix(count, lanes)
                inverse_divisor = 1 / (sum_window(squares + scratch_offset) * config.square_weight + 1)
                root = inverse_divisor.sqrt()
                scale = root * root.sqrt()
                if config.is_backward:
                    numerator_term = (grad_output + offset).load_prefix(count, lanes) * scale
                    (numerator_terms + scratch_offset).store(numerator_term)
                    (divisor_terms + scratch_offset).store(numerator_term * value * inverse_divisor)
                else:
                    (result + offset).store_prefix(count, value * scale)

            if config.is_backward:
                for offset, scratch_offset, count in iterate_vectors(image):
                    value = (x + offset).load_prefix(count, lanes)
                    window_sum = sum_window(divisor_terms + scratch_offset)
                    divisor_term = value * window_sum * (2 * _BETA * config.square_weight)
                    numerator_term = (numerator_terms + scratch_offset).load(lanes)
                    (result + offset).store_prefix(count, numerator_term - divisor_term)
