"""The forward and backward passes of pooling.

`windows` computes each window's masses, a method from `registry` selects elements by them, and this file mixes in max
pooling.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._geometry import Geometry
from ..._torch_compat import is_directly_accessible
from ..interface import MethodConfig, PoolingResult, Strength
from ..rng import (
    COUNTER_MULTIPLIER,
    UINT32_MASK,
    advance_word,
    derive_keys,
    derive_strength_word,
    hash_counter,
    word_to_uniform,
)
from .chunking import run_in_chunks
from .indexing import arange_along_dim, convert_indices_to_offsets, convert_offsets_to_indices, gather_elements
from .layout import move_channels_last
from .method import ReferenceMethod
from .registry import POOLING_METHODS
from .taps import Tap
from .windows import Windows


def forward(
    input: Tensor,
    seed: Tensor | None,
    strength: Strength,
    geometry: Geometry,
    config: MethodConfig,
    return_offsets: bool,
    return_indices: bool,
) -> PoolingResult:
    """Implement `Backend.forward`. Autograd can differentiate the output."""
    keys = None if seed is None else derive_keys(seed & UINT32_MASK, (seed >> 32) & UINT32_MASK)
    needs_indices = return_offsets or return_indices or config.mode != "expected" or not input.is_floating_point()

    def pool_chunk(geometry: Geometry, input: Tensor, plane_indices: Tensor) -> list[Tensor | None]:
        if input.is_cpu and is_directly_accessible(input):  # CPU max pooling is several times faster in channels_last
            input = move_channels_last(input).movedim(-1, 1)
        method = POOLING_METHODS[config.method].reference_class(Windows(input, geometry, with_indices=needs_indices))
        if not needs_indices:
            return [_compute_expected_output(method, strength, input), None, None]

        uniforms = [] if keys is None else _generate_uniforms(keys, plane_indices, method, strength)
        indices = _select_indices(method, uniforms, strength)
        if config.mode == "expected":
            output = _compute_expected_output(method, strength, input)
        else:
            output = gather_elements(input, indices)
        window_offsets = convert_indices_to_offsets(indices, geometry) if return_offsets else None
        return [output, window_offsets, indices if return_indices else None]

    batch_indices = arange_along_dim(geometry.batch_size, dim=-2, device=input.device)
    channel_indices = arange_along_dim(geometry.channel_count, dim=-1, device=input.device)
    plane_indices = batch_indices * geometry.channel_count + channel_indices
    output, window_offsets, indices = run_in_chunks(pool_chunk, geometry, input, plane_indices)
    assert output is not None
    return PoolingResult(output, window_offsets, indices)


def _select_indices(method: ReferenceMethod, uniforms: Sequence[Tensor], strength: Strength) -> Tensor:
    """Return the input index of each window's selected element, which is the method's or the maximum's."""
    windows = method.windows
    taps = windows.taps
    offsets = method.select_offsets(uniforms)
    if offsets is None:
        return windows.max_indices
    uses_max = windows.is_nonfinite_or_masked
    if not _is_full_strength(strength):
        uniform = uniforms[-1] if uniforms else 0.5
        uses_max = uses_max | (1 - uniform > strength)
    method_indices = convert_offsets_to_indices(taps.to_output_layout(offsets), taps.geometry)
    return torch.where(taps.to_output_layout(uses_max), windows.max_indices, method_indices)


def _compute_expected_output(method: ReferenceMethod, strength: Strength, input: Tensor) -> Tensor:
    """Return `strength * mean + (1 - strength) * maximum` for each window, in the input's dtype."""
    windows = method.windows
    taps = windows.taps
    mean = method.compute_mean()
    # The mean can overflow, because rounded probabilities may sum to more than 1.
    uses_max = windows.is_nonfinite_or_masked | (mean == math.inf)
    if not _is_full_strength(strength):
        mean = mean + (1 - strength) * (windows.max_values - mean)
    if isinstance(strength, Tensor):
        uses_max = uses_max | (strength == 0)
    elif strength == 0:
        uses_max = torch.ones_like(uses_max)
    if input.is_floating_point():
        return taps.to_output_layout(torch.where(uses_max, windows.max_values, mean)).to(input.dtype)
    exact_max = gather_elements(input, windows.max_indices)  # a float cannot represent every integer
    return torch.where(taps.to_output_layout(uses_max), exact_max, taps.to_output_layout(mean).round().to(input.dtype))


def _is_full_strength(strength: Strength) -> bool:
    return not isinstance(strength, Tensor) and strength == 1


def _generate_uniforms(
    keys: Sequence[Tensor], plane_indices: Tensor, method: ReferenceMethod, strength: Strength
) -> list[Tensor]:
    """Return those values of `rng.generate_uniforms` that this call uses: the method's, then the strength's.

    `plane_indices` numbers the (image, channel) planes of the whole batch, so chunking does not change the samples.
    """
    taps = method.taps
    rank = method.windows.scale.dim()
    singleton_dims = [None] * (rank - 2)
    counter = plane_indices[(slice(None), *singleton_dims)] % (UINT32_MASK + 1) * COUNTER_MULTIPLIER
    for dim, axis in zip(taps.window_dims, taps.geometry.axes, strict=True):
        window_counter = arange_along_dim(axis.window_count, dim - rank, plane_indices.device) * COUNTER_MULTIPLIER
        counter = ((counter & UINT32_MASK) * axis.window_count & UINT32_MASK) + (window_counter & UINT32_MASK)
    words = [hash_counter(counter, keys)]
    for _ in range(method.uniform_count - 1):
        words.append(advance_word(words[-1]))
    if not _is_full_strength(strength):
        words.append(derive_strength_word(words[0]))
    return [word_to_uniform(word, method.windows.scale.dtype) for word in words]


def index_backward(grad_output: Tensor, window_offsets: Tensor, geometry: Geometry) -> Tensor:
    """Implement `Backend.index_backward`, accumulating in at least float32."""

    def differentiate_chunk(geometry: Geometry, grad_output: Tensor, window_offsets: Tensor) -> list[Tensor]:
        contributions = grad_output.to(torch.promote_types(grad_output.dtype, torch.float32))
        indices = convert_offsets_to_indices(window_offsets.long(), geometry)
        return [_scatter_add(contributions, indices, geometry).to(grad_output.dtype)]

    (grad_input,) = run_in_chunks(differentiate_chunk, geometry, grad_output, window_offsets, relative_memory=0.4)
    assert grad_input is not None
    return grad_input


def expected_backward(
    grad_output: Tensor, input: Tensor, strength: Strength, geometry: Geometry, config: MethodConfig
) -> Tensor:
    """Implement `Backend.expected_backward`."""

    def differentiate_chunk(geometry: Geometry, grad_output: Tensor, input: Tensor) -> list[Tensor]:
        windows = Windows(input, geometry, with_indices=True)
        taps = windows.taps
        compute_derivative = POOLING_METHODS[config.method].reference_class(windows).make_derivative_function()
        window_strengths = windows.to_indicator(~windows.is_nonfinite_or_masked) * strength
        grad_windows = taps.to_tap_layout(grad_output.to(windows.scale.dtype))
        uses_max = window_strengths == 0
        grad_mean = window_strengths * grad_windows

        def compute_contribution(tap: Tap) -> Tensor:
            return torch.where(uses_max, 0, compute_derivative(tap) * grad_mean)

        grad_through_mean = taps.fold(compute_contribution)
        grad_max = taps.to_output_layout((1 - window_strengths) * grad_windows)
        grad_input = grad_through_mean + _scatter_add(grad_max, windows.max_indices, geometry)
        return [grad_input.to(grad_output.dtype)]

    (grad_input,) = run_in_chunks(differentiate_chunk, geometry, grad_output, input, relative_memory=2)
    assert grad_input is not None
    return grad_input


def _scatter_add(contributions: Tensor, indices: Tensor, geometry: Geometry) -> Tensor:
    """Return a tensor of the input's shape with the sum of the `contributions` at each index of each plane."""
    # The batched gradients of jacobian(vectorize=True) support `reshape`, but not `flatten`.
    input_shape = geometry.input_shape
    flat_shape = (*contributions.shape[:2], math.prod(contributions.shape[2:]))
    zeros = contributions.new_zeros(*input_shape[:2], math.prod(input_shape[2:]))
    return zeros.scatter_add(2, indices.reshape(flat_shape), contributions.reshape(flat_shape)).reshape(input_shape)
