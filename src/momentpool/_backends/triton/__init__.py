"""The GPU back end: Triton kernels that never synchronize with the host, so CUDA graphs can capture them."""

import torch
import triton
from torch import Tensor

from ..._geometry import Geometry
from ..fusion import FusedResult, Fusion, NormGradInputs, allocate_fused_result
from ..interface import MethodConfig, PoolingResult, Strength
from .forward_kernel import forward_kernel
from .launch_config import KernelKind, count_coefficients
from .launcher import get_launcher
from .methods import METHOD_MODULES
from .norm_tables import compute_backward_table, compute_forward_table
from .parameters import TRITON_VERSION

__all__ = [
    "compute_backward_table",
    "compute_forward_table",
    "expected_backward",
    "forward",
    "fused_backward",
    "fused_forward",
    "get_unsupported_reason",
    "index_backward",
    "supports_method",
]

IS_INTERPRETED = not isinstance(forward_kernel, triton.JITFunction)


def supports_method(method: str) -> bool:
    return method in METHOD_MODULES


def get_unsupported_reason(device: torch.device, dtype: torch.dtype) -> str | None:
    if TRITON_VERSION < (3, 6):  # 3.5 mixes up the constants in a tuple argument
        return f"it requires Triton 3.6 or later, which comes with torch 2.10, but got {triton.__version__}"
    if IS_INTERPRETED:
        return None
    if device.type != "cuda":
        return f"it requires a CUDA tensor or TRITON_INTERPRET=1, but got device {device}"
    # Triton supports 8.0 and later. These kernels also compile for 7.x, where the self-test decides.
    major, minor = torch.cuda.get_device_capability(device)
    if major < 7:
        return f"it requires compute capability 7.0 or later, but got {major}.{minor}"
    return None


def forward(
    input: Tensor,
    seed: Tensor | None,
    strength: Strength,
    geometry: Geometry,
    config: MethodConfig,
    return_offsets: bool,
    return_indices: bool,
) -> PoolingResult:
    launcher = get_launcher(KernelKind.FORWARD, geometry, input.dtype, input.stride(), config)
    output = launcher.allocate_result(input)
    window_offsets = launcher.allocate_result(input, geometry.offset_dtype) if return_offsets else None
    indices = launcher.allocate_result(input, torch.int64) if return_indices else None
    forward_table = selected_input = None
    launcher.launch(
        input, output, window_offsets, indices, seed, forward_table, selected_input, *_get_strength_arguments(strength)
    )
    return PoolingResult(output, window_offsets, indices)


def index_backward(grad_output: Tensor, window_offsets: Tensor, geometry: Geometry) -> Tensor:
    launcher = get_launcher(KernelKind.INDEX_BACKWARD, geometry, grad_output.dtype)
    grad_input = launcher.allocate_result(grad_output)
    input = forward_table = backward_table = None
    launcher.launch(
        geometry.to_dense_layout(grad_output),
        grad_input,
        geometry.to_dense_layout(window_offsets),
        input,
        forward_table,
        backward_table,
    )
    return grad_input


def expected_backward(
    grad_output: Tensor, input: Tensor, strength: Strength, geometry: Geometry, config: MethodConfig
) -> Tensor:
    dtype = torch.float64 if geometry.needs_float64 else torch.promote_types(input.dtype, torch.float32)
    coefficients = grad_output.new_empty(count_coefficients(geometry, config) * grad_output.numel(), dtype=dtype)
    window_offsets = indices = seed = forward_table = backward_table = selected_input = None
    launcher = get_launcher(KernelKind.BACKWARD_COEFFICIENTS, geometry, input.dtype, input.stride(), config)
    launcher.launch(
        input,
        coefficients,
        window_offsets,
        indices,
        seed,
        forward_table,
        selected_input,
        *_get_strength_arguments(strength),
    )

    launcher = get_launcher(KernelKind.EXPECTED_BACKWARD, geometry, input.dtype, input.stride(), config)
    grad_input = launcher.allocate_result(grad_output)
    launcher.launch(
        geometry.to_dense_layout(grad_output), grad_input, coefficients, input, forward_table, backward_table
    )
    return grad_input


def fused_forward(
    input: Tensor,
    forward_table: Tensor | None,
    seed: Tensor | None,
    strength: Strength,
    geometry: Geometry,
    config: MethodConfig,
    return_offsets: bool,
) -> FusedResult:
    fusion = Fusion.RELU if forward_table is None else Fusion.NORM_RELU
    launcher = get_launcher(KernelKind.FORWARD, geometry, input.dtype, input.stride(), config, fusion)
    output, gated_offsets, selected_input = allocate_fused_result(
        launcher.allocate_result, input, geometry, has_norm=forward_table is not None, return_offsets=return_offsets
    )
    indices = None
    launcher.launch(
        input, output, gated_offsets, indices, seed, forward_table, selected_input, *_get_strength_arguments(strength)
    )
    return FusedResult(output, gated_offsets, selected_input)


def fused_backward(
    grad_output: Tensor, gated_offsets: Tensor, norm: NormGradInputs | None, geometry: Geometry
) -> Tensor:
    fusion = Fusion.RELU if norm is None else Fusion.NORM_RELU
    launcher = get_launcher(KernelKind.INDEX_BACKWARD, geometry, grad_output.dtype, fusion=fusion)
    grad_input = launcher.allocate_result(grad_output)
    input, forward_table, backward_table = norm or (None, None, None)
    launcher.launch(grad_output, grad_input, gated_offsets, input, forward_table, backward_table)
    return grad_input


def _get_strength_arguments(strength: Strength) -> tuple[Tensor | None, float]:
    """Return `strength_ptr` and `strength_value`. A CUDA graph sees updates to a tensor; a float needs no memory."""
    return (strength, 0.0) if isinstance(strength, Tensor) else (None, strength)
