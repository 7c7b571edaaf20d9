"""Loading of an image file as an upright Pillow image. Invalid metadata never prevents reading valid pixels."""

import io
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from PIL import Image, ImageFile, TiffImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base as ExifTag

from ..limits import MAX_IMAGE_PIXELS
from .high_bit_depth import decode_grayscale_tiff
from .metadata import JPEG_END_OF_IMAGE, JPEG_START_OF_IMAGE, PNG_SIGNATURE, strip_jpeg_metadata, strip_png_metadata

HEIC_SUFFIXES = (".heic", ".heif", ".hif")

_SUPPORTED_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "HEIF", "JPEG2000")
# `ImageOps.exif_transpose` is not used, because it rewrites the EXIF data and raises if any other tag is invalid.
_TRANSPOSES_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PNG_BIT_DEPTH_OFFSET = 24
_TIFF_WHITE_IS_ZERO = 0  # Value of PhotometricInterpretation.
_TIFF_SIGNED_INTEGER = 2  # Value of SampleFormat.
_TIFF_PREMULTIPLIED_ALPHA = 1  # Value of ExtraSamples.
_TIFF_PLANAR = 2  # Value of PlanarConfiguration.

with suppress(ModuleNotFoundError):  # pillow-heif is optional, because its wheels are under the GPL.
    from pillow_heif import register_heif_opener  # type: ignore[import-not-found]

    register_heif_opener()


class ZipMember(NamedTuple):
    """A file inside a .zip archive."""

    archive: zipfile.ZipFile
    member: zipfile.ZipInfo

    def open(self, mode: str = "rb") -> IO[bytes]:
        # Buffer the content, because seeking backward in a compressed member decompresses it again.
        with self.archive.open(self.member) as stream:
            return io.BytesIO(stream.read(self.member.file_size))

    def __str__(self) -> str:
        return f"{self.archive.filename}/{self.member.filename}"


class EmbeddedImage(NamedTuple):
    """An image file whose bytes are stored in a table cell."""

    name: str
    read_bytes: Callable[[], bytes]

    def open(self, mode: str = "rb") -> IO[bytes]:
        return io.BytesIO(self.read_bytes())

    def __str__(self) -> str:
        return self.name


InputFile = Path | ZipMember | EmbeddedImage


class LoadedImage(NamedTuple):
    """An upright Pillow image, with the properties of its file that the image mode does not express.

    Attributes:
        image: The decoded image, with `orientation` already applied.
        orientation: EXIF orientation of the file.
        has_16_bit_color: Whether the file is 16-bit RGB or has 16-bit alpha, of which `image` has only the high bytes.
        integer_dtype: "int8" or "uint32" for these TIFF formats, which Pillow loads with the opposite signedness.
        white_is_zero: Whether the file is a TIFF whose minimum is white. Pillow inverts only up to 8 bits.
    """

    image: Image.Image
    orientation: int
    has_16_bit_color: bool = False
    integer_dtype: str | None = None
    white_is_zero: bool = False


class UnreadableImageError(Exception):
    """An image cannot be read. The message gives the file and the cause."""


@contextmanager
def translate_image_errors(name: object) -> Iterator[None]:
    """Re-raise any exception as an `UnreadableImageError` for the image `name`."""
    try:
        yield
    except Image.DecompressionBombError:
        raise UnreadableImageError(f"{name}: it has over {MAX_IMAGE_PIXELS:,} pixels, the limit per image") from None
    except UnidentifiedImageError:
        if "HEIF" not in Image.OPEN and str(name).lower().endswith(HEIC_SUFFIXES):
            raise UnreadableImageError(f"{name}: HEIC needs a plugin. Run: pip install pillow-heif") from None
        formats = ", ".join(_SUPPORTED_FORMATS)
        raise UnreadableImageError(f"{name}: it is corrupt, or not in one of the formats {formats}") from None
    except Exception as error:  # Decoders raise many exception types for corrupt files.
        cause = getattr(error, "strerror", None) or error
        raise UnreadableImageError(f"{name}: {cause}") from error


def open_image(stream: IO[bytes]) -> ImageFile.ImageFile:
    """Parse the header without decoding pixels, and check the format and `MAX_IMAGE_PIXELS`."""
    formats = [name for name in _SUPPORTED_FORMATS if name != "HEIF" or name in Image.OPEN]
    image = Image.open(stream, formats=formats)
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise Image.DecompressionBombError
    return image


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, or 1 (upright) if it is missing or invalid."""
    try:
        return int(image.getexif()[ExifTag.Orientation])
    except Exception:  # Invalid EXIF data raises many exception types.
        return 1


def apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Rotate or flip an image that is stored with an EXIF `orientation`, so that it is upright."""
    transpose = _TRANSPOSES_BY_ORIENTATION.get(orientation)
    return image if transpose is None else image.transpose(transpose)


def load_image(file: InputFile, min_size: int | None = None) -> LoadedImage:
    """Decode `file`. Given `min_size`, a JPEG may be decoded at a reduced size no lower than it, which is faster."""
    with file.open("rb") as stream:
        header = stream.read(_PNG_BIT_DEPTH_OFFSET + 1)
        if header.startswith(tuple(TiffImagePlugin.PREFIXES)):
            return _load_tiff(stream)
        try:
            image = _decode_stream(stream, min_size)
        except Image.DecompressionBombError:
            raise
        except Exception:
            stream.seek(0)
            recovered_image = _recover_image(stream, min_size)
            if recovered_image is None:
                raise
            image = recovered_image
        orientation = get_orientation(image)
    is_16_bit_png = header.startswith(PNG_SIGNATURE) and header[_PNG_BIT_DEPTH_OFFSET] == 16
    has_16_bit_color = is_16_bit_png and image.mode in ("RGB", "RGBA")
    return LoadedImage(apply_orientation(image, orientation), orientation, has_16_bit_color)


def _decode_stream(stream: IO[bytes], min_size: int | None) -> Image.Image:
    image = open_image(stream)
    if min_size is not None:
        image.draft(mode=None, size=(min_size, min_size))
    image.load()
    return image


def _load_tiff(stream: IO[bytes]) -> LoadedImage:
    try:
        image = open_image(stream)
    except UnidentifiedImageError:
        stream.seek(0)
        tiff = decode_grayscale_tiff(stream)
        if tiff is None:
            raise
        upright_image = apply_orientation(tiff.image, tiff.orientation)
        return LoadedImage(upright_image, tiff.orientation, white_is_zero=tiff.white_is_zero)

    assert isinstance(image, TiffImagePlugin.TiffImageFile)
    orientation = get_orientation(image)
    image.load()  # For a TIFF, this also applies the orientation and removes its tag.

    tags = image.tag_v2
    bit_depth = tags.get(ExifTag.BitsPerSample, (1,))[0]
    is_signed = tags.get(ExifTag.SampleFormat) == (_TIFF_SIGNED_INTEGER,)
    # Stored dataset fingerprints depend on these two layouts being read at 8 bits.
    is_premultiplied = _TIFF_PREMULTIPLIED_ALPHA in tags.get(ExifTag.ExtraSamples, ())
    is_raw_planar = tags.get(ExifTag.PlanarConfiguration) == _TIFF_PLANAR and image.info["compression"] == "raw"
    has_16_bit_color = bit_depth == 16 and image.mode in ("RGB", "RGBA") and not (is_premultiplied or is_raw_planar)
    integer_dtype = None
    if image.mode == "L" and is_signed:
        integer_dtype = "int8"
    elif image.mode == "I" and bit_depth == 32 and not is_signed:
        integer_dtype = "uint32"
    return LoadedImage(
        image,
        orientation,
        has_16_bit_color=has_16_bit_color,
        integer_dtype=integer_dtype,
        white_is_zero=tags.get(ExifTag.PhotometricInterpretation) == _TIFF_WHITE_IS_ZERO,
    )


def _recover_image(stream: IO[bytes], min_size: int | None) -> Image.Image | None:
    """Decode a PNG or JPEG file that Pillow rejected, without its metadata. Returns None if that does not apply."""
    signature = stream.read(len(PNG_SIGNATURE))
    if signature == PNG_SIGNATURE:
        # Pillow rejects an ICC profile or text chunk over 1 MB, and its only override is a process-wide limit.
        content, exif = strip_png_metadata(signature + stream.read())
        image = _decode_stream(io.BytesIO(content), min_size)
    elif signature.startswith(JPEG_START_OF_IMAGE):
        # Pillow rejects a JPEG that lacks only its end marker, and other decoders also accept one that lacks pixels.
        # To distinguish the two, decode with two different paddings: they change the result only if pixels are missing.
        content, exif = strip_jpeg_metadata(signature + stream.read())
        image = _decode_stream(io.BytesIO(content + b"\x00" * 64 + JPEG_END_OF_IMAGE), min_size)
        control_image = _decode_stream(io.BytesIO(content + b"\xaa" * 64 + JPEG_END_OF_IMAGE), min_size)
        if image.tobytes() != control_image.tobytes():
            return None
    else:
        return None
    image = image.copy()  # The copy does not have Pillow's cached, empty EXIF data.
    image.info["exif"] = exif
    return image
