"""The types that the back ends share for fusing batch norm and ReLU into pooling."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._geometry import Geometry
from .table_layout import TABLE_PADDING


class Fusion(enum.StrEnum):
    """What a pooling kernel applies to each value that it loads."""

    NONE = enum.auto()
    RELU = enum.auto()
    NORM_RELU = enum.auto()


class NormParameters(NamedTuple):
    """Contiguous tensors with one element for each channel. `mean` and `variance` are None for batch statistics."""

    weight: Tensor | None
    bias: Tensor | None
    mean: Tensor | None
    variance: Tensor | None


class NormGradInputs(NamedTuple):
    """What the input gradient of batch norm depends on, with batch statistics. All tensors are dense."""

    input: Tensor
    forward_table: Tensor
    backward_table: Tensor


class FusedResult(NamedTuple):
    output: Tensor
    # Gated window offsets: `tap_count` is added where ReLU blocks the gradient, so that they match no tap.
    gated_offsets: Tensor | None
    selected_input: Tensor | None  # each output's element before batch norm, for the gradient of the weight


def get_gated_offset_dtype(geometry: Geometry) -> torch.dtype:
    return torch.uint8 if 2 * geometry.tap_count <= 256 else torch.int32


def allocate_fused_result(
    allocate: Callable[[Tensor, torch.dtype | None], Tensor],
    input: Tensor,
    geometry: Geometry,
    *,
    has_norm: bool,
    return_offsets: bool,
) -> FusedResult:
    """Return uninitialized results. `allocate(like, dtype)` returns one tensor with the output's shape and strides."""
    return FusedResult(
        output=allocate(input, None),
        gated_offsets=allocate(input, get_gated_offset_dtype(geometry)) if return_offsets else None,
        selected_input=allocate(input, None) if return_offsets and has_norm else None,
    )


def get_table_dtype(input_dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if input_dtype == torch.float64 else torch.float32


def allocate_table(input: Tensor, row_count: int) -> Tensor:
    return input.new_empty((row_count, input.shape[1] + TABLE_PADDING), dtype=get_table_dtype(input.dtype))
