"""The heuristics that select a kernel variant and a tile shape for a call."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ..._geometry import Geometry
from ..._memory_checks import compute_extent
from .variant import KernelKind, KernelSpec, Layout, PatchAxis, Sizes, Strides, Variant, WindowTraits, ceil_div

MAX_LANE_STRIDE = 8  # lanes that are further apart are gathered, not loaded and shuffled

_MAX_UNROLLED_KERNEL_SIZE = 8
_MAX_UNROLLED_TAP_COUNT = 49
_MAX_UNROLLED_WIDE_TAP_COUNT = 32  # above this, a loop on wide vectors is faster in the forward pass
_MAX_LANE_PADDING_RATIO = 1.2
_UNROLLED_TAPS_PER_SCALAR_ACCESS = 6  # vectorized taps that cost as much as accessing one lane individually
_MAX_OVERLAP_PER_LANE = 2  # with more windows per input element and lane, scatter is faster than gather in backward
_MIN_TILE_ELEMENTS = 2**14  # the least work, in input elements, that pays for a thread
_MAX_TILE_ELEMENTS = 2**18  # keeps scratch memory near the size of an L2 cache


def configure_launch(
    spec: KernelSpec, geometry: Geometry, input_strides: Sequence[int] | None
) -> tuple[Variant, Sizes]:
    """`input_strides` is None if the kernel does not read the input."""
    channel_count = geometry.channel_count
    plane_count = geometry.batch_size * channel_count
    is_staged = _is_staging_faster(spec, geometry, input_strides)
    if is_staged:
        group_count = ceil_div(plane_count, spec.lane_count)
        geometry = replace(geometry, batch_size=group_count, channel_count=spec.lane_count, channels_last=True)
        input_strides = None
    is_unrolled = _can_unroll(geometry)
    if geometry.channels_last and not is_staged:
        wide_lane_count = _select_wide_lane_count(spec.lane_count, geometry)
        is_large_forward = spec.kind == KernelKind.FORWARD and geometry.tap_count > _MAX_UNROLLED_WIDE_TAP_COUNT
        if wide_lane_count > spec.lane_count and (is_large_forward or not is_unrolled):
            spec = spec._replace(lane_count=wide_lane_count)
            is_unrolled = False

    dense_strides = geometry.get_dense_strides(geometry.input_shape)
    output_strides = geometry.get_dense_strides(geometry.output_shape)
    variant = _select_variant(
        spec, geometry, input_strides or dense_strides, is_staged=is_staged, is_unrolled=is_unrolled
    )
    grid_shape, tile_size = _select_grid(variant, geometry)
    if is_staged:  # each group of planes passes through the same scratch memory
        tile_size = max(tile_size, math.prod(grid_shape[1:]))
        dense_strides = (0, *dense_strides[1:])
        output_strides = (0, *output_strides[1:])
    strides = Strides(
        input=input_strides or dense_strides,
        output=output_strides,
        grad_input=dense_strides,
        row_major_output=replace(geometry, channels_last=False).get_dense_strides(geometry.output_shape),
    )
    sizes = Sizes(
        axes=geometry.axes,
        strides=strides,
        grid_shape=grid_shape,
        tile_shape=_select_tile_shape(variant, grid_shape, tile_size),
        input_extent=compute_extent(geometry.input_shape, strides.input),
        output_extent=compute_extent(geometry.output_shape, strides.output),
        plane_count=plane_count,
        channel_count=channel_count,
    )
    return variant, sizes


def _select_wide_lane_count(lane_count: int, geometry: Geometry) -> int:
    """Several registers per iteration amortize the overhead of a loop over the taps, if few lanes stay unused."""
    if len(geometry.axes) == 1:  # its few sums leave enough registers for four
        return max(lane_count, math.gcd(geometry.channel_count, 4 * lane_count))
    padded_channel_count = ceil_div(geometry.channel_count, 2 * lane_count) * 2 * lane_count
    return 2 * lane_count if padded_channel_count <= _MAX_LANE_PADDING_RATIO * geometry.channel_count else lane_count


def _can_unroll(geometry: Geometry) -> bool:
    is_small = all(axis.dilation == 1 and axis.kernel_size <= _MAX_UNROLLED_KERNEL_SIZE for axis in geometry.axes)
    return is_small and geometry.tap_count <= _MAX_UNROLLED_TAP_COUNT and not geometry.is_dynamic


def _select_variant(
    spec: KernelSpec, geometry: Geometry, input_strides: Sequence[int], *, is_staged: bool, is_unrolled: bool
) -> Variant:
    axes = geometry.axes
    sample_shape = geometry.input_shape[1:]
    layout = Layout(
        channels_last=geometry.channels_last,
        is_staged=is_staged,
        lane_stride=_get_lane_stride(geometry, input_strides),
        has_full_vectors=geometry.channels_last and geometry.channel_count % spec.lane_count == 0,
        needs_int64_offsets=max(math.prod(sample_shape), compute_extent(sample_shape, input_strides[1:])) >= 2**30,
    )

    # Accessing one tap in each lane costs the same for any window, so it beats a pass over the taps of a large one.
    max_vectorized_taps = _UNROLLED_TAPS_PER_SCALAR_ACCESS * spec.lane_count if is_unrolled else 4 * 2 ** len(axes)
    is_large = geometry.tap_count > max_vectorized_taps
    is_unrolled_mean = is_unrolled and spec.config is not None and spec.config.mode == "expected"
    window = WindowTraits(
        is_adaptive=tuple(axis.is_adaptive for axis in axes),
        is_clipped=tuple(axis.is_clipped for axis in axes),
        is_dilated=any(axis.dilation > 1 for axis in axes),
        unrolled_size=tuple(axis.kernel_size for axis in axes) if is_unrolled else None,
        gathers_taps=geometry.is_dynamic or (is_large and not is_unrolled_mean),
    )

    patch_size = math.prod(axis.stride for axis in axes)
    uses_patches = (
        spec.kind == KernelKind.INDEX_BACKWARD
        and layout.lane_stride is not None
        and is_unrolled
        and not is_large
        and not geometry.is_adaptive
        and patch_size <= _MAX_UNROLLED_TAP_COUNT
        and geometry.tap_count <= _MAX_OVERLAP_PER_LANE * spec.lane_count * patch_size
    )
    patch_axes = tuple(PatchAxis(axis.stride, axis.padding) for axis in axes) if uses_patches else None
    return Variant(spec, layout, window, patch_axes)


def _get_lane_stride(geometry: Geometry, input_strides: Sequence[int]) -> int | None:
    if geometry.channels_last:
        return 1 if input_strides[1] == 1 else None
    last_axis = geometry.axes[-1]
    if input_strides[-1] == 1 and not last_axis.is_adaptive and last_axis.stride <= MAX_LANE_STRIDE:
        return last_axis.stride
    return None


def _is_staging_faster(spec: KernelSpec, geometry: Geometry, input_strides: Sequence[int] | None) -> bool:
    """Short rows leave lanes unused, and gathers are slow. The costs are approximate cycles per vector of windows."""
    dense_strides = geometry.get_dense_strides(geometry.input_shape)
    if geometry.channels_last or input_strides not in (None, dense_strides):
        return False
    input_plane_size = math.prod(geometry.input_shape[2:])
    output_plane_size = math.prod(geometry.output_shape[2:])
    if max(input_plane_size, output_plane_size) * spec.lane_count > _MAX_TILE_ELEMENTS:
        return False

    def get_lane_utilization(count: int) -> float:
        return count / (ceil_div(count, spec.lane_count) * spec.lane_count)

    pooling_cost = 2 + geometry.tap_count if spec.kind == KernelKind.INDEX_BACKWARD else 15 + 2 * geometry.tap_count
    load_penalty = 1.3 if _get_lane_stride(geometry, dense_strides) else 4
    direct_cost = pooling_cost * load_penalty / get_lane_utilization(geometry.axes[-1].window_count)
    transpose_cost = 3 * (input_plane_size / output_plane_size + 2)
    staged_cost = (pooling_cost + transpose_cost) / get_lane_utilization(geometry.batch_size * geometry.channel_count)
    return staged_cost < direct_cost


def _select_grid(variant: Variant, geometry: Geometry) -> tuple[Sequence[int], int]:
    """Return the shape that is partitioned among threads, and the number of its elements in a tile."""
    if variant.spec.kind == KernelKind.FORWARD:
        return geometry.output_shape, _MIN_TILE_ELEMENTS // geometry.tap_count
    if variant.patch_axes:
        patch_counts = [ceil_div(axis.size, axis.stride) for axis in geometry.axes]
        return (geometry.batch_size, geometry.channel_count, *patch_counts), _MIN_TILE_ELEMENTS // geometry.tap_count

    # A window is visited once for each tile that it overlaps, so a tile spans several windows.
    spatial_strides = geometry.get_dense_strides(geometry.input_shape)[2:]
    window_extent = sum(
        (axis.kernel_size - 1) * axis.dilation * stride
        for axis, stride in zip(geometry.axes, spatial_strides, strict=True)
    )
    tile_size = max(_MIN_TILE_ELEMENTS, min(8 * window_extent, _MAX_TILE_ELEMENTS // 2))
    if variant.spec.kind == KernelKind.EXPECTED_BACKWARD:
        tile_size = max(tile_size, 2 * window_extent)
    return geometry.input_shape, tile_size


def _select_tile_shape(variant: Variant, grid_shape: Sequence[int], tile_size: int) -> list[int]:
    """Return a shape of about `tile_size` elements that is one contiguous range of dense memory."""
    tile_shape = [1] * len(grid_shape)
    remaining_size = tile_size
    for dim in reversed(variant.memory_order):
        size = grid_shape[dim]
        can_split = not (dim == 1 and variant.layout.channels_last)
        if size > remaining_size and can_split:
            granularity = variant.lane_count if dim == variant.lane_dim else 1
            split_count = ceil_div(size, max(remaining_size, 1))
            tile_shape[dim] = ceil_div(size, split_count * granularity) * granularity
            break
        tile_shape[dim] = size
        remaining_size //= size
    return tile_shape
