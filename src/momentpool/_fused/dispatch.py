"""Decides whether a call of batch norm, ReLU and pooling can be fused, and runs it either way."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _backends
from .._backends.fusion import NormParameters
from .._backends.interface import MethodConfig, Strength
from .._call_config import CallConfig, pack_operator_arguments
from .._dispatch import dispatch_pooling, validate_call
from .._geometry import Window, is_channels_last
from .._max_pool import is_max_pool_output_contiguous
from .._seed import resolve_seed
from .._torch_compat import are_plain_tensors, is_exporting, is_plain_eager_mode, is_transformed
from .._types import Seed
from .._wrapper_tensors import is_wrapper_tensor
from . import ops  # noqa: F401  (registers the operators)
from .autograd import FusedFunction
from .batch_norm import BatchNormArguments, update_running_statistics
from .execution import run_eager_forward

MIN_CPU_ELEMENT_COUNT = 2**17  # below this, the Python overhead of the fused kernels outweighs their speed


def dispatch_fused_pooling(
    input: Tensor,
    *,
    norm: BatchNormArguments | None,
    window: Window,
    method: str,
    mode: str,
    strength: Strength,
    seed: Seed = None,
    backend: str | None = None,
) -> Tensor:
    """Return `pool(relu(batch_norm(input)))`, or `pool(relu(input))` if `norm` is None."""
    strength = validate_call(input, method, mode, strength, backend)
    needs_grad = torch.is_grad_enabled() and _requires_grad(input, norm)
    # The gradient of "expected" recomputes the unfused graph, which saves memory only for batch norm in eager mode.
    has_no_benefit = needs_grad and mode == "expected" and (norm is None or torch.compiler.is_compiling())
    prefers_unfused = backend == "reference" or has_no_benefit
    if prefers_unfused or not (can_fuse(input, window, backend) and _are_plain_arguments(input, norm, seed, strength)):
        rectified = F.relu(input if norm is None else F.batch_norm(input, *norm))
        return_indices = False
        return cast(Tensor, dispatch_pooling(rectified, window, method, mode, return_indices, strength, seed, backend))

    seed_tensor = resolve_seed(seed, mode, strength, input.device)
    call = CallConfig(window, is_channels_last(input.shape, input.stride()), MethodConfig(method, mode), backend)
    output = _route_fused_pooling(input, norm, seed_tensor, strength, call, needs_grad=needs_grad)
    is_1d_norm = norm is not None and window.ndim == 1  # BatchNorm1d returns a contiguous tensor
    if is_1d_norm or is_max_pool_output_contiguous(input, window, return_indices=False):
        return output.contiguous()
    return output


def can_fuse(input: object, window: Window, backend: str | None = None) -> bool:
    """Return whether `input` is a large enough batch that kernels can read, outside transforms and export."""
    if not isinstance(input, Tensor) or is_wrapper_tensor(input):
        return False
    if torch.compiler.is_compiling():
        if is_exporting() or is_transformed() or type(input) is not Tensor:
            return False
        has_kernels = _backends.has_kernels(input.device, input.dtype)
    else:
        if not (is_plain_eager_mode() and are_plain_tensors(input)):
            return False
        if backend is None and input.is_cpu and input.numel() < MIN_CPU_ELEMENT_COUNT:
            return False
        has_kernels = backend is not None or _backends.can_run_kernels(input.device, input.dtype)
    return has_kernels and input.dim() == window.ndim + 2 and input.numel() > 0 and 0 not in window.output_size


def _requires_grad(input: Tensor, norm: BatchNormArguments | None) -> bool:
    if input.requires_grad or norm is None:
        return input.requires_grad
    return getattr(norm.weight, "requires_grad", False) or getattr(norm.bias, "requires_grad", False)


def _are_plain_arguments(input: Tensor, norm: BatchNormArguments | None, seed: Seed, strength: Strength) -> bool:
    """Return whether the arguments are valid and need no dispatcher. `F.batch_norm` reports the invalid ones."""
    is_compiling = torch.compiler.is_compiling()
    if not (is_compiling or are_plain_tensors(seed, strength)):
        return False
    if norm is None:
        return True
    if norm.running_mean is None or norm.running_var is None:
        has_valid_statistics = norm.training and norm.running_mean is None and norm.running_var is None
    else:
        has_valid_statistics = not (norm.running_mean.requires_grad or norm.running_var.requires_grad)
    has_one_value_per_channel = input.numel() == input.shape[1]
    if not has_valid_statistics or (norm.training and has_one_value_per_channel) or not norm.eps > 0:
        return False
    for tensor in (norm.running_mean, norm.running_var, norm.weight, norm.bias):
        if tensor is None:
            continue
        if type(tensor) not in (Tensor, nn.Parameter) or not (is_compiling or are_plain_tensors(tensor)):
            return False
        is_mixed_precision = tensor.dtype == torch.float32 and input.dtype.itemsize == 2
        has_valid_dtype = tensor.dtype == input.dtype or is_mixed_precision
        if not has_valid_dtype or tensor.shape != (input.shape[1],) or tensor.device != input.device:
            return False
    return True


def _route_fused_pooling(
    input: Tensor,
    norm: BatchNormArguments | None,
    seed: Tensor | None,
    strength: Strength,
    call: CallConfig,
    *,
    needs_grad: bool,
) -> Tensor:
    """Call the operator under `torch.compile`, and otherwise the kernels directly."""
    parameters = (
        norm.get_kernel_parameters() if norm else NormParameters(weight=None, bias=None, mean=None, variance=None)
    )
    if not torch.compiler.is_compiling():
        if needs_grad:
            return FusedFunction.apply(input, parameters.weight, parameters.bias, norm, seed, strength, call)
        result, _ = run_eager_forward(input, norm, seed, strength, call, return_offsets=False)
        return result.output
    has_norm = norm is not None
    eps = float(norm.eps) if norm else 0.0
    return_offsets = needs_grad
    config_arguments = pack_operator_arguments(call, strength, input)
    output, _, _, forward_table = torch.ops.momentpool.fused_pool(
        input, *parameters, has_norm, eps, seed, return_offsets, *config_arguments
    )
    if norm:
        update_running_statistics(norm, forward_table)
    return output
