"""File lookup, label checks and error translation that the IDX and CIFAR readers share."""

import pickle
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ..errors import LabError
from ..filesystem import is_regular_file

_CORRUPT_FILE_ERRORS = (OSError, EOFError, ValueError, zlib.error, tarfile.TarError, pickle.UnpicklingError)


@contextmanager
def translate_parse_errors(path: Path) -> Iterator[None]:
    """Re-raise a failure to read or parse `path` as a `LabError` that names the file."""
    try:
        yield
    except _CORRUPT_FILE_ERRORS as error:
        raise LabError(f"Cannot read {path}: {error}. Replace it with a complete, unmodified copy.") from error


def find_first_file(directory: Path, *names: str) -> Path | None:
    """Return the path of the first of `names` that is a file in `directory`, or None."""
    for name in names:
        if is_regular_file(directory / name):
            return directory / name
    return None


def check_labels(labels: np.ndarray, image_count: int, class_count: int) -> None:
    """Raise `ValueError` unless there are images, and each has one label in `range(class_count)`."""
    if not image_count:
        raise ValueError("expected at least one image, but got none")
    if labels.shape != (image_count,):
        raise ValueError(f"expected one label per image, but got {labels.size} labels for {image_count} images")
    if labels.min() < 0 or labels.max() >= class_count:
        raise ValueError(f"labels must be from 0 to {class_count - 1}, but got {labels.min()} to {labels.max()}")
