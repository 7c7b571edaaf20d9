"""Reader and writer for the IDX format of MNIST, uncompressed or gzipped."""

import gzip
import math
from pathlib import Path

import numpy as np

from .dataset import Split
from .reader_utils import check_labels, find_first_file, translate_parse_errors

FILE_NAMES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
_UINT8_MAGIC_PREFIX = b"\0\0\x08"  # The fourth byte of the magic number is the number of dimensions.
_IMAGE_SIZE = 28


def read_splits(directory: Path, class_count: int) -> tuple[Split, Split] | None:
    """Return the training and test splits, or None unless all four files are in `directory`."""
    paths = []
    for name in FILE_NAMES:
        # Some gzip tools restore the file name stored in the published archives, which has a dot before "idx".
        path = find_first_file(directory, name, name.replace("-idx", ".idx"), f"{name}.gz")
        if path is None:
            return None
        paths.append(path)
    train_images, train_labels, test_images, test_labels = paths
    return _read_split(train_images, train_labels, class_count), _read_split(test_images, test_labels, class_count)


def encode_idx(array: np.ndarray) -> bytes:
    """Return the content of an IDX file for a uint8 `array`."""
    header = _UINT8_MAGIC_PREFIX + bytes([array.ndim]) + np.array(array.shape, dtype=">u4").tobytes()
    return header + array.tobytes()


def _read_split(images_path: Path, labels_path: Path, class_count: int) -> Split:
    with translate_parse_errors(images_path):
        images = _read_array(images_path, ndim=3)
        _, height, width = images.shape
        if height != _IMAGE_SIZE or width != _IMAGE_SIZE:
            raise ValueError(f"images must be {_IMAGE_SIZE}x{_IMAGE_SIZE}, but got {height}x{width}")
    with translate_parse_errors(labels_path):
        labels = _read_array(labels_path, ndim=1)
        check_labels(labels, len(images), class_count)
    return Split(images[..., None], labels)


def _read_array(path: Path, ndim: int) -> np.ndarray:
    content = path.read_bytes()
    if path.suffix == ".gz":
        content = gzip.decompress(content)
    magic_number = _UINT8_MAGIC_PREFIX + bytes([ndim])
    header_size = len(magic_number) + 4 * ndim
    if len(content) < header_size or not content.startswith(magic_number):
        raise ValueError(f"it is not a {ndim}-dimensional IDX file of dtype uint8")
    shape = np.frombuffer(content, dtype=">u4", count=ndim, offset=len(magic_number)).tolist()
    values = np.frombuffer(content, dtype=np.uint8, offset=header_size)
    if values.size != math.prod(shape):
        raise ValueError(f"its header specifies {math.prod(shape):,} values, but it contains {values.size:,}")
    return values.reshape(shape).copy()  # torch.from_numpy needs a writable buffer.
