"""Runs a channels_last kernel on small contiguous planes, by transposing `lane_count` planes at a time in the cache."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from ..._simd.control_flow import emit_branches, emit_loop
from ..._simd.memory import Array, make_prefix_mask
from ..._simd.vector import Operand, Value, interleave, minimum, where
from .tiles import Range, Tile
from .variant import Sizes, Variant

KernelBody = Callable[[Variant, Sizes, Iterable[Tile], Sequence[Array]], None]


class TensorArgument(NamedTuple):
    dtype_name: str | None  # None if the variant does not use this tensor
    shaped_like: Literal["input", "output"] | None  # None if the tensor is not staged
    is_written: bool = False


class _StagedTensor(NamedTuple):
    tensor: Array
    scratch: Array
    plane_size: Operand
    is_written: bool


def emit_staged(
    emit_body: KernelBody,
    variant: Variant,
    sizes: Sizes,
    tiles: Iterable[Tile],
    tensor_arguments: Sequence[TensorArgument],
    arrays: Sequence[Array],
) -> None:
    lane_count = variant.lane_count
    plane_sizes = {
        "input": math.prod(axis.size for axis in sizes.axes),
        "output": math.prod(axis.window_count for axis in sizes.axes),
    }
    staged_tensors: list[_StagedTensor] = []

    def iterate_groups() -> Iterator[Tile]:
        """Yield each group of planes as a tile, between copying its inputs in and its results out."""
        for tile in tiles:
            for group in emit_loop(tile[0].start, tile[0].stop):
                first_plane = group * lane_count
                plane_count = minimum(sizes.plane_count - first_plane, lane_count)
                for staged in staged_tensors:
                    if not staged.is_written:
                        _copy_transposed(staged, first_plane, plane_count, lane_count)
                yield [Range(group, group + 1), *tile[1:]]
                for staged in staged_tensors:
                    if staged.is_written:
                        _copy_transposed(staged, first_plane, plane_count, lane_count)

    with contextlib.ExitStack() as stack:
        body_arrays = list(arrays)
        for index, (argument, array) in enumerate(zip(tensor_arguments, arrays, strict=True)):
            if argument.dtype_name and argument.shaped_like:
                plane_size: Operand = plane_sizes[argument.shaped_like]
                length = (plane_size + lane_count) * lane_count
                body_arrays[index] = stack.enter_context(Array.allocate_on_heap(array.compute_dtype_name, length))
                staged_tensors.append(_StagedTensor(array, body_arrays[index], plane_size, argument.is_written))
        emit_body(variant, sizes, iterate_groups(), body_arrays)


def _copy_transposed(staged: _StagedTensor, first_plane: Value, plane_count: Value, lane_count: int) -> None:
    """Copy from the scratch memory to the tensor if the tensor is written, and otherwise the other way."""
    plane_size = staged.plane_size
    planes = staged.tensor + first_plane * plane_size
    for start in emit_loop(0, plane_size, lane_count):
        for is_full_block in emit_branches((start + lane_count <= plane_size) & (plane_count == lane_count)):
            rows = [planes + (start + plane_size * plane) for plane in range(lane_count)]
            columns = [staged.scratch + (start + element) * lane_count for element in range(lane_count)]
            row_length = minimum(plane_size - start, lane_count)
            masks = [
                None if is_full_block else make_prefix_mask(where(plane_count > plane, row_length, 0), lane_count)
                for plane in range(lane_count)
            ]
            if staged.is_written:
                values = _transpose([column.load(lane_count) for column in columns])
                for row, mask, value in zip(rows, masks, values, strict=True):
                    row.store(value, mask)
            else:
                values = _transpose([row.load(lane_count, mask) for row, mask in zip(rows, masks, strict=True)])
                for column, value in zip(columns, values, strict=True):
                    column.store(value)


def _transpose(rows: list[Value]) -> list[Value]:
    """Transpose a square matrix of size n with log2(n) perfect shuffles."""
    half = len(rows) // 2
    for _ in range(half.bit_length()):
        rows = [row for index in range(half) for row in interleave([rows[index], rows[index + half]])]
    return rows
