"""Stochastic pooling of a vector of windows."""

import functools
import operator
from collections.abc import Callable, Sequence

from ..._simd.vector import I32, Operand, Value, Variable, full, where
from .shared_math import kernel_math
from .tap_reader import Padding, TapReader
from .window_reduction import WindowReduction
from .windows import Tap, unravel_tap


class StochasticReduction(WindowReduction):
    def __init__(self, reader: TapReader, max_padding: Padding, strength: Value) -> None:
        super().__init__(reader, max_padding, strength)
        in_bounds_sizes = [bounds.last_tap - bounds.first_tap + 1 for bounds in self.windows.bounds]
        tap_count = functools.reduce(operator.mul, in_bounds_sizes)
        self._total_weight = kernel_math.compute_total_weight(self.total_mass, tap_count)
        self._inverse_weight = 1 / self._total_weight

    def select_tap(self, uniforms: Sequence[Value]) -> Sequence[Value]:
        if not uniforms:
            return unravel_tap(self.compute_max().window_offset, self.windows.axes)
        selected_tap = [Variable(full(0, I32, self.windows.lane_count)) for _ in self.windows.axes]
        preceding_weight = Variable(self.zero)
        threshold = uniforms[0] * self._total_weight
        for tap in self.reader.iterate_taps():
            weight = where(self.reader.is_in_bounds(tap), self._compute_weight(self.reader.load_tap(tap)), 0)
            is_candidate = kernel_math.is_sample_candidate(weight, preceding_weight, threshold)
            for selected_position, position in zip(selected_tap, tap, strict=True):
                selected_position.set(where(is_candidate, position, selected_position))
            preceding_weight += weight
        return selected_tap

    def compute_probability(self, tap: Tap, value: Value) -> Value:
        return self._compute_weight(value) * self._inverse_weight

    def compute_mean(self, factor: Operand) -> Value:
        def add_term(axis_index: int, position: Operand, accumulator: Value, value: Value) -> Value:
            if axis_index < len(self.windows.axes) - 1:
                return accumulator + value
            return accumulator + self._compute_weight(value) * self._inverse_weight * (value * factor)

        return self.reader.reduce_taps(add_term)

    def make_grad_mass_function(self, factor: Operand) -> Callable[[Tap, Value], Value]:
        scaled_mean = self.compute_mean(factor)
        return lambda tap, value: kernel_math.compute_stochastic_grad_mass(value, factor, scaled_mean)

    def _compute_weight(self, value: Value) -> Value:
        return kernel_math.compute_sampling_weight(value, self.mass_scale, self.total_mass)
