"""Reading of the built-in datasets from IDX and CIFAR files."""

import hashlib
import os
import pickle
import re
import shutil

import numpy as np
import pytest

from momentpool.lab.data.loading import load_dataset
from momentpool.lab.errors import LabError

from .builtin_files import CIFAR_BATCH_SIZE, FIXTURES, make_idx_arrays, write_cifar, write_idx


def test_mnist_sample_shapes(mnist_sample):
    assert mnist_sample.train.images.shape == (5000, 28, 28, 1)
    assert mnist_sample.test.images.shape == (2000, 28, 28, 1)


def test_mnist_sample_has_every_class(mnist_sample):
    assert set(mnist_sample.train.labels) == set(mnist_sample.test.labels) == set(range(10))
    assert mnist_sample.class_names[7] == "7"


def test_mnist_sample_splits_are_disjoint(mnist_sample):
    train_images = {image.tobytes() for image in mnist_sample.train.images}
    assert train_images.isdisjoint(image.tobytes() for image in mnist_sample.test.images)


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize(
    ("name", "subdirectory"),
    [("mnist", ""), ("mnist", "mnist"), ("mnist", "MNIST/raw"), ("fashion-mnist", "FashionMNIST/raw")],
)
def test_idx_layouts(tmp_path, name, subdirectory, suffix):
    expected = make_idx_arrays()
    write_idx(tmp_path / subdirectory, expected, suffix)
    dataset = load_dataset(name, tmp_path)
    actual = [dataset.train.images[..., 0], dataset.train.labels, dataset.test.images[..., 0], dataset.test.labels]
    np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize("is_archived", [False, True])
@pytest.mark.parametrize(
    ("class_count", "subdirectory", "file_format"),
    [
        (10, "cifar-10-batches-bin", "binary"),
        (10, "cifar-10-batches-py", "python"),
        (100, "cifar-100-binary", "binary"),
        (100, "cifar-100-python", "python"),
    ],
)
def test_cifar_layouts(tmp_path, class_count, subdirectory, file_format, is_archived):
    images, labels = write_cifar(tmp_path / subdirectory, class_count, binary=file_format == "binary")
    if is_archived:
        shutil.make_archive(f"cifar-{class_count}-{file_format}", "gztar", base_dir=subdirectory)
        shutil.rmtree(subdirectory)
    dataset = load_dataset(f"cifar{class_count}", tmp_path)
    np.testing.assert_equal(dataset.train.images, images[:-CIFAR_BATCH_SIZE])
    np.testing.assert_equal(dataset.train.labels, labels[:-CIFAR_BATCH_SIZE])
    np.testing.assert_equal(dataset.test.images, images[-CIFAR_BATCH_SIZE:])
    np.testing.assert_equal(dataset.test.labels, labels[-CIFAR_BATCH_SIZE:])


def test_cifar100_class_names(tmp_path):
    write_cifar(tmp_path, 100, binary=True)
    names = load_dataset("cifar100", tmp_path).class_names
    assert len(names) == 100
    assert (names[0], names[93], names[99]) == ("apple", "turtle", "worm")


def test_cifar_python2_pickle_matches_binary_format(tmp_path):
    for name in ("train", "test"):
        shutil.copy(FIXTURES / "cifar100-python2-batch", name)
    test = load_dataset("cifar100", tmp_path).test
    assert test.labels[:5].tolist() == [93, 8, 23, 59, 23]
    assert hashlib.md5(test.images.transpose(0, 3, 1, 2).tobytes()).hexdigest() == "509976ba53deea8ad460a1f7d6a8c422"


def test_cifar_pickle_cannot_execute_code(tmp_path):
    marker_directory = tmp_path / "executed"

    class MkdirPayload:
        def __reduce__(self):
            return os.mkdir, (str(marker_directory),)

    write_cifar(tmp_path, 100, binary=False)
    (tmp_path / "train").write_bytes(pickle.dumps({b"data": MkdirPayload()}))
    with pytest.raises(LabError, match=r"train: it references '\w+\.mkdir'"):
        load_dataset("cifar100", tmp_path)
    assert not marker_directory.exists()


@pytest.mark.parametrize(
    "corrupt",
    [
        pytest.param(lambda content: content[: len(content) // 3], id="truncated"),
        pytest.param(lambda content: content[:-1], id="last byte missing"),
        pytest.param(lambda content: b"", id="empty"),
        pytest.param(lambda content: b"<html>", id="html"),
    ],
)
@pytest.mark.parametrize(
    ("name", "file_name"),
    [
        ("mnist", "train-images-idx3-ubyte"),
        ("mnist", "t10k-labels-idx1-ubyte.gz"),
        ("cifar10", "data_batch_3.bin"),
        ("cifar100", "train"),
        ("cifar100", "cifar-100-python.tar.gz"),
    ],
)
def test_error_names_corrupt_file(tmp_path, name, file_name, corrupt):
    directory = tmp_path / "data"
    if name == "mnist":
        write_idx(directory, make_idx_arrays(), suffix=".gz" if file_name.endswith(".gz") else "")
    elif file_name.endswith(".tar.gz"):
        write_cifar(tmp_path / "extracted", 100, binary=False)
        shutil.make_archive("data/cifar-100-python", "gztar", base_dir="extracted")
    else:
        write_cifar(directory, int(name.removeprefix("cifar")), binary=file_name.endswith(".bin"))
    path = directory / file_name
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(LabError, match=re.escape(f"Cannot read {path}: ")):
        load_dataset(name, directory)


@pytest.mark.parametrize(
    ("test_labels", "message"),
    [
        ([1, 2], "2 labels for 10 images"),
        ([10] * 10, "labels must be from 0 to 9"),
        ([9, 2, 1, 1, 6, 1, 4, 6, 5, 7], "Expected mnist in .*, but found fashion-mnist"),
    ],
)
def test_idx_rejects_invalid_labels(tmp_path, test_labels, message):
    *other_arrays, _ = make_idx_arrays()
    write_idx(tmp_path, [*other_arrays, np.array(test_labels, dtype=np.uint8)])
    with pytest.raises(LabError, match=message):
        load_dataset("mnist", tmp_path)


def test_empty_data_dir_raises_without_writing(tmp_path):
    with pytest.raises(LabError, match=r"Put cifar-10-python\.tar\.gz there"):
        load_dataset("cifar10", tmp_path)
    assert not list(tmp_path.iterdir())
