"""Selects the dispatch path of a call: the back end directly, the registered operator, or the reference."""

import torch
from torch import Tensor

from . import _ops  # noqa: F401  (registers torch.ops.momentpool)
from ._autograd import EagerPoolFunction, TransformablePoolFunction, call_pool_operator
from ._backends import reference
from ._backends.interface import Strength
from ._call_config import CallConfig
from ._execution import run_forward
from ._geometry import Geometry
from ._torch_compat import (
    are_plain_tensors,
    is_exporting,
    is_functionalizing,
    is_in_forward_mode,
    is_plain_eager_mode,
    is_transformed,
)


def route_pooling(
    input: Tensor, seed: Tensor | None, strength: Strength, call: CallConfig, return_indices: bool
) -> tuple[Tensor, Tensor | None]:
    """Pool `input` of shape (N, C, *spatial) and return `(output, indices)`.

    Calls the back end directly in eager mode, the reference under export or forward-mode AD, and `momentpool::pool`
    under `torch.compile` and any other tracer. `indices` is meaningful only if `return_indices` is true.
    """
    if torch.compiler.is_compiling():
        if is_exporting() and call.backend in (None, "reference"):
            geometry = call.compute_geometry(input.shape).prepare_for_export()
            return _call_reference(input, seed, strength, geometry, call, return_indices)
        needs_reference = is_transformed()
    elif is_plain_eager_mode() and are_plain_tensors(input, seed, strength):
        if input.requires_grad and torch.is_grad_enabled():
            return EagerPoolFunction.apply(input, seed, strength, call, return_indices)
        result = run_forward(input, seed, strength, call, return_offsets=False, return_indices=return_indices)
        return result.output, result.indices
    elif is_in_forward_mode():
        needs_reference = True  # a Function's jvp gives wrong second derivatives, and an operator's gives zeros
    elif is_functionalizing():
        needs_reference = True  # torch.func.functionalize does not support autograd.Function
    elif is_transformed():
        output, _, indices = TransformablePoolFunction.apply(input, seed, strength, call, return_indices)
        return output, indices
    else:
        needs_reference = False

    if needs_reference:
        return _call_reference(input, seed, strength, call.compute_geometry(input.shape), call, return_indices)
    output, _, indices = call_pool_operator(input, seed, strength, call, return_indices)
    return output, indices


def _call_reference(
    input: Tensor, seed: Tensor | None, strength: Strength, geometry: Geometry, call: CallConfig, return_indices: bool
) -> tuple[Tensor, Tensor | None]:
    """Pool with standard torch operators, which autograd differentiates without window offsets."""
    return_offsets = False
    result = reference.forward(input, seed, strength, geometry, call.method_config, return_offsets, return_indices)
    return result.output, result.indices
