"""The PyTorch classes and functions that `convert` replaces."""

from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import NamedTuple, TypeGuard

import torch
import torch.nn.functional as F
from torch import nn

GLOBAL_POOLING_REASON = "global pooling"


class WindowKind(NamedTuple):
    """The number of spatial dimensions, and whether `output_size` rather than `kernel_size` defines the windows."""

    ndim: int
    is_adaptive: bool


SLIDING_1D = WindowKind(1, is_adaptive=False)
SLIDING_2D = WindowKind(2, is_adaptive=False)
SLIDING_3D = WindowKind(3, is_adaptive=False)
ADAPTIVE_1D = WindowKind(1, is_adaptive=True)
ADAPTIVE_2D = WindowKind(2, is_adaptive=True)
ADAPTIVE_3D = WindowKind(3, is_adaptive=True)

TORCH_POOL_CLASSES: dict[str, dict[WindowKind, type[nn.Module]]] = {
    "Max": {
        SLIDING_1D: nn.MaxPool1d,
        SLIDING_2D: nn.MaxPool2d,
        SLIDING_3D: nn.MaxPool3d,
        ADAPTIVE_1D: nn.AdaptiveMaxPool1d,
        ADAPTIVE_2D: nn.AdaptiveMaxPool2d,
        ADAPTIVE_3D: nn.AdaptiveMaxPool3d,
    },
    "Avg": {
        SLIDING_1D: nn.AvgPool1d,
        SLIDING_2D: nn.AvgPool2d,
        SLIDING_3D: nn.AvgPool3d,
        ADAPTIVE_1D: nn.AdaptiveAvgPool1d,
        ADAPTIVE_2D: nn.AdaptiveAvgPool2d,
        ADAPTIVE_3D: nn.AdaptiveAvgPool3d,
    },
}
MAX_POOLS = tuple(TORCH_POOL_CLASSES["Max"].values())
AVERAGE_POOLS = tuple(TORCH_POOL_CLASSES["Avg"].values())
TORCH_WINDOW_KINDS = {
    pool_class: kind for classes in TORCH_POOL_CLASSES.values() for kind, pool_class in classes.items()
}

# The same classes, for type checkers.
type _MaxPool = nn.MaxPool1d | nn.MaxPool2d | nn.MaxPool3d
type _AvgPool = nn.AvgPool1d | nn.AvgPool2d | nn.AvgPool3d
type _AdaptiveMaxPool = nn.AdaptiveMaxPool1d | nn.AdaptiveMaxPool2d | nn.AdaptiveMaxPool3d
type _AdaptiveAvgPool = nn.AdaptiveAvgPool1d | nn.AdaptiveAvgPool2d | nn.AdaptiveAvgPool3d
type TorchPool = _MaxPool | _AvgPool | _AdaptiveMaxPool | _AdaptiveAvgPool

type MaxPoolFunction = Callable[..., object]

# These return indices whatever their arguments.
FUNCTIONS_WITH_INDICES: dict[MaxPoolFunction, WindowKind] = {
    torch.max_pool1d_with_indices: SLIDING_1D,
    torch.adaptive_max_pool1d: ADAPTIVE_1D,
    F.max_pool1d_with_indices: SLIDING_1D,
    F.max_pool2d_with_indices: SLIDING_2D,
    F.max_pool3d_with_indices: SLIDING_3D,
    F.adaptive_max_pool1d_with_indices: ADAPTIVE_1D,
    F.adaptive_max_pool2d_with_indices: ADAPTIVE_2D,
    F.adaptive_max_pool3d_with_indices: ADAPTIVE_3D,
}
MAX_POOL_FUNCTIONS: dict[MaxPoolFunction, WindowKind] = {
    torch.max_pool1d: SLIDING_1D,
    torch.max_pool2d: SLIDING_2D,
    torch.max_pool3d: SLIDING_3D,
    F.max_pool1d: SLIDING_1D,
    F.max_pool2d: SLIDING_2D,
    F.max_pool3d: SLIDING_3D,
    F.adaptive_max_pool1d: ADAPTIVE_1D,
    F.adaptive_max_pool2d: ADAPTIVE_2D,
    F.adaptive_max_pool3d: ADAPTIVE_3D,
    **FUNCTIONS_WITH_INDICES,
}
MAX_POOL_FUNCTION_NAMES = frozenset(function.__name__ for function in MAX_POOL_FUNCTIONS)
MAX_POOL_CLASS_NAMES = frozenset(pool_class.__name__ for pool_class in MAX_POOLS)


def is_max_pool_function(value: object) -> TypeGuard[MaxPoolFunction]:
    """Return whether `value`, which need not be hashable, is one of `MAX_POOL_FUNCTIONS`."""
    return type(value) in (FunctionType, BuiltinFunctionType) and value in MAX_POOL_FUNCTIONS


def is_max_pool_name(value: object) -> bool:
    """Return whether `value` is a string that may be all or part of a max-pool `name` in `getattr(F, name)`."""
    if not isinstance(value, str):
        return False
    return ("max_pool" in value and value.isidentifier()) or value in ("_pool1d", "_pool2d", "_pool3d")


def is_all_ones(sizes: object) -> bool:
    """Return whether `sizes` is 1, or a non-empty tuple or list of 1s."""
    values = sizes if isinstance(sizes, (tuple, list)) else [sizes]
    is_one = [isinstance(size, int) and size == 1 for size in values]  # a list, because Dynamo traces this function
    return len(values) > 0 and all(is_one)
