"""The fused block's autograd function for eager mode, and the backward pass that it shares with the operator."""

from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends import reference, table_layout
from .._backends.fusion import FusedResult, NormParameters
from .._backends.interface import Strength
from .._backends.reference.fused import get_table_row
from .._call_config import CallConfig, pack_operator_arguments
from .._routing import route_pooling
from .._torch_compat import are_plain_tensors, is_directly_accessible, is_transformed
from .batch_norm import BatchNormArguments
from .execution import SavedNormTensors, run_eager_forward, run_fused_backward

type Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]  # of the input, the weight and the bias


class _SavedTensors(NamedTuple):
    gated_offsets: Tensor | None  # None in "expected" mode
    input: Tensor | None  # None if ReLU alone is fused
    selected_input: Tensor | None
    forward_table: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    strength: Tensor | None  # None if it is a float, or if the mode does not need it


class FusedContext(Protocol):
    """Autograd's `ctx`, with the attributes that `save_fused_context` adds."""

    input_shape: tuple[int, ...]
    call: CallConfig
    eps: float
    strength: float
    uses_batch_statistics: bool
    saved_tensors: tuple[Tensor | None, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...

    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...


class FusedFunction(torch.autograd.Function):
    """`weight` and `bias` repeat those of `norm`, so that autograd sees them.

    `forward` updates the running statistics before it saves tensors, because non-reentrant checkpointing stops its
    recomputation there. As with torch's batch norm, a checkpointed block then updates them twice.
    """

    @staticmethod
    def forward(
        ctx: FusedContext,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        norm: BatchNormArguments | None,
        seed: Tensor | None,
        strength: Strength,
        call: CallConfig,
    ) -> Tensor:
        return_offsets = call.method_config.mode != "expected"
        result, forward_table = run_eager_forward(input, norm, seed, strength, call, return_offsets)
        parameters = norm.get_kernel_parameters() if norm else None
        save_fused_context(ctx, input, parameters, norm.eps if norm else 0.0, strength, call, result, forward_table)
        return result.output

    @staticmethod
    def backward(ctx: FusedContext, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        return *compute_fused_gradients(ctx, grad_output), None, None, None, None


def save_fused_context(
    ctx: FusedContext,
    input: Tensor,
    norm: NormParameters | None,
    eps: float,
    strength: Strength,
    call: CallConfig,
    result: FusedResult,
    forward_table: Tensor | None,
) -> None:
    is_expected = call.method_config.mode == "expected"
    ctx.input_shape = input.shape
    ctx.call = call
    ctx.eps = eps
    ctx.strength = 1.0 if isinstance(strength, Tensor) else strength
    ctx.uses_batch_statistics = norm is not None and norm.mean is None
    saved = _SavedTensors(
        gated_offsets=result.gated_offsets,
        input=input if norm else None,
        selected_input=result.selected_input,
        forward_table=forward_table,
        weight=norm.weight if norm else None,
        bias=norm.bias if norm else None,
        strength=strength.clone() if is_expected and isinstance(strength, Tensor) else None,  # it may be overwritten
    )
    ctx.save_for_backward(*saved)
    ctx.set_materialize_grads(False)


def compute_fused_gradients(ctx: FusedContext, grad_output: Tensor | None) -> Gradients:
    """Run the backward pass on the fastest dispatch path that supports the mode and the active transforms."""
    if grad_output is None:
        return None, None, None
    saved = _SavedTensors._make(ctx.saved_tensors)
    if grad_output.layout != torch.strided:
        grad_output = grad_output.to_dense()
    if saved.gated_offsets is None or torch.is_grad_enabled() or is_transformed():
        return _compute_unfused_gradients(ctx, grad_output, saved)

    norm_tensors = None
    if saved.input is not None and saved.selected_input is not None and saved.forward_table is not None:
        norm_tensors = SavedNormTensors(saved.input, saved.selected_input, saved.forward_table)
    if is_directly_accessible(grad_output) and are_plain_tensors(*saved):
        grad_input, backward_table = run_fused_backward(
            grad_output, saved.gated_offsets, norm_tensors, ctx.uses_batch_statistics, ctx.input_shape, ctx.call
        )
    else:
        grad_input, backward_table = torch.ops.momentpool.fused_pool_backward(
            grad_output,
            saved.gated_offsets,
            saved.input,
            saved.selected_input,
            saved.forward_table,
            ctx.uses_batch_statistics,
            ctx.input_shape,
            *pack_operator_arguments(ctx.call, ctx.strength, grad_output),
        )
    return (
        grad_input,
        _get_parameter_gradient(backward_table, table_layout.GRAD_WEIGHT_ROW, saved.weight),
        _get_parameter_gradient(backward_table, table_layout.GRAD_BIAS_ROW, saved.bias),
    )


def _get_parameter_gradient(backward_table: Tensor | None, row: int, parameter: Tensor | None) -> Tensor | None:
    if parameter is None or backward_table is None:
        return None
    # A copy, because `.grad` would otherwise share its storage with the other parameter's.
    return backward_table[row, : parameter.shape[0]].to(parameter.dtype, copy=True)


def _compute_unfused_gradients(ctx: FusedContext, grad_output: Tensor, saved: _SavedTensors) -> Gradients:
    """Recompute the unfused graph and differentiate it, for `"expected"` mode and for higher derivatives."""
    create_graph = torch.is_grad_enabled()
    grad = grad_output
    if saved.gated_offsets is not None:
        geometry = ctx.call.compute_geometry(ctx.input_shape)
        grad = reference.fused_backward(grad_output, saved.gated_offsets, norm=None, geometry=geometry)
    if saved.input is None or saved.forward_table is None:
        return grad, None, None

    with torch.enable_grad():
        # Differentiating by views stops at this block, even if the input itself depends on the weight.
        input = saved.input.view_as(saved.input)
        weight = None if saved.weight is None else saved.weight.view_as(saved.weight)
        bias = None if saved.bias is None else saved.bias.view_as(saved.bias)
        if ctx.uses_batch_statistics:
            output = F.batch_norm(input, None, None, weight, bias, training=True, eps=ctx.eps)
        else:
            output = _normalize_with_table(input, saved.forward_table, weight, bias)
        if saved.gated_offsets is None:
            strength = ctx.strength if saved.strength is None else saved.strength
            output, _ = route_pooling(output.relu(), seed=None, strength=strength, call=ctx.call, return_indices=False)

    tensors = (input, weight, bias)
    differentiated = [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]
    gradients = iter(torch.autograd.grad(output, differentiated, grad, create_graph=create_graph))
    grad_input, grad_weight, grad_bias = [
        next(gradients) if tensor is not None and tensor.requires_grad else None for tensor in tensors
    ]
    return grad_input, grad_weight, grad_bias


def _normalize_with_table(input: Tensor, forward_table: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """Use the statistics of the forward pass, since the running statistics may have changed."""
    mean = get_table_row(forward_table, table_layout.MEAN_ROW, input)
    output = (input - mean) * get_table_row(forward_table, table_layout.INVERSE_STD_ROW, input)
    if weight is not None:
        output = output * weight.view_as(mean)
    if bias is not None:
        output = output + bias.view_as(mean)
    return output.to(input.dtype)
