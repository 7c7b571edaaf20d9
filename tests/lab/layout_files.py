"""Writes datasets in which image `index` has the class `index % 3`, and checks the loaded samples."""

import io
from pathlib import Path

from PIL import Image

from .custom_files import PIXELS, get_split_indices

CLASS_NAMES = ("finch", "heron", "wren")
TRAIN_INDICES = range(18)
TEST_INDICES = range(18, 27)
ALL_INDICES = range(27)


def encode_image(index):
    buffer = io.BytesIO()
    Image.fromarray(PIXELS[index]).save(buffer, "PNG")
    return buffer.getvalue()


def write_file(path, content):
    file = Path("root", path)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)


def write_images(indices, get_path):
    """Write image `index` to `get_path(index)`, as a lossless PNG for any suffix, so that its pixels identify it."""
    for index in indices:
        write_file(get_path(index), encode_image(index))


def write_lines(path, indices, get_line, header=""):
    """Write `header`, if there is one, and then `get_line(index)` for each of `indices`."""
    lines = [header] if header else []
    lines += map(get_line, indices)
    write_file(path, "".join(f"{line}\n" for line in lines).encode())


def get_class_name(index):
    return CLASS_NAMES[index % 3]


def get_loaded_indices(dataset):
    """Return the sorted indices in `PIXELS` of the images in both splits."""
    train_indices, test_indices = get_split_indices(dataset)
    return sorted(train_indices + test_indices)


def get_class_names_by_index(dataset, split):
    """Map the index in `PIXELS` of each image of `split` to its class name."""
    indices = {image.tobytes(): index for index, image in enumerate(PIXELS)}
    samples = zip(split.images, split.labels, strict=True)
    return {indices[image.tobytes()]: dataset.class_names[label] for image, label in samples}


def assert_splits(dataset, class_names=CLASS_NAMES):
    """Assert that the splits are `TRAIN_INDICES` and `TEST_INDICES`, each image with its class."""
    for split, indices in [(dataset.train, TRAIN_INDICES), (dataset.test, TEST_INDICES)]:
        assert len(split) == len(indices)
        assert get_class_names_by_index(dataset, split) == {index: class_names[index % 3] for index in indices}


def assert_labels(dataset, class_names=CLASS_NAMES, indices=ALL_INDICES):
    """Assert that the two splits together contain `indices`, each image with its class."""
    actual = get_class_names_by_index(dataset, dataset.train) | get_class_names_by_index(dataset, dataset.test)
    assert actual == {index: class_names[index % 3] for index in indices}
    assert len(dataset.train) + len(dataset.test) == len(indices)
