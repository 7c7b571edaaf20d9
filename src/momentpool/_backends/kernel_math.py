"""The arithmetic on one tap or one window, shared by the Numba and Triton kernels.

Each back end runs its own copy, made by `bind_module`, in which `ops` is `triton.language` or the CPU's vector
operations. So this module is limited to the Python that Triton compiles. The reference does not use it, and therefore
remains an independent check.
"""

from typing import Any

from .interface import MASK_THRESHOLD, MASS_LIMIT
from .module_binding import Operand, Operands

ops: Any = None
INFINITY = float("inf")
UNKNOWN_TAP_COUNT = 2  # for `compute_linear_weight`, if the position is known only at run time


def clamp(value: Operand, min_value: Operand, max_value: Operand) -> Operand:
    """This operand order maps NaN to `min_value`."""
    return ops.minimum(ops.maximum(value, min_value), max_value)


# Mass


def compute_mass(value: Operand, scale: Operand) -> Operand:
    return ops.maximum(0.0, value) * scale  # this operand order propagates NaN on the CPU


def compute_doubled_mass(value: Operand) -> Operand:
    """One addition on a GPU, where `maximum` is slower and would drop NaN."""
    return value + ops.abs(value)


def compute_mass_scale(max_value: Operand, one: Operand) -> Operand:
    """Return the factor that keeps the sums of a window with this maximum from overflowing or underflowing."""
    return ops.where(max_value > MASS_LIMIT, 1 / MASS_LIMIT, ops.where(max_value < 1 / MASS_LIMIT, MASS_LIMIT, one))


def compute_tap_derivative(probability: Operand, value: Operand, grad_mass: Operand) -> Operand:
    """Return the derivative of the expected value by a tap, given `grad_mass`, its derivative by the tap's mass."""
    return probability + ops.where(value > 0, grad_mass, 0.0)


# Max pooling, and the windows that are max pooled at any strength


def is_fast_path_eligible(unscaled_mass: Operand, min_value: Operand) -> Operand:
    """Return whether a window has no NaN, infinity or masked value, and needs no scaling."""
    return (
        (unscaled_mass < MASS_LIMIT)
        & ((unscaled_mass > 1 / MASS_LIMIT) | (unscaled_mass == 0))
        & (min_value > MASK_THRESHOLD)
    )


def is_nonfinite_or_masked(value: Operand) -> Operand:
    return ~((value < INFINITY) & (value > MASK_THRESHOLD))


def is_new_max(value: Operand, max_value: Operand) -> Operand:
    """Like torch's max pooling, select the last NaN, or else the first maximum."""
    return (value > max_value) | ~(value == value)


# Strength


def is_method_selected(strength: Operand, uniform: Operand) -> Operand:
    """Return whether to take the method's element instead of the maximum. `uniform` is 0.5 if nothing is sampled."""
    return 1 - uniform <= strength


def blend_with_max(strength: Operand, method_value: Operand, max_value: Operand) -> Operand:
    """Return the expectation of that choice. At strength 0 it is `max_value`, even if `method_value` is NaN."""
    return ops.where(strength == 0, max_value, strength * method_value + (1 - strength) * max_value)


# Moment pooling, along one axis


def compute_centroid(
    offset_from_center: Operand, total_mass: Operand, center: Operand, first_tap: Operand, last_tap: Operand
) -> Operand:
    """`first_tap` and `last_tap` delimit the in-bounds taps. The clamp only corrects rounding errors."""
    return ops.where(
        total_mass == 0, (first_tap + last_tap) * 0.5, clamp(offset_from_center + center, first_tap, last_tap)
    )


def round_centroid(centroid: Operand, threshold: Operand) -> Operand:
    """Round up if the fractional part of `centroid` exceeds `threshold`, and down otherwise."""
    floor = centroid.to(ops.int32)
    return floor + (centroid - floor.to(centroid.dtype) > threshold).to(ops.int32)


def compute_linear_weight(centroid: Operand, position: Operand, taps_before: Operand, taps_after: Operand) -> Operand:
    """Return the probability that `round_centroid` gives `position`.

    `taps_before` and `taps_after` are compile-time counts of the taps on each side, which eliminate operations.
    """
    rising_edge = centroid - (position - 1)
    falling_edge = (position + 1) - centroid
    if taps_before == 0:
        weight = falling_edge
    elif taps_after == 0:
        weight = rising_edge
    else:
        weight = ops.minimum(rising_edge, falling_edge)
    if taps_before > 1 or taps_after > 1:
        weight = ops.maximum(weight, 0.0)
    return weight


def compute_linear_weight_derivative(centroid: Operand, position: Operand, last_tap: Operand) -> Operand:
    floor = centroid.to(ops.int32)
    return (ops.minimum(floor + 1, last_tap) == position).to(centroid.dtype) - (floor == position).to(centroid.dtype)


def compute_moment_grad_mass(grad_centroid: Operand, position: Operand, centroid: Operand) -> Operand:
    """More mass at `position` moves the centroid toward it. The result lacks the division by the total mass."""
    return grad_centroid * (position - centroid)


# Stochastic pooling


def compute_sampling_weight(value: Operand, scale: Operand, total_mass: Operand) -> Operand:
    """Return the tap's mass, or 1 in a window without mass."""
    return compute_mass(value, scale) + (total_mass == 0).to(value.dtype)


def compute_total_weight(total_mass: Operand, tap_count: Operand) -> Operand:
    return ops.where(total_mass == 0, tap_count.to(total_mass.dtype), total_mass)


def is_sample_candidate(weight: Operand, preceding_weight: Operand, threshold: Operand) -> Operand:
    """The last candidate is sampled. `threshold` is a uniform sample times the total weight."""
    return (weight > 0) & (preceding_weight <= threshold)


def compute_stochastic_grad_mass(value: Operand, factor: Operand, scaled_mean: Operand) -> Operand:
    """More mass moves the mean toward `value`. `scaled_mean` already includes `factor`, which prevents overflow."""
    return value * factor - scaled_mean


# Fused batch norm and ReLU


def gate_window_offset(window_offset: Operand, output: Operand, tap_count: Operand) -> Operand:
    """Move the offset out of range where ReLU blocks the gradient. As in torch, NaN does not block it."""
    return ops.where(output <= 0, window_offset + tap_count, window_offset)


def compute_mean_and_variance(origin: Operand, total: Operand, square_total: Operand, count: Operand) -> Operands:
    """The sums are of differences from `origin`, an element of the channel, so a large mean causes no cancellation."""
    mean_difference = total / count
    variance = square_total / count - mean_difference * mean_difference
    return origin + mean_difference, ops.where(variance < 0, 0.0, variance)


def compute_forward_rows(
    mean: Operand, variance: Operand, weight: Operand, bias: Operand, eps: Operand, count: Operand
) -> Operands:
    """Return a channel's column of the forward table."""
    inverse_std = 1 / ops.sqrt(variance + eps)
    scale = inverse_std * weight
    return mean, variance * count / (count - 1), inverse_std, scale, bias - mean * scale


def compute_backward_rows(
    grad_total: Operand, product_total: Operand, inverse_std: Operand, scale: Operand, count: Operand
) -> Operands:
    """Return a channel's column of the backward table, from the sums of `grad` and of `grad * (input - mean)`."""
    grad_weight = product_total * inverse_std
    return grad_weight, grad_total, scale * grad_total / count, scale * inverse_std * grad_weight / count


def compute_norm_grad_input(
    grad_normalized: Operand, centered_input: Operand, scale: Operand, grad_mean: Operand, grad_variance: Operand
) -> Operand:
    """Return batch norm's input gradient: the direct term, less the terms through the batch's mean and variance."""
    return grad_normalized * scale - (centered_input * grad_variance + grad_mean)
