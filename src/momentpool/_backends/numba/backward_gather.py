"""The backward kernel for small regular windows. It writes each input gradient once, and needs no scratch memory.

The input is partitioned into patches whose size is the stride. The elements of a patch are covered by the same few
windows, and each element's tap in those windows is a compile-time constant.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ..._simd.compiler import has_avx512
from ..._simd.control_flow import emit_branches, emit_if
from ..._simd.memory import Array, make_prefix_mask
from ..._simd.vector import I32, Operand, Value, Variable, arange, clamp, full, interleave, minimum, where
from .channel_table import GradInputWriter
from .tiles import Tile, compute_dot_product, iterate_rows, iterate_vectors
from .variant import PatchAxis, Sizes, Variant
from .windows import combine_with_and, ravel_tap

_Shift = tuple[int, ...]  # a window's coordinates minus the patch's


class _CoveringWindow(NamedTuple):
    """A window that covers an element of a patch, along one axis."""

    shift: int
    position: int  # of the element in the window


class _WindowGradient(NamedTuple):
    window_offset: Value
    grad_output: Value  # 0 where the window does not exist


def emit_index_backward(variant: Variant, sizes: Sizes, tiles: Iterable[Tile], arrays: Sequence[Array]) -> None:
    writer = _PatchWriter(variant, sizes, arrays)
    for tile in tiles:
        for row in iterate_rows(variant, tile):
            for is_interior in emit_branches(writer.is_interior_row(tile, row)):
                vectors = iterate_vectors(variant, tile, row, last_vector_first=writer.stores_inactive_lanes)
                for coordinates, active_count in vectors:
                    writer.write_patches(tile, coordinates, active_count, is_interior)


def _list_covering_windows(axis: PatchAxis, kernel_size: int, phase: int) -> list[_CoveringWindow]:
    """`phase` is the element's position in its patch."""
    padded_phase = phase + axis.padding
    positions = range(padded_phase % axis.stride, kernel_size, axis.stride)
    return [_CoveringWindow((padded_phase - position) // axis.stride, position) for position in positions]


class _PatchWriter:
    """Computes and stores the input gradient of a vector of patches."""

    def __init__(self, variant: Variant, sizes: Sizes, arrays: Sequence[Array]) -> None:
        assert variant.patch_axes is not None
        assert variant.window.unrolled_size is not None
        self._variant = variant
        self._sizes = sizes
        self._grad_output, grad_input, self._window_offsets, *norm_arrays = arrays
        self._grad_input_writer = GradInputWriter(variant, sizes, grad_input, norm_arrays)
        self._patch_shape = [axis.stride for axis in variant.patch_axes]
        self._covering_windows = [  # indexed by axis, then by phase
            [_list_covering_windows(axis, kernel_size, phase) for phase in range(axis.stride)]
            for axis, kernel_size in zip(variant.patch_axes, variant.window.unrolled_size, strict=True)
        ]
        self._shifts = [
            sorted({window.shift for windows in phases for window in windows}) for phases in self._covering_windows
        ]
        self._has_overlap = any(len(windows) > 1 for phases in self._covering_windows for windows in phases)
        # A pixel's last channels are stored first and unmasked, so inactive lanes hit memory that is written later.
        self.stores_inactive_lanes = variant.layout.channels_last and not variant.layout.has_full_vectors

    def is_interior_row(self, tile: Tile, row: Sequence[Value]) -> Value:
        """Return whether all elements and windows of `row` exist, and unmasked loads stay within the tensors."""
        variant = self._variant
        min_shift = [shifts[0] for shifts in self._shifts]
        max_shift = [shifts[-1] for shifts in self._shifts]
        load_length = tile[variant.lane_dim].stop - tile[variant.lane_dim].start
        if not variant.layout.has_full_vectors:
            load_length += variant.lane_count
        conditions = [
            self._compute_output_offset(row, min_shift) >= 0,
            self._compute_output_offset(row, max_shift) + load_length <= self._sizes.output_extent,
        ]
        for index in variant.scalar_axes:
            patch_index = row[index + 2]
            axis = self._sizes.axes[index]
            conditions += [
                patch_index + min_shift[index] >= 0,
                patch_index + max_shift[index] < axis.window_count,
                (patch_index + 1) * self._patch_shape[index] <= axis.size,
            ]
        return combine_with_and(conditions)

    def write_patches(self, tile: Tile, coordinates: Sequence[Value], active_count: Value, is_interior: bool) -> None:
        lane_count = self._variant.lane_count
        scalar_axes = self._variant.scalar_axes
        axes = self._sizes.axes
        strides = self._sizes.strides.grad_input
        windows = {
            shift: self._load_windows(coordinates, active_count, shift, is_interior)
            for shift in itertools.product(*self._shifts)
        }
        origin = [index * size for index, size in zip(coordinates[2:], self._patch_shape, strict=True)]
        for phases in itertools.product(*(range(self._patch_shape[index]) for index in scalar_axes)):
            element = [start + phase for start, phase in itertools.zip_longest(origin, phases, fillvalue=0)]
            offset = compute_dot_product([*coordinates[:2], *element], strides)
            with emit_if(is_interior or combine_with_and(element[index] < axes[index].size for index in scalar_axes)):
                if self._variant.layout.channels_last:
                    vectors = [self._sum_gradients(windows, phases)]
                    writable_count = active_count
                    if self.stores_inactive_lanes:
                        row_stop = minimum(tile[-1].stop * self._patch_shape[-1], axes[-1].size)
                        writable_count = (row_stop - element[-1]) * strides[-1] - coordinates[1]
                else:
                    last_phases = range(self._patch_shape[-1])
                    vectors = interleave([self._sum_gradients(windows, (*phases, phase)) for phase in last_phases])
                    writable_count = minimum(axes[-1].size - element[-1], active_count * self._patch_shape[-1])
                for index, vector in enumerate(vectors):
                    count = clamp(writable_count - index * lane_count, 0, lane_count)
                    self._grad_input_writer.store(
                        coordinates, offset + index * lane_count, count, vector, is_exact=not self._has_overlap
                    )

    def _compute_output_offset(self, coordinates: Sequence[Value], shift: Sequence[int]) -> Value:
        strides = self._sizes.strides.output
        return compute_dot_product(coordinates, strides) + compute_dot_product(shift, strides[2:])

    def _load_windows(
        self, coordinates: Sequence[Value], active_count: Value, shift: _Shift, is_interior: bool
    ) -> _WindowGradient:
        lane_count = self._variant.lane_count
        axes = self._sizes.axes
        offset = self._compute_output_offset(coordinates, shift)
        window_offsets = self._window_offsets + offset
        grad_outputs = self._grad_output + offset
        exists: Operand = True
        if not self._variant.layout.channels_last:
            first_window = coordinates[-1] + shift[-1]
            exists = make_prefix_mask(clamp(axes[-1].window_count - first_window, 0, lane_count), lane_count)
            if shift[-1] < 0:
                exists &= arange(lane_count, I32) >= clamp(0 - first_window, 0, lane_count).to(I32)
        if is_interior:
            return _WindowGradient(window_offsets.load(lane_count), where(exists, grad_outputs.load(lane_count), 0))

        exists = make_prefix_mask(active_count, lane_count) & exists
        for index in self._variant.scalar_axes:
            exists &= (coordinates[index + 2] + shift[index]).is_in_range(axes[index].window_count)
        window_offset = Variable(full(0, window_offsets.compute_dtype, lane_count))
        grad_output = Variable(full(0, grad_outputs.compute_dtype, lane_count))
        for is_readable in emit_branches((offset >= 0) & (offset + lane_count <= self._sizes.output_extent)):
            mask = None if is_readable else exists  # masked loads are slow
            window_offset.set(window_offsets.load(lane_count, mask))
            grad_output.set(grad_outputs.load(lane_count, mask))
        return _WindowGradient(window_offset.get(), where(exists, grad_output, 0))

    def _sum_gradients(self, windows: Mapping[_Shift, _WindowGradient], phases: Sequence[int]) -> Value:
        """Sum `grad_output` over the windows that selected the element at `phases`."""
        total = full(0, self._grad_output.compute_dtype, self._variant.lane_count)
        covering_by_axis = [covering[phase] for covering, phase in zip(self._covering_windows, phases, strict=True)]
        for covering in itertools.product(*covering_by_axis):
            window = windows[tuple(axis.shift for axis in covering)]
            element_offset = ravel_tap([axis.position for axis in covering], self._sizes.axes)
            if has_avx512():
                total = where(window.window_offset == element_offset, total + window.grad_output, total)
            else:  # without a masked addition, `and` is cheaper than a blend; the barriers keep LLVM to that
                is_selected = window.window_offset.make_opaque() == element_offset
                total = total + where(is_selected, window.grad_output, 0).make_opaque()
        return total
