"""Decoders for the PNG and TIFF pixel formats that Pillow truncates to 8 bits or cannot open.

tifffile and imagecodecs are imported on first use, because most datasets need neither.
"""

import io
from typing import IO, NamedTuple

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as ExifTag

from ..limits import MAX_IMAGE_PIXELS
from .metadata import PNG_SIGNATURE, strip_png_metadata


class GrayscaleTiff(NamedTuple):
    """The pixels of a TIFF file before rotation, with the tags needed to display them."""

    image: Image.Image
    orientation: int
    white_is_zero: bool


def decode_16_bit_color(content: bytes) -> np.ndarray:
    """Decode a PNG or TIFF file to a uint16 array of shape (H, W, C), with RGB first. Ignores the orientation."""
    if content.startswith(PNG_SIGNATURE):
        import imagecodecs

        # libpng converts a tRNS color key to an alpha channel.
        stripped_content, _ = strip_png_metadata(content)
        values = imagecodecs.png_decode(stripped_content)
        is_gray_with_alpha = values.shape[2] == 2
        return values[..., [0, 0, 0, 1]] if is_gray_with_alpha else values

    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as tiff:
        page = tiff.pages.first
        values = page.asarray(maxworkers=1)
        if page.planarconfig == tifffile.PLANARCONFIG.SEPARATE:
            # Stored dataset fingerprints depend on planar files being read with the high byte in both bytes.
            return (np.moveaxis(values, 0, -1) >> 8) * 0x0101
        return values


def decode_grayscale_tiff(stream: IO[bytes]) -> GrayscaleTiff | None:
    """Decode a single-channel TIFF file that Pillow has no mode for, such as float64 or signed white-is-zero.

    Returns:
        The image in Pillow's mode "F", "I" or "I;16", or None if the file is corrupt or has another format.
    """
    import tifffile

    try:
        with tifffile.TiffFile(stream) as tiff:
            page = tiff.pages.first
            white_is_zero = page.photometric == tifffile.PHOTOMETRIC.MINISWHITE
            is_grayscale = white_is_zero or page.photometric == tifffile.PHOTOMETRIC.MINISBLACK
            if not is_grayscale or page.ndim != 2:
                return None
            if page.size > MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            values = page.asarray(maxworkers=1)
            orientation = int(page.tags.valueof(ExifTag.Orientation, default=1))
    except Image.DecompressionBombError:
        raise
    except Exception:  # The parser and the codecs raise many exception types for corrupt files.
        return None

    if values.dtype.kind == "f":
        values = values.astype(np.float32)
    elif values.dtype == np.int16:
        values = values.astype(np.int32)
    elif values.dtype != np.uint16:
        return None
    return GrayscaleTiff(Image.fromarray(values), orientation, white_is_zero)
