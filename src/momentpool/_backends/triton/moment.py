"""Moment pooling of a block of windows. `methods` documents the public functions."""

import triton
import triton.language as tl

from .parameters import KernelSpec, TapLoops
from .shared_math import kernel_math
from .window_reduction import MassSums, clamp_to_finite, get_moment_scale, load_selected_tap
from .windows import WindowBlock, load_tap, ravel_tap

_NO_AXIS = tl.constexpr(-1)


def count_coefficients(ndim: int) -> int:
    return 2 * ndim


@triton.jit
def compute_output(
    windows: WindowBlock,
    sums: MassSums,
    uniforms: tl.tuple,
    register_tap_count: tl.constexpr,
    spec: KernelSpec,
    loops: TapLoops,
) -> tl.tuple:
    centroids = _compute_centroids(windows, sums, spec)
    tap: tl.tuple = ()
    for dim in tl.static_range(3):
        if dim < 3 - spec.ndim:
            tap += (tl.zeros(sums.total.shape, tl.int32),)
        else:
            tap += (kernel_math.round_centroid(centroids[dim], uniforms[dim + spec.ndim - 3]),)
    if spec.mode != "expected":
        value = load_selected_tap(windows, tap, register_tap_count, loops.unroll_factors)
    elif register_tap_count > 1:
        value = clamp_to_finite(_interpolate_in_registers(windows, centroids, loops.unroll_factors), spec)
    else:
        value = clamp_to_finite(_interpolate(windows, centroids, spec, factor=1.0, derivative_dim=_NO_AXIS), spec)
    return value, ravel_tap(tap, windows.axes)


@triton.jit
def compute_coefficients(windows: WindowBlock, sums: MassSums, spec: KernelSpec) -> tl.tuple:
    """For each axis, return the centroid and the derivative of the output by the moment."""
    # Scale down before subtracting values and up afterward, so that neither overflows.
    scale_down = tl.minimum(sums.scale, 1.0)
    scale_up = tl.maximum(sums.scale, 1.0)
    centroids = _compute_centroids(windows, sums, spec)
    coefficients: tl.tuple = ()
    for dim in tl.static_range(3 - spec.ndim, 3):
        grad_centroid = _interpolate(windows, centroids, spec, factor=scale_down, derivative_dim=dim)
        grad_moment = clamp_to_finite(grad_centroid / sums.total * scale_up, spec)
        coefficients += (centroids[dim], tl.where(sums.total == 0, 0.0, grad_moment))
    return coefficients


@triton.jit
def compute_tap_derivative(coefficients: tl.tuple, value: tl.tensor, tap: tl.tuple, spec: KernelSpec) -> tl.tensor:
    probability = 1.0
    grad_mass = 0.0
    for axis_index in tl.static_range(spec.ndim):
        centroid = coefficients[2 * axis_index]
        grad_moment = coefficients[2 * axis_index + 1]
        position = tap[3 - spec.ndim + axis_index]
        probability = probability * _compute_weight(centroid, position)
        grad_mass = grad_mass + kernel_math.compute_moment_grad_mass(grad_moment, position, centroid)
    return kernel_math.compute_tap_derivative(probability, value, grad_mass)


@triton.jit
def _compute_centroids(windows: WindowBlock, sums: MassSums, spec: KernelSpec) -> tl.tuple:
    centroids: tl.tuple = ()
    for dim in tl.static_range(3):
        if dim < 3 - spec.ndim:
            centroid = tl.zeros_like(sums.total)
        else:
            axis = windows.axes[dim]
            first_tap = windows.bounds[dim].first_tap.to(sums.total.dtype)
            last_tap = windows.bounds[dim].last_tap.to(sums.total.dtype)
            # Triton's float32 division is approximate. That does not affect sampling, but it would break exact ties.
            if spec.mode != "sample" and sums.total.dtype == tl.float32:
                scaled_offset = tl.div_rn(sums.moments[dim], sums.total)
            else:
                scaled_offset = sums.moments[dim] * (1 / sums.total)
            offset = scaled_offset * tl.where(get_moment_scale(axis) == 1, 1.0, 0.5)
            centroid = kernel_math.compute_centroid(
                offset, sums.total, (axis.kernel_size - 1) * 0.5, first_tap, last_tap
            )
        centroids += (centroid,)
    return centroids


@triton.jit
def _interpolate_in_registers(windows: WindowBlock, centroids: tl.tuple, kernel_size: tl.tuple) -> tl.tensor:
    """Return the value at the centroid, as a weighted sum of all taps."""
    result = windows.zero
    for layer in tl.static_range(kernel_size[0]):
        for row in tl.static_range(kernel_size[1]):
            row_value = windows.zero
            for column in tl.static_range(kernel_size[2]):
                column_weight = _compute_static_weight(centroids[2], column, kernel_size[2])
                row_value += column_weight * load_tap(windows, (layer, row, column))
            layer_weight = _compute_static_weight(centroids[0], layer, kernel_size[0])
            row_weight = _compute_static_weight(centroids[1], row, kernel_size[1])
            result += layer_weight * row_weight * row_value
    return result


@triton.jit
def _interpolate(
    windows: WindowBlock, centroids: tl.tuple, spec: KernelSpec, factor: tl.tensor, derivative_dim: tl.constexpr
) -> tl.tensor:
    """Return `factor` times the value at the centroid, or times its derivative. Loads only the centroid's neighbors."""
    result = windows.zero
    for neighbor in tl.static_range(spec.neighbor_count):
        tap = (
            centroids[0].to(tl.int32) + neighbor // 4,
            centroids[1].to(tl.int32) + neighbor // 2 % 2,
            centroids[2].to(tl.int32) + neighbor % 2,
        )
        weight = factor
        for dim in tl.static_range(3 - spec.ndim, 3):
            if dim == derivative_dim:
                last_tap = windows.bounds[dim].last_tap
                weight = weight * kernel_math.compute_linear_weight_derivative(centroids[dim], tap[dim], last_tap)
            else:
                weight = weight * _compute_weight(centroids[dim], tap[dim])
        result += weight * load_tap(windows, _clamp_tap(windows, tap))
    return result


@triton.jit
def _compute_weight(centroid: tl.tensor, position: tl.tensor) -> tl.tensor:
    return kernel_math.compute_linear_weight(
        centroid, position, taps_before=kernel_math.UNKNOWN_TAP_COUNT, taps_after=kernel_math.UNKNOWN_TAP_COUNT
    )


@triton.jit
def _compute_static_weight(centroid: tl.tensor, position: tl.constexpr, kernel_size: tl.constexpr) -> tl.tensor:
    return kernel_math.compute_linear_weight(
        centroid, position, taps_before=position, taps_after=kernel_size - 1 - position
    )


@triton.jit
def _clamp_tap(windows: WindowBlock, tap: tl.tuple) -> tl.tuple:
    return (
        tl.minimum(tap[0], windows.bounds[0].last_tap),
        tl.minimum(tap[1], windows.bounds[1].last_tap),
        tl.minimum(tap[2], windows.bounds[2].last_tap),
    )
