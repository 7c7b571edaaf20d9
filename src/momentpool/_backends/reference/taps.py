"""The taps of all windows as tensors, and reductions over them.

Tensors in the tap layout have their channels last. A tap then consists of contiguous runs of memory, which runtimes
copy and add several times faster than every second element of a row.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ..._geometry import Geometry
from .layout import move_channels_first, move_channels_last

Tap = tuple[int, ...]  # for each axis, an index into `TapAxis.positions`
TapFunction = Callable[[Tap], Tensor]  # returns one tap's term for all windows, in the tap layout
TensorOrInt = Tensor | int  # an int stays a Python constant, and adds no operator to an exported graph
AxisWeights = Sequence[Sequence[TensorOrInt]]  # for each axis, a factor for each of its `positions`


class TapAxis(NamedTuple):
    """The taps of all windows along one axis."""

    kernel_size: int
    positions: Sequence[TensorOrInt]  # `range(kernel_size)`, or a single tensor that holds that range
    first: TensorOrInt  # each window's first in-bounds position, or an int if no window is clipped
    last: TensorOrInt  # likewise, the last


def clamp_to_bounds(position: Tensor, axis: TapAxis) -> Tensor:
    """Clamp `position` to each window's in-bounds taps."""
    return position.clamp(axis.first, axis.last)  # type: ignore[arg-type]  # both are tensors, or both are ints


class Taps:
    """The base of the two representations of the taps: one tensor for each tap, or one tensor for all of them.

    Sums run axis by axis, which takes fewer operations than a pass over all taps for each sum.
    """

    axes: list[TapAxis]
    window_dims: list[int]  # for each axis, the dimension of the tap layout that indexes the windows

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry

    def unfold(self, input: Tensor) -> TapFunction:
        """Return a function that gives each tap's elements of `input`, with 0 for out-of-bounds taps."""
        raise NotImplementedError

    def fold(self, get_contribution: TapFunction) -> Tensor:
        """Return the adjoint of `unfold`: each input element gets the sum of its taps' contributions."""
        raise NotImplementedError

    def reduce_axis(self, reduce: Callable[..., Tensor], tensor: Tensor, axis_index: int) -> Tensor:
        """Reduce over the taps that `tensor` holds along one axis. The default is for a tensor with a single tap."""
        return tensor

    def sum_preceding_taps(self, tensor: Tensor) -> TensorOrInt:
        """Return the exclusive cumulative sum over the taps that `tensor` holds, in row-major order."""
        return 0

    def to_tap_layout(self, tensor: Tensor) -> Tensor:
        """Convert a tensor of the output's shape to the tap layout."""
        return move_channels_last(tensor)

    def to_output_layout(self, tensor: Tensor) -> Tensor:
        """Invert `to_tap_layout`."""
        return move_channels_first(tensor)

    def list_taps(self) -> list[Tap]:
        """Return the taps in row-major order."""
        return list(itertools.product(*[range(len(axis.positions)) for axis in self.axes]))

    def get_positions(self, tap: Tap) -> list[TensorOrInt]:
        return [axis.positions[index] for axis, index in zip(self.axes, tap, strict=True)]

    def mask_out_of_bounds(self, tap: Tap, tensor: Tensor, fill_value: float = 0) -> Tensor:
        """Return `tensor`, with `fill_value` in the windows where `tap` is out of bounds."""
        for axis, position in zip(self.axes, self.get_positions(tap), strict=True):
            if isinstance(axis.first, Tensor):
                is_in_bounds = (axis.first <= position) & (axis.last >= position)
                tensor = torch.where(is_in_bounds, tensor, fill_value)
        return tensor

    def compute_offset(self, positions: Sequence[TensorOrInt]) -> TensorOrInt:
        """Return the window offset of the tap at `positions`."""
        offset = positions[0]
        for axis, position in zip(self.axes[1:], positions[1:], strict=True):
            offset = offset * axis.kernel_size + position
        return offset

    def reduce_max(self, get_term: TapFunction) -> Tensor:
        return self._reduce_extremum(get_term, torch.maximum, torch.amax)

    def reduce_min(self, get_term: TapFunction) -> Tensor:
        return self._reduce_extremum(get_term, torch.minimum, torch.amin)

    def _reduce_extremum(
        self, get_term: TapFunction, combine: Callable[[Tensor, Tensor], Tensor], reduce: Callable[..., Tensor]
    ) -> Tensor:
        first_tap, *other_taps = self.list_taps()
        extremum = get_term(first_tap)
        for tap in other_taps:
            extremum = combine(extremum, get_term(tap))
        for axis_index in range(len(self.axes)):
            extremum = self.reduce_axis(reduce, extremum, axis_index)
        return extremum

    def reduce_sum(self, get_term: TapFunction, weights: AxisWeights = (), prefix: Tap = ()) -> Tensor:
        """Return the sum of the terms, each multiplied by its `weights`, over the taps that start with `prefix`.

        Out-of-bounds taps are included: use `mask_out_of_bounds` on a term that is not already 0 there.
        """
        axis_index = len(prefix)
        if axis_index == len(self.axes):
            return get_term(prefix)
        total = None
        for index in range(len(self.axes[axis_index].positions)):
            weight = weights[axis_index][index] if weights else 1
            total = _add_weighted(total, weight, self.reduce_sum(get_term, weights, (*prefix, index)))
        return self.reduce_axis(torch.sum, cast(Tensor, total), axis_index)

    def reduce_moments(self, get_term: TapFunction, center_offsets: AxisWeights, prefix: Tap = ()) -> list[Tensor]:
        """Return the sum of the terms, then for each axis after `prefix` their sum weighted by its `center_offsets`."""
        axis_index = len(prefix)
        if axis_index == len(self.axes):
            return [get_term(prefix)]
        offsets = center_offsets[axis_index]
        sums: list[Tensor | None] = [None] * (len(self.axes) - axis_index + 1)
        for index in range(len(offsets) - 1, -1, -1):  # positive offsets first, which saves a negation
            inner_total, *inner_moments = self.reduce_moments(get_term, center_offsets, (*prefix, index))
            weighted_terms = [
                (1, inner_total),
                (offsets[index], inner_total),
                *[(1, moment) for moment in inner_moments],
            ]
            sums = [
                _add_weighted(partial_sum, weight, term)
                for partial_sum, (weight, term) in zip(sums, weighted_terms, strict=True)
            ]
        total = cast(Tensor, sums[0])
        # With kernel_size 1, the only offset is 0 and the axis's moment has no term.
        return [self.reduce_axis(torch.sum, 0 * total if value is None else value, axis_index) for value in sums]


def _add_weighted(total: Tensor | None, weight: TensorOrInt, term: Tensor) -> Tensor | None:
    """Return `total + weight * term`, where None is an empty sum.

    An exported graph keeps every operation, so the weights 0, 1 and -1 use no multiplication.
    """
    if isinstance(weight, int) and weight == 0:
        return total
    if isinstance(weight, int) and weight == -1 and total is not None:
        return total - term
    if not (isinstance(weight, int) and weight == 1):
        term = weight * term
    return term if total is None else total + term
