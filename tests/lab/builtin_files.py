"""Writers of small datasets in the IDX and CIFAR formats, independent of the code under test."""

import gzip
import pickle
import struct
from pathlib import Path

import numpy as np

FIXTURES = Path(__file__).parent / "fixtures"
IDX_NAMES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
CIFAR_BATCH_NAMES = {10: [f"data_batch_{number}" for number in range(1, 6)] + ["test_batch"], 100: ["train", "test"]}
CIFAR_BATCH_SIZE = 4


def make_idx_arrays():
    """Return random training images, training labels, test images and test labels."""
    rng = np.random.default_rng(0)
    arrays = []
    for image_count in (12, 10):
        arrays.append(rng.integers(256, size=(image_count, 28, 28), dtype=np.uint8))
        arrays.append(rng.integers(10, size=image_count, dtype=np.uint8))
    return arrays


def write_idx(directory, arrays, suffix=".gz"):
    """Write four `arrays` as MNIST's files, gzipped unless `suffix` is empty, and return `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, array in zip(IDX_NAMES, arrays, strict=True):
        content = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()
        (directory / f"{name}{suffix}").write_bytes(gzip.compress(content) if suffix else content)
    return directory


def write_cifar(directory, class_count, binary):
    """Write random batches, and return all images, of shape (N, H, W, C), and labels. The test batch is last."""
    directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    batch_names = CIFAR_BATCH_NAMES[class_count]
    images = rng.integers(256, size=(len(batch_names), CIFAR_BATCH_SIZE, 32, 32, 3), dtype=np.uint8)
    labels = rng.integers(class_count, size=(len(batch_names), CIFAR_BATCH_SIZE), dtype=np.uint8)
    for name, batch_images, batch_labels in zip(batch_names, images, labels, strict=True):
        pixels = np.hstack([batch_images[..., channel].reshape(CIFAR_BATCH_SIZE, -1) for channel in range(3)])
        if class_count == 10:
            label_columns = {b"labels": batch_labels}
        else:
            label_columns = {b"coarse_labels": batch_labels // 5, b"fine_labels": batch_labels}
        if binary:
            (directory / f"{name}.bin").write_bytes(np.column_stack([*label_columns.values(), pixels]).tobytes())
        else:
            label_lists = {key: column.tolist() for key, column in label_columns.items()}
            (directory / name).write_bytes(pickle.dumps({b"data": pixels, **label_lists}, protocol=4))
    return images.reshape(-1, 32, 32, 3), labels.ravel()
