"""Conversion of an image to a model's uint8 input. Models store these settings, so inference matches training."""

from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from .decode import DecodedImage, ImageSource, RawImage, decode_image, is_high_bit_depth
from .image_files import load_image
from .intensity import (
    FLOAT_KIND,
    INTEGER_KIND,
    UINT8_KIND,
    UINT8_RANGE,
    UINT16_RANGE,
    UNIT_RANGE,
    IntensityRange,
    ValueRange,
    get_dtype_kind,
    infer_intensity_ranges,
    measure_value_range,
    scale_to_uint8,
)
from .resizing import STRETCH, Resizing

ImageShape = tuple[int, int, int]  # Height, width, channels.

_NEAR_WHITE_THRESHOLD = 224
_MAX_BLANK_GRAY_LEVELS = 16  # Number of distinct gray levels in an image without content.
_MIN_DARK_PIXEL_RATIO = 0.05  # Relative to the count of near-white or of transparent pixels, whichever is lower.
_MAX_OUT_OF_RANGE_FRACTION = 0.25
_CHANNEL_CONVERSION_TEXT = "and convert it to grayscale for one channel or to RGB for three."


@dataclass(frozen=True)
class Preprocessing:
    """The settings that convert an image to a model's input. `str()` describes the steps.

    Stored models depend on the field names and on this module's path.

    Attributes:
        scales: Intensity range for each dtype kind: "8-bit", "integer" or "float". For an image of a missing kind,
            the range is 0 to 255 if it is 8-bit, and is otherwise inferred from that image alone.
        resizing: Interpolation and cropping.
    """

    scales: dict[str, IntensityRange] = field(default_factory=dict)
    resizing: Resizing = STRETCH

    def __str__(self) -> str:
        ranges = "; ".join(f"{kind} values have {intensity_range}" for kind, intensity_range in self.scales.items())
        scaling = f"scale it to 8 bits ({ranges})" if ranges else "scale it to 8 bits"
        return (
            f"Apply the image's EXIF orientation, {scaling}, invert it if it is a white-is-zero TIFF, composite any "
            f"transparency over white (over black if the foreground is nearly white), {self.resizing}, "
            f"{_CHANNEL_CONVERSION_TEXT}"
        )

    def apply(self, source: ImageSource, shape: ImageShape) -> np.ndarray:
        """Decode and preprocess `source`, and return a uint8 array of `shape`."""
        decoded = decode_for_shape(source, shape)
        value_range = measure_image_range(decoded)
        kind = value_range.kind
        if kind in self.scales:
            intensity_range = self.scales[kind]
        elif kind == UINT8_KIND:
            intensity_range = UINT8_RANGE
        else:
            intensity_range = infer_intensity_ranges([value_range])[kind]

        if kind != UINT8_KIND or intensity_range != UINT8_RANGE:
            values = decoded.values if isinstance(decoded, RawImage) else np.asarray(decoded)
            _check_values_in_range(values, intensity_range)
        return scale_and_resize(decoded, intensity_range, shape, self.resizing)


class LegacyPreprocessing(Preprocessing):
    """The preprocessing of version 1 models: fixed ranges, a white background, and no inversion above 8 bits."""

    def __init__(self) -> None:
        super().__init__({UINT8_KIND: UINT8_RANGE, INTEGER_KIND: UINT16_RANGE, FLOAT_KIND: UNIT_RANGE})

    def __str__(self) -> str:
        return (
            "Apply the image's EXIF orientation, scale it to 8 bits, composite any transparency over white, "
            f"{self.resizing}, {_CHANNEL_CONVERSION_TEXT}"
        )

    def apply(self, source: ImageSource, shape: ImageShape) -> np.ndarray:
        assert not isinstance(source, np.ndarray)
        image = load_image(source, min_size=_get_min_decode_size(shape)).image
        if is_high_bit_depth(image):
            values = np.asarray(image)
            intensity_range = self.scales[get_dtype_kind(values)]
            low = values.min()
            high = values.max()
            if not 0 <= low <= high <= intensity_range.white:
                raise ValueError(f"its values must be from 0 to {intensity_range.white}, but got {low:g} to {high:g}")
            image = Image.fromarray(scale_to_uint8(values, intensity_range))
        return _resize_to_array(_remove_transparency(image, background="white"), shape, self.resizing)


def decode_for_shape(source: ImageSource, shape: ImageShape) -> DecodedImage:
    """Decode `source` at a resolution sufficient for `shape`. A Pillow result has the mode "L" or "RGB"."""
    decoded = decode_image(source, min_size=_get_min_decode_size(shape))
    return decoded if isinstance(decoded, RawImage) else _remove_transparency(decoded)


def measure_image_range(decoded: DecodedImage) -> ValueRange:
    """Return the value range of `decoded`, ignoring transparent pixels unless all are transparent."""
    if isinstance(decoded, Image.Image):
        return ValueRange(UINT8_KIND, 0, int(np.max(decoded.getextrema())))
    if decoded.alpha is None or not decoded.alpha.any():
        return measure_value_range(decoded.values)
    visible_values = decoded.values[decoded.alpha > 0]
    return measure_value_range(visible_values[None])  # As an image with a height of 1.


def scale_and_resize(
    decoded: DecodedImage, intensity_range: IntensityRange, shape: ImageShape, resizing: Resizing
) -> np.ndarray:
    """Convert a result of `decode_for_shape` to a uint8 array of `shape`."""
    if isinstance(decoded, Image.Image):
        if intensity_range == UINT8_RANGE:
            return _resize_to_array(decoded, shape, resizing)
        decoded = RawImage(np.asarray(decoded))
    pixels = scale_to_uint8(decoded.values, intensity_range)
    if decoded.white_is_zero:
        pixels = 255 - pixels
    if decoded.alpha is not None:
        pixels = np.dstack([pixels, decoded.alpha])
    if pixels.shape in (shape, shape[:2]) and resizing.crop_fraction >= 1:
        return np.atleast_3d(pixels)  # Fast path: the round trip through Pillow would change nothing.
    return _resize_to_array(_remove_transparency(Image.fromarray(pixels)), shape, resizing)


def _get_min_decode_size(shape: ImageShape) -> int:
    height, width, _ = shape
    return 2 * max(height, width)


def _check_values_in_range(values: np.ndarray, intensity_range: IntensityRange) -> None:
    """Raise for an image far above `intensity_range`, which would be clipped to white and silently classified."""
    if np.mean(values > intensity_range.white + intensity_range.span) > _MAX_OUT_OF_RANGE_FRACTION:
        raise ValueError(f"its max value is {np.nanmax(values):g}, but the model's images have {intensity_range}")


def _resize_to_array(image: Image.Image, shape: ImageShape, resizing: Resizing) -> np.ndarray:
    height, width, channel_count = shape
    image = resizing.apply(image, width, height)
    mode = "L" if channel_count == 1 else "RGB"
    return np.asarray(image.convert(mode)).reshape(shape)


def _remove_transparency(image: Image.Image, background: str | None = None) -> Image.Image:
    """Return `image` in mode "L" or "RGB", composited over `background`, which by default depends on the content."""
    if not image.has_transparency_data:
        return image if image.mode in ("L", "RGB") else image.convert("RGB")
    if image.mode == "La":  # Pillow cannot convert this mode directly to RGBA.
        image = image.convert("LA")
    image = image.convert("RGBA")
    if background is None:
        if _has_unset_alpha(image):
            return image.convert("RGB")
        background = _select_background(image)
    composite = Image.new("RGB", image.size, background)
    composite.paste(image, mask=image)
    return composite


def _has_unset_alpha(image: Image.Image) -> bool:
    """Return whether alpha is 0 everywhere although the colors have content. Some programs write such files."""
    is_fully_transparent = image.getchannel("A").getbbox() is None
    return is_fully_transparent and image.convert("L").getcolors(maxcolors=_MAX_BLANK_GRAY_LEVELS) is None


def _select_background(image: Image.Image) -> str:
    """Return "white", or "black" if the foreground would be invisible on white."""
    alpha = image.getchannel("A")
    histogram = image.convert("L").histogram(mask=alpha)  # Of the pixels with nonzero alpha.
    dark_count = sum(histogram[:_NEAR_WHITE_THRESHOLD])
    near_white_count = sum(histogram[_NEAR_WHITE_THRESHOLD:])
    transparent_count = sum(alpha.histogram()[:128])
    return "black" if dark_count < _MIN_DARK_PIXEL_RATIO * min(near_white_count, transparent_count) else "white"
