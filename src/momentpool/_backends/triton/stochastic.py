"""Stochastic pooling of a block of windows. `methods` documents the public functions."""

import triton
import triton.language as tl

from .parameters import KernelSpec, TapLoops
from .shared_math import kernel_math
from .window_reduction import MassSums, clamp_to_finite, load_selected_tap, reduce_max
from .windows import WindowBlock, count_taps, is_in_bounds, load_tap, unravel_tap


def count_coefficients(ndim: int) -> int:
    return 4


@triton.jit
def compute_output(
    windows: WindowBlock,
    sums: MassSums,
    uniforms: tl.tuple,
    register_tap_count: tl.constexpr,
    spec: KernelSpec,
    loops: TapLoops,
) -> tl.tuple:
    if spec.mode == "expected":
        value = clamp_to_finite(_compute_mean(windows, sums, factor=1.0, unroll_factor=register_tap_count), spec)
        window_offset = reduce_max(windows, unroll_factor=1).window_offset
    else:
        window_offset = _sample_window_offset(windows, sums, uniforms[0], unroll_factor=register_tap_count)
        tap = unravel_tap(window_offset, windows.axes)
        value = load_selected_tap(windows, tap, register_tap_count, loops.unroll_factors)
    return value, window_offset


@triton.jit
def compute_coefficients(windows: WindowBlock, sums: MassSums, spec: KernelSpec) -> tl.tuple:
    # The mean is scaled down, so that its difference from a value cannot overflow.
    scaled_mean = _compute_mean(windows, sums, factor=tl.minimum(sums.scale, 1.0), unroll_factor=1)
    return 1 / _compute_total_weight(windows, sums), sums.scale, scaled_mean, sums.total


@triton.jit
def compute_tap_derivative(coefficients: tl.tuple, value: tl.tensor, tap: tl.tuple, spec: KernelSpec) -> tl.tensor:
    inverse_weight, scale, scaled_mean, total_mass = coefficients
    scaled_grad_mass = kernel_math.compute_stochastic_grad_mass(value, tl.minimum(scale, 1.0), scaled_mean)
    grad_mass = scaled_grad_mass * inverse_weight * tl.maximum(scale, 1.0)
    probability = kernel_math.compute_sampling_weight(value, scale, total_mass) * inverse_weight
    return kernel_math.compute_tap_derivative(probability, value, grad_mass)


@triton.jit
def _compute_total_weight(windows: WindowBlock, sums: MassSums) -> tl.tensor:
    tap_count = 1
    for dim in tl.static_range(3):
        tap_count = tap_count * (windows.bounds[dim].last_tap - windows.bounds[dim].first_tap + 1)
    return kernel_math.compute_total_weight(sums.total, tap_count)


@triton.jit
def _sample_window_offset(
    windows: WindowBlock, sums: MassSums, uniform: tl.tensor, unroll_factor: tl.constexpr
) -> tl.tensor:
    preceding_weight = windows.zero
    threshold = uniform * _compute_total_weight(windows, sums)
    selected_offset = windows.zero.to(tl.int32)
    for window_offset in tl.range(count_taps(windows.axes), loop_unroll_factor=unroll_factor):
        tap = unravel_tap(window_offset, windows.axes)
        weight = kernel_math.compute_sampling_weight(load_tap(windows, tap), sums.scale, sums.total)
        weight = tl.where(is_in_bounds(windows, tap), weight, 0.0)
        is_candidate = kernel_math.is_sample_candidate(weight, preceding_weight, threshold)
        selected_offset = tl.where(is_candidate, window_offset, selected_offset)
        preceding_weight += weight
    return selected_offset


@triton.jit
def _compute_mean(windows: WindowBlock, sums: MassSums, factor: tl.tensor, unroll_factor: tl.constexpr) -> tl.tensor:
    mean = windows.zero
    inverse_weight = 1 / _compute_total_weight(windows, sums)
    for window_offset in tl.range(count_taps(windows.axes), loop_unroll_factor=unroll_factor):
        value = load_tap(windows, unravel_tap(window_offset, windows.axes))
        mean += kernel_math.compute_sampling_weight(value, sums.scale, sums.total) * inverse_weight * (value * factor)
    return mean
