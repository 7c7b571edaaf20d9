"""Index arithmetic: the bounds of the windows, and conversion between window offsets and input indices.

A window offset numbers an element within its window. An input index numbers it within its (image, channel) plane.
"""

import torch
from torch import Tensor

from ..._geometry import Axis, Geometry
from ..._torch_compat import is_directly_accessible, is_exporting_to_onnx


def is_static_size(size: int) -> bool:
    """Whether code may branch on `size`. Branching on a dynamic size would make a tracer specialize it."""
    if not torch.compiler.is_compiling():
        return type(size) is int
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return has_static_value(size)


def arange_along_dim(count: int, dim: int, device: torch.device) -> Tensor:
    """Return `arange(count)`, shaped to broadcast along the negative dimension `dim`.

    Reshaping one flat range into several dimensions would make torch.export specialize their sizes.
    """
    singleton_dims = [None] * (-dim - 1)
    return torch.arange(count, device=device)[(..., *singleton_dims)]


def compute_window_starts(axis: Axis, window_indices: Tensor) -> Tensor:
    """Return the input coordinate of each window's first tap, which is negative in the left padding."""
    if axis.is_adaptive:
        return window_indices * axis.size // axis.window_count
    return window_indices * axis.stride - axis.padding


def compute_tap_bounds(axis: Axis, window_indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the positions of each window's first and last in-bounds tap."""
    start = compute_window_starts(axis, window_indices)
    end: Tensor | int = axis.size
    if axis.is_adaptive:
        end = ((window_indices + 1) * axis.size + axis.window_count - 1) // axis.window_count
    first = ((-start).clamp(min=0) + axis.dilation - 1) // axis.dilation
    last = ((end - start - 1) // axis.dilation).clamp(max=axis.kernel_size - 1)
    return first, last


def compute_right_padding(axis: Axis, ceil_mode: bool) -> int:
    """Return how far the last window extends past the input, or an upper bound if the size is dynamic."""
    first_window_end = (axis.kernel_size - 1) * axis.dilation - axis.padding  # the coordinate of its last tap
    if is_static_size(axis.size):
        return max(0, (axis.window_count - 1) * axis.stride + first_window_end + 1 - axis.size)
    return axis.padding + (min(axis.stride - 1, first_window_end) if ceil_mode else 0)


def convert_offsets_to_indices(window_offsets: Tensor, geometry: Geometry) -> Tensor:
    """Return the input indices of int64 `window_offsets`, which have the output's shape."""
    device = window_offsets.device
    remaining = arange_along_dim(geometry.tap_count, dim=-1, device=device)
    tap_distances = 0 * remaining  # for each window offset, its input index minus that of the window's first tap
    index_stride = 1
    start_terms = []  # these sum to the input index of each window's first tap
    for trailing_dim_count, axis in enumerate(geometry.axes[::-1]):
        quotient = remaining // axis.kernel_size  # ONNX export does not support % by a dynamic size
        position = remaining - quotient * axis.kernel_size
        tap_distances = tap_distances + position * axis.dilation * index_stride
        remaining = quotient
        window_indices = arange_along_dim(axis.window_count, -1 - trailing_dim_count, device)
        start_terms.append(compute_window_starts(axis, window_indices) * index_stride)
        index_stride = index_stride * axis.size

    indices = _look_up_entries(tap_distances, window_offsets)
    if is_directly_accessible(indices):
        return indices.add_(sum(start_terms))
    for term in start_terms:  # one at a time, or an exported file would store their sum as a constant table
        indices = indices + term
    return indices


def convert_indices_to_offsets(indices: Tensor, geometry: Geometry) -> Tensor:
    """Return the window offsets of input `indices`, which have the output's shape.

    Numbering the whole plane as if it were one window avoids dividing a tensor of the output's size.
    """
    device = indices.device
    element_offsets = torch.zeros((), dtype=torch.int64, device=device)
    start_offsets = element_offsets
    for axis_index, axis in enumerate(geometry.axes):
        dim = axis_index - len(geometry.axes)
        coordinates = arange_along_dim(axis.size, dim, device)
        element_offsets = element_offsets * axis.kernel_size + coordinates // axis.dilation
        starts = compute_window_starts(axis, arange_along_dim(axis.window_count, dim, device))
        start_offsets = start_offsets * axis.kernel_size + starts // axis.dilation
    dtype = geometry.offset_dtype  # the difference fits in this dtype, so overflow in the operands cancels
    return _look_up_entries(element_offsets.flatten().to(dtype), indices) - start_offsets.to(dtype)


def gather_elements(input: Tensor, indices: Tensor) -> Tensor:
    """Return the elements of `input` at `indices`, which have the output's shape."""
    if is_directly_accessible(indices) or is_exporting_to_onnx():
        return input.flatten(2).gather(2, indices.flatten(2)).reshape(indices.shape)
    # torch.export cannot reshape the flat result of a gather into dimensions of dynamic size.
    batch_indices = arange_along_dim(input.shape[0], -indices.dim(), indices.device)
    channel_indices = arange_along_dim(input.shape[1], 1 - indices.dim(), indices.device)
    return input.flatten(2)[batch_indices, channel_indices, indices]


def _look_up_entries(table: Tensor, indices: Tensor) -> Tensor:
    """Return `table[indices]` for a one-dimensional `table`."""
    if not is_directly_accessible(indices):
        return table[indices]
    # A gather along the contiguous dimension is several times faster than indexing.
    channels_last = indices.stride(1) == 1
    rows = indices.flatten(2).mT if channels_last else indices.flatten(2)
    values = table.expand(*rows.shape[:2], -1).gather(2, rows)
    return (values.mT if channels_last else values).reshape(indices.shape)
