"""The positions of the pooling windows and the memory layout of the output, for any number of spatial dimensions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ._errors import PoolingError

KEEP_SIZE = -1  # encodes None in an adaptive `output_size`, because the operators' schemas take a list of ints

# Up to these limits, float32 sums give the centroid to within 1e-4 elements.
_MAX_FLOAT32_KERNEL_SIZE = 256
_MAX_FLOAT32_TAP_COUNT = 4096


class Window(NamedTuple):
    """A layer's window arguments, with one entry for each spatial dimension. An adaptive one has only `output_size`."""

    kernel_size: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    ceil_mode: bool = False
    output_size: tuple[int, ...] = ()

    @property
    def ndim(self) -> int:
        return len(self.kernel_size) + len(self.output_size)


class Axis(NamedTuple):
    """The windows along one spatial dimension of length `size`.

    Sliding window `i` has `kernel_size` taps, `dilation` apart, starting at `i * stride - padding`. A tap is in bounds
    if it lies inside the input. The in-bounds taps of adaptive window `i` run from `floor(i * size / window_count)` up
    to `ceil((i + 1) * size / window_count)`.
    """

    size: int = 1
    window_count: int = 1
    kernel_size: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    is_adaptive: bool = False

    @property
    def is_clipped(self) -> bool:
        """Whether any tap may be out of bounds."""
        last_tap = (self.window_count - 1) * self.stride + (self.kernel_size - 1) * self.dilation
        return self.is_adaptive or self.padding > 0 or last_tap >= self.size


@dataclass(frozen=True, eq=False)  # hashed by identity, because calls share instances through a cache
class Geometry:
    """The windows of one input shape.

    A window offset is the row-major index of a tap within its window, counting out-of-bounds taps too.
    """

    batch_size: int
    channel_count: int
    axes: tuple[Axis, ...]
    channels_last: bool
    ceil_mode: bool = False
    is_dynamic: bool = False  # the kernel size depends on the input size, so kernels must not be specialized for it

    def specialize_size(self) -> "Geometry":
        """Return a geometry for kernels of this input size only. Adaptive windows that divide evenly become sliding."""
        axes = [
            Axis(axis.size, axis.window_count, axis.kernel_size, stride=axis.kernel_size)
            if axis.is_adaptive and axis.size == axis.window_count * axis.kernel_size
            else axis
            for axis in self.axes
        ]
        return replace(self, axes=tuple(axes), is_dynamic=False)

    def prepare_for_export(self) -> "Geometry":
        """Return a geometry whose adaptive axes of dynamic size use an upper bound as their kernel size.

        torch.export cannot prove that the exact kernel size is greater than 1.
        """
        from torch.fx.experimental.symbolic_shapes import has_static_value

        axes = []
        for axis in self.axes:
            if axis.is_adaptive and not has_static_value(axis.size):
                max_kernel_size = (axis.size + 2 * axis.window_count - 2) // axis.window_count
                axes.append(Axis(axis.size, axis.window_count, max_kernel_size, is_adaptive=True))
            else:
                axes.append(axis)
        return Geometry(self.batch_size, self.channel_count, tuple(axes), self.channels_last, self.ceil_mode)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.batch_size, self.channel_count, *[axis.size for axis in self.axes])

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.batch_size, self.channel_count, *[axis.window_count for axis in self.axes])

    @property
    def tap_count(self) -> int:
        """The number of taps in a window."""
        return math.prod([axis.kernel_size for axis in self.axes])

    @property
    def offset_dtype(self) -> torch.dtype:
        """The dtype of the window offsets."""
        return torch.uint8 if self.tap_count <= 256 else torch.int32

    @property
    def is_adaptive(self) -> bool:
        return any([axis.is_adaptive for axis in self.axes])  # noqa: C419  (torch.compile traces lists better)

    @property
    def needs_float64(self) -> bool:
        """Whether window sums need float64. In float32, the centroid of 160,000 elements is off by 0.25 elements."""
        if self.tap_count > _MAX_FLOAT32_TAP_COUNT:
            return True
        return max([axis.kernel_size for axis in self.axes]) > _MAX_FLOAT32_KERNEL_SIZE

    @property
    def axes_3d(self) -> tuple[Axis, ...]:
        """The axes padded to depth, height and width, so that one kernel serves 1D, 2D and 3D pooling."""
        return (Axis(),) * (3 - len(self.axes)) + self.axes

    def get_dense_strides(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return the strides of a dense tensor of `shape` in this geometry's memory format."""
        strides = [0] * len(shape)
        stride = 1
        for dim in _get_dims_by_stride(len(shape), self.channels_last):
            strides[dim] = stride
            stride = stride * shape[dim]
        return tuple(strides)

    def new_empty(self, like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        """Return `like.new_empty(shape, dtype=dtype)` in this geometry's memory format."""
        return like.new_empty_strided(shape, self.get_dense_strides(shape), dtype=dtype)

    def to_dense_layout(self, tensor: Tensor) -> Tensor:
        """Return `tensor` as a dense tensor in this geometry's memory format, copying it only if necessary."""
        if not self.channels_last:
            return tensor.contiguous()
        if tensor.stride() == self.get_dense_strides(tensor.shape):
            return tensor
        return self.new_empty(tensor, tensor.shape).copy_(tensor)


def compute_geometry(window: Window, shape: Sequence[int], channels_last: bool) -> Geometry:
    """Return the windows of an input of shape (N, C, *spatial). The sizes may be symbolic."""
    if len(shape) != window.ndim + 2:  # a traced model calls the operator without the public function's checks
        raise PoolingError(
            f"input must have {window.ndim + 2} dimensions, as when this call was traced, but got shape {tuple(shape)}"
        )
    batch_size, channel_count, *sizes = shape
    if any([size == 0 for size in shape[1:]]):  # noqa: C419  (torch.compile traces lists better)
        raise PoolingError(f"input may be empty only in the batch dimension, but got shape {tuple(shape)}")
    is_adaptive = bool(window.output_size)
    compute_axis = _compute_adaptive_axis if is_adaptive else _compute_sliding_axis
    axes = tuple([compute_axis(window, dim, sizes) for dim in range(len(sizes))])
    return Geometry(batch_size, channel_count, axes, channels_last, window.ceil_mode, is_dynamic=is_adaptive)


def _compute_sliding_axis(window: Window, dim: int, sizes: list[int]) -> Axis:
    """Compute the output size along `dim`, which is the axis's `window_count`."""
    size = sizes[dim]
    kernel_size = window.kernel_size[dim]
    stride = window.stride[dim]
    padding = window.padding[dim]
    dilation = window.dilation[dim]

    max_start = size + 2 * padding - dilation * (kernel_size - 1) - 1  # in the padded input
    if window.ceil_mode:  # the last window may overhang, but must start before the right padding
        max_start = max_start + min(stride - 1, dilation * (kernel_size - 1) - padding)
    window_count = max_start // stride + 1
    if window_count < 1:
        raise PoolingError(
            f"input must be large enough for one window, but spatial size {tuple(sizes)} "
            f"is too small for {_format_window(window)}"
        )
    if padding and dilation > 1 and dilation > size:  # consecutive taps can skip the whole input
        for start in range(-padding, min(0, window_count * stride - padding), stride):
            if start % dilation >= size:
                raise PoolingError(
                    f"every window must contain an input element, but {_format_window(window)} "
                    f"gives a window of only padding for spatial size {tuple(sizes)}"
                )
    return Axis(size, window_count, kernel_size, stride, padding, dilation)


def _compute_adaptive_axis(window: Window, dim: int, sizes: list[int]) -> Axis:
    # No branch may depend on `size`, because an exported program would keep the example input's branch.
    size = sizes[dim]
    window_count = window.output_size[dim]
    if window_count == KEEP_SIZE:
        return Axis(size, window_count=size)
    if window_count == 0:
        return Axis(size, window_count=0)
    # A window may partly cover one more element at each end, which adds min(remainder, 2) taps.
    # A `min` in a cached graph's guards would make the compiler specialize, so floor divisions compute it.
    remainder = size % window_count
    extra_taps = (remainder + window_count) // (window_count + 1) + (remainder + window_count - 1) // (window_count + 1)
    return Axis(size, window_count, kernel_size=size // window_count + extra_taps, is_adaptive=True)


def _format_window(window: Window) -> str:
    return (
        f"kernel_size={window.kernel_size}, stride={window.stride}, padding={window.padding}, "
        f"dilation={window.dilation}, ceil_mode={window.ceil_mode}"
    )


def _get_dims_by_stride(rank: int, channels_last: bool) -> list[int]:
    """Return the dimensions of a tensor of shape (N, C, *spatial), from the smallest stride to the largest."""
    spatial_dims = list(range(rank - 1, 1, -1))
    return [1, *spatial_dims, 0] if channels_last else [*spatial_dims, 1, 0]


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether max pooling would return channels_last: the strides increase in that order, dense or not."""
    channel_stride = strides[1]
    if channel_stride > strides[-1]:  # fast path for a contiguous tensor
        return False
    min_stride = 0
    for dim in _get_dims_by_stride(len(shape), channels_last=True):
        if channel_stride == 0 or shape[dim] == 0 or strides[dim] < min_stride:
            return False
        if dim == 0 and min_stride == channel_stride:  # shape (N, 1, 1, ...) is ambiguous, and counts as contiguous
            return False
        min_stride = strides[dim] * shape[dim]
    return True
