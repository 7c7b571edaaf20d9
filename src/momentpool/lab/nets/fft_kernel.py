"""A real 2D Fourier transform of small channels_last feature maps, and its transpose.

The frequencies are offset by half a bin, so that none is its own conjugate. Each complex number is stored as three
real projections, 120 degrees apart, because three real products then replace a complex one:
Re(x w y) = 4/3 * sum of Re(x r) Re(w r) Re(y r), over the cube roots of unity r. Inputs, weights and outputs therefore
share one transform, and their channels are mixed by one batched product of real matrices.
"""

import math
from collections.abc import Iterator
from functools import reduce
from operator import add
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._simd import compiler
from ..._simd.control_flow import emit_loop
from ..._simd.memory import Array
from ..._simd.vector import Value, minimum
from ..._torch_compat import is_plain_tensor

_SOURCE_FILES = (Path(__file__),)
# For one vertical and one horizontal frequency: two signs of the latter, times three projections.
_PLANES_PER_FREQUENCY_PAIR = 6


class TransformConfig(NamedTuple):
    """The parameters of one transform. `spatial_size` and `periods` are (vertical, horizontal)."""

    spatial_size: tuple[int, ...]
    periods: tuple[int, ...]  # must be even
    exponent_sign: int = 1
    scale: float = 1.0

    @property
    def plane_count(self) -> int:
        return math.prod(self.periods) // 4 * _PLANES_PER_FREQUENCY_PAIR


class _KernelConfig(NamedTuple):
    """The compile-time constants of a kernel."""

    transform: TransformConfig
    spatial_dtype: str
    spectrum_dtype: str
    lanes: int
    channels: int
    is_transposed: bool
    has_bias: bool


def to_spectrum(spatial: Tensor, config: TransformConfig, dtype: torch.dtype) -> Tensor:
    """Transform `spatial` of shape (N, C, H, W) to a spectrum of shape (config.plane_count, N, C)."""
    spectrum = torch.empty((config.plane_count, *spatial.shape[:2]), dtype=dtype, device="cpu")
    _launch_kernel(config, _to_dense(spatial, torch.channels_last), spectrum, is_transposed=False)
    return spectrum


def to_spatial(spectrum: Tensor, config: TransformConfig, dtype: torch.dtype, bias: Tensor | None) -> Tensor:
    """Apply the transpose of `to_spectrum`, and add `bias` of shape (C,)."""
    _, batch_size, channels = spectrum.shape
    shape = (batch_size, channels, *config.spatial_size)
    spatial = torch.empty(shape, dtype=dtype, device="cpu", memory_format=torch.channels_last)
    if bias is not None:
        bias = _to_dense(bias.float())
    _launch_kernel(config, spatial, _to_dense(spectrum), is_transposed=True, bias=bias)
    return spatial


def _to_dense(tensor: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
    """Like `Tensor.contiguous`, but also materializes a lazy tensor, such as autograd's zero tensor."""
    if is_plain_tensor(tensor):
        return tensor.contiguous(memory_format=memory_format)
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", memory_format=memory_format).copy_(tensor)


def _launch_kernel(
    transform: TransformConfig, spatial: Tensor, spectrum: Tensor, *, is_transposed: bool, bias: Tensor | None = None
) -> None:
    """Write `spectrum` from `spatial`, or `spatial` from `spectrum` if `is_transposed`."""
    _, batch_size, channels = spectrum.shape
    max_lanes = 2 * compiler.get_lane_count(torch.float32)  # two registers, so that a bfloat16 store fills a cache line
    config = _KernelConfig(
        transform=transform,
        spatial_dtype=compiler.get_dtype_name(spatial.dtype),
        spectrum_dtype=compiler.get_dtype_name(spectrum.dtype),
        lanes=min(max_lanes, 2 ** (channels.bit_length() - 1)),
        channels=channels,
        is_transposed=is_transposed,
        has_bias=bias is not None,
    )
    bias_address = 0 if bias is None else bias.data_ptr()
    plane_stride = batch_size * channels
    kernel = compiler.compile_kernel(_emit_kernel, config, _SOURCE_FILES)
    kernel(batch_size, [spatial.data_ptr(), spectrum.data_ptr(), bias_address, plane_stride])


def _build_axis_factors(size: int, period: int, exponent_sign: int) -> list[np.ndarray]:
    """Return the matrices that, in order, map `size` elements to a cosine and a sine coefficient per frequency.

    The first splits the elements into their even and odd parts about the center, which halves the work.
    """
    half_size = math.ceil(size / 2)
    first_half = np.eye(half_size, size)
    mirrored_half = first_half[:, ::-1]
    even_odd_split = np.vstack([np.maximum(first_half, mirrored_half), first_half - mirrored_half])[:size]

    frequencies = np.arange(period // 2) + 0.5
    center_offsets = np.arange(half_size) - (size - 1) / 2
    angles = 2 * np.pi / period * np.outer(frequencies, exponent_sign * center_offsets)
    basis = np.zeros((period, size))
    basis[::2, :half_size] = np.cos(angles)
    basis[1::2, half_size:] = np.sin(angles)[:, : size - half_size]
    return [even_odd_split, basis]


def _build_projection_factors(scale: float) -> list[np.ndarray]:
    """Return the matrices that map (cos cos, cos sin, sin cos, sin sin) to two complex numbers, then to projections."""
    complex_parts = np.array([[1, 0, 0, -1], [0, 1, 1, 0], [1, 0, 0, 1], [0, -1, 1, 0]])
    roots_of_unity = np.array([[1, 0], [-0.5, -math.sqrt(0.75)], [-0.5, math.sqrt(0.75)]])
    return [complex_parts, np.kron(np.eye(2), scale * roots_of_unity)]


def _emit_matrix_product(matrix: np.ndarray, values: list[Value]) -> list[Value]:
    """Emit `matrix @ values`, skipping the zeros of the constant `matrix`."""
    return [
        reduce(add, (value * float(weight) for value, weight in zip(values, row, strict=True) if weight))
        for row in matrix
    ]


def _emit_kernel(config: _KernelConfig, begin: Value, end: Value, arguments: Iterator[Value]) -> None:
    """Emit the transform of the samples `begin` to `end`.

    Each vector of channels takes three passes, in place in a float32 scratch buffer.
    """
    spatial = Array(next(arguments), config.spatial_dtype)
    spectrum = Array(next(arguments), config.spectrum_dtype)
    bias = Array(next(arguments), "float32")
    plane_stride = next(arguments)
    transform = config.transform
    channels = config.channels
    lanes = config.lanes
    height, width = transform.spatial_size
    vertical_period, horizontal_period = transform.periods
    scratch_width = max(width, horizontal_period)
    scratch = Array.allocate_on_stack("float32", vertical_period * scratch_width * lanes)

    def get_scratch_pointer(row: Value | int, column: Value | int) -> Array:
        return scratch + (row * scratch_width + column) * lanes

    def apply_factors(
        factors: list[np.ndarray], inputs: list[Array], outputs: list[Array], addend: Value | None = None
    ) -> None:
        """`inputs` and `outputs` are those of the forward transform. The transposed kernel exchanges them."""
        sources = outputs if config.is_transposed else inputs
        targets = inputs if config.is_transposed else outputs
        if config.is_transposed:
            factors = [factor.T for factor in reversed(factors)]
        values = [source.load(lanes) for source in sources]
        for factor in factors:
            values = _emit_matrix_product(factor, values)
        for target, value in zip(targets, values, strict=True):
            target.store(value if addend is None else value + addend)

    def transform_columns(sample: Value, channel: Value) -> None:
        factors = _build_axis_factors(height, vertical_period, transform.exponent_sign)
        addend = (bias + channel).load(lanes) if config.has_bias else None
        for column in emit_loop(0, width):
            pixel_indices = [(sample * height + row) * width + column for row in range(height)]
            inputs = [spatial + (pixel_index * channels + channel) for pixel_index in pixel_indices]
            outputs = [get_scratch_pointer(row, column) for row in range(vertical_period)]
            apply_factors(factors, inputs, outputs, addend)

    def transform_rows(sample: Value, channel: Value) -> None:
        factors = _build_axis_factors(width, horizontal_period, transform.exponent_sign)
        for row in emit_loop(0, vertical_period):
            pointers = [get_scratch_pointer(row, column) for column in range(scratch_width)]
            apply_factors(factors, pointers[:width], pointers[:horizontal_period])

    def project_coefficients(sample: Value, channel: Value) -> None:
        factors = _build_projection_factors(transform.scale)
        for row in emit_loop(0, vertical_period // 2):
            for column in emit_loop(0, horizontal_period // 2):
                inputs = [get_scratch_pointer(2 * row + dy, 2 * column + dx) for dy in (0, 1) for dx in (0, 1)]
                first_plane = (row * (horizontal_period // 2) + column) * _PLANES_PER_FREQUENCY_PAIR
                first_output = spectrum + (first_plane * plane_stride + sample * channels + channel)
                outputs = [first_output + plane * plane_stride for plane in range(_PLANES_PER_FREQUENCY_PAIR)]
                for output in outputs:  # the hardware prefetcher cannot track hundreds of planes
                    (output + lanes).prefetch()
                apply_factors(factors, inputs, outputs)

    passes = [transform_columns, transform_rows, project_coefficients]
    if config.is_transposed:
        passes.reverse()
    for sample in emit_loop(begin, end):
        for channel in emit_loop(0, channels, lanes):
            for emit_pass in passes:
                emit_pass(sample, minimum(channel, channels - lanes))  # the last vector overlaps the previous one
