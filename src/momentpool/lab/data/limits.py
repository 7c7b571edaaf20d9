"""Size limits for custom datasets. docs/cli.md documents them."""

from ..errors import LabError

MAX_IMAGE_PIXELS = 80_000_000
MAX_IMAGES = 500_000
MAX_CLASSES = 1_000
MAX_PIXEL_BYTES = 2_000_000_000  # Of all preprocessed images, and of the arrays in an .npz file.
MAX_TABLE_BYTES = 100_000_000  # Uncompressed, excluding embedded images.
MAX_TABLE_CELLS = 20_000_000  # For formats that do not store empty or repeated cells.
MAX_ROW_GROUP_BYTES = 2_000_000_000  # Of a Parquet file, uncompressed.
MAX_ZIPPED_FILE_BYTES = 500_000_000
MAX_ZIP_BYTES = 50_000_000_000  # Uncompressed.
MAX_ZIP_COMPRESSION_RATIO = 100  # For archives whose uncompressed size exceeds MAX_ZIPPED_FILE_BYTES.
MAX_UNREADABLE_FRACTION = 0.01
MAX_UNREADABLE_COUNT = 100
MIN_IMAGE_SIZE = 8
MAX_IMAGE_SIZE = 512


def check_sample_count(count: int, source: object) -> None:
    if count > MAX_IMAGES:
        raise LabError(f"{source} has over {MAX_IMAGES:,} entries, the limit for a dataset. Use a subset.")


def check_table_size(byte_count: int, source: object) -> None:
    if byte_count > MAX_TABLE_BYTES:
        raise LabError(f"{source} has over {MAX_TABLE_BYTES:,} bytes, the limit for a table. Use a subset.")


def check_cell_count(cell_count: int, source: object) -> None:
    if cell_count > MAX_TABLE_CELLS:
        raise LabError(f"{source} has over {MAX_TABLE_CELLS:,} cells, the limit for a table. Remove unused columns.")


def get_max_unreadable_count(file_count: int) -> int:
    """Return how many of `file_count` files may be skipped because they are corrupt or missing."""
    return min(int(MAX_UNREADABLE_FRACTION * file_count), MAX_UNREADABLE_COUNT)
