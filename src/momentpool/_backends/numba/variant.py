"""The parameters of a kernel: `Variant` at compile time, and `Sizes` at run time."""

import enum
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..._geometry import Axis
from ..._simd.vector import Operand
from ..fusion import Fusion
from ..interface import MethodConfig


class KernelKind(enum.StrEnum):
    FORWARD = enum.auto()
    INDEX_BACKWARD = enum.auto()
    EXPECTED_BACKWARD = enum.auto()


class KernelSpec(NamedTuple):
    """What a kernel computes."""

    kind: KernelKind
    dtype_name: str
    computes_in_float64: bool
    lane_count: int
    config: MethodConfig | None  # None for INDEX_BACKWARD, which is the same for all methods
    offset_dtype_name: str | None  # None if the kernel has no window offsets
    has_indices: bool
    fusion: Fusion

    @property
    def stores_selected_input(self) -> bool:
        return self.fusion == Fusion.NORM_RELU and self.offset_dtype_name is not None


class Layout(NamedTuple):
    """How the lanes of a vector map to memory."""

    channels_last: bool
    is_staged: bool  # contiguous planes are transposed to channels_last, `lane_count` at a time
    lane_stride: int | None  # input elements between adjacent lanes, or None if the lanes must be gathered
    has_full_vectors: bool  # every lane of every vector is in use
    needs_int64_offsets: bool


class WindowTraits(NamedTuple):
    """What is known about the windows at compile time. Tuples have one item for each axis."""

    is_adaptive: tuple[bool, ...]
    is_clipped: tuple[bool, ...]
    is_dilated: bool
    unrolled_size: tuple[int, ...] | None  # the kernel size, if the loops over the taps are unrolled
    gathers_taps: bool  # gathering the selected taps is faster than a second pass over all taps


class PatchAxis(NamedTuple):
    """The compile-time constants of one axis, for `backward_gather`."""

    stride: int
    padding: int


class Variant(NamedTuple):
    """All that a kernel is compiled for."""

    spec: KernelSpec
    layout: Layout
    window: WindowTraits
    patch_axes: tuple[PatchAxis, ...] | None  # None unless the kernel is `backward_gather`'s

    @property
    def lane_count(self) -> int:
        return self.spec.lane_count

    @property
    def axis_count(self) -> int:
        return len(self.window.is_adaptive)

    @property
    def scalar_axes(self) -> range:
        """The indices of the pooled axes that are not vectorized."""
        return range(self.axis_count if self.layout.channels_last else self.axis_count - 1)

    @property
    def memory_order(self) -> list[int]:
        """The tensor dimensions, from the largest stride to the smallest."""
        spatial_dims = range(2, self.axis_count + 2)
        return [0, *spatial_dims, 1] if self.layout.channels_last else [0, 1, *spatial_dims]

    @property
    def lane_dim(self) -> int:
        return self.memory_order[-1]


class Strides(NamedTuple):
    input: Sequence[Operand]
    output: Sequence[Operand]
    grad_input: Sequence[Operand]
    row_major_output: Sequence[Operand]  # for the logical index, from which random numbers are derived


class Sizes(NamedTuple):
    """A kernel's run-time sizes: ints in the launcher, and `Value`s in the kernel. Shapes are in tensor order."""

    axes: Sequence[Axis]
    strides: Strides
    grid_shape: Sequence[Operand]  # what the tiles partition: outputs in forward, input elements or patches in backward
    tile_shape: Sequence[Operand]
    input_extent: Operand
    output_extent: Operand
    plane_count: Operand  # batch size times channels
    channel_count: Operand  # of the tensors, even if they are staged

    @property
    def tile_count(self) -> int:
        return math.prod(map(ceil_div, self.grid_shape, self.tile_shape))

    def flatten(self) -> list[int]:
        sequences = itertools.chain(*self.axes, *self.strides, self.grid_shape, self.tile_shape)
        return [*sequences, self.input_extent, self.output_extent, self.plane_count, self.channel_count]

    @staticmethod
    def unflatten(arguments: Iterator[Operand], variant: Variant) -> "Sizes":
        """Invert `flatten`, with Python constants in place of the values that `variant` determines."""

        def read_shape() -> list[Operand]:
            return list(itertools.islice(arguments, variant.axis_count + 2))

        layout = variant.layout
        axes = [_read_axis(arguments, variant, index) for index in range(variant.axis_count)]
        input_strides = read_shape()
        output_strides = read_shape()
        grad_input_strides = read_shape()
        dense_strides = [output_strides, grad_input_strides]
        if layout.lane_stride:
            dense_strides.append(input_strides)
        for strides in dense_strides:
            strides[variant.lane_dim] = 1
            if layout.is_staged:
                strides[-1] = variant.lane_count
        return Sizes(
            axes=axes,
            strides=Strides(input_strides, output_strides, grad_input_strides, row_major_output=read_shape()),
            grid_shape=read_shape(),
            tile_shape=read_shape(),
            input_extent=next(arguments),
            output_extent=next(arguments),
            plane_count=next(arguments),
            channel_count=next(arguments),
        )


def _read_axis(arguments: Iterator[Operand], variant: Variant, index: int) -> Axis:
    window = variant.window
    axis = Axis(*itertools.islice(arguments, len(Axis._fields)))._replace(is_adaptive=window.is_adaptive[index])
    if not window.is_dilated:
        axis = axis._replace(dilation=1)
    if window.unrolled_size:
        axis = axis._replace(kernel_size=window.unrolled_size[index])
    if variant.layout.lane_stride and index not in variant.scalar_axes:
        axis = axis._replace(stride=variant.layout.lane_stride)
    return axis


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
