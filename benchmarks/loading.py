"""Measures the loading time of custom datasets, and the recall of near-duplicate detection.

python benchmarks/loading.py times
python benchmarks/loading.py copies [DATA [--data-dir DIR]]
"""

import argparse
import io
import tempfile
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from timing import print_header, print_row

from momentpool.lab.data.loading import load_dataset
from momentpool.lab.data.splits.duplicates import find_duplicates
from momentpool.lab.data.splits.leakage_groups import group_exact_duplicates

RNG = np.random.default_rng(0)
IMAGE_COUNTS = (10_000, 100_000)
CLASS_NAMES = ("a", "b")
DUPLICATE_COUNT = 200


def generate_photo(size: tuple[int, int]) -> Image.Image:
    """Return a smooth random RGB image."""
    pixels = RNG.integers(256, size=(5, 5, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


def write_datasets(directory: Path, labels: np.ndarray) -> dict[str, Path]:
    """Write one set of photos in three formats, and smaller images as arrays. Return the paths by row name."""
    photo_directory = directory / "photos"
    csv_path = directory / "labels.csv"
    zip_path = directory / "photos.zip"
    npz_path = directory / "floats.npz"
    csv_lines = ["id,label\n"]
    with zipfile.ZipFile(zip_path, "w") as archive:
        for index, label in enumerate(labels):
            path = photo_directory / CLASS_NAMES[label] / f"{index}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            generate_photo((128, 96)).save(path)
            archive.write(path, path.relative_to(directory))
            csv_lines.append(f"{index},{CLASS_NAMES[label]}\n")
    csv_path.write_text("".join(csv_lines))
    np.savez(npz_path, x=RNG.random((len(labels), 28, 28), dtype=np.float32), y=labels)
    return {
        "128x96 JPEGs, folders": photo_directory,
        "128x96 JPEGs, CSV of ids": csv_path,
        "128x96 JPEGs, .zip": zip_path,
        "28x28 floats, .npz": npz_path,
    }


@contextmanager
def print_duration(row_name: str, image_count: int) -> Iterator[None]:
    """Print a table row with the wall-clock and CPU time of the block."""
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    yield
    wall_seconds = time.perf_counter() - wall_start
    cpu_seconds = time.process_time() - cpu_start
    print_row(row_name, f"{image_count:,}", f"{wall_seconds:.1f}", f"{cpu_seconds:.1f}")


def print_loading_times() -> None:
    print_header("Data", "Images", "Seconds", "CPU seconds")
    for image_count in IMAGE_COUNTS:
        labels = np.arange(image_count) % len(CLASS_NAMES)
        with tempfile.TemporaryDirectory() as directory:
            for row_name, path in write_datasets(Path(directory), labels).items():
                with print_duration(row_name, image_count):
                    dataset = load_dataset(str(path))
                if path.is_dir():
                    images = np.concatenate([dataset.train.images, dataset.test.images])
                    with print_duration("of which finding near copies", image_count):
                        find_duplicates(images, labels)


def compress_jpeg(image: Image.Image, quality: int) -> Image.Image:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return Image.open(file)


def rescale_image(image: Image.Image, factor: float) -> Image.Image:
    return image.resize((round(factor * image.width), round(factor * image.height)), Image.Resampling.BICUBIC)


DISTORTIONS = {
    "JPEG quality 90": partial(compress_jpeg, quality=90),
    "JPEG quality 75": partial(compress_jpeg, quality=75),
    "JPEG quality 40": partial(compress_jpeg, quality=40),
    "twice the size": partial(rescale_image, factor=2),
    "half the size": partial(rescale_image, factor=0.5),
}


def print_duplicate_recall(dataset_name: str, data_directory: Path | None) -> None:
    """Print the fraction of distorted copies that are grouped with their originals.

    The preprocessed images are distorted. That underestimates the recall on real files, which are usually larger.
    """
    dataset = load_dataset(dataset_name, data_directory)
    images = np.concatenate([dataset.train.images, dataset.test.images])
    labels = np.concatenate([dataset.train.labels, dataset.test.labels])
    group_ids = find_duplicates(images, labels).groups
    near_duplicate_count = len(np.unique(group_exact_duplicates(images))) - len(np.unique(group_ids))
    print(f"{dataset_name}: {near_duplicate_count:,} of {len(images):,} images are grouped as near duplicates.")
    print(f"The largest group has {np.bincount(group_ids).max()} images. Recall on {DUPLICATE_COUNT} distorted copies:")

    original_indices = RNG.choice(len(images), DUPLICATE_COUNT, replace=False)
    _, height, width, _ = images.shape
    for distortion_name, distort_image in DISTORTIONS.items():
        duplicates = []
        for pixels in images[original_indices]:
            distorted_image = distort_image(Image.fromarray(pixels.squeeze()))
            duplicates.append(np.atleast_3d(distorted_image.resize((width, height), Image.Resampling.BILINEAR)))
        all_images = np.concatenate([images, np.stack(duplicates)])
        all_labels = np.concatenate([labels, labels[original_indices]])
        group_ids = find_duplicates(all_images, all_labels).groups
        recall = np.mean(group_ids[len(images) :] == group_ids[original_indices])
        print(f"  {distortion_name}: {recall:.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["times", "copies"])
    parser.add_argument("data", nargs="?", default="mnist-sample", help="the dataset for the copies benchmark")
    parser.add_argument("--data-dir", type=Path)
    options = parser.parse_args()
    if options.benchmark == "times":
        print_loading_times()
    else:
        print_duplicate_recall(options.data, options.data_dir)


if __name__ == "__main__":
    main()
