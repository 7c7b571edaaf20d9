"""Validates the arguments of the public functions, and converts them to their internal types."""

import operator
from typing import SupportsIndex, TypeGuard, cast

import torch
from torch import Tensor

from ._backends import POOLING_METHODS
from ._backends.interface import Strength, validate_strength
from ._errors import PoolingError
from ._geometry import KEEP_SIZE, Window
from ._torch_compat import is_directly_accessible
from ._types import IntOrSequence, OutputSize


def check_method(method: str) -> None:
    if method not in POOLING_METHODS:
        raise PoolingError(f"method must be one of {tuple(POOLING_METHODS)}, but got method={method!r}")


def check_mode(method: str, mode: str, name: str = "mode") -> None:
    """Raise PoolingError unless `method` supports `mode`. `name` is the parameter that the message reports."""
    modes = POOLING_METHODS[method].modes
    if mode not in modes:
        raise PoolingError(f"{name} must be one of {modes} for {method} pooling, but got {name}={mode!r}")


def count_spatial_dims(input: Tensor) -> int:
    """Return the number of pooled dimensions of a batch, for the functions that serve 1D to 3D."""
    if not isinstance(input, Tensor):
        raise TypeError(f"input must be a tensor, but got {type(input).__name__}")
    if not 3 <= input.dim() <= 5:
        raise PoolingError(f"input must be a batch with 3, 4 or 5 dimensions, but got shape {tuple(input.shape)}")
    return input.dim() - 2


def make_sliding_window(
    ndim: int,
    kernel_size: IntOrSequence,
    stride: IntOrSequence | None,
    padding: IntOrSequence,
    dilation: IntOrSequence,
    ceil_mode: bool,
) -> Window:
    """Validate the arguments of `max_pool*`, and expand each to `ndim` entries."""
    if stride is None:
        stride = kernel_size
    if (  # fast path for valid plain ints
        type(kernel_size) is int
        and type(stride) is int
        and type(padding) is int
        and type(dilation) is int
        and kernel_size >= 2 * padding >= 0
        and min(kernel_size, stride, dilation) > 0
    ):
        return Window((kernel_size,) * ndim, (stride,) * ndim, (padding,) * ndim, (dilation,) * ndim, bool(ceil_mode))

    kernel_sizes = _expand_to_ndim("kernel_size", kernel_size, ndim, minimum=1)
    is_stride_empty = isinstance(stride, (tuple, list)) and len(stride) == 0  # torch's other spelling of None
    strides = kernel_sizes if is_stride_empty else _expand_to_ndim("stride", stride, ndim, minimum=1)
    paddings = _expand_to_ndim("padding", padding, ndim, minimum=0)
    for axis_padding, axis_kernel_size in zip(paddings, kernel_sizes, strict=True):
        if 2 * axis_padding > axis_kernel_size:
            raise PoolingError(
                "padding must be at most half of kernel_size, "
                f"but got padding={padding!r} and kernel_size={kernel_size!r}"
            )
    dilations = _expand_to_ndim("dilation", dilation, ndim, minimum=1)
    return Window(kernel_sizes, strides, paddings, dilations, bool(ceil_mode))


def make_adaptive_window(ndim: int, output_size: OutputSize) -> Window:
    """Validate the argument of `adaptive_max_pool*`, and expand it to `ndim` entries."""
    return Window(output_size=_expand_to_ndim("output_size", output_size, ndim, minimum=0, none_value=KEEP_SIZE))


def _expand_to_ndim(
    name: str, argument: object, ndim: int, *, minimum: int, none_value: int | None = None
) -> tuple[int, ...]:
    """Return `ndim` integers of at least `minimum`. An entry may be None only if `none_value` replaces it."""
    if type(argument) is int and argument >= minimum:
        return (argument,) * ndim
    entries = list(argument) if isinstance(argument, (tuple, list)) else [argument]
    if len(entries) not in (1, ndim):
        raise PoolingError(
            f"{name} must be one integer, or one for each of the {ndim} spatial dimensions, but got {name}={argument!r}"
        )
    values = []
    for entry in entries:
        if entry is None and none_value is not None:
            values.append(none_value)
        elif isinstance(entry, bool) or not is_integer(entry):
            raise TypeError(f"{name} must be an integer or a sequence of integers, but got {name}={argument!r}")
        elif entry < minimum:
            raise PoolingError(f"{name} must be at least {minimum}, but got {name}={argument!r}")
        else:
            values.append(convert_to_int(entry))
    return tuple(values) * (ndim // len(values))


def is_integer(value: object) -> TypeGuard[int]:
    """Whether `value` acts as an int: it is a Python, symbolic, NumPy or tensor integer."""
    return isinstance(value, (int, torch.SymInt)) or hasattr(value, "__index__")


def convert_to_int(value: SupportsIndex) -> int:
    """Convert a NumPy or tensor integer. A symbolic one passes unchanged, because converting would specialize it."""
    if isinstance(value, (int, torch.SymInt)):
        return cast(int, value)
    return operator.index(value)


def validate_strength_tensor(strength: Tensor, mode: str, input: Tensor) -> Strength:
    """Return a float if `strength` can be read on the host, and otherwise a scalar tensor on the input's device."""
    has_one_element = strength.dim() == 0 or (strength.dim() == 1 and len(strength) == 1)
    if not strength.is_floating_point() or not has_one_element:
        raise PoolingError(
            "strength must be a number or a floating-point tensor of shape () or (1,), "
            f"but got {strength.dtype} of shape {tuple(strength.shape)}"
        )
    if is_directly_accessible(strength) and strength.is_cpu and not strength.requires_grad:
        return validate_strength(strength.item(), mode)
    if strength.requires_grad and torch.is_grad_enabled():
        raise PoolingError(
            "strength must not require grad, because it has no gradient and cannot be learned, "
            "but got requires_grad=True. Pass strength.detach()"
        )
    return strength.detach().to(input.device, non_blocking=not input.is_cpu).reshape(())
