"""Moment pooling: on each axis, select one of the two positions around the centroid, by linear interpolation weight."""

from collections.abc import Sequence
from typing import cast

from torch import Tensor

from ..._torch_compat import is_exporting_to_onnx
from .method import ReferenceMethod
from .taps import Tap, TapAxis, TapFunction, TensorOrInt, clamp_to_bounds
from .windows import Windows


class MomentMethod(ReferenceMethod):
    """Each window's centroid, and the samples, mean and derivatives that follow from it. Tensors use the tap layout."""

    def __init__(self, windows: Windows) -> None:
        super().__init__(windows)
        axes = self.taps.axes
        self.uniform_count = len(axes)

        # Moments are taken about the window's center with integer offsets, so a symmetric window gives an exact tie.
        # The offsets count elements for a sliced odd kernel size, and half elements otherwise.
        units_per_element = [1 if isinstance(axis.positions, range) and axis.kernel_size % 2 else 2 for axis in axes]
        center_offsets = [
            [(2 * position + 1 - axis.kernel_size) // (2 // units) for position in axis.positions]
            for axis, units in zip(axes, units_per_element, strict=True)
        ]
        total_mass, *moments = self.taps.reduce_moments(windows.compute_mass, center_offsets)
        is_massless = windows.to_indicator(total_mass == 0)
        self.total_mass = total_mass + is_massless

        self.centroids = []
        for axis, units, moment in zip(axes, units_per_element, moments, strict=True):
            offset = moment / self.total_mass
            if units == 2:
                offset = offset * 0.5
            if isinstance(axis.first, Tensor):  # a massless window's centroid is the center of its in-bounds taps
                in_bounds_center = (axis.first + axis.last + 1 - axis.kernel_size).to(total_mass.dtype) * 0.5
                offset = offset + is_massless * in_bounds_center
            self.centroids.append(offset + (axis.kernel_size - 1) / 2)

    def select_offsets(self, uniforms: Sequence[Tensor]) -> Tensor:
        """Return the sampled window offsets, or without `uniforms` those nearest the centroid."""
        positions = []
        for axis_index, axis in enumerate(self.taps.axes):
            centroid = clamp_to_bounds(self.centroids[axis_index].detach(), axis)  # only corrects rounding errors
            lower = centroid.floor()
            threshold = uniforms[axis_index] if uniforms else 0.5
            positions.append(lower + (centroid - lower - threshold).ceil())
        offsets = self.taps.compute_offset([position.int() for position in positions])
        return cast(Tensor, offsets).long()

    def compute_mean(self) -> Tensor:
        """Return the linear interpolation of the values at the centroid."""
        return self.taps.reduce_sum(self.windows.get_value, self._compute_probabilities())

    def make_derivative_function(self) -> TapFunction:
        """Return the mean's partial derivative by a tap: its probability, plus its mass's effect on the centroid."""
        windows = self.windows
        probabilities = self._compute_probabilities()
        grad_centroids = []
        for axis_index, axis in enumerate(self.taps.axes):
            lower = clamp_to_bounds(self.centroids[axis_index].detach(), axis).floor()
            upper = (lower + 1).clamp(max=axis.last)
            weights = list(probabilities)
            weights[axis_index] = [
                windows.to_indicator(upper == position) - windows.to_indicator(lower == position)
                for position in axis.positions
            ]
            grad_centroids.append(self.taps.reduce_sum(lambda tap: windows.get_value(tap) * windows.scale, weights))

        def compute_derivative(tap: Tap) -> Tensor:
            probability: TensorOrInt = 1
            grad_mass: TensorOrInt = 0
            for axis_index, position in enumerate(self.taps.get_positions(tap)):
                probability = probability * probabilities[axis_index][tap[axis_index]]
                grad_mass = grad_mass + grad_centroids[axis_index] * (position - self.centroids[axis_index])
            return probability + grad_mass * (windows.get_value(tap) > 0) / self.total_mass

        return compute_derivative

    def _compute_probabilities(self) -> list[Sequence[TensorOrInt]]:
        """Return, for each axis, the probability of each of its `positions`."""
        return [
            _compute_axis_probabilities(centroid, axis)
            for centroid, axis in zip(self.centroids, self.taps.axes, strict=True)
        ]


def _clamp_max_one(tensor: Tensor) -> Tensor:
    """Return `min(tensor, 1)` with derivative 1 at the kink, which `clamp` has only in some torch releases."""
    if is_exporting_to_onnx():  # ONNX needs no derivative
        return tensor.clamp(max=1)
    return tensor - (tensor - 1).relu()


def _compute_axis_probabilities(centroid: Tensor, axis: TapAxis) -> Sequence[TensorOrInt]:
    """Return the probability of each position, as differences of the cumulative distribution function."""

    def compute_cdf(position: TensorOrInt) -> Tensor:
        # Only the upper kink has a derivative, so a centroid on an element uses the derivative toward the next one.
        return _clamp_max_one(position + 1 - centroid).relu()

    if not isinstance(axis.positions, range):
        return [compute_cdf(position) - compute_cdf(position - 1) for position in axis.positions]
    cdf: list[TensorOrInt]
    # With 2 or 3 taps, rounding cannot move the centroid outside the window, so some clamps are unnecessary.
    if axis.kernel_size == 2:
        cdf = [1 - centroid, 1]
    elif axis.kernel_size == 3:
        cdf = [(1 - centroid).relu(), _clamp_max_one(2 - centroid), 1]
    else:
        cdf = [*[compute_cdf(position) for position in axis.positions[:-1]], 1]
    return [cdf[0], *[cdf[position] - cdf[position - 1] for position in axis.positions[1:]]]
