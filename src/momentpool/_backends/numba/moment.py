"""Moment pooling of a vector of windows."""

import functools
import operator
from collections.abc import Callable, Sequence

from ..._simd.vector import I32, Operand, Value, cast, clamp, full, minimum, where
from .shared_math import kernel_math
from .tap_reader import Padding, TapReader
from .window_reduction import WindowReduction
from .windows import Tap


class MomentReduction(WindowReduction):
    def __init__(self, reader: TapReader, max_padding: Padding, strength: Value) -> None:
        super().__init__(reader, max_padding, strength)
        self._axis_indices = range(len(self.windows.axes))
        self._centroids = [self._compute_centroid(axis_index) for axis_index in self._axis_indices]

    def select_tap(self, uniforms: Sequence[Value]) -> Sequence[Value]:
        return [self._select_position(index, uniforms[index] if uniforms else 0.5) for index in self._axis_indices]

    def compute_probability(self, tap: Tap, value: Value) -> Value:
        weights = [self._compute_weight(axis_index, position) for axis_index, position in enumerate(tap)]
        return functools.reduce(operator.mul, weights)

    def compute_mean(self, factor: Operand) -> Value:
        return self._interpolate(factor)

    def make_grad_mass_function(self, factor: Operand) -> Callable[[Tap, Value], Value]:
        grad_centroids = [self._interpolate(factor, derivative_axis=index) for index in self._axis_indices]

        def compute_grad_mass(tap: Tap, value: Value) -> Operand:
            positions = [cast(position, self.dtype) for position in tap]
            return sum(map(kernel_math.compute_moment_grad_mass, grad_centroids, positions, self._centroids))

        return compute_grad_mass

    def _compute_centroid(self, axis_index: int) -> Value:
        bounds = self.windows.bounds[axis_index]
        return kernel_math.compute_centroid(
            offset_from_center=self.moments[axis_index] / self.total_mass * (1 / self.get_moment_scale(axis_index)),
            total_mass=self.total_mass,
            center=cast(self.windows.axes[axis_index].kernel_size - 1, self.dtype) * 0.5,
            first_tap=bounds.first_tap.to(self.dtype),
            last_tap=bounds.last_tap.to(self.dtype),
        )

    def _select_position(self, axis_index: int, threshold: Operand) -> Value:
        if not self.reader.is_unrolled:
            return kernel_math.round_centroid(self._centroids[axis_index], threshold)

        # The same result without a division: count the positions for which centroid > position + threshold.
        bounds = self.windows.bounds[axis_index]
        kernel_size = self.windows.axes[axis_index].kernel_size
        moment_scale = self.get_moment_scale(axis_index)
        center = (kernel_size - 1) / 2
        is_massless = self.total_mass == 0
        total_mass = where(is_massless, 1, self.total_mass)
        massless_moment = ((bounds.first_tap + bounds.last_tap).to(self.dtype) * 0.5 - center) * moment_scale
        moment = where(is_massless, massless_moment, self.moments[axis_index])
        selected = full(0, I32, self.windows.lane_count)
        for position in range(kernel_size - 1):
            boundary = threshold * moment_scale + (position - center) * moment_scale
            selected = where(moment > total_mass * boundary, position + 1, selected)
        return clamp(selected, bounds.first_tap, bounds.last_tap)

    def _compute_weight(self, axis_index: int, position: Operand) -> Value:
        centroid = self._centroids[axis_index]
        if isinstance(position, int):
            taps_after = self.windows.axes[axis_index].kernel_size - 1 - position
            return kernel_math.compute_linear_weight(centroid, position, taps_before=position, taps_after=taps_after)
        unknown = kernel_math.UNKNOWN_TAP_COUNT
        return kernel_math.compute_linear_weight(centroid, position.to(self.dtype), unknown, unknown)

    def _interpolate(self, factor: Operand, derivative_axis: int | None = None) -> Value:
        """Return `factor` times the value at the centroid, or times its derivative along `derivative_axis`."""

        def add_term(axis_index: int, position: Operand, accumulator: Value, value: Value) -> Value:
            if axis_index == derivative_axis:
                last_tap = self.windows.bounds[axis_index].last_tap
                weight = kernel_math.compute_linear_weight_derivative(self._centroids[axis_index], position, last_tap)
            else:
                weight = self._compute_weight(axis_index, position)
            if axis_index == self._axis_indices[-1]:
                weight = weight * factor
            return accumulator + value * weight

        def sum_neighbors(outer_positions: Tap) -> Value:
            axis_index = len(outer_positions)
            if axis_index not in self._axis_indices:
                return self.reader.gather_tap(outer_positions)
            floor = self._centroids[axis_index].to(I32)
            result = self.zero
            for position in (floor, floor + 1):  # past the last tap, the weight is 0
                clamped_position = minimum(position, self.windows.bounds[axis_index].last_tap)
                result = add_term(axis_index, position, result, sum_neighbors((*outer_positions, clamped_position)))
            return result

        if self.windows.variant.window.gathers_taps:
            return sum_neighbors(outer_positions=())
        return self.reader.reduce_taps(add_term)
