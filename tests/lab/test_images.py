"""Decoding and preprocessing of image files."""

import re
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin
from PIL.ExifTags import Base as Tag

from momentpool.lab.data.images import loader
from momentpool.lab.data.images.loader import read_image_size
from momentpool.lab.data.images.preprocess import Preprocessing
from momentpool.lab.errors import LabError

from .builtin_files import FIXTURES
from .custom_files import rescale_pixels

GRAY_RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)
COLOR_RAMP = np.stack([GRAY_RAMP, GRAY_RAMP.T, 255 - GRAY_RAMP], axis=-1)
HEIC_PATH = FIXTURES / "orientation-6.heic"

# PNG color types
PNG_GRAY = 0
PNG_RGB = 2
PNG_GRAY_ALPHA = 4
PNG_RGBA = 6

# TIFF photometric interpretations
WHITE_IS_ZERO = 0
BLACK_IS_ZERO = 1
RGB = 2


def read_images(paths, shape):
    return loader.read_images(paths, shape, Preprocessing())


def make_noise_image():
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8))


def save_and_read(image, path, shape, **options):
    image.save(path, **options)
    return read_images([path], shape)[0]


@pytest.mark.parametrize(
    ("name", "image"),
    [
        *((f"gray.{suffix}", Image.fromarray(GRAY_RAMP)) for suffix in ("PNG", "bmp", "gif", "tif", "pgm", "jp2")),
        *((f"{mode}.tif", Image.fromarray(GRAY_RAMP).convert(mode)) for mode in ("RGB", "RGBA", "LA", "P", "CMYK")),
        *((f"16-bit.{suffix}", Image.fromarray(GRAY_RAMP.astype(np.uint16) * 257)) for suffix in ("png", "tif", "pgm")),
        ("big-endian.tif", Image.fromarray((GRAY_RAMP.astype(np.uint16) * 256).astype(">u2"))),
        ("float.tif", Image.fromarray(GRAY_RAMP / np.float32(255))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("channel_count", [1, 3])
def test_grayscale_formats(tmp_path, name, image, channel_count):
    actual = save_and_read(image, tmp_path / name, (16, 16, channel_count))
    np.testing.assert_equal(actual, np.dstack([GRAY_RAMP] * channel_count))


@pytest.mark.parametrize(("mode", "name"), [("RGB", "a.png"), ("CMYK", "a.jpg"), ("RGB", "a.webp"), ("RGB", "a.avif")])
def test_color_formats(tmp_path, mode, name):
    image = Image.new("RGB", (300, 200), (200, 100, 30)).convert(mode)
    np.testing.assert_allclose(
        save_and_read(image, tmp_path / name, (8, 8, 3)), np.tile([200, 100, 30], (8, 8, 1)), atol=3
    )


def test_alpha_is_composited_over_white(tmp_path):
    image = Image.fromarray(np.dstack([np.zeros_like(COLOR_RAMP), GRAY_RAMP]))
    np.testing.assert_equal(save_and_read(image, tmp_path / "a.png", (16, 16, 1))[..., 0], 255 - GRAY_RAMP)


def test_transparent_palette_entry_is_white(tmp_path):
    actual = save_and_read(Image.fromarray(GRAY_RAMP).convert("P"), tmp_path / "a.png", (16, 16, 1), transparency=3)
    assert actual.ravel()[:5].tolist() == [0, 1, 2, 255, 4]


@pytest.mark.parametrize("suffix", ["png", "tif", "webp", "jpg"])
@pytest.mark.parametrize(("orientation", "rotation_count"), [(3, 2), (6, 1), (8, -1)])
def test_applies_exif_orientation(tmp_path, suffix, orientation, rotation_count):
    expected = GRAY_RAMP[:8]
    path = tmp_path / f"photo.{suffix}"
    exif = Image.Exif()
    exif[Tag.Orientation] = orientation
    options = {"jpg": {"quality": 100}, "webp": {"lossless": True}}.get(suffix, {})
    actual = save_and_read(Image.fromarray(np.rot90(expected, rotation_count)), path, (8, 16, 1), exif=exif, **options)
    np.testing.assert_allclose(actual[..., 0], expected, atol=2 if suffix == "jpg" else 0)
    assert read_image_size(path) == (8, 16)


def test_downscaling_antialiases_without_cropping(tmp_path):
    stripes = np.tile(np.array([0, 255], np.uint8), (80, 160))
    stripes[:, -80:] = 255
    actual = save_and_read(Image.fromarray(stripes), tmp_path / "wide.png", (8, 8, 1))
    np.testing.assert_allclose(actual[:, :5], 127.5, atol=2)
    assert (actual[:, -1] == 255).all()


def test_read_images_preserves_order(tmp_path):
    paths = [tmp_path / f"{gray_level}.png" for gray_level in range(150)]
    for gray_level, path in enumerate(paths):
        Image.new("L", (5 + gray_level, 9), gray_level).save(path)
    assert read_images(paths, (8, 8, 1))[:, 4, 4, 0].tolist() == list(range(150))


def test_error_lists_every_unreadable_file(tmp_path):
    for name in ("valid.png", "truncated.png", "truncated.jpg"):
        Image.fromarray(COLOR_RAMP).resize((200, 200)).save(tmp_path / name)
    for path in tmp_path.glob("truncated.*"):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "html.png").write_text("<html>")
    Image.fromarray(GRAY_RAMP * np.float32("nan")).save(tmp_path / "nan.tif")
    unreadable_names = ["truncated.png", "truncated.jpg", "empty.jpg", "html.png", "nan.tif", "missing.png"]
    with pytest.raises(LabError, match="Cannot read 6 images") as error:
        read_images([tmp_path / name for name in ("valid.png", *unreadable_names)], (8, 8, 3))
    assert re.findall(r"(\w+\.\w+): ", str(error.value)) == unreadable_names


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [9_000, 12_000, 100_000], ids=["Pillow accepts", "Pillow warns", "Pillow rejects"])
def test_rejects_oversized_image_from_header(tmp_path, size):
    path = tmp_path / "huge.png"
    Image.new("L", (1, 1)).save(path)
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", size, size)  # Width and height in the IHDR chunk.
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(LabError, match=r"huge\.png: it has over 80,000,000 pixels"):
        read_images([path], (8, 8, 3))


def test_heic_applies_orientation():
    actual = read_images([HEIC_PATH], (16, 8, 3))[0]
    np.testing.assert_allclose([actual[1, 4], actual[-2, 4]], [[0, 0, 200], [200, 100, 30]], atol=4)
    assert read_image_size(HEIC_PATH) == (64, 32)


def test_heic_error_names_missing_plugin(monkeypatch):
    monkeypatch.delitem(Image.OPEN, "HEIF", raising=False)
    with pytest.raises(LabError, match="pip install pillow-heif"):
        read_images([HEIC_PATH], (16, 8, 3))


def make_invalid_exif(resolution):
    """Return EXIF data with orientation 6, and with XResolution stored as ASCII instead of as a rational."""
    ascii_type = 2
    short_type = 3
    entries = [
        struct.pack("<HHIHH", Tag.Orientation, short_type, 1, 6, 0),
        struct.pack("<HHI4s", Tag.XResolution, ascii_type, len(resolution) + 1, resolution),
        struct.pack("<HHIHH", Tag.ResolutionUnit, short_type, 1, 2, 0),
    ]
    return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + b"".join(entries) + bytes(4)


def make_oversized_xmp():
    chunks = PngImagePlugin.PngInfo()
    chunks.add_itxt("XML:com.adobe.xmp", "x" * 3_000_000, zip=True)
    return chunks


@pytest.mark.parametrize(
    ("name", "options", "rotation_count"),
    [
        ("a.jpg", {"exif": make_invalid_exif(b"72")}, 1),
        ("a.jpg", {"exif": make_invalid_exif(b"7")}, 1),
        ("a.jpg", {"exif": b"Exif\0\0invalid"}, 0),
        ("a.png", {"exif": b"Exif\0\0invalid"}, 0),
        ("a.webp", {"exif": b"Exif\0\0invalid", "lossless": True}, 0),
        ("a.png", {"icc_profile": bytes(3_000_000), "exif": make_invalid_exif(b"72")}, 1),
        ("a.png", {"pnginfo": make_oversized_xmp()}, 0),
        ("a.tif", {"tiffinfo": {Tag.ExifOffset: 10**8}}, 0),
        ("a.tif", {"tiffinfo": {Tag.Orientation: 6, Tag.XMLPacket: b'<x tiff:Orientation="6"/>'}}, 1),
    ],
)
def test_reads_image_with_invalid_metadata(tmp_path, name, options, rotation_count):
    options = {"quality": 100, **options} if name == "a.jpg" else options
    actual = save_and_read(
        Image.fromarray(np.rot90(GRAY_RAMP[:8], rotation_count)), tmp_path / name, (8, 16, 1), **options
    )
    np.testing.assert_allclose(actual[..., 0], GRAY_RAMP[:8], atol=2)
    assert read_image_size(tmp_path / name) == (8, 16)


@pytest.mark.parametrize("progressive", [False, True])
def test_reads_jpeg_without_end_marker(tmp_path, progressive):
    path = tmp_path / "a.jpg"
    expected = save_and_read(make_noise_image(), path, (64, 64, 3), progressive=progressive)
    path.write_bytes(path.read_bytes()[:-2])
    np.testing.assert_equal(read_images([path], (64, 64, 3))[0], expected)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("kept_fraction", [0.4, 0.6, 0.9])
def test_rejects_truncated_jpeg(tmp_path, progressive, kept_fraction):
    path = tmp_path / "a.jpg"
    make_noise_image().save(path, progressive=progressive)
    content = path.read_bytes()
    path.write_bytes(content[: int(kept_fraction * len(content))])
    with pytest.raises(LabError, match="Cannot read 1 image"):
        read_images([path], (64, 64, 3))


def write_16_bit_png(path, values, color_type, extra_chunks=()):
    """Write a 16x16 PNG, since Pillow cannot write 16-bit color. Each extra chunk is its type followed by its data."""
    scanlines = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", 16, 16, 16, color_type, 0, 0, 0)
    content = b"\x89PNG\r\n\x1a\n"
    for chunk in [b"IHDR" + header, *extra_chunks, b"IDAT" + zlib.compress(scanlines), b"IEND"]:
        content += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    path.write_bytes(content)


def write_tiff(path, values, byte_order, photometric, is_compressed):
    """Write a 16x16 TIFF without tifffile, which the code under test uses."""
    data = values.astype(values.dtype.newbyteorder(byte_order)).tobytes()
    if is_compressed:
        data = zlib.compress(data)
    tags = {
        Tag.ImageWidth: 16,
        Tag.ImageLength: 16,
        Tag.BitsPerSample: 8 * values.itemsize,
        Tag.Compression: 8 if is_compressed else 1,
        Tag.PhotometricInterpretation: photometric,
        Tag.StripOffsets: 8,
        Tag.SamplesPerPixel: np.atleast_3d(values).shape[2],
        Tag.RowsPerStrip: 16,
        Tag.StripByteCounts: len(data),
        Tag.SampleFormat: {"u": 1, "i": 2, "f": 3}[values.dtype.kind],
    }
    entries = b"".join(struct.pack(f"{byte_order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    header = {"<": b"II", ">": b"MM"}[byte_order] + struct.pack(f"{byte_order}HI", 42, 8 + len(data))
    path.write_bytes(header + data + struct.pack(f"{byte_order}H", len(tags)) + entries + bytes(4))


GRAY_RAMP_12_BIT = rescale_pixels(GRAY_RAMP, 0, 4095, np.uint16)
COLOR_RAMP_12_BIT = rescale_pixels(COLOR_RAMP, 0, 4095, np.uint16)


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("byte_order", ["<", ">"])
@pytest.mark.parametrize(
    ("values", "photometric", "expected"),
    [
        (GRAY_RAMP, WHITE_IS_ZERO, 255 - GRAY_RAMP),
        (GRAY_RAMP_12_BIT, WHITE_IS_ZERO, 255 - GRAY_RAMP),
        (rescale_pixels(GRAY_RAMP, -32768, 32767, np.int16), WHITE_IS_ZERO, 255 - GRAY_RAMP),
        (rescale_pixels(GRAY_RAMP, 0, 1, np.float32), WHITE_IS_ZERO, 255 - GRAY_RAMP),
        (rescale_pixels(GRAY_RAMP, -128, 127, np.int8), BLACK_IS_ZERO, GRAY_RAMP),
        (rescale_pixels(GRAY_RAMP, -32768, 32767, np.int16), BLACK_IS_ZERO, GRAY_RAMP),
        (rescale_pixels(GRAY_RAMP, -1000, 1000, np.int32), BLACK_IS_ZERO, GRAY_RAMP),
        (rescale_pixels(GRAY_RAMP, 0, 4e9, np.uint32), BLACK_IS_ZERO, GRAY_RAMP),
        (rescale_pixels(GRAY_RAMP, 0, 1, np.float16), BLACK_IS_ZERO, GRAY_RAMP),
        (rescale_pixels(GRAY_RAMP, 0, 1, np.float32), BLACK_IS_ZERO, GRAY_RAMP),
        (rescale_pixels(GRAY_RAMP, 0, 1, np.float64), BLACK_IS_ZERO, GRAY_RAMP),
        (rescale_pixels(COLOR_RAMP, 0, 1023, np.uint16), RGB, COLOR_RAMP),
        (rescale_pixels(COLOR_RAMP, 0, 65535, np.uint16), RGB, COLOR_RAMP),
    ],
)
def test_tiff_dtypes_use_full_range(tmp_path, values, photometric, expected, byte_order, is_compressed):
    path = tmp_path / "a.tif"
    write_tiff(path, values, byte_order, photometric, is_compressed)
    expected = np.atleast_3d(expected)
    np.testing.assert_allclose(read_images([path], expected.shape)[0], expected, atol=1)


@pytest.mark.parametrize(
    ("values", "expected"),
    [(COLOR_RAMP_12_BIT, COLOR_RAMP), (GRAY_RAMP / 255, GRAY_RAMP[..., None])],
    ids=["16-bit color", "float64"],
)
def test_high_bit_depth_tiff_applies_orientation(tmp_path, values, expected):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, np.rot90(values), compression="lzw", extratags=[(Tag.Orientation, "H", 1, 6)])
    np.testing.assert_equal(read_images([path], expected.shape)[0], expected)


def test_float64_tiff_respects_pixel_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("momentpool.lab.data.images.high_bit_depth.MAX_IMAGE_PIXELS", 255)
    tifffile.imwrite(tmp_path / "a.tif", GRAY_RAMP / 255)
    with pytest.raises(LabError, match="the limit per image"):
        read_images([tmp_path / "a.tif"], (16, 16, 1))


@pytest.mark.parametrize("compression", [None, "lzw"])
def test_planar_16_bit_tiff_keeps_high_bytes(tmp_path, compression):
    """Stored dataset fingerprints depend on this loss of precision."""
    path = tmp_path / "a.tif"
    planes = np.moveaxis(COLOR_RAMP_12_BIT, -1, 0)
    tifffile.imwrite(path, planes, photometric="rgb", planarconfig="separate", compression=compression)
    assert len(np.unique(read_images([path], (16, 16, 3)))) == 16


@pytest.mark.parametrize(
    ("values", "color_type", "ramp"),
    [
        (COLOR_RAMP_12_BIT, PNG_RGBA, COLOR_RAMP),
        (GRAY_RAMP_12_BIT, PNG_GRAY_ALPHA, GRAY_RAMP[..., None]),
        (GRAY_RAMP_12_BIT, PNG_GRAY, GRAY_RAMP[..., None]),
        (COLOR_RAMP_12_BIT, PNG_RGB, COLOR_RAMP),
    ],
)
def test_16_bit_png_keeps_low_bytes_and_transparency(tmp_path, values, color_type, ramp):
    path = tmp_path / "a.png"
    is_transparent = GRAY_RAMP == 100
    if color_type in (PNG_RGBA, PNG_GRAY_ALPHA):
        write_16_bit_png(path, np.dstack([values, np.where(is_transparent, 0, 65535)]), color_type)
    else:
        color_key_chunk = b"tRNS" + values[is_transparent].astype(">u2").tobytes()
        write_16_bit_png(path, values, color_type, extra_chunks=[color_key_chunk])
    expected = np.where(is_transparent[..., None], 255, ramp)
    np.testing.assert_equal(read_images([path], expected.shape)[0], expected)


def test_16_bit_png_ignores_idat_crc(tmp_path):
    path = tmp_path / "a.png"
    write_16_bit_png(path, COLOR_RAMP_12_BIT, PNG_RGB)
    content = bytearray(path.read_bytes())
    content[-13] ^= 1  # The last byte before the 12-byte IEND chunk.
    path.write_bytes(content)
    np.testing.assert_equal(read_images([path], (16, 16, 3))[0], COLOR_RAMP)


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_white_foreground_is_composited_over_black(tmp_path, mode):
    image = Image.fromarray(np.dstack([np.full_like(COLOR_RAMP, 255), GRAY_RAMP])).convert(mode)
    np.testing.assert_equal(save_and_read(image, tmp_path / "a.png", (16, 16, 1))[..., 0], GRAY_RAMP)
