"""Max pooling's result for each window: the last NaN if there is one, and otherwise the first maximum."""

import math
from typing import cast

import torch
from torch import Tensor

from ..._geometry import Window
from ..._max_pool import bind_torch_max_pool
from ..._torch_compat import is_exporting_to_onnx
from .indexing import compute_right_padding, convert_offsets_to_indices, gather_elements, is_static_size
from .layout import clone_contiguous
from .taps import Tap, Taps, TensorOrInt


def compute_window_max(taps: Taps, input: Tensor, *, with_indices: bool) -> tuple[Tensor, Tensor | None]:
    """Return the maxima and their input indices, in the output's shape. The indices may be None unless requested."""
    geometry = taps.geometry
    axes = geometry.axes
    overhanging_axes = [axis for axis in axes if compute_right_padding(axis, geometry.ceil_mode) > axis.padding]
    has_dynamic_overhang = torch.compiler.is_compiling() and not all(
        [is_static_size(axis.size) for axis in overhanging_axes]  # noqa: C419  (torch.compile traces lists better)
    )
    # ONNX and MPS support only some cases of adaptive max pooling, and ceil_mode would constrain a dynamic size.
    if geometry.is_adaptive or (has_dynamic_overhang and not is_exporting_to_onnx()):
        window_offsets = taps.to_output_layout(_find_max_offsets(taps, input.detach()))
        indices = convert_offsets_to_indices(window_offsets, geometry)
        return gather_elements(input, indices), indices

    if with_indices and is_exporting_to_onnx():  # ONNX's MaxPool may ignore a NaN
        input = torch.where(input.isnan(), math.inf, input)
    if with_indices and not (input.is_cpu and len(axes) < 3):
        input = clone_contiguous(input)  # in channels_last, torch may return a wrong index for a window of -inf
    window = Window(
        kernel_size=tuple([axis.kernel_size for axis in axes]),
        stride=tuple([axis.stride for axis in axes]),
        padding=tuple([axis.padding for axis in axes]),
        dilation=tuple([axis.dilation for axis in axes]),
        ceil_mode=len(overhanging_axes) > 0,
    )
    if with_indices or len(axes) == 1:  # without indices, exporting max_pool1d would specialize the length
        return cast("tuple[Tensor, Tensor]", bind_torch_max_pool(window, input.shape, return_indices=True)(input))
    return cast(Tensor, bind_torch_max_pool(window, input.shape, return_indices=False)(input)), None


def _find_max_offsets(taps: Taps, input: Tensor) -> Tensor:
    """Return the window offset of max pooling's result, in the tap layout, using only max reductions."""
    get_value = taps.unfold(input)
    tap_count = taps.geometry.tap_count
    max_values = taps.reduce_max(lambda tap: taps.mask_out_of_bounds(tap, get_value(tap), fill_value=-math.inf))

    def get_offset(tap: Tap) -> TensorOrInt:
        offset = taps.compute_offset(taps.get_positions(tap))
        return offset.int() if isinstance(offset, Tensor) else offset

    def rank_nan(tap: Tap) -> Tensor:
        """Return 0 for a number, and a higher rank for a later NaN."""
        return get_value(tap).isnan().int() * (get_offset(tap) + 1)

    def rank_maximum(tap: Tap) -> Tensor:
        """Return 0 below the maximum, and a higher rank for an earlier maximum."""
        is_maximum = taps.mask_out_of_bounds(tap, (get_value(tap) == max_values).int())
        return is_maximum * (tap_count - get_offset(tap))

    last_nan_offset = taps.reduce_max(rank_nan) - 1
    first_max_offset = tap_count - taps.reduce_max(rank_maximum)
    return torch.where(last_nan_offset >= 0, last_nan_offset, first_max_offset).long()
