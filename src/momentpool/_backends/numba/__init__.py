"""The CPU back end: SIMD kernels, which Numba compiles for each variant on first use."""

import torch
from torch import Tensor

from ..._geometry import Geometry
from ..._simd import compiler, threads
from ..fusion import FusedResult, Fusion, NormGradInputs, allocate_fused_result, get_gated_offset_dtype
from ..interface import MethodConfig, PoolingResult, Strength
from .launcher import get_launcher
from .methods import REDUCTIONS
from .norm_tables import compute_backward_table, compute_forward_table
from .variant import KernelKind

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


def supports_method(method: str) -> bool:
    return method in REDUCTIONS


def get_unsupported_reason(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cpu":
        return f"it requires a CPU tensor, but got device {device}"
    triple, _, features = compiler.get_target_cpu()
    if dtype == torch.float16 and triple.startswith("x86") and "+f16c" not in features:
        return "torch.float16 requires the F16C instructions, which this CPU lacks"
    try:
        threads.load_parallel_for()
    except (OSError, AttributeError) as error:
        return f"torch_parallel_for cannot be loaded ({error})"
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
    offset_dtype = geometry.offset_dtype if return_offsets else None
    launcher = get_launcher(
        KernelKind.FORWARD, geometry, input.dtype, input.stride(), config, offset_dtype, return_indices
    )
    output = launcher.allocate_result(input)
    window_offsets = launcher.allocate_result(input, geometry.offset_dtype) if return_offsets else None
    indices = launcher.allocate_result(input, torch.int64) if return_indices else None
    launcher.launch(input, output, window_offsets, indices, seed, strength=float(strength))
    return PoolingResult(output, window_offsets, indices)


def index_backward(grad_output: Tensor, window_offsets: Tensor, geometry: Geometry) -> Tensor:
    launcher = get_launcher(KernelKind.INDEX_BACKWARD, geometry, grad_output.dtype, offset_dtype=window_offsets.dtype)
    grad_input = launcher.allocate_result(grad_output)
    launcher.launch(geometry.to_dense_layout(grad_output), grad_input, geometry.to_dense_layout(window_offsets))
    return grad_input


def expected_backward(
    grad_output: Tensor, input: Tensor, strength: Strength, geometry: Geometry, config: MethodConfig
) -> Tensor:
    launcher = get_launcher(KernelKind.EXPECTED_BACKWARD, geometry, grad_output.dtype, input.stride(), config)
    grad_input = launcher.allocate_result(grad_output)
    launcher.launch(geometry.to_dense_layout(grad_output), grad_input, input, strength=float(strength))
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
    launcher = get_launcher(
        KernelKind.FORWARD,
        geometry,
        input.dtype,
        input.stride(),
        config,
        offset_dtype=get_gated_offset_dtype(geometry) if return_offsets else None,
        fusion=Fusion.RELU if forward_table is None else Fusion.NORM_RELU,
    )
    output, gated_offsets, selected_input = allocate_fused_result(
        launcher.allocate_result, input, geometry, has_norm=forward_table is not None, return_offsets=return_offsets
    )
    indices = None
    launcher.launch(
        input, output, gated_offsets, indices, seed, forward_table, selected_input, strength=float(strength)
    )
    return FusedResult(output, gated_offsets, selected_input)


def fused_backward(
    grad_output: Tensor, gated_offsets: Tensor, norm: NormGradInputs | None, geometry: Geometry
) -> Tensor:
    if norm is None:
        return index_backward(grad_output, gated_offsets, geometry)
    launcher = get_launcher(
        KernelKind.INDEX_BACKWARD,
        geometry,
        grad_output.dtype,
        offset_dtype=gated_offsets.dtype,
        fusion=Fusion.NORM_RELU,
    )
    grad_input = launcher.allocate_result(grad_output)
    launcher.launch(grad_output, grad_input, gated_offsets, *norm)
    return grad_input
