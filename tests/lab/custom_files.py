"""Writers of small custom datasets, and helpers that inspect the loaded result."""

from pathlib import Path

import numpy as np
from PIL import Image

PIXELS = np.random.default_rng(0).integers(256, size=(60, 16, 16), dtype=np.uint8)
LABELS = np.arange(60) % 2


def write_class_directories(counts, root="photos"):
    """Write consecutive images of `PIXELS`, `counts[directory]` in each, and return the paths by directory."""
    images = iter(PIXELS)
    paths = {}
    for directory, count in counts.items():
        Path(root, directory).mkdir(parents=True)
        paths[directory] = [Path(root, directory, f"{index:02}.png") for index in range(count)]
        for path in paths[directory]:
            Image.fromarray(next(images)).save(path)
    return paths


def write_table(header, format_row, count=20, encoding="utf-8"):
    """Write photos/images/NN.png and a CSV file with the row `format_row(NN)` for each. Return the CSV file's path."""
    write_class_directories({"images": count})
    lines = [header, *(format_row(index) for index in range(count))]
    Path("photos/labels.csv").write_bytes("\r\n".join(lines).encode(encoding))
    return "photos/labels.csv"


def make_photo(seed, size=(48, 40)):
    """Return a smooth random RGB image, which survives compression and resizing as a photo does."""
    pixels = np.random.default_rng(seed).integers(256, size=(5, 5, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


def rescale_pixels(pixels, black, white, dtype):
    """Map uint8 `pixels` linearly to the range from `black` to `white`, in `dtype`."""
    values = black + pixels / 255 * (white - black)
    if np.dtype(dtype).kind != "f":
        values = values.round()
    return values.astype(dtype)


def save_image(image, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def get_split_contents(split):
    """Return the set of (pixel bytes, label) pairs in `split`."""
    return {(image.tobytes(), int(label)) for image, label in zip(split.images, split.labels, strict=True)}


def get_expected_contents(indices, labels):
    """Return what `get_split_contents` gives for a split of `PIXELS[indices]` with `labels`."""
    return {(PIXELS[index].tobytes(), label) for index, label in zip(indices, labels, strict=True)}


def get_split_indices(dataset):
    """Return the sorted indices in `PIXELS` of the training images and of the test images."""
    indices = {image.tobytes(): index for index, image in enumerate(PIXELS)}
    return [sorted(indices[image.tobytes()] for image in split.images) for split in (dataset.train, dataset.test)]


def has_warning(dataset, text):
    return any(text in note for note in dataset.notes)
