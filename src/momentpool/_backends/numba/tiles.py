"""Loops over tiles, over the rows of a tile, and over the vectors of a row. No two tiles write the same memory."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..._simd.control_flow import emit_loop
from ..._simd.vector import I64, Operand, Value, full, minimum, where
from .variant import Sizes, Variant


class Range(NamedTuple):
    start: Value
    stop: Value


Tile = list[Range]  # one range for each tensor dimension


def iterate_tiles(variant: Variant, sizes: Sizes, begin: Value, end: Value) -> Iterator[Tile]:
    for tile_index in emit_loop(begin, end):
        ranges = {}
        for dim in reversed(variant.memory_order):
            grid_size = sizes.grid_shape[dim]
            tile_size = sizes.tile_shape[dim]
            tile_count = (grid_size + tile_size - 1) // tile_size
            start = tile_index % tile_count * tile_size
            tile_index = tile_index // tile_count
            ranges[dim] = Range(start, minimum(start + tile_size, grid_size))
        if variant.layout.is_staged:
            ranges[1] = Range(full(0, I64), full(variant.lane_count, I64))
        yield [ranges[dim] for dim in sorted(ranges)]


def iterate_rows(variant: Variant, tile: Tile) -> Iterator[list[Value]]:
    """Yield the coordinates at which each row starts. A row runs along `variant.lane_dim`."""

    def iterate_dims(coordinates: list[Value], dims: Sequence[int]) -> Iterator[list[Value]]:
        if not dims:
            yield coordinates
            return
        dim, *inner_dims = dims
        for index in emit_loop(tile[dim].start, tile[dim].stop):
            yield from iterate_dims(_replace_item(coordinates, dim, index), inner_dims)

    return iterate_dims([dim_range.start for dim_range in tile], variant.memory_order[:-1])


def iterate_vectors(
    variant: Variant, tile: Tile, row: Sequence[Value], *, last_vector_first: bool = False
) -> Iterator[tuple[list[Value], Value]]:
    """Yield the coordinates of each vector's first lane, and the number of its active lanes."""
    lane_count = variant.lane_count
    start, stop = tile[variant.lane_dim]
    for index in emit_loop(start, stop, lane_count):
        if last_vector_first:
            last_index = start + (stop - start - 1) // lane_count * lane_count
            index = where(index == start, last_index, index - lane_count)
        active_count = full(lane_count, I64) if variant.layout.has_full_vectors else minimum(stop - index, lane_count)
        yield _replace_item(row, variant.lane_dim, index), active_count


def compute_dot_product(first: Sequence[Operand], second: Sequence[Operand]) -> Operand:
    return sum(left * right for left, right in zip(first, second, strict=True))


def _replace_item(items: Sequence[Value], index: int, item: Value) -> list[Value]:
    return [*items[:index], item, *items[index + 1 :]]
