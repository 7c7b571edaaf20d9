"""Reader for CIFAR's binary and pickled batches, extracted or inside the published .tar.gz archive."""

import io
import pickle
import tarfile
from pathlib import Path, PurePosixPath

import numpy as np

from .dataset import Split
from .reader_utils import check_labels, find_first_file, translate_parse_errors

# By class count. The test batch is last.
_BATCH_NAMES = {
    10: ("data_batch_1", "data_batch_2", "data_batch_3", "data_batch_4", "data_batch_5", "test_batch"),
    100: ("train", "test"),
}
_STORED_IMAGE_SHAPE = (3, 32, 32)
_IMAGE_BYTES = 3 * 32 * 32


def read_splits(directory: Path, class_count: int) -> tuple[Split, Split] | None:
    """Return the training and test splits, or None unless `directory` has every batch or an archive."""
    batch_paths = [find_first_file(directory, f"{name}.bin", name) for name in _BATCH_NAMES[class_count]]
    if all(batch_paths):
        batches = [_read_batch_file(path, class_count) for path in batch_paths if path]
    else:
        prefix = f"cifar-{class_count}"
        archive_path = find_first_file(directory, f"{prefix}-binary.tar.gz", f"{prefix}-python.tar.gz")
        if archive_path is None:
            return None
        batches = _read_archive(archive_path, class_count)
    *train_batches, test_batch = batches
    return _concatenate_batches(train_batches), _concatenate_batches([test_batch])


def _concatenate_batches(batches: list[Split]) -> Split:
    """Return the batches as one split. The arrays are copies, so they are writable."""
    images = np.concatenate([batch.images for batch in batches])
    labels = np.concatenate([batch.labels for batch in batches])
    return Split(images, labels)


def _read_batch_file(path: Path, class_count: int) -> Split:
    with translate_parse_errors(path):
        return _parse_batch(path.read_bytes(), path.suffix, class_count)


def _read_archive(path: Path, class_count: int) -> list[Split]:
    """Read every batch in memory. Nothing is extracted to disk, so an interruption leaves no partial files."""
    batch_names = _BATCH_NAMES[class_count]
    batches = {}
    with translate_parse_errors(path), tarfile.open(path, "r:gz") as archive:
        for member in archive:
            member_path = PurePosixPath(member.name)
            if member_path.stem in batch_names and member.isfile():
                file = archive.extractfile(member)
                assert file is not None
                batches[member_path.stem] = _parse_batch(file.read(), member_path.suffix, class_count)
        # gzip verifies its CRC only at the end of the stream.
        archive.fileobj.read()  # type: ignore[union-attr, call-arg]
        missing_names = [name for name in batch_names if name not in batches]
        if missing_names:
            raise ValueError(f"it is missing {', '.join(missing_names)}")
    return [batches[name] for name in batch_names]


def _parse_batch(content: bytes, suffix: str, class_count: int) -> Split:
    parse_records = _parse_binary if suffix == ".bin" else _parse_pickle
    pixels, labels = parse_records(content, class_count)
    check_labels(labels, len(pixels), class_count)
    images = pixels.reshape(-1, *_STORED_IMAGE_SHAPE).transpose(0, 2, 3, 1)
    return Split(images, labels)


def _parse_binary(content: bytes, class_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels, of shape (N, 3072), and the labels, of shape (N,)."""
    label_bytes = 2 if class_count == 100 else 1  # CIFAR-100 stores a coarse label before the fine label.
    record_bytes = label_bytes + _IMAGE_BYTES
    if len(content) % record_bytes:
        raise ValueError(f"its size must be a multiple of {record_bytes:,} bytes, but got {len(content):,}")
    records = np.frombuffer(content, dtype=np.uint8).reshape(-1, record_bytes)
    return records[:, label_bytes:], records[:, label_bytes - 1]


def _parse_pickle(content: bytes, class_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels, of shape (N, 3072), and the labels, of shape (N,)."""
    label_key = b"fine_labels" if class_count == 100 else b"labels"
    try:
        batch = _RestrictedUnpickler(io.BytesIO(content), encoding="bytes").load()
        pixel_bytes = batch[b"data"].state[-1]  # The pickled state of an ndarray ends with its raw data.
        pixels = np.frombuffer(pixel_bytes, dtype=np.uint8).reshape(-1, _IMAGE_BYTES)
        return pixels, np.array(batch[label_key], dtype=np.int64)
    except (LookupError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"it is not a pickled CIFAR-{class_count} batch") from error


class _NumpyPlaceholder:
    """Replaces `ndarray` and `dtype` during unpickling, because their `__setstate__` does not validate its input."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that imports nothing, so a pickle can call only `_NumpyPlaceholder`."""

    def find_class(self, module: str, name: str) -> type:
        package, _, _ = module.partition(".")
        if package == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _NumpyPlaceholder
        qualified_name = f"{module}.{name}"
        raise pickle.UnpicklingError(f"it references {qualified_name!r}, which is not allowed in a CIFAR batch")
