"""Stochastic pooling: select an element with probability proportional to its mass."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .method import ReferenceMethod
from .taps import Tap, TapFunction, TensorOrInt
from .windows import Windows


class StochasticMethod(ReferenceMethod):
    """Each window's total mass, and the samples, mean and derivatives that follow. Tensors use the tap layout."""

    def __init__(self, windows: Windows) -> None:
        super().__init__(windows)
        total_mass = self.taps.reduce_sum(windows.compute_mass)
        self.is_massless = windows.to_indicator(total_mass == 0)
        in_bounds_count = math.prod([axis.last - axis.first + 1 for axis in self.taps.axes])
        self.total_mass = total_mass + self.is_massless * in_bounds_count

    def _compute_mass(self, tap: Tap) -> Tensor:
        """Return a tap's mass, which is 1 in a window without positive values."""
        return self.windows.compute_mass(tap) + self.is_massless

    def select_offsets(self, uniforms: Sequence[Tensor]) -> Tensor | None:
        """Return window offsets sampled by inverting the cumulative distribution, or None without `uniforms`."""
        if not uniforms:
            return None
        taps = self.taps
        total_mass = self.total_mass.detach()
        preceding_mass: TensorOrInt = 0

        def get_offset_if_reached(tap: Tap) -> Tensor:
            nonlocal preceding_mass
            mass = taps.mask_out_of_bounds(tap, self._compute_mass(tap).detach())
            is_reached = (mass > 0) & ((preceding_mass + taps.sum_preceding_taps(mass)) / total_mass <= uniforms[0])
            preceding_mass = preceding_mass + mass
            return is_reached.int() * taps.compute_offset(taps.get_positions(tap))

        return taps.reduce_max(get_offset_if_reached).long()

    def compute_mean(self) -> Tensor:
        """Return the mass-weighted mean of the values."""
        return self.taps.reduce_sum(lambda tap: self._compute_mass(tap) / self.total_mass * self.windows.get_value(tap))

    def make_derivative_function(self) -> TapFunction:
        """Return the mean's partial derivative by a tap: its probability, plus its mass's effect on the weights."""
        windows = self.windows
        mean = self.compute_mean().clamp(max=torch.finfo(self.total_mass.dtype).max)

        def compute_derivative(tap: Tap) -> Tensor:
            value = windows.get_value(tap)
            return (self._compute_mass(tap) + (value - mean) * (value > 0) * windows.scale) / self.total_mass

        return compute_derivative
