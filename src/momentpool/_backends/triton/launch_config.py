"""The heuristics that turn a geometry into a kernel's compile-time constants, run-time sizes and compiler options."""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..._geometry import Axis, Geometry
from ..fusion import Fusion
from ..interface import MethodConfig
from .methods import count_method_coefficients
from .parameters import BlockConfig, KernelAxis, KernelSpec, PatchLoops, TapLoops

_MAX_CONSTANT_KERNEL_SIZE = 8  # larger windows usually span the input, and would recompile for each input size
_MAX_UNROLLED_ITERATIONS = 64
_MAX_REGISTER_TAP_COUNT = 9
_MAX_PATCH_SIZE = 9
_WARP_SIZE = 32


class KernelKind(enum.Enum):
    FORWARD = enum.auto()
    INDEX_BACKWARD = enum.auto()
    BACKWARD_COEFFICIENTS = enum.auto()  # the first of two passes for the gradient of "expected"
    EXPECTED_BACKWARD = enum.auto()

    @property
    def writes_grad_input(self) -> bool:
        return self in (KernelKind.INDEX_BACKWARD, KernelKind.EXPECTED_BACKWARD)

    @property
    def has_coefficients(self) -> bool:
        return self in (KernelKind.BACKWARD_COEFFICIENTS, KernelKind.EXPECTED_BACKWARD)


class LaunchConfig(NamedTuple):
    program_count: int
    arguments: tuple[object, ...]  # the kernel's trailing arguments
    options: dict[str, int]  # for the compiler


class _ThreadConfig(NamedTuple):
    elements_per_thread: int
    warp_count: int
    max_registers: int | None


def count_coefficients(geometry: Geometry, config: MethodConfig) -> int:
    """Each window stores the offset of its maximum, its strength, and then the method's coefficients."""
    return 2 + count_method_coefficients(config.method, len(geometry.axes))


def configure_launch(
    kind: KernelKind,
    geometry: Geometry,
    dtype: torch.dtype,
    input_strides: Sequence[int] | None,
    config: MethodConfig | None,
    fusion: Fusion,
) -> LaunchConfig:
    """`input_strides` and `config` are None for `INDEX_BACKWARD`, which does not depend on them."""
    axes = geometry.axes_3d
    dummy_axis_count = 3 - len(geometry.axes)
    dense_strides = geometry.get_dense_strides(geometry.input_shape)
    input_strides = input_strides or dense_strides
    max_kernel_size = max(axis.kernel_size for axis in axes)
    is_constant = max_kernel_size <= _MAX_CONSTANT_KERNEL_SIZE and not geometry.is_dynamic
    fits_registers = is_constant and geometry.tap_count <= _MAX_REGISTER_TAP_COUNT and not kind.has_coefficients

    patch_shape = _select_patch_shape(geometry) if is_constant and kind.writes_grad_input else (1, 1, 1)
    loops: PatchLoops | TapLoops
    if kind.writes_grad_input:
        grid_shape = [triton.cdiv(axis.size, size) for axis, size in zip(axes, patch_shape, strict=True)]
        loops = _configure_patch_loops(geometry, patch_shape, may_unroll=is_constant and not kind.has_coefficients)
        threads = _configure_backward_threads(geometry, dtype, patch_shape)
    else:
        grid_shape = [axis.window_count for axis in axes]
        loops = _configure_tap_loops(geometry, is_constant=is_constant, fits_registers=fits_registers)
        threads = _configure_forward_threads(geometry, dtype)
    position_count = geometry.batch_size * math.prod(grid_shape)
    block = _configure_block(kind, geometry, input_strides, threads)

    def to_stride_argument(strides: Sequence[int]) -> tuple[int | tl.constexpr, ...]:
        batch_stride, channel_stride, *spatial_strides = strides
        return (
            batch_stride // block.alignment,
            channel_stride,
            *[tl.constexpr(0)] * dummy_axis_count,
            *[stride // block.alignment for stride in spatial_strides],
        )

    arguments: list[object] = [
        tuple(
            _make_kernel_axis(axis, patch_shape[index], is_constant=is_constant, is_dummy=index < dummy_axis_count)
            for index, axis in enumerate(axes)
        ),
        geometry.channel_count // block.alignment,
        position_count,
        to_stride_argument(input_strides),
        to_stride_argument(geometry.get_dense_strides(geometry.output_shape)),
        math.prod(geometry.output_shape) // block.alignment,
    ]
    if kind.writes_grad_input:
        arguments.append(to_stride_argument(dense_strides))
    arguments += map(to_constexpr, (_make_spec(kind, geometry, dtype, config, fusion), block, loops))

    options = {"num_warps": threads.warp_count, "enable_fp_fusion": True}
    # A register limit lets more warps hide memory latency. AMD's compiler rejects the option.
    if threads.max_registers and fits_registers and dtype != torch.float64 and not torch.version.hip:
        options["maxnreg"] = threads.max_registers
    channel_block_count = triton.cdiv(geometry.channel_count, block.channel_count)
    position_block_count = triton.cdiv(position_count, block.position_count)
    return LaunchConfig(channel_block_count * position_block_count, tuple(arguments), options)


def to_constexpr[Parameters: tuple](parameters: Parameters) -> Parameters:
    """Return the same named tuple with each field as a compile-time constant."""
    fields = [
        tuple(map(tl.constexpr, field)) if isinstance(field, tuple) else tl.constexpr(field) for field in parameters
    ]
    return type(parameters)(*fields)


def _make_spec(
    kind: KernelKind, geometry: Geometry, dtype: torch.dtype, config: MethodConfig | None, fusion: Fusion
) -> KernelSpec:
    return KernelSpec(
        method=config.method if config else "",
        mode=config.mode if config else "",
        has_relu=fusion != Fusion.NONE,
        coefficient_count=count_coefficients(geometry, config) if config and kind.has_coefficients else 0,
        ndim=len(geometry.axes),
        neighbor_count=2 ** len(geometry.axes),
        max_finite=torch.finfo(torch.promote_types(dtype, torch.float32)).max,
        computes_in_float64=dtype == torch.float64 or (geometry.needs_float64 and config is not None),
    )


def _make_kernel_axis(axis: Axis, patch_size: int, *, is_constant: bool, is_dummy: bool) -> KernelAxis:
    """A dummy axis pads a 1d or 2d geometry to 3d. It is all constants, so its code is eliminated."""
    wrap_size = tl.constexpr if is_dummy else int
    wrap_window_parameter = tl.constexpr if is_constant or is_dummy else int
    return KernelAxis(
        size=wrap_size(axis.size),
        window_count=wrap_size(axis.window_count),
        kernel_size=wrap_window_parameter(axis.kernel_size),
        stride=wrap_window_parameter(axis.stride),
        padding=wrap_window_parameter(axis.padding),
        dilation=tl.constexpr(axis.dilation),
        is_adaptive=tl.constexpr(axis.is_adaptive),
        is_clipped=tl.constexpr(axis.is_clipped),
        is_patched=tl.constexpr(patch_size == axis.stride),
        has_partial_patch=tl.constexpr(axis.size % patch_size != 0),
        patch_count=wrap_size(triton.cdiv(axis.size, patch_size)),
        max_overlap=wrap_window_parameter(_get_max_overlap(axis)),
    )


def _configure_forward_threads(geometry: Geometry, dtype: torch.dtype) -> _ThreadConfig:
    """These values, and the backward ones, were tuned on an H100."""
    if geometry.channels_last:  # one 16-byte load per tap
        return _ThreadConfig(elements_per_thread=16 // dtype.itemsize, warp_count=1, max_registers=96)
    return _ThreadConfig(elements_per_thread=4, warp_count=2, max_registers=64)  # channels share the index arithmetic


def _configure_backward_threads(geometry: Geometry, dtype: torch.dtype, patch_shape: Sequence[int]) -> _ThreadConfig:
    # The elements of a patch share their covering windows, which must fit in registers.
    shared_window_count = _count_covering_windows(geometry) if max(patch_shape) > 1 else 1
    max_elements = 4 if dtype == torch.float64 else 8
    elements_per_thread = max(2, min(max_elements, 32 // triton.next_power_of_2(shared_window_count)))
    return _ThreadConfig(elements_per_thread, warp_count=4, max_registers=None)


def _configure_block(
    kind: KernelKind, geometry: Geometry, input_strides: Sequence[int], threads: _ThreadConfig
) -> BlockConfig:
    max_channel_count = 64 if geometry.channels_last else threads.elements_per_thread
    channel_count = min(triton.next_power_of_2(geometry.channel_count), max_channel_count)
    alignment = (
        math.gcd(16, geometry.channel_count, input_strides[0], *input_strides[2:]) if geometry.channels_last else 1
    )
    return BlockConfig(
        channel_count=channel_count,
        position_count=max(_WARP_SIZE * threads.warp_count * threads.elements_per_thread // channel_count, 1),
        general_path_channel_count=max(1, channel_count // (2 if kind.has_coefficients else 8)),
        has_partial_block=geometry.channel_count % channel_count != 0,
        alignment=alignment,
        needs_int64_offsets=_get_max_index(geometry, input_strides) >= 2**31 - 2**16,
    )


def _configure_tap_loops(geometry: Geometry, *, is_constant: bool, fits_registers: bool) -> TapLoops:
    depth, height, width = (axis.kernel_size for axis in geometry.axes_3d)
    if not is_constant:
        unroll_factors = (1, 1, 4)
    elif geometry.tap_count <= _MAX_UNROLLED_ITERATIONS:
        unroll_factors = (depth, height, width)
    else:
        unroll_factors = (1, 1, width)
    return TapLoops(unroll_factors, register_tap_count=geometry.tap_count if fits_registers else 1)


def _configure_patch_loops(geometry: Geometry, patch_shape: tuple[int, ...], *, may_unroll: bool) -> PatchLoops:
    window_count = _count_covering_windows(geometry)
    is_unrolled = may_unroll and window_count * math.prod(patch_shape) <= _MAX_UNROLLED_ITERATIONS
    has_aligned_rows = not geometry.channels_last and geometry.axes[-1].size % patch_shape[-1] == 0
    return PatchLoops(
        shape=patch_shape,
        unroll_factor=window_count if is_unrolled else 1,
        store_width=patch_shape[-1] if has_aligned_rows else 1,
    )


def _select_patch_shape(geometry: Geometry) -> tuple[int, ...]:
    reversed_shape: list[int] = []
    for axis in reversed(geometry.axes_3d):
        is_patched = not axis.is_adaptive and math.prod(reversed_shape) * axis.stride <= _MAX_PATCH_SIZE
        if not reversed_shape and not geometry.channels_last:  # a contiguous row of a patch needs one or two stores
            is_patched &= axis.stride == 2 or (axis.stride == 4 and axis.size % 4 == 0)
        reversed_shape.append(axis.stride if is_patched else 1)
    return tuple(reversed(reversed_shape))


def _get_max_index(geometry: Geometry, input_strides: Sequence[int]) -> int:
    """Return an upper bound on the integers in a kernel's index arithmetic."""
    extent = sum(size * stride for size, stride in zip(geometry.input_shape, input_strides, strict=True))
    products = [(axis.size + 1) * (axis.window_count + 1) for axis in geometry.axes if axis.is_adaptive]
    return max(extent, math.prod(geometry.input_shape), math.prod(geometry.output_shape), *products)


def _get_max_overlap(axis: Axis) -> int:
    if axis.is_adaptive:
        return triton.cdiv(axis.window_count, axis.size) + 1
    return (axis.kernel_size - 1) * axis.dilation // axis.stride + 1


def _count_covering_windows(geometry: Geometry) -> int:
    return math.prod(map(_get_max_overlap, geometry.axes))
