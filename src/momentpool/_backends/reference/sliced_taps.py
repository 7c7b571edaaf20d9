"""Taps as strided slices of the padded input, which need no copy and no index tensor."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._geometry import Geometry
from .indexing import arange_along_dim, compute_right_padding, compute_tap_bounds
from .layout import move_channels_last
from .taps import Tap, TapAxis, TapFunction, Taps


class SlicedTaps(Taps):
    """One tensor for each tap. The tap layout is (N, *window_counts, C)."""

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        super().__init__(geometry)
        ndim = len(geometry.axes)
        self.window_dims = list(range(1, ndim + 1))
        self._paddings = [(axis.padding, compute_right_padding(axis, geometry.ceil_mode)) for axis in geometry.axes]
        self.axes = []
        for axis_index, axis in enumerate(geometry.axes):
            positions = range(axis.kernel_size)
            if self._paddings[axis_index] == (0, 0):
                self.axes.append(TapAxis(axis.kernel_size, positions, first=0, last=axis.kernel_size - 1))
            else:
                window_indices = arange_along_dim(axis.window_count, axis_index - ndim - 1, device)
                first, last = compute_tap_bounds(axis, window_indices)
                self.axes.append(TapAxis(axis.kernel_size, positions, first, last))

    def unfold(self, input: Tensor) -> TapFunction:
        padding = [0, 0]  # F.pad starts from the last dimension, which is the channels
        for left, right in self._paddings[::-1]:
            padding.extend([left, right])
        padded = move_channels_last(input)
        if any(padding):
            padded = F.pad(padded, padding)
        slices: dict[Tap, Tensor] = {(): padded}  # taps with a common prefix share the slices along those axes
        for tap in self.list_taps():
            for axis_index in range(len(tap)):
                prefix = tap[: axis_index + 1]
                if prefix not in slices:
                    slices[prefix] = self._slice_axis(slices[tap[:axis_index]], axis_index, tap[axis_index])
        return lambda tap: slices[tap]

    def _slice_axis(self, padded: Tensor, axis_index: int, position: int) -> Tensor:
        """Return the elements at `position` of each window along one axis."""
        axis = self.geometry.axes[axis_index]
        start = position * axis.dilation
        stop = (position + 1 - axis.kernel_size) * axis.dilation or None  # from the end, so it holds for any size
        leading_dims = [slice(None)] * (axis_index + 1)
        return padded[(*leading_dims, slice(start, stop, axis.stride))]

    def fold(self, get_contribution: TapFunction) -> Tensor:
        geometry = self.geometry
        padded_sizes = [axis.size + sum(padding) for axis, padding in zip(geometry.axes, self._paddings, strict=True)]
        padded = None
        for tap in self.list_taps():
            contribution = get_contribution(tap)
            if padded is None:  # created from a contribution, so that vmap batches both alike
                padded = contribution.new_zeros(geometry.batch_size, *padded_sizes, geometry.channel_count)
            destination = padded
            for axis_index, position in enumerate(tap):
                destination = self._slice_axis(destination, axis_index, position)
            destination.add_(contribution)
        assert padded is not None
        for dim, axis in zip(self.window_dims, geometry.axes, strict=True):
            padded = padded.narrow(dim, axis.padding, axis.size)
        return padded.movedim(-1, 1)
