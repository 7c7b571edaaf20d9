"""The base class of the pooling methods, for a vector of windows."""

import abc
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from ..._simd.control_flow import emit_if
from ..._simd.vector import F32, I32, Operand, Value, Variable, cast, clamp, full, maximum, minimum, where
from .max_reduction import MaxResult, reduce_max
from .shared_math import kernel_math
from .tap_reader import Padding, TapReader
from .variant import KernelKind
from .windows import Tap, ravel_tap


class WindowReduction(abc.ABC):
    """Sums the mass and its moments, and blends a method with max pooling. A method implements the abstract methods.

    On the fast path, the results are valid only if `is_fast_path_eligible()`.
    """

    def __init__(self, reader: TapReader, max_padding: Padding, strength: Value) -> None:
        self.reader = reader
        self.windows = reader.windows
        self.dtype = reader.input.compute_dtype
        self.zero = full(0, self.dtype, self.windows.lane_count)
        self.mass_scale: Operand = 1
        self._max_reader = replace(reader, padding=max_padding)
        self._strength = strength.to(self.dtype)
        # An unrolled "expected" kernel has the registers to take the maximum from the loads that the sums need anyway.
        spec = self.windows.variant.spec
        is_expected_forward = (
            spec.kind == KernelKind.FORWARD and spec.config is not None and spec.config.mode == "expected"
        )
        self._shares_pass = reader.is_unrolled and is_expected_forward
        if not reader.is_fast_path:
            self._max_result = reduce_max(self._max_reader)
            self.mass_scale = kernel_math.compute_mass_scale(self._max_result.value, self.zero + 1)
            self._strength = where(self._max_result.is_exceptional, 0, self._strength)
        elif self._shares_pass:
            self._max_result = reduce_max(self._max_reader)
        self._min_value, self.total_mass, self.moments = self._sum_moments(outer_positions=())

    @abc.abstractmethod
    def select_tap(self, uniforms: Sequence[Value]) -> Sequence[Value]:
        """Return the tap that `uniforms` sample. If they are empty, return the tap to report as the index."""

    @abc.abstractmethod
    def compute_probability(self, tap: Tap, value: Value) -> Value:
        """Return the probability that `tap`, which holds `value`, is sampled."""

    @abc.abstractmethod
    def compute_mean(self, factor: Operand) -> Value:
        """Return `factor` times the expected value."""

    @abc.abstractmethod
    def make_grad_mass_function(self, factor: Operand) -> Callable[[Tap, Value], Value]:
        """Return a function of a tap and its value: `factor * total_mass` times the mean's derivative by its mass."""

    def is_fast_path_eligible(self) -> Value:
        is_eligible = kernel_math.is_fast_path_eligible(self.total_mass, self._min_value)
        return ~(self.windows.is_active & ~is_eligible).any()

    def compute_output(self, mode: str, uniforms: Sequence[Value]) -> tuple[Value, Value]:
        """Return the output and its window offset. LLVM eliminates whatever the kernel does not store."""
        tap = self.select_tap(uniforms)
        if mode == "expected":
            value = Variable(self._clamp_to_finite(self.compute_mean(factor=1)))
        else:
            value = Variable(self._load_selected_tap(tap))
        window_offset = Variable(ravel_tap(tap, self.windows.axes))
        has_max = self._shares_pass or not self.reader.is_fast_path
        with emit_if(has_max or self._strength < 1):
            max_result = self.compute_max()
            is_method_selected = kernel_math.is_method_selected(self._strength, uniforms[3] if uniforms else 0.5)
            window_offset.set(where(is_method_selected, window_offset, max_result.window_offset))
            if mode == "expected":
                blended = self._clamp_to_finite(kernel_math.blend_with_max(self._strength, value, max_result.value))
                value.set(where(self._strength == 0, max_result.value, blended))
            else:
                value.set(where(is_method_selected, value, max_result.value))
        return value, window_offset

    def iterate_tap_derivatives(self) -> Iterator[tuple[Tap, Value]]:
        """Yield each tap with the derivative of the `"expected"` output by it."""
        # Scale down before subtracting values and up afterward, so that neither overflows.
        scale_down = minimum(self.mass_scale, 1)
        scale_up = maximum(self.mass_scale, 1)
        compute_grad_mass = self.make_grad_mass_function(scale_down)
        inverse_mass = 1 / self.total_mass
        max_offset = self.compute_max().window_offset
        for tap in self.reader.iterate_taps():
            value = self.reader.load_tap(tap)
            is_max = max_offset == ravel_tap(tap, self.windows.axes)
            probability = self.compute_probability(tap, value)
            grad_mass = compute_grad_mass(tap, value) * inverse_mass * scale_up
            derivative = kernel_math.compute_tap_derivative(probability, value, grad_mass)
            yield tap, kernel_math.blend_with_max(self._strength, derivative, is_max.to(self.dtype))

    def compute_max(self) -> MaxResult:
        if self._shares_pass or not self.reader.is_fast_path:
            return self._max_result
        # The barrier forces a reload. Keeping the taps in registers for this branch would slow down strength 1.
        input = replace(self.reader.input, address=self.reader.input.address.make_opaque())
        return reduce_max(replace(self._max_reader, input=input))

    def get_moment_scale(self, axis_index: int) -> int:
        """Return the factor in `moments` that makes offsets from the center integers. An offset of 1 is free."""
        return 1 if self.reader.is_unrolled and self.windows.axes[axis_index].kernel_size % 2 else 2

    def _sum_moments(self, outer_positions: Tap) -> tuple[Value, Value, list[Value]]:
        """Return the minimum, the mass and its moments about the center, over the axes after `outer_positions`."""
        axis_index = len(outer_positions)
        if axis_index == len(self.windows.axes):
            value = self.reader.load_tap(outer_positions)
            if self.reader.activation:  # after ReLU, a value is its mass and cannot be a mask
                return self.zero, value * self.mass_scale, []
            return value, kernel_math.compute_mass(value, self.mass_scale), []

        min_value = Variable(self.zero)
        total_mass = Variable(self.zero)
        moments = [Variable(self.zero) for _ in self.windows.axes[axis_index:]]
        kernel_size = cast(self.windows.axes[axis_index].kernel_size, I32)
        for position in self.reader.iterate_positions(axis_index):
            inner_min, inner_mass, inner_moments = self._sum_moments((*outer_positions, position))
            min_value.set(inner_min if self.reader.is_unrolled and position == 0 else minimum(min_value, inner_min))
            total_mass += inner_mass
            center_offset = cast(2 * position + 1 - kernel_size, self.dtype) * self.get_moment_scale(axis_index) / 2
            is_center = isinstance(center_offset, float) and center_offset == 0
            own_moment = 0 if is_center else inner_mass * center_offset
            for moment, term in zip(moments, [own_moment, *inner_moments], strict=True):
                moment += term
        return min_value.get(), total_mass.get(), [moment.get() for moment in moments]

    def _load_selected_tap(self, tap: Sequence[Value]) -> Value:
        if self.windows.variant.window.gathers_taps:
            return self.reader.gather_tap(tap)

        def select_value(axis_index: int, position: Operand, selected: Value, value: Value) -> Value:
            if isinstance(position, int) and position == 0:
                return value
            return where(tap[axis_index] == position, value, selected)

        return self.reader.reduce_taps(select_value)

    def _clamp_to_finite(self, value: Value) -> Value:
        max_finite = torch.finfo(torch.float32).max if self.dtype == F32 else sys.float_info.max
        return clamp(value, -max_finite, max_finite)
