"""The autograd functions, and the backward pass that they share with the registered operator."""

from typing import Protocol

import torch
from torch import Tensor

from ._backends import reference
from ._backends.interface import Strength
from ._call_config import CallConfig, pack_operator_arguments
from ._execution import run_backward, run_forward
from ._torch_compat import are_plain_tensors, is_directly_accessible, is_transformed


class BackwardContext(Protocol):
    """Autograd's `ctx`, with the attributes that `save_backward_context` adds."""

    input_shape: tuple[int, ...]
    call: CallConfig
    strength: float  # unused if the strength is among `saved_tensors`
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool | list[bool], ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...


def call_pool_operator(
    input: Tensor, seed: Tensor | None, strength: Strength, call: CallConfig, return_indices: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Call `momentpool::pool`, and return the output, the window offsets that backward needs, and the indices."""
    return_offsets = call.method_config.mode != "expected"
    arguments = pack_operator_arguments(call, strength, input)
    return torch.ops.momentpool.pool(input, seed, return_offsets, return_indices, *arguments)


def save_backward_context(
    ctx: BackwardContext, input: Tensor, window_offsets: Tensor | None, strength: Strength, call: CallConfig
) -> None:
    """Save the input in `"expected"` mode, and only the window offsets in the other modes."""
    ctx.input_shape = input.shape
    ctx.call = call
    ctx.strength = 1.0 if isinstance(strength, Tensor) else strength
    if call.method_config.mode != "expected":
        ctx.save_for_backward(window_offsets)
    elif isinstance(strength, Tensor):
        ctx.save_for_backward(input, strength.clone())  # the strength may be overwritten before backward
    else:
        ctx.save_for_backward(input)
    ctx.set_materialize_grads(False)


def compute_grad_input(ctx: BackwardContext, grad_output: Tensor | None) -> Tensor | None:
    """Run the backward pass on the fastest dispatch path that supports the active transforms and modes."""
    if grad_output is None:
        return None
    saved, *saved_strength = ctx.saved_tensors
    strength: Strength = saved_strength[0] if saved_strength else ctx.strength
    if grad_output.layout != torch.strided:  # sparse, for example from gather(sparse_grad=True)
        grad_output = grad_output.to_dense()
    if torch.is_grad_enabled() or is_transformed():  # a higher derivative may follow
        return _run_differentiable_backward(grad_output, saved, strength, ctx.input_shape, ctx.call)
    if is_directly_accessible(grad_output) and are_plain_tensors(saved, strength):
        return run_backward(grad_output, saved, strength, ctx.input_shape, ctx.call)
    arguments = pack_operator_arguments(ctx.call, strength, grad_output)
    return torch.ops.momentpool.pool_backward(grad_output, saved, ctx.input_shape, *arguments)


def _run_differentiable_backward(
    grad_output: Tensor, saved: Tensor, strength: Strength, input_shape: tuple[int, ...], call: CallConfig
) -> Tensor:
    """Compute the result of `run_backward` with standard torch operators."""
    geometry = call.compute_geometry(input_shape)
    if grad_output.numel() == 0:
        return geometry.new_empty(grad_output, input_shape).zero_()
    if call.method_config.mode == "expected":
        return reference.expected_backward(grad_output, saved, strength, geometry, call.method_config)
    return reference.index_backward(grad_output, saved, geometry)


class _PoolFunction(torch.autograd.Function):
    """The backward pass of both autograd functions."""

    @staticmethod
    def backward(ctx: BackwardContext, grad_output: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
        return compute_grad_input(ctx, grad_output), None, None, None, None


class EagerPoolFunction(_PoolFunction):
    """Pooling in eager mode. It skips the dispatcher and `setup_context`, which cost more than a small kernel."""

    @staticmethod
    def forward(
        ctx: BackwardContext,
        input: Tensor,
        seed: Tensor | None,
        strength: Strength,
        call: CallConfig,
        return_indices: bool,
    ) -> tuple[Tensor, Tensor | None]:
        return_offsets = call.method_config.mode != "expected"
        result = run_forward(input, seed, strength, call, return_offsets, return_indices)
        save_backward_context(ctx, input, result.window_offsets, strength, call)
        return result.output, result.indices


class TransformablePoolFunction(_PoolFunction):
    """Pooling under torch.func, which requires `setup_context`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        input: Tensor, seed: Tensor | None, strength: Strength, call: CallConfig, return_indices: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        return call_pool_operator(input, seed, strength, call, return_indices)

    @staticmethod
    def setup_context(
        ctx: BackwardContext,
        inputs: tuple[Tensor, Tensor | None, Strength, CallConfig, bool],
        output: tuple[Tensor, Tensor, Tensor],
    ) -> None:
        input, _, strength, call, _ = inputs
        _, window_offsets, _ = output
        save_backward_context(ctx, input, window_offsets, strength, call)
