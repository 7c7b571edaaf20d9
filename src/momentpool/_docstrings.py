"""The docstring sections that the pooling functions and modules share.

Each function or class has its own summary and `Example:`. A decorator inserts the other sections between the two.
"""

import inspect
import textwrap
from collections.abc import Callable

_SPATIAL_NAMES = {1: ("L",), 2: ("H", "W"), 3: ("D", "H", "W")}
_EXAMPLE_HEADER = "Example:"

_INPUT_ARG = """\
input: The tensor to pool. Only positive values have mass, so apply the ReLU first. A window that contains
    NaN, an infinity or a mask value (-8192 or less) is max pooled."""

_SLIDING_ARGS = """\
kernel_size: The window size. Like `stride`, `padding` and `dilation`, it is one int for all spatial
    dimensions, or a sequence with one int for each.
stride: The distance between windows. Default: `kernel_size`.
padding: The implicit padding on both sides, at most half of `kernel_size`. It has no mass and is never
    selected.
dilation: The distance between the elements of a window."""

_CEIL_MODE_ARG = "ceil_mode: Whether to round the output size up instead of down."

_ADAPTIVE_ARGS = """\
output_size: The spatial size of the output: one int for all spatial dimensions, or a sequence with one
    entry for each. `None` keeps the input's size."""

_RETURN_INDICES_ARG = """\
return_indices: Whether to also return the indices of the selected elements, numbered as in max pooling.
    `"expected"` selects no element. It returns the index nearest the centroid in moment pooling at
    strength 0.5 or more, and otherwise the index of the maximum."""

_MODE_ARGS = {
    "moment": """\
mode: `"sample"` samples one of the elements around the window's centroid, `"expected"` returns the mean of
    that distribution, and `"nearest"` selects the element nearest the centroid.""",
    "stochastic": """\
mode: `"sample"` samples an element with probability `mass / sum(mass)`, and `"expected"` returns the mean
    of that distribution.""",
}
_FUNCTION_MODE_NOTE = "    A function has no training flag: use the module to switch modes with `train()` and `eval()`."
_EVAL_MODE_ARG = "eval_mode: The mode in evaluation. It takes the same values as `mode`, which applies in training."

_STRENGTH_ARG = """\
strength: The probability of using this method instead of max pooling for an output element, from 0 (exactly
    max pooling) to 1."""
_NEAREST_STRENGTH_NOTE = '    It must be 0 or 1 with `"nearest"`.'
_TENSOR_STRENGTH_NOTE = "    A one-element float tensor can change under `torch.compile` and in a CUDA graph."
_MODULE_STRENGTH_NOTE = "    Assign to the `strength` attribute or call `set_strength` to change it later."

_FUNCTION_ARGS = """\
seed: An int or a one-element int64 tensor that determines the samples. Default: sampled from torch's
    generator for the input's device.
backend: `"reference"`, `"numba"` or `"triton"`. Default: the fastest one that supports the input."""

_SLIDING_SIZE_FORMULA = """\
{name}_out = floor(({name}_in + 2 * padding[{dim}] - dilation[{dim}] * (kernel_size[{dim}] - 1) - 1) \
/ stride[{dim}] + 1)"""
_SLIDING_SIZE_NOTE = """\
`ceil_mode=True` replaces floor with ceil, but omits a last window that would start in the right padding."""
_ADAPTIVE_SIZE_FORMULA = "{name}_out = output_size[{dim}], or {name}_in if that is None"
_ADAPTIVE_SIZE_NOTE = """\
Along each dimension, window `i` covers the input from `floor(i * size_in / size_out)` up to but excluding
`ceil((i + 1) * size_in / size_out)`."""

_RETURNS = """\
The output, with the input's dtype. With `return_indices=True`, a tuple `(output, indices)`, where `indices`
is an int64 tensor of the output's shape that indexes the flattened spatial dimensions of the input."""

_RAISES = """\
ValueError: If an argument has an invalid value, or the input has an unsupported shape or dtype. The exception
    is also a `RuntimeError`, which is what max pooling raises.
TypeError: If an argument has the wrong type."""


def document_function[Function](method: str, ndim: int, *, adaptive: bool = False) -> Callable[[Function], Function]:
    """Return a decorator that completes the docstring of a pooling function."""
    window_args = [_ADAPTIVE_ARGS] if adaptive else [_SLIDING_ARGS, _CEIL_MODE_ARG]
    args = [
        _INPUT_ARG,
        *window_args,
        _RETURN_INDICES_ARG,
        _MODE_ARGS[method],
        _FUNCTION_MODE_NOTE,
        _format_strength_arg(method),
        _TENSOR_STRENGTH_NOTE,
        _FUNCTION_ARGS,
    ]
    return _make_decorator(args, _format_shape(ndim, adaptive=adaptive))


def document_module[Class](method: str, ndim: int, *, adaptive: bool = False) -> Callable[[Class], Class]:
    """Return a decorator that completes the docstring of a pooling module."""
    if adaptive:
        window_args = [_ADAPTIVE_ARGS, _RETURN_INDICES_ARG]
    else:  # torch's modules take `return_indices` before `ceil_mode`, unlike its functions
        window_args = [_SLIDING_ARGS, _RETURN_INDICES_ARG, _CEIL_MODE_ARG]
    args = [*window_args, _MODE_ARGS[method], _EVAL_MODE_ARG, _format_strength_arg(method), _MODULE_STRENGTH_NOTE]
    return _make_decorator(args, _format_shape(ndim, adaptive=adaptive))


def _format_strength_arg(method: str) -> str:
    return f"{_STRENGTH_ARG}\n{_NEAREST_STRENGTH_NOTE}" if method == "moment" else _STRENGTH_ARG


def _format_shape(ndim: int, *, adaptive: bool) -> str:
    names = _SPATIAL_NAMES[ndim]
    input_sizes = ", ".join(f"{name}_in" for name in names)
    output_sizes = ", ".join(f"{name}_out" for name in names)
    formula = _ADAPTIVE_SIZE_FORMULA if adaptive else _SLIDING_SIZE_FORMULA
    lines = [
        f"- Input: (N, C, {input_sizes}) or (C, {input_sizes})",
        f"- Output: (N, C, {output_sizes}) or (C, {output_sizes}), where",
        *["  " + formula.format(name=name, dim=dim) for dim, name in enumerate(names)],
        "",
        _ADAPTIVE_SIZE_NOTE if adaptive else _SLIDING_SIZE_NOTE,
    ]
    return "\n".join(lines)


def _make_decorator[Target](args: list[str], shape: str) -> Callable[[Target], Target]:
    sections = {"Args": "\n".join(args), "Shape": shape, "Returns": _RETURNS, "Raises": _RAISES}
    shared_text = "".join(f"{title}:\n{textwrap.indent(body, '    ')}\n\n" for title, body in sections.items())

    def insert_sections(target: Target) -> Target:
        if target.__doc__ is not None:  # `python -OO` removes docstrings
            target.__doc__ = inspect.cleandoc(target.__doc__).replace(_EXAMPLE_HEADER, shared_text + _EXAMPLE_HEADER)
        return target

    return insert_sections
