"""The functions that replace `F.max_pool*` in a rewritten method, and the checks for calls that are skipped."""

import ast
import contextlib
import functools
import warnings
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor, nn

from .._module_call import call_with_module_settings
from .._strength import StrengthModule
from .errors import UnconvertibleError
from .methods import find_implementation, format_no_adaptive_reason
from .targets import (
    FUNCTIONS_WITH_INDICES,
    GLOBAL_POOLING_REASON,
    MAX_POOL_FUNCTIONS,
    MaxPoolFunction,
    WindowKind,
    is_all_ones,
)

type _Sizes = int | Sequence[int]

_STRIDE_1_REASON = "a call with stride 1, which losses and DropBlock use to dilate a mask"


def build_call_replacement(
    original: MaxPoolFunction, call: ast.Call | None, variable_names: Collection[str], *, converts_global_calls: bool
) -> Callable[..., object]:
    """Return the replacement for one call site. It takes the module, and then the arguments of `original`.

    Args:
        original: The max-pool function.
        call: The call, or None if `original` is referenced but not called.
        variable_names: The caller's local variables, and the attributes that it assigns.
        converts_global_calls: Whether to convert a call whose `kernel_size` is the size of its input.

    Raises:
        UnconvertibleError: If the source shows that the call is global pooling, or has stride 1.
    """
    kind = MAX_POOL_FUNCTIONS[original]
    always_returns_indices = original in FUNCTIONS_WITH_INDICES
    if kind.is_adaptive:
        if _is_literal_one(_get_argument(call, position=1, keyword="output_size")):
            raise UnconvertibleError(GLOBAL_POOLING_REASON)
        return functools.partial(_call_adaptive_pooling, original, kind, always_returns_indices)

    input = _get_argument(call, position=0, keyword="input")
    kernel_size = _get_argument(call, position=1, keyword="kernel_size")
    stride = _get_argument(call, position=2, keyword="stride")
    padding = _get_argument(call, position=3, keyword="padding")
    if _is_literal_one(stride):
        raise UnconvertibleError(_STRIDE_1_REASON)
    is_global = padding is None and kernel_size is not None and input is not None and _is_size_of(kernel_size, input)
    if is_global and not converts_global_calls:
        raise UnconvertibleError(GLOBAL_POOLING_REASON)
    # A constant `kernel_size` is converted even if it equals the size of some input, as it is in a module.
    is_constant = kernel_size is not None and not _has_variable(kernel_size, variable_names)
    may_be_global = not (is_constant or converts_global_calls)
    return functools.partial(_call_sliding_pooling, original, kind, always_returns_indices, may_be_global)


def _get_argument(call: ast.Call | None, *, position: int, keyword: str) -> ast.expr | None:
    """Return the expression of one argument, or None if it is omitted or may be part of `*args`."""
    if call is None or any(isinstance(argument, ast.Starred) for argument in call.args[: position + 1]):
        return None
    if position < len(call.args):
        return call.args[position]
    return next((argument.value for argument in call.keywords if argument.arg == keyword), None)


def _has_variable(expression: ast.expr, variable_names: Collection[str]) -> bool:
    references = [node for node in ast.walk(expression) if isinstance(node, ast.Name | ast.Attribute)]
    return any(ast.unparse(reference) in variable_names for reference in references)


def _is_literal_one(expression: ast.expr | None) -> bool:
    with contextlib.suppress(ValueError):  # not a literal
        return expression is not None and is_all_ones(ast.literal_eval(expression))
    return False


def _is_size_of(expression: ast.expr, tensor: ast.expr) -> bool:
    """Return whether `expression` is `tensor.size(2)`, `tensor.shape[2:]` or the like, or a tuple of those."""
    if isinstance(expression, ast.Tuple | ast.List):
        return all(_is_size_of(element, tensor) for element in expression.elts)
    if isinstance(expression, ast.Subscript):
        expression = expression.value
    if isinstance(expression, ast.Call):
        expression = expression.func
    tensor_source = ast.unparse(tensor)
    return ast.unparse(expression) in (f"{tensor_source}.size", f"{tensor_source}.shape")


def _is_global_window(kernel_size: _Sizes, padding: _Sizes, input: Tensor, ndim: int) -> bool:
    """Return whether one unpadded window spans `input` in every dimension where `kernel_size` is not 1."""
    kernel_sizes = list(kernel_size) if isinstance(kernel_size, (tuple, list)) else [kernel_size]
    if isinstance(input, torch.fx.Proxy):
        if any(isinstance(size, torch.fx.Proxy) for size in kernel_sizes):
            raise torch.fx.proxy.TraceError(
                "torch.fx cannot determine whether a kernel_size that depends on the input is global pooling, which "
                "is not converted. Write F.adaptive_max_pool*(input, 1) for global pooling, or use torch.export"
            )
        return False
    paddings = padding if isinstance(padding, (tuple, list)) else [padding]
    if any(paddings):
        return False
    if len(kernel_sizes) == 1:
        kernel_sizes = kernel_sizes * ndim
    for size, input_size in zip(kernel_sizes, input.shape[-ndim:], strict=False):
        if size != input_size and size != 1:
            return False
    return True


def _call_sliding_pooling(
    original: MaxPoolFunction,
    kind: WindowKind,
    always_returns_indices: bool,
    may_be_global: bool,
    module: StrengthModule,
    input: Tensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    dilation: _Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> object:
    """Replace a call of `F.max_pool*`. The parameters from `input` on are those of `original`."""
    if stride is None:
        stride = kernel_size
    window_kwargs: dict[str, object] = {
        "kernel_size": kernel_size,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "ceil_mode": ceil_mode,
    }
    skip_reason = None
    if is_all_ones(stride):
        skip_reason = _STRIDE_1_REASON
    elif may_be_global and _is_global_window(kernel_size, padding, input, kind.ndim):
        skip_reason = GLOBAL_POOLING_REASON
    return _call_pooling(
        original,
        kind,
        module,
        input,
        window_kwargs,
        skip_reason=skip_reason,
        return_indices=return_indices,
        always_returns_indices=always_returns_indices,
    )


def _call_adaptive_pooling(
    original: MaxPoolFunction,
    kind: WindowKind,
    always_returns_indices: bool,
    module: StrengthModule,
    input: Tensor,
    output_size: int | Sequence[int | None],
    return_indices: bool = False,
) -> object:
    """Replace a call of `F.adaptive_max_pool*`. The parameters from `input` on are those of `original`."""
    return _call_pooling(
        original,
        kind,
        module,
        input,
        {"output_size": output_size},
        skip_reason=GLOBAL_POOLING_REASON if is_all_ones(output_size) else None,
        return_indices=return_indices,
        always_returns_indices=always_returns_indices,
    )


def _call_pooling(
    original: MaxPoolFunction,
    kind: WindowKind,
    module: StrengthModule,
    input: Tensor,
    window_kwargs: dict[str, object],
    *,
    skip_reason: str | None,
    return_indices: bool,
    always_returns_indices: bool,
) -> object:
    """Pool with the module's settings. Warn and call `original` if there is a `skip_reason` or no implementation."""
    config = module._momentpool_get_config()
    implementation = find_implementation(config.method, kind)
    if skip_reason is not None or implementation is None:
        _warn_about_skipped_call(module, skip_reason or format_no_adaptive_reason(config.method))
        if return_indices:  # `torch.max_pool*` has no such parameter
            return original(input, **window_kwargs, return_indices=True)
        return original(input, **window_kwargs)
    return call_with_module_settings(
        module,
        implementation.function,
        input,
        config.mode,
        config.eval_mode,
        return_indices=always_returns_indices or return_indices,
        **window_kwargs,
    )


def _warn_about_skipped_call(module: nn.Module, reason: str) -> None:
    if not torch.compiler.is_compiling():
        warnings.warn(f"convert: skipped a max-pool call in {type(module).__name__} ({reason})", stacklevel=4)
