"""Removal of the metadata from PNG and JPEG files, so that invalid or oversized metadata cannot prevent decoding."""

import struct
import zlib

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
JPEG_START_OF_IMAGE = b"\xff\xd8"
JPEG_END_OF_IMAGE = b"\xff\xd9"

_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_JPEG_START_OF_SCAN = 0xDA
_JPEG_APP1 = 0xE1
# The APPn and comment markers, except APP14 (0xEE), which specifies the color transform.
_JPEG_METADATA_MARKERS = {*range(0xE0, 0xEE), 0xEF, 0xFE}


def strip_png_metadata(content: bytes) -> tuple[bytes, bytes]:
    """Return the PNG file with only the chunks that define its pixels, and its EXIF data, which may be empty."""
    kept_chunks = [PNG_SIGNATURE]
    exif = b""
    offset = len(PNG_SIGNATURE)
    while offset + 8 <= len(content):
        # A chunk has a 4-byte length, a 4-byte type, the data and a 4-byte CRC.
        data_length, chunk_type = struct.unpack_from(">I4s", content, offset)
        end = offset + data_length + 12
        chunk = content[offset:end]
        if chunk_type == b"IDAT" and end <= len(content):
            # Pillow ignores this CRC, but libpng does not. Recompute it, so that both accept the same files.
            chunk = chunk[:-4] + struct.pack(">I", zlib.crc32(chunk[4:-4]))
        if chunk_type in _PNG_PIXEL_CHUNKS:
            kept_chunks.append(chunk)
        elif chunk_type == b"eXIf":
            exif = chunk[8:-4]
        offset = end
    return b"".join(kept_chunks), exif


def strip_jpeg_metadata(content: bytes) -> tuple[bytes, bytes]:
    """Return the JPEG file with only the segments that define its pixels, and its EXIF data, which may be empty."""
    kept_segments = [JPEG_START_OF_IMAGE]
    exif = b""
    offset = len(JPEG_START_OF_IMAGE)
    while offset + 4 <= len(content):
        # A segment has 0xFF, a marker, a 2-byte length that counts itself, and the data.
        prefix, marker, length = struct.unpack_from(">BBH", content, offset)
        if prefix != 0xFF or marker == _JPEG_START_OF_SCAN:
            break
        end = offset + length + 2
        segment = content[offset:end]
        if marker not in _JPEG_METADATA_MARKERS:
            kept_segments.append(segment)
        elif marker == _JPEG_APP1 and segment[4:].startswith(b"Exif"):
            exif = segment[4:]
        offset = end
    return b"".join([*kept_segments, content[offset:]]), exif
