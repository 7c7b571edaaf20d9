"""Maps a program to a block of channels by positions, and coordinates to memory offsets.

Every kernel has depth, height and width axes; those that a layer lacks are constants. Triton lays threads out along
whichever dimension of the block is contiguous in memory, so one kernel serves both memory formats.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .parameters import TRITON_VERSION, BlockConfig, KernelSpec

# Threads should run along positions unless channels are contiguous. Triton's preferred dimension changed in 3.7.
POSITION_DIM = tl.constexpr(int(TRITON_VERSION >= (3, 7)))


class BlockCoordinates(NamedTuple):
    batch: tl.tensor
    channel: tl.tensor
    spatial: tl.tuple  # depth, height and width
    mask: tl.tensor  # false past the last channel


@triton.jit
def get_block_coordinates(
    grid_shape: tl.tuple,
    channel_count: tl.tensor,
    position_count: tl.tensor,
    first_channel: tl.tensor,
    slice_size: tl.constexpr,
    block: BlockConfig,
) -> BlockCoordinates:
    """Return the coordinates of `slice_size` channels of this program's block, from the block's `first_channel`."""
    program = tl.program_id(0).to(tl.int64 if block.needs_int64_offsets else tl.int32)
    position_block, channel_block = divmod_unsigned(program, tl.cdiv(channel_count, block.channel_count))
    channel = channel_block * block.channel_count + first_channel + tl.arange(0, slice_size)
    position = position_block * block.position_count + tl.arange(0, block.position_count)
    channel = tl.expand_dims(channel, POSITION_DIM)
    position = tl.expand_dims(position, 1 - POSITION_DIM)
    position = tl.minimum(position, position_count - 1)  # repeating the last position is cheaper than masking loads
    mask = channel < channel_count if block.has_partial_block else tl.full((1, 1), True, tl.int1)
    quotient, column = divmod_unsigned(position, grid_shape[2])
    quotient, row = divmod_unsigned(quotient, grid_shape[1])
    batch, layer = divmod_unsigned(quotient, grid_shape[0])
    return BlockCoordinates(batch, channel, (layer, row, column), mask)


@triton.jit
def compute_offset(coordinates: BlockCoordinates, spatial: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """Return the memory offsets at the batch and channel of `coordinates`, and at `spatial`."""
    return (
        coordinates.batch * strides[0]
        + spatial[0] * strides[2]
        + spatial[1] * strides[3]
        + spatial[2] * strides[4]
        + coordinates.channel * strides[1]
    )


@triton.jit
def restore_strides(strides: tl.tuple, block: BlockConfig) -> tl.tuple:
    """Strides are passed divided by `block.alignment`, so that the compiler can prove alignment and vectorize loads."""
    alignment: tl.constexpr = block.alignment
    return strides[0] * alignment, strides[1], strides[2] * alignment, strides[3] * alignment, strides[4] * alignment


@triton.jit
def divmod_unsigned(dividend: tl.tensor, divisor: tl.tensor) -> tl.tuple:
    """`divmod` of non-negative integers. Unsigned division is cheaper than signed."""
    unsigned_dtype: tl.constexpr = tl.uint64 if dividend.dtype == tl.int64 else tl.uint32
    quotient = (dividend.to(unsigned_dtype) // tl.cast(divisor, unsigned_dtype)).to(dividend.dtype)
    return quotient, dividend - quotient * divisor


@triton.jit
def unravel_index(index: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tuple:
    row_index = tl.cast(index, tl.int32) // width
    return row_index // height, row_index % height, tl.cast(index, tl.int32) % width


@triton.jit
def make_accumulator(like: tl.tensor, spec: KernelSpec) -> tl.tensor:
    return tl.zeros(like.shape, tl.float64 if spec.computes_in_float64 else tl.float32)


@triton.jit
def convert_float(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Conversions between float64 and a 16-bit dtype must go through float32."""
    return value if value.dtype == dtype else value.to(tl.float32).to(dtype)
