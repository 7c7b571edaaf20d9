"""The quantities that every pooling method starts from: each window's values, masses and maximum."""

import math

import torch
from torch import Tensor

from ..._geometry import Geometry
from ..._torch_compat import is_exporting_to_onnx
from ..interface import MASK_THRESHOLD
from .gathered_taps import GatheredTaps
from .indexing import is_static_size
from .sliced_taps import SlicedTaps
from .taps import Tap
from .window_max import compute_window_max

# Each slice costs about a dozen operations. A gather copies each element once for every window that covers it, so
# windows that overlap by more than _MAX_GATHERED_COPIES are sliced up to a higher tap count.
_MAX_SLICED_TAPS = 32
_MAX_SLICED_OVERLAPPING_TAPS = 256
_MAX_GATHERED_COPIES = 4

_MAX_SUM = 2.0**15  # so that an exported graph can be converted to float16


class Windows:
    """All windows of one input. Its tensors are in the tap layout, except for `max_indices`.

    Attributes:
        taps: The representation of the taps.
        get_value: Returns a tap's values, with NaN and infinities replaced by `MASK_THRESHOLD`, and 0 where the tap is
            out of bounds.
        max_values: Max pooling's output.
        is_nonfinite_or_masked: Whether a window is max pooled regardless of the method.
        scale: The factor from positive values to masses, which keeps their sums from overflowing.
    """

    def __init__(self, input: Tensor, geometry: Geometry, *, with_indices: bool) -> None:
        taps_class = SlicedTaps if is_sliced(geometry) else GatheredTaps
        self.taps = taps_class(geometry, input.device)
        input = input.to(_get_accumulation_dtype(input, geometry))

        # NaN and infinities become mask values, so that they reach no gradient or index.
        if not is_exporting_to_onnx():
            finite_input = input.nan_to_num(nan=MASK_THRESHOLD, posinf=MASK_THRESHOLD, neginf=MASK_THRESHOLD)
        elif with_indices:  # nan_to_num takes a dozen ONNX operators
            finite_input = torch.where(input.abs() < math.inf, input, MASK_THRESHOLD)
        else:  # ONNX has no gradient
            finite_input = input

        max_values, self._max_indices = compute_window_max(self.taps, input, with_indices=with_indices)
        self.get_value = self.taps.unfold(finite_input)
        self.max_values = self.taps.to_tap_layout(max_values)
        is_masked = self.taps.reduce_min(lambda tap: self.get_value(tap).detach()) <= MASK_THRESHOLD
        self.is_nonfinite_or_masked = is_masked | (self.max_values == math.inf)

        # Scaling by a power of two is exact. Small masses need no scaling, because sums of subnormals are exact.
        headroom = _compute_headroom(geometry)
        is_small = (self.max_values <= _MAX_SUM / headroom).to(input.dtype)
        self.scale = is_small.clamp(min=1 / headroom)

    @property
    def max_indices(self) -> Tensor:
        """Max pooling's indices, in the output's shape. They require `with_indices=True`."""
        assert self._max_indices is not None
        return self._max_indices

    def compute_mass(self, tap: Tap) -> Tensor:
        return self.get_value(tap).relu() * self.scale

    def to_indicator(self, condition: Tensor) -> Tensor:
        """Convert a boolean tensor to 0 and 1 in the accumulation dtype."""
        return condition.to(self.scale.dtype)


def is_sliced(geometry: Geometry) -> bool:
    """Whether to use `SlicedTaps` instead of `GatheredTaps`."""
    if geometry.is_adaptive:
        return False
    copies_per_element = geometry.tap_count / math.prod([axis.stride for axis in geometry.axes])
    max_taps = _MAX_SLICED_OVERLAPPING_TAPS if copies_per_element > _MAX_GATHERED_COPIES else _MAX_SLICED_TAPS
    return geometry.tap_count <= max_taps


def _compute_headroom(geometry: Geometry) -> float:
    """Return a power of two that bounds the ratio of any moment of a window to its maximum mass."""
    kernel_sizes = [axis.kernel_size for axis in geometry.axes]
    if not all([is_static_size(size) for size in kernel_sizes]):  # noqa: C419  (torch.compile traces lists better)
        return 2.0**14 if is_exporting_to_onnx() else 2.0**40
    return 2.0 ** (math.prod(kernel_sizes) * max(kernel_sizes) - 1).bit_length()


def _get_accumulation_dtype(input: Tensor, geometry: Geometry) -> torch.dtype:
    if not input.is_floating_point():
        return torch.float32 if input.is_mps else torch.float64
    # MPS has no float64, and neither do many runtimes for exported models.
    has_float64 = not (input.is_mps or torch.compiler.is_compiling())
    return torch.float64 if has_float64 and geometry.needs_float64 else torch.promote_types(input.dtype, torch.float32)
