"""Inference of the stored values that map to black and white: one range per dataset, robust to outliers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# Each kind of dtype has its own intensity range. Model headers store these strings.
UINT8_KIND = "8-bit"
INTEGER_KIND = "integer"
FLOAT_KIND = "float"


class IntensityRange(NamedTuple):
    """The stored values that map to 0 and 255. Stored models depend on these fields and on this module's path."""

    black: float
    white: float

    @property
    def span(self) -> float:
        return self.white - self.black

    def __str__(self) -> str:
        return f"black at {self.black:,.10g} and white at {self.white:,.10g}"


class ValueRange(NamedTuple):
    """The dtype kind of one image, and its min and max without outliers."""

    kind: str
    low: float
    high: float


UINT8_RANGE = IntensityRange(0, 255)
UINT16_RANGE = IntensityRange(0, 65535)
UNIT_RANGE = IntensityRange(0, 1)

_UNSIGNED_RANGES = [IntensityRange(0, 2**bits - 1) for bits in (1, 8, 10, 12, 14, 16)]
_SIGNED_RANGES = [IntensityRange(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 10, 12, 14, 16)]
_STANDARD_RANGES = sorted(
    [*_UNSIGNED_RANGES, IntensityRange(-1, 1), *_SIGNED_RANGES], key=lambda standard_range: standard_range.span
)
_MAX_OVERSHOOT_FRACTION = 0.02  # Of a standard range. Rounding and resampling cause such overshoot.
_MAX_LOW_BIT_DEPTH_VALUE = 16  # uint8 data is rescaled only if no value exceeds this, which implies fewer bits.
_PIXELS_PER_OUTLIER = 10_000
_IMAGES_PER_OUTLIER = 500
_MIN_IMAGES_FOR_TRIMMING = 5
_MAX_HOT_PIXEL_FRACTION = 0.01  # Hot pixels are stuck at the max of uint16.
# Geospatial rasters and scans mark missing pixels with these values, or with a very large magnitude.
_NODATA_VALUES = (-9999, -32768)
_MIN_NODATA_MAGNITUDE = 1e30


def get_dtype_kind(values: np.ndarray) -> str:
    if values.dtype == np.uint8:
        return UINT8_KIND
    return FLOAT_KIND if values.dtype.kind == "f" else INTEGER_KIND


def measure_value_range(values: np.ndarray) -> ValueRange:
    """Return the range of one image without its most extreme pixels, unless the other pixels are constant."""
    kind = get_dtype_kind(values)
    if kind == UINT8_KIND:
        return ValueRange(kind, 0, int(values.max()))
    valid_values = _remove_invalid_values(values.ravel())
    if not valid_values.size:
        if not np.isfinite(values).any():
            raise ValueError("none of its values is a finite number")
        return ValueRange(kind, 0, 0)

    channel_count = math.prod(values.shape[2:])
    trim_count = min(channel_count + valid_values.size // _PIXELS_PER_OUTLIER, (valid_values.size - 1) // 2)
    ranks = [trim_count, -1 - trim_count]
    low, high = np.partition(valid_values, ranks)[ranks]
    if low < high:
        return ValueRange(kind, float(low), float(high))
    return ValueRange(kind, float(valid_values.min()), float(valid_values.max()))


def _remove_invalid_values(values: np.ndarray) -> np.ndarray:
    """Return the 1-D `values` without NaN, infinities, no-data values and hot pixels."""
    if values.dtype.kind in ("i", "f"):
        is_valid = np.abs(values, dtype=float) < _MIN_NODATA_MAGNITUDE
        for nodata_value in _NODATA_VALUES:
            is_valid &= values != nodata_value
        return values[is_valid]
    if values.dtype == np.uint16:
        is_hot = values == UINT16_RANGE.white
        if is_hot.mean() <= _MAX_HOT_PIXEL_FRACTION:
            other_values = values[~is_hot]
            if np.ptp(other_values):  # On a constant background, the saturated pixels are the content.
                return other_values
    return values


def infer_intensity_ranges(value_ranges: Sequence[ValueRange]) -> dict[str, IntensityRange]:
    """Return the intensity range for each dtype kind, given the value range of each image."""
    trimmed_ranges = compute_trimmed_ranges(value_ranges)
    return {kind: _select_intensity_range(kind, observed) for kind, observed in trimmed_ranges.items()}


def compute_trimmed_ranges(value_ranges: Sequence[ValueRange]) -> dict[str, IntensityRange]:
    """Return the min and max for each dtype kind, without the most extreme images."""
    trimmed_ranges = {}
    for kind in sorted({value_range.kind for value_range in value_ranges}):
        bounds = [(value_range.low, value_range.high) for value_range in value_ranges if value_range.kind == kind]
        lows, highs = np.sort(bounds, axis=0).T.tolist()
        trim_count = 1 + len(bounds) // _IMAGES_PER_OUTLIER if len(bounds) >= _MIN_IMAGES_FOR_TRIMMING else 0
        trimmed_range = IntensityRange(lows[trim_count], highs[-1 - trim_count])
        trimmed_ranges[kind] = trimmed_range if trimmed_range.span > 0 else IntensityRange(lows[0], highs[-1])
    return trimmed_ranges


def _select_intensity_range(kind: str, observed: IntensityRange) -> IntensityRange:
    """Return the narrowest standard range that `observed` fits in and fills half of, or else `observed` rounded."""
    if kind == UINT8_KIND:
        return IntensityRange(0, observed.white) if 0 < observed.white <= _MAX_LOW_BIT_DEPTH_VALUE else UINT8_RANGE
    is_constant = observed.span == 0
    for standard_range in _STANDARD_RANGES:
        margin = _MAX_OVERSHOOT_FRACTION * standard_range.span
        fits = standard_range.black - margin <= observed.black and observed.white <= standard_range.white + margin
        if fits and (is_constant or observed.span >= standard_range.span / 2):
            return standard_range
    if is_constant:
        return IntensityRange(observed.black, observed.black + abs(observed.black))

    # Round outward to two significant digits of the span, so that adding or removing a few images rarely changes it.
    decimals = 1 - math.floor(math.log10(observed.span))
    step = 10.0**-decimals
    black_steps = math.floor(round(observed.black / step, 3))
    white_steps = math.ceil(round(observed.white / step, 3))
    return IntensityRange(round(black_steps * step, decimals), round(white_steps * step, decimals))


def scale_to_uint8(values: np.ndarray, intensity_range: IntensityRange) -> np.ndarray:
    """Map `intensity_range` linearly to 0 to 255. Values outside it are clipped, and NaN becomes 0."""
    if intensity_range == UINT8_RANGE and values.dtype == np.uint8:
        return values
    if intensity_range == UINT16_RANGE and values.dtype.kind in ("i", "u"):
        # Take the high byte, as Pillow does for 16-bit color.
        clipped = values.astype(np.int64).clip(intensity_range.black, intensity_range.white)
        return (clipped >> 8).astype(np.uint8)
    if values.dtype.kind != "f" or intensity_range not in (UNIT_RANGE, UINT8_RANGE):
        values = values.astype(np.float64)
    with np.errstate(over="ignore"):
        scaled = np.rint((values - intensity_range.black) * np.float32(255 / intensity_range.span))
    return np.fmin(np.fmax(scaled, 0), 255).astype(np.uint8)
