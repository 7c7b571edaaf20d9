"""The operators `momentpool::fused_pool` and `momentpool::fused_pool_backward`, which `torch.compile` records.

They mutate nothing: the caller updates the running statistics from the forward table. In each function,
`config_arguments` are the arguments of `CONFIG_SCHEMA`.
"""

from typing import Any

import torch
from torch import Tensor

from .._backends import table_layout
from .._backends.fusion import FusedResult, NormParameters, allocate_fused_result, allocate_table
from .._call_config import unpack_operator_arguments
from .._ops import CONFIG_SCHEMA, list_empty_gradients, replace_none_with_empty
from .autograd import FusedContext, compute_fused_gradients, save_fused_context
from .execution import SavedNormTensors, run_fused_backward, run_fused_forward

# The results are the output, the gated offsets, the selected input and the forward table.
torch.library.define(
    "momentpool::fused_pool",
    "(Tensor input, Tensor? weight, Tensor? bias, Tensor? mean, Tensor? variance, bool has_norm, float eps, "
    f"Tensor? seed, bool return_offsets, {CONFIG_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
    tags=torch.Tag.pt2_compliant_tag,
)
# The results are the input's gradient and the backward table.
torch.library.define(
    "momentpool::fused_pool_backward",
    "(Tensor grad_output, Tensor gated_offsets, Tensor? input, Tensor? selected_input, Tensor? forward_table, "
    f"bool uses_batch_statistics, SymInt[] input_shape, {CONFIG_SCHEMA}) -> (Tensor, Tensor)",
    tags=torch.Tag.pt2_compliant_tag,
)


@torch.library.impl("momentpool::fused_pool", "default")
def _fused_pool_impl(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    has_norm: bool,
    eps: float,
    seed: Tensor | None,
    return_offsets: bool,
    *config_arguments: Any,
) -> tuple[Tensor, ...]:
    call, strength = unpack_operator_arguments(*config_arguments)
    norm = NormParameters(weight, bias, mean, variance) if has_norm else None
    result, forward_table = run_fused_forward(input, norm, eps, seed, strength, call, return_offsets)
    return replace_none_with_empty(*result, forward_table)


@torch.library.register_fake("momentpool::fused_pool")
def _fused_pool_fake(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    has_norm: bool,
    eps: float,
    seed: Tensor | None,
    return_offsets: bool,
    *config_arguments: Any,
) -> tuple[Tensor, ...]:
    call, _ = unpack_operator_arguments(*config_arguments)
    geometry = call.compute_geometry(input.shape)
    result = allocate_fused_result(
        lambda like, dtype: geometry.new_empty(like, geometry.output_shape, dtype),
        input,
        geometry,
        has_norm=has_norm,
        return_offsets=return_offsets,
    )
    return replace_none_with_empty(*result, allocate_table(input, table_layout.FORWARD_ROW_COUNT) if has_norm else None)


@torch.library.impl("momentpool::fused_pool_backward", "default")
def _fused_pool_backward_impl(
    grad_output: Tensor,
    gated_offsets: Tensor,
    input: Tensor | None,
    selected_input: Tensor | None,
    forward_table: Tensor | None,
    uses_batch_statistics: bool,
    input_shape: list[int],
    *config_arguments: Any,
) -> tuple[Tensor, ...]:
    call, _ = unpack_operator_arguments(*config_arguments)
    saved = None
    if input is not None and selected_input is not None and forward_table is not None:
        saved = SavedNormTensors(input, selected_input, forward_table)
    results = run_fused_backward(grad_output, gated_offsets, saved, uses_batch_statistics, tuple(input_shape), call)
    return replace_none_with_empty(*results)


@torch.library.register_fake("momentpool::fused_pool_backward")
def _fused_pool_backward_fake(
    grad_output: Tensor,
    gated_offsets: Tensor,
    input: Tensor | None,
    selected_input: Tensor | None,
    forward_table: Tensor | None,
    uses_batch_statistics: bool,
    input_shape: list[int],
    *config_arguments: Any,
) -> tuple[Tensor, ...]:
    call, _ = unpack_operator_arguments(*config_arguments)
    return replace_none_with_empty(
        call.compute_geometry(input_shape).new_empty(grad_output, input_shape),
        None if forward_table is None else allocate_table(grad_output, table_layout.BACKWARD_ROW_COUNT),
    )


def _setup_context(ctx: FusedContext, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    input, weight, bias, mean, variance, has_norm, eps, _seed, return_offsets, *config_arguments = inputs
    pooled, gated_offsets, selected_input, forward_table = output
    call, strength = unpack_operator_arguments(*config_arguments)
    norm = NormParameters(weight, bias, mean, variance) if has_norm else None
    result = FusedResult(
        pooled,
        gated_offsets if return_offsets else None,
        selected_input if return_offsets and has_norm else None,
    )
    save_fused_context(ctx, input, norm, eps, strength, call, result, forward_table if has_norm else None)
    ctx.mark_non_differentiable(selected_input, forward_table)


def _compute_gradients(ctx: FusedContext, grad_output: Tensor | None, *_: Tensor | None) -> tuple[object, ...]:
    gradients = compute_fused_gradients(ctx, grad_output)
    return *gradients, *list_empty_gradients(ctx.needs_input_grad[len(gradients) :])


torch.library.register_autograd("momentpool::fused_pool", _compute_gradients, setup_context=_setup_context)
