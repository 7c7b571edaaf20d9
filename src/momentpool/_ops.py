"""The schemas of `momentpool::pool` and `momentpool::pool_backward`, and their registrations.

The operators are pure functions of their input and seed. If they sampled the seed themselves, torch.compile could merge
two calls, and activation checkpointing would differentiate other samples than those of the forward pass.

In each function, `config_arguments` are the arguments of `CONFIG_SCHEMA`.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ._autograd import BackwardContext, compute_grad_input, save_backward_context
from ._call_config import unpack_operator_arguments
from ._execution import allocate_result, run_backward, run_forward

# Stored traces call these operators, so the schemas are fixed: a new argument must come last and have a default.
# `cells` is the schema's name for `return_offsets`, and `strength=None` means 1.
CONFIG_SCHEMA = (
    "SymInt[] kernel_size, SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool ceil_mode, "
    "SymInt[] output_size, bool channels_last, str method, str mode, str? backend, Tensor? strength=None"
)
torch.library.define(
    "momentpool::pool",
    f"(Tensor input, Tensor? seed, bool cells, bool indices, {CONFIG_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    tags=torch.Tag.pt2_compliant_tag,
)
torch.library.define(
    "momentpool::pool_backward",
    f"(Tensor grad, Tensor saved, SymInt[] input_shape, {CONFIG_SCHEMA}) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)


class _VmapInfo(Protocol):
    """The first argument of a vmap rule."""

    batch_size: int


def replace_none_with_empty(output: Tensor, *others: Tensor | None) -> tuple[Tensor, ...]:
    """Return only tensors, as a schema requires, with an empty one for each that was not requested."""
    return output, *[output.new_empty(0, dtype=torch.uint8) if tensor is None else tensor for tensor in others]


def list_empty_gradients(needs_input_grad: Sequence[object]) -> list[list[Tensor] | None]:
    """torch treats an empty list argument as a list of tensors, whose gradient must be a list too."""
    return [[] if needs_grad == [] else None for needs_grad in needs_input_grad]


@torch.library.impl("momentpool::pool", "default")
def _pool_impl(
    input: Tensor, seed: Tensor | None, return_offsets: bool, return_indices: bool, *config_arguments: Any
) -> tuple[Tensor, ...]:
    call, strength = unpack_operator_arguments(*config_arguments)
    return replace_none_with_empty(*run_forward(input, seed, strength, call, return_offsets, return_indices))


@torch.library.register_fake("momentpool::pool")
def _pool_fake(
    input: Tensor, seed: Tensor | None, return_offsets: bool, return_indices: bool, *config_arguments: Any
) -> tuple[Tensor, ...]:
    call, _ = unpack_operator_arguments(*config_arguments)
    geometry = call.compute_geometry(input.shape)
    return replace_none_with_empty(*allocate_result(input, geometry, return_offsets, return_indices))


@torch.library.impl("momentpool::pool_backward", "default")
def _pool_backward_impl(grad_output: Tensor, saved: Tensor, input_shape: list[int], *config_arguments: Any) -> Tensor:
    call, strength = unpack_operator_arguments(*config_arguments)
    return run_backward(grad_output, saved, strength, tuple(input_shape), call)


@torch.library.register_fake("momentpool::pool_backward")
def _pool_backward_fake(grad_output: Tensor, saved: Tensor, input_shape: list[int], *config_arguments: Any) -> Tensor:
    call, _ = unpack_operator_arguments(*config_arguments)
    return call.compute_geometry(input_shape).new_empty(grad_output, input_shape)


@torch.library.register_vmap("momentpool::pool")
def _pool_vmap(
    info: _VmapInfo, in_dims: tuple[int | None, ...], input: Tensor, seed: Tensor | None, *other_arguments: object
) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    input_dim, *other_dims = in_dims
    if seed is None and input_dim is not None and not any(isinstance(dim, int) for dim in other_dims):
        # Nothing is sampled and only the input is mapped, so the mapped dimension can join the batch dimension.
        stacked_input = input.movedim(input_dim, 0)
        outputs = []
        for tensor in torch.ops.momentpool.pool(stacked_input.flatten(0, 1), seed, *other_arguments):
            is_placeholder = tensor.dim() == 1
            outputs.append(tensor.unflatten(0, (info.batch_size, 0) if is_placeholder else stacked_input.shape[:2]))
    else:
        # Each slice must sample as it would alone, and may have its own strength.
        arguments = (input, seed, *other_arguments)
        results = [
            torch.ops.momentpool.pool(*_select_vmap_slice(arguments, in_dims, index))
            for index in range(info.batch_size)
        ]
        outputs = [torch.stack(tensors) for tensors in zip(*results, strict=True)]
    return tuple(outputs), (0, 0, 0)


def _select_vmap_slice(arguments: tuple[object, ...], in_dims: tuple[int | None, ...], index: int) -> list[object]:
    """Return `arguments`, with each mapped tensor replaced by its slice at `index`."""
    return [
        argument.select(dim, index) if isinstance(argument, Tensor) and dim is not None else argument
        for argument, dim in zip(arguments, in_dims, strict=True)
    ]


def _setup_pool_context(ctx: BackwardContext, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    input, _seed, _return_offsets, _return_indices, *config_arguments = inputs
    _, window_offsets, _ = output
    call, strength = unpack_operator_arguments(*config_arguments)
    save_backward_context(ctx, input, window_offsets, strength, call)


def _compute_pool_gradients(ctx: BackwardContext, grad_output: Tensor | None, *_: Tensor | None) -> tuple[object, ...]:
    return compute_grad_input(ctx, grad_output), *list_empty_gradients(ctx.needs_input_grad[1:])


torch.library.register_autograd("momentpool::pool", _compute_pool_gradients, setup_context=_setup_pool_context)
