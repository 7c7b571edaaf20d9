"""Runs a back end on plain tensors, after checking that its kernels can safely read their memory."""

import functools

import torch
from torch import Tensor

from ._backends import run_with_fallback
from ._backends.interface import PoolingResult, Strength, validate_strength
from ._call_config import CallConfig
from ._geometry import Geometry, Window, compute_geometry
from ._memory_checks import check_memory, check_storage

_MAX_SPECIALIZED_LAYERS = 8  # bounds the compilations of a program that keeps changing `output_size`
# The first spatial size of each adaptive layer, by window, channel count and channels_last.
_specialized_sizes: dict[tuple[Window, int, bool], tuple[int, ...]] = {}


@functools.lru_cache(maxsize=1024)
def get_kernel_geometry(window: Window, input_shape: tuple[int, ...], channels_last: bool) -> Geometry:
    """Return a cached geometry. An adaptive layer gets specialized kernels only for the first size that it sees."""
    geometry = compute_geometry(window, input_shape, channels_last)
    layer_key = (window, geometry.channel_count, channels_last)
    spatial_size = input_shape[2:]
    if geometry.is_dynamic and len(_specialized_sizes) < _MAX_SPECIALIZED_LAYERS:
        _specialized_sizes.setdefault(layer_key, spatial_size)
    return geometry.specialize_size() if _specialized_sizes.get(layer_key) == spatial_size else geometry


def run_forward(
    input: Tensor, seed: Tensor | None, strength: Strength, call: CallConfig, return_offsets: bool, return_indices: bool
) -> PoolingResult:
    """Pool `input` of shape (N, C, *spatial), without recording a gradient."""
    geometry = get_kernel_geometry(call.window, input.shape, call.channels_last)
    if 0 in geometry.output_shape:
        return allocate_result(input, geometry, return_offsets, return_indices)
    config = call.method_config
    strength = validate_forward_tensors(input, seed, strength, config.mode)
    return run_with_fallback(
        call.backend,
        config.method,
        lambda backend: backend.forward,
        input,
        seed,
        strength,
        geometry,
        config,
        return_offsets,
        return_indices,
    )


def run_backward(
    grad_output: Tensor, saved: Tensor, strength: Strength, input_shape: tuple[int, ...], call: CallConfig
) -> Tensor:
    """Return `grad_input`. `saved` is the input in `"expected"` mode, and the window offsets in the other modes."""
    geometry = get_kernel_geometry(call.window, input_shape, call.channels_last)
    if grad_output.numel() == 0:
        return geometry.new_empty(grad_output, input_shape).zero_()
    config = call.method_config
    device = grad_output.device
    check_memory("grad_output", grad_output, geometry.output_shape, grad_output.dtype, device)
    if config.mode != "expected":
        check_memory("the tensor saved for backward", saved, grad_output.shape, geometry.offset_dtype, device)
        any_method = None
        return run_with_fallback(
            call.backend, any_method, lambda backend: backend.index_backward, grad_output, saved, geometry
        )

    check_memory("the tensor saved for backward", saved, input_shape, grad_output.dtype, device)
    if isinstance(strength, Tensor):
        strength = convert_strength_tensor(strength, config.mode, device)
    return run_with_fallback(
        call.backend,
        config.method,
        lambda backend: backend.expected_backward,
        grad_output,
        saved,
        strength,
        geometry,
        config,
    )


def allocate_result(input: Tensor, geometry: Geometry, return_offsets: bool, return_indices: bool) -> PoolingResult:
    """Return uninitialized tensors with the shapes, strides and dtypes of a forward pass."""
    shape = geometry.output_shape
    return PoolingResult(
        output=geometry.new_empty(input, shape),
        window_offsets=geometry.new_empty(input, shape, geometry.offset_dtype) if return_offsets else None,
        indices=geometry.new_empty(input, shape, torch.int64) if return_indices else None,
    )


def validate_forward_tensors(input: Tensor, seed: Tensor | None, strength: Strength, mode: str) -> Strength:
    """Check that a kernel can read the tensors of a forward pass, and return the strength to pass to it."""
    check_storage("input", input)
    if mode == "sample":
        check_memory("seed", seed, (), torch.int64, input.device)
    return convert_strength_tensor(strength, mode, input.device) if isinstance(strength, Tensor) else strength


def convert_strength_tensor(strength: Tensor, mode: str, device: torch.device) -> Strength:
    """Return a validated float on the CPU, and a float32 tensor on a device that the host must not wait for."""
    check_memory("strength", strength, (), strength.dtype, device)
    return validate_strength(strength.item(), mode) if strength.is_cpu else strength.float()
