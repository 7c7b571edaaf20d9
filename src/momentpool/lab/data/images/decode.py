"""Decoding of an image to its stored values, at their full bit depth."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from .high_bit_depth import decode_16_bit_color
from .image_files import InputFile, LoadedImage, apply_orientation, load_image
from .intensity import IntensityRange, scale_to_uint8

ImageSource = InputFile | np.ndarray

_COMMON_ALPHA_MAXIMA = (1, 255, 1023, 4095, 16383)
_ALPHA_OVERSHOOT_FACTOR = 1.02


class RawImage(NamedTuple):
    """Pixel values of any dtype, before scaling to uint8.

    Attributes:
        values: Array of shape (H, W) or (H, W, C).
        alpha: uint8 array of shape (H, W), or None for an opaque image.
        white_is_zero: Whether the values must be inverted after scaling.
    """

    values: np.ndarray
    alpha: np.ndarray | None = None
    white_is_zero: bool = False


DecodedImage = Image.Image | RawImage


def decode_image(source: ImageSource, min_size: int) -> DecodedImage:
    """Return a Pillow image for an unsigned 8-bit file, and a `RawImage` for any other file or an array.

    A JPEG may be decoded at a reduced size no lower than `min_size`, which is much faster.
    """
    if isinstance(source, np.ndarray):
        return _convert_array(source)
    loaded = load_image(source, min_size)
    if loaded.has_16_bit_color:
        return _read_16_bit_color(source, loaded)
    if not is_high_bit_depth(loaded.image) and loaded.integer_dtype is None:
        return loaded.image

    values = np.asarray(loaded.image)
    if loaded.integer_dtype is not None:
        values = values.view(loaded.integer_dtype)
    alpha = None
    transparent_value = loaded.image.info.get("transparency")  # From the tRNS chunk of a PNG.
    if transparent_value is not None:
        alpha = np.where(values == transparent_value, 0, 255).astype(np.uint8)
    return RawImage(values, alpha, loaded.white_is_zero)


def is_high_bit_depth(image: Image.Image) -> bool:
    """Return whether `image` has one of Pillow's 16-bit or 32-bit modes, which all have a single channel."""
    return image.mode == "F" or image.mode.startswith("I")


def _read_16_bit_color(file: InputFile, loaded: LoadedImage) -> RawImage:
    with file.open("rb") as stream:
        stored_values = decode_16_bit_color(stream.read())
    # Pillow has no 16-bit color mode, so it orients one channel at a time.
    channels = [
        np.asarray(apply_orientation(Image.fromarray(channel), loaded.orientation))
        for channel in np.moveaxis(stored_values, -1, 0)
    ]
    # The fourth channel of a TIFF is not necessarily alpha.
    alpha = (channels[3] >> 8).astype(np.uint8) if loaded.image.has_transparency_data else None
    return RawImage(np.dstack(channels[:3]), alpha)


def _convert_array(values: np.ndarray) -> RawImage:
    """Separate the alpha channel of an RGBA array. Its range is inferred separately: 0 to 1 is common with 0 to 255."""
    if values.shape[2:] != (4,):
        return RawImage(values)
    colors = values[..., :3]
    alpha = values[..., 3]
    if values.dtype == np.uint8 and colors.max() > 1:
        opaque_value = 255
    else:
        max_alpha = np.nanmax(alpha)
        candidates = (maximum for maximum in _COMMON_ALPHA_MAXIMA if max_alpha <= _ALPHA_OVERSHOOT_FACTOR * maximum)
        opaque_value = next(candidates, 65535)
    return RawImage(colors, scale_to_uint8(alpha, IntensityRange(0, opaque_value)))
