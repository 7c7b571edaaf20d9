"""The steps that all pooling functions share: check the input, sample the seed and add a batch dimension."""

import functools
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from . import _backends
from ._backends.interface import MethodConfig, Strength, validate_strength
from ._call_config import CallConfig
from ._eager_plan import try_eager_fast_path
from ._errors import PoolingError
from ._geometry import Window, is_channels_last
from ._max_pool import bind_torch_max_pool, is_max_pool_output_contiguous
from ._routing import route_pooling
from ._seed import resolve_seed
from ._torch_compat import is_exporting
from ._types import IntOrSequence, PoolingOutput, Seed
from ._validation import check_mode, make_sliding_window, validate_strength_tensor
from ._wrapper_tensors import is_wrapper_tensor, pool_wrapper_tensor

_SUPPORTED_DTYPES = _backends.FLOAT_DTYPES + _backends.INTEGER_DTYPES


def mark_fx_leaf[Function: Callable[..., object]](function: Function) -> Function:
    """Make torch.fx record a call of `function` as one node. Tracing into it would make the seed a constant."""

    @functools.wraps(function)
    def wrapper(input: Tensor, *args: object, **kwargs: object) -> object:
        if isinstance(input, torch.fx.Proxy):
            return handle_torch_function(wrapper, (input,), input, *args, **kwargs)
        return function(input, *args, **kwargs)

    return cast(Function, wrapper)


@mark_fx_leaf
def generic_pool(
    input: Tensor,
    kernel_size: IntOrSequence,
    stride: IntOrSequence | None = None,
    padding: IntOrSequence = 0,
    dilation: IntOrSequence = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    method: str,
    ndim: int,
    mode: str = "sample",
    strength: Strength = 1.0,
    seed: Seed = None,
    backend: str | None = None,
) -> PoolingOutput:
    """Like `functional.moment_pool2d`, for any method in the registry and any number of spatial dimensions."""
    window = make_sliding_window(ndim, kernel_size, stride, padding, dilation, ceil_mode)
    return dispatch_pooling(input, window, method, mode, return_indices, strength, seed, backend)


def dispatch_pooling(
    input: Tensor,
    window: Window,
    method: str,
    mode: str,
    return_indices: bool,
    strength: Strength,
    seed: Seed,
    backend: str | None,
) -> PoolingOutput:
    """Validate the remaining arguments of a public function, and pool a batched or unbatched `input`."""
    return_indices = bool(return_indices)
    # A strict export passes a module's strength as a constant, on which Dynamo cannot trace `type`.
    may_use_plan = seed is None and backend is None and not torch.compiler.is_compiling()
    if may_use_plan and (type(strength) is float or type(strength) is int):
        result = try_eager_fast_path(input, window, method, mode, return_indices, strength)
        if result is not None:
            return result
    strength = validate_call(input, method, mode, strength, backend)

    is_max_pooling = isinstance(strength, float) and strength == 0
    if is_max_pooling and backend is None and _is_torch_max_pool_faster(input):
        return bind_torch_max_pool(window, input.shape, return_indices=return_indices)(input)

    seed = resolve_seed(seed, mode, strength, input.device)
    config = MethodConfig(method, mode)
    if is_wrapper_tensor(input):
        pool = functools.partial(_pool_dense_tensor, window, config, strength, backend, return_indices)
        output, indices = pool_wrapper_tensor(pool, input, seed, window.ndim)
    else:
        output, indices = _pool_dense_tensor(window, config, strength, backend, return_indices, input, seed)
        if is_max_pool_output_contiguous(input, window, return_indices):
            output = output.contiguous()
            indices = None if indices is None else indices.contiguous()
    return (output, cast(Tensor, indices)) if return_indices else output


def validate_call(input: Tensor, method: str, mode: str, strength: Strength, backend: str | None) -> Strength:
    """Check the arguments that all pooling functions have, and return the validated strength."""
    check_mode(method, mode)
    if backend is not None and backend not in _backends.BACKEND_NAMES:
        raise PoolingError(f"backend must be None or one of {_backends.BACKEND_NAMES}, but got backend={backend!r}")
    if not isinstance(input, Tensor):
        raise TypeError(f"input must be a tensor, but got {type(input).__name__}")
    if isinstance(strength, Tensor):
        return validate_strength_tensor(strength, mode, input)
    return validate_strength(strength, mode)


def _pool_dense_tensor(
    window: Window,
    config: MethodConfig,
    strength: Strength,
    backend: str | None,
    return_indices: bool,
    input: Tensor,
    seed: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """Pool a strided tensor with or without a batch dimension, and return `(output, indices)`."""
    if input.dtype not in _SUPPORTED_DTYPES:
        raise PoolingError(f"input must have one of the dtypes {_SUPPORTED_DTYPES}, but got {input.dtype}")
    ndim = window.ndim
    if input.dim() == ndim + 2:
        channels_last = is_channels_last(input.shape, input.stride())
        return route_pooling(input, seed, strength, CallConfig(window, channels_last, config, backend), return_indices)
    if input.dim() != ndim + 1:
        raise PoolingError(
            f"input must have {ndim + 1} or {ndim + 2} dimensions for {ndim}D pooling, "
            f"but got shape {tuple(input.shape)}"
        )

    # Without a batch dimension, only max_pool3d preserves a channels-last layout.
    channels_last = ndim == 3 and not input.is_contiguous() and input.movedim(0, -1).is_contiguous()
    call = CallConfig(window, channels_last, config, backend)
    output, indices = route_pooling(input.unsqueeze(0), seed, strength, call, return_indices)
    return output[0], cast(Tensor, indices)[0] if return_indices else None


def _is_torch_max_pool_faster(input: Tensor) -> bool:
    """Whether strength 0 would otherwise run on the reference back end, which is much slower."""
    if torch.compiler.is_compiling():
        return is_exporting() and input.is_floating_point()
    return input.is_floating_point() and not _backends.can_run_kernels(input.device, input.dtype)
