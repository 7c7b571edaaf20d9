"""Runs the fused kernels on plain tensors, after checking that they can safely read their memory."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._backends import run_with_fallback, table_layout
from .._backends.fusion import FusedResult, NormGradInputs, NormParameters, get_gated_offset_dtype, get_table_dtype
from .._backends.interface import Strength
from .._backends.reference.fused import get_table_row
from .._call_config import CallConfig
from .._execution import get_kernel_geometry, validate_forward_tensors
from .._memory_checks import check_memory, check_storage
from .batch_norm import BatchNormArguments, update_running_statistics

_ANY_METHOD = None
_SAVED_TENSOR = "the tensor saved for backward"


class SavedNormTensors(NamedTuple):
    """What the backward pass of batch norm reads."""

    input: Tensor
    selected_input: Tensor
    forward_table: Tensor


def run_eager_forward(
    input: Tensor,
    norm: BatchNormArguments | None,
    seed: Tensor | None,
    strength: Strength,
    call: CallConfig,
    return_offsets: bool,
) -> tuple[FusedResult, Tensor | None]:
    """Call `run_fused_forward`, and update the running statistics."""
    parameters = norm.get_kernel_parameters() if norm else None
    eps = float(norm.eps) if norm else 0.0
    result, forward_table = run_fused_forward(input, parameters, eps, seed, strength, call, return_offsets)
    if norm and forward_table is not None:
        update_running_statistics(norm, forward_table)
    return result, forward_table


def run_fused_forward(
    input: Tensor,
    norm: NormParameters | None,
    eps: float,
    seed: Tensor | None,
    strength: Strength,
    call: CallConfig,
    return_offsets: bool,
) -> tuple[FusedResult, Tensor | None]:
    """Return the result and, with `norm`, the forward table. No gradient is recorded."""
    geometry = get_kernel_geometry(call.window, input.shape, call.channels_last)
    config = call.method_config
    strength = validate_forward_tensors(input, seed, strength, config.mode)
    forward_table = None
    if norm is not None:
        input = geometry.to_dense_layout(input)
        norm = NormParameters._make(map(_check_parameter, norm))
        forward_table = run_with_fallback(
            call.backend, _ANY_METHOD, lambda backend: backend.compute_forward_table, input, norm, eps, geometry
        )
    result = run_with_fallback(
        call.backend,
        config.method,
        lambda backend: backend.fused_forward,
        input,
        forward_table,
        seed,
        strength,
        geometry,
        config,
        return_offsets,
    )
    return result, forward_table


def run_fused_backward(
    grad_output: Tensor,
    gated_offsets: Tensor,
    saved: SavedNormTensors | None,
    uses_batch_statistics: bool,
    input_shape: tuple[int, ...],
    call: CallConfig,
) -> tuple[Tensor, Tensor | None]:
    """Return `grad_input` and, with `saved`, the backward table, which holds the parameters' gradients."""
    geometry = get_kernel_geometry(call.window, input_shape, call.channels_last)
    output_shape = geometry.output_shape
    dtype = grad_output.dtype
    device = grad_output.device
    check_memory("grad_output", grad_output, output_shape, dtype, device)
    check_memory(_SAVED_TENSOR, gated_offsets, output_shape, get_gated_offset_dtype(geometry), device)
    grad_output = geometry.to_dense_layout(grad_output)
    gated_offsets = geometry.to_dense_layout(gated_offsets)

    backward_table = None
    norm_inputs = None
    if saved is not None:
        table_shape = (table_layout.FORWARD_ROW_COUNT, geometry.channel_count + table_layout.TABLE_PADDING)
        check_memory(_SAVED_TENSOR, saved.forward_table, table_shape, get_table_dtype(dtype), device)
        check_memory(_SAVED_TENSOR, saved.selected_input, output_shape, dtype, device)
        forward_table = saved.forward_table.contiguous()
        backward_table = run_with_fallback(
            call.backend,
            _ANY_METHOD,
            lambda backend: backend.compute_backward_table,
            grad_output,
            gated_offsets,
            geometry.to_dense_layout(saved.selected_input),
            forward_table,
            geometry,
        )
        if uses_batch_statistics:
            check_memory(_SAVED_TENSOR, saved.input, input_shape, dtype, device)
            norm_inputs = NormGradInputs(geometry.to_dense_layout(saved.input), forward_table, backward_table)
        else:  # the gradient is linear, so the smaller tensor can be scaled
            scale = get_table_row(forward_table, table_layout.SCALE_ROW, grad_output)
            grad_output = torch.mul(grad_output, scale, out=geometry.new_empty(grad_output, output_shape))
    grad_input = run_with_fallback(
        call.backend,
        _ANY_METHOD,
        lambda backend: backend.fused_backward,
        grad_output,
        gated_offsets,
        norm_inputs,
        geometry,
    )
    return grad_input, backward_table


def _check_parameter(parameter: Tensor | None) -> Tensor | None:
    if parameter is None:
        return None
    check_storage("each batch norm parameter", parameter)
    return parameter.contiguous()
