"""The named tuples that the kernels take as arguments."""

from typing import NamedTuple

import triton
import triton.language as tl

TRITON_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))


class KernelAxis(NamedTuple):
    """`Axis`, with a `tl.constexpr` for each field that the kernel is specialized on."""

    size: int | tl.constexpr
    window_count: int | tl.constexpr
    kernel_size: int | tl.constexpr
    stride: int | tl.constexpr
    padding: int | tl.constexpr
    dilation: tl.constexpr
    is_adaptive: tl.constexpr
    is_clipped: tl.constexpr  # some tap is out of bounds
    is_patched: tl.constexpr  # a backward thread handles `stride` elements
    has_partial_patch: tl.constexpr  # the last patch extends past the input
    patch_count: int | tl.constexpr
    max_overlap: int | tl.constexpr  # the most windows that cover one element


class KernelSpec(NamedTuple):
    """What a kernel computes. All fields are compile-time constants."""

    method: str
    mode: str
    has_relu: bool
    coefficient_count: int  # per window, for the gradient of "expected"; 0 for other kernels
    ndim: int
    neighbor_count: int  # of a centroid
    max_finite: float
    computes_in_float64: bool


class BlockConfig(NamedTuple):
    """The block that one program processes. All fields are compile-time constants."""

    channel_count: int
    position_count: int
    general_path_channel_count: int
    has_partial_block: bool  # the last block extends past the channels
    alignment: int  # a common factor of the strides, in elements
    needs_int64_offsets: bool


class TapLoops(NamedTuple):
    """How the forward kernel loops over the taps."""

    unroll_factors: tuple[int, ...]
    register_tap_count: int  # the number of taps if all fit in registers, and otherwise 1


class PatchLoops(NamedTuple):
    """How the backward kernel loops over a patch of input elements."""

    shape: tuple[int, ...]
    unroll_factor: int  # of the loop over the covering windows
    store_width: int  # adjacent elements that are stored together


class SumsConfig(NamedTuple):
    """The block that `channel_sums_kernel` loads in one iteration. All fields are compile-time constants."""

    channel_count: int
    position_count: int
    channel_alignment: int
    inner_alignment: int
    unroll_factor: int
    needs_int64_offsets: bool
