"""Taps as one gathered copy of all windows, for windows that are adaptive or have too many taps to slice."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._geometry import Geometry
from .indexing import arange_along_dim, compute_right_padding, compute_tap_bounds, compute_window_starts
from .layout import move_channels_last
from .taps import TapAxis, TapFunction, Taps, TensorOrInt


class GatheredTaps(Taps):
    """One tensor for all taps. The tap layout is (N, tap, window, tap, window, ..., C), with one pair for each axis."""

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        super().__init__(geometry)
        ndim = len(geometry.axes)
        rank = 2 * ndim + 2
        self.window_dims = list(range(2, rank - 1, 2))
        self._tap_dims = [dim - 1 for dim in self.window_dims]
        self.axes = []
        self._coordinates = []  # for each axis, the input coordinate of each tap of each window
        for axis, tap_dim, window_dim in zip(geometry.axes, self._tap_dims, self.window_dims, strict=True):
            window_indices = arange_along_dim(axis.window_count, window_dim - rank, device)
            positions = arange_along_dim(axis.kernel_size, tap_dim - rank, device)
            first, last = compute_tap_bounds(axis, window_indices)
            if axis.is_adaptive or axis.padding or compute_right_padding(axis, geometry.ceil_mode):
                self.axes.append(TapAxis(axis.kernel_size, [positions], first, last))
            else:
                self.axes.append(TapAxis(axis.kernel_size, [positions], first=0, last=axis.kernel_size - 1))
            starts = compute_window_starts(axis, window_indices)
            self._coordinates.append(starts + positions.clamp(first, last) * axis.dilation)

    def unfold(self, input: Tensor) -> TapFunction:
        values = move_channels_last(input)
        for tap_dim, coordinates in zip(self._tap_dims, self._coordinates, strict=True):
            leading_dims = [slice(None)] * tap_dim
            index: tuple[slice | Tensor, ...] = (*leading_dims, coordinates.flatten(1))
            values = values[index]
        (tap,) = self.list_taps()
        values = self.mask_out_of_bounds(tap, values)
        return lambda tap: values

    def fold(self, get_contribution: TapFunction) -> Tensor:
        (tap,) = self.list_taps()
        folded = self.mask_out_of_bounds(tap, get_contribution(tap))
        for dim, (axis, coordinates) in enumerate(zip(self.geometry.axes, self._coordinates, strict=True), start=1):
            leading_shape = folded.shape[:dim]
            trailing_shape = folded.shape[dim + 2 :]
            source = folded.reshape(*leading_shape, coordinates.numel(), *trailing_shape)
            folded_shape = (*leading_shape, axis.size, *trailing_shape)
            folded = folded.new_zeros(folded_shape).index_add(dim, coordinates.flatten(), source)
        return folded.movedim(-1, 1)

    def reduce_axis(self, reduce: Callable[..., Tensor], tensor: Tensor, axis_index: int) -> Tensor:
        return reduce(tensor, self._tap_dims[axis_index], keepdim=True)

    def sum_preceding_taps(self, tensor: Tensor) -> TensorOrInt:
        preceding_sum: TensorOrInt = 0
        for axis_index in range(len(self.axes) - 1, -1, -1):
            dim = self._tap_dims[axis_index]
            shifted = torch.cat([torch.zeros_like(tensor.narrow(dim, 0, 1)), tensor], dim)
            preceding_sum = preceding_sum + shifted.cumsum(dim).narrow(dim, 0, tensor.shape[dim])
            tensor = self.reduce_axis(torch.sum, tensor, axis_index)
        return preceding_sum

    def to_tap_layout(self, tensor: Tensor) -> Tensor:
        tensor = super().to_tap_layout(tensor)
        for dim in self._tap_dims:
            tensor = tensor.unsqueeze(dim)
        return tensor

    def to_output_layout(self, tensor: Tensor) -> Tensor:
        for dim in self._tap_dims[::-1]:
            tensor = tensor.squeeze(dim)
        return super().to_output_layout(tensor)
