"""The pooling methods that have GPU kernels. Triton cannot look a function up in a table, so each is a branch."""

import triton
import triton.language as tl

from . import moment, stochastic
from .parameters import KernelSpec, TapLoops
from .window_reduction import MassSums
from .windows import WindowBlock

METHOD_MODULES = {"moment": moment, "stochastic": stochastic}


def count_method_coefficients(method: str, ndim: int) -> int:
    """Return the length of the result of `compute_coefficients`."""
    return METHOD_MODULES[method].count_coefficients(ndim)


@triton.jit
def compute_output(
    windows: WindowBlock,
    sums: MassSums,
    uniforms: tl.tuple,
    register_tap_count: tl.constexpr,
    spec: KernelSpec,
    loops: TapLoops,
) -> tl.tuple:
    """Return the output at strength 1, and its window offset. `uniforms` are 0.5 if the mode does not sample."""
    if spec.method == "moment":
        result = moment.compute_output(windows, sums, uniforms, register_tap_count, spec, loops)
    else:
        tl.static_assert(spec.method == "stochastic")
        result = stochastic.compute_output(windows, sums, uniforms, register_tap_count, spec, loops)
    return result


@triton.jit
def compute_coefficients(windows: WindowBlock, sums: MassSums, spec: KernelSpec) -> tl.tuple:
    """Return what `compute_tap_derivative` needs to know about each window."""
    if spec.method == "moment":
        result = moment.compute_coefficients(windows, sums, spec)
    else:
        tl.static_assert(spec.method == "stochastic")
        result = stochastic.compute_coefficients(windows, sums, spec)
    return result


@triton.jit
def compute_tap_derivative(coefficients: tl.tuple, value: tl.tensor, tap: tl.tuple, spec: KernelSpec) -> tl.tensor:
    """Return the derivative of a window's `"expected"` output by `tap`, which holds `value`."""
    if spec.method == "moment":
        result = moment.compute_tap_derivative(coefficients, value, tap, spec)
    else:
        tl.static_assert(spec.method == "stochastic")
        result = stochastic.compute_tap_derivative(coefficients, value, tap, spec)
    return result
