"""Calls torch's max pooling, which gives the same bits as strength 0, and says where that is faster."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ._geometry import KEEP_SIZE, Geometry, Window
from ._types import PoolingOutput

# These skip the Python wrappers in `F`.
_MAX_POOLS: dict[int, Callable[..., Tensor]] = {1: torch.max_pool1d, 2: torch.max_pool2d, 3: torch.max_pool3d}
_MAX_POOLS_WITH_INDICES: dict[int, Callable[..., PoolingOutput]] = {
    1: F.max_pool1d_with_indices,
    2: F.max_pool2d_with_indices,
    3: F.max_pool3d_with_indices,
}
_ADAPTIVE_MAX_POOLS: dict[int, Callable[..., PoolingOutput]] = {
    1: F.adaptive_max_pool1d,
    2: F.adaptive_max_pool2d,
    3: F.adaptive_max_pool3d,
}
# Below this many taps in all, the Python overhead of a CPU kernel outweighs its speed. The keys are whether torch's
# kernel is vectorized, and whether a gradient is needed.
MIN_CPU_KERNEL_TAPS = {(False, False): 2**12, (False, True): 2**15, (True, False): 2**15, (True, True): 2**18}
_MIN_VECTORIZED_CHANNEL_COUNT = 16


def bind_torch_max_pool(
    window: Window, input_shape: Sequence[int], *, return_indices: bool
) -> Callable[[Tensor], PoolingOutput]:
    """Return `F.max_pool*` or `F.adaptive_max_pool*` as a function of the input alone."""
    ndim = window.ndim
    kernel_size, stride, padding, dilation, ceil_mode, requested_size = window
    if requested_size:
        output_size = [
            input_size if size == KEEP_SIZE else size
            for size, input_size in zip(requested_size, input_shape[-ndim:], strict=True)
        ]
        return lambda input: _ADAPTIVE_MAX_POOLS[ndim](input, output_size, return_indices)
    max_pool = _MAX_POOLS_WITH_INDICES[ndim] if return_indices else _MAX_POOLS[ndim]
    return lambda input: max_pool(input, kernel_size, stride, padding, dilation, ceil_mode)


def is_torch_kernel_faster(geometry: Geometry, device: torch.device, dtype: torch.dtype, *, needs_grad: bool) -> bool:
    """Return whether torch's eager max pooling is faster than the kernels at strength 0, and as accurate."""
    if device.type != "cpu" or (needs_grad and dtype.itemsize == 2):  # torch would sum the gradient in 16 bits
        return False
    is_vectorized = geometry.channels_last and geometry.channel_count >= _MIN_VECTORIZED_CHANNEL_COUNT
    return math.prod(geometry.output_shape) * geometry.tap_count < MIN_CPU_KERNEL_TAPS[is_vectorized, needs_grad]


def may_return_contiguous(window: Window) -> bool:
    """Return whether `is_max_pool_output_contiguous` can be true for this window."""
    return len(window.output_size) == 3 or len(window.kernel_size) == 1


def is_max_pool_output_contiguous(input: Tensor, window: Window, return_indices: bool) -> bool:
    """Whether max pooling ignores a channels-last input's memory format, so that callers may `view` its output."""
    if window.output_size:
        return len(window.output_size) == 3
    if len(window.kernel_size) > 1 or return_indices:
        return False
    return input.is_cpu and not (input.requires_grad and torch.is_grad_enabled())
