"""Calls a pooling function with a module's mode and strength."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _backends
from ._backends.interface import Strength
from ._seed import make_unused_seed
from ._state_dict import STRENGTH_KEY
from ._strength import StrengthModule, get_forward_strength, get_strength
from ._torch_compat import (
    get_buffer_slots,
    is_exporting,
    is_exporting_to_onnx,
    is_plain_eager_mode,
    mark_constant_during_export,
)


def call_with_module_settings[Output: Tensor | tuple[Tensor, Tensor]](
    module: StrengthModule, function: Callable[..., Output], input: Tensor, mode: str, eval_mode: str, **kwargs: object
) -> Output:
    """Return `function(input, **kwargs)` at the module's strength, in `mode` or `eval_mode` by `module.training`."""
    active_mode = mode if module.training else eval_mode
    kwargs.update(_get_strength_kwargs(module, input, active_mode))
    if active_mode != eval_mode and is_exporting() and not is_exporting_to_onnx() and kwargs["strength"] != 0:
        return cast("Output", _call_with_training_switch(function, input, mode, eval_mode, kwargs))
    return function(input, mode=active_mode, **kwargs)


class _UnquantizedArithmetic(torch.overrides.TorchFunctionMode):
    """Replaces `add` and `mul` with equivalent operators, which quantizers do not match.

    XNNPACKQuantizer would round a window's sums to 8 bits, and turn the sampler's integer constants into floats.
    """

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if function in (Tensor.add, Tensor.__add__, Tensor.__radd__) and not kwargs:
            return torch.subtract(*args, alpha=-1)
        if function in (Tensor.mul, Tensor.__mul__, Tensor.__rmul__):
            return torch.multiply(*args)
        return function(*args, **(kwargs or {}))


def _call_with_training_switch(
    function: Callable[..., Tensor | tuple[Tensor, Tensor]],
    input: Tensor,
    mode: str,
    eval_mode: str,
    kwargs: Mapping[str, object],
) -> Tensor | tuple[Tensor, ...]:
    """Export both modes, and select one by a dropout node, whose flag `move_exported_model_to_eval` rewrites.

    Dropout returns 1 only in evaluation, whatever its `p`. With `p=1` it consumes no random numbers.
    """
    is_eval = F.dropout(torch.ones((), device=input.device), p=1.0, training=True) == 1
    detached_input = input.detach()  # for the inactive mode, whose zero gradient could become NaN
    with _UnquantizedArithmetic():
        training_result = function(torch.where(is_eval, detached_input, input), mode=mode, **kwargs)
        eval_result = function(torch.where(is_eval, input, detached_input), mode=eval_mode, **kwargs)
    if isinstance(eval_result, tuple) or isinstance(training_result, tuple):
        return tuple([torch.where(is_eval, *pair) for pair in zip(eval_result, training_result, strict=True)])
    return torch.where(is_eval, eval_result, training_result)


@mark_constant_during_export
def _get_constant_strength(module: StrengthModule) -> float:
    return get_strength(module)


def _get_strength_kwargs(module: StrengthModule, input: Tensor, mode: str) -> dict[str, Strength]:
    """Return the `strength` argument of a pooling function, and `seed` if no random number must be consumed.

    The strength is a float where possible, for speed, and a tensor where a graph must follow `set_strength`.
    """
    state = module._momentpool_record
    # torch.func.functional_call assigns this buffer, which may be batched.
    assigned_strength = get_buffer_slots(module)[STRENGTH_KEY]
    if torch.compiler.is_compiling():
        if is_exporting():
            return {"strength": _get_constant_strength(module)}
        return {"strength": state.tensor if assigned_strength is None else assigned_strength}

    is_eager = is_plain_eager_mode()
    if assigned_strength is not None and not is_eager:
        return {"strength": assigned_strength}
    strength = get_forward_strength(module) if is_eager else _get_constant_strength(module)
    if assigned_strength is not None or not (isinstance(input, Tensor) and input.is_cuda):
        return {"strength": strength}

    # A captured graph may be replayed at another strength. A fake tensor can be on CUDA without a GPU.
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return {"strength": state.get_tensor(input.device)}
    if not (is_eager and _backends.can_run_kernels(input.device, input.dtype)):
        return {"strength": strength}
    # Passing the tensor compiles the kernel that a later capture will need.
    kwargs: dict[str, Strength] = {"strength": state.get_tensor(input.device)}
    if strength == 0 and mode == "sample":
        kwargs["seed"] = make_unused_seed(input.device)
    return kwargs
