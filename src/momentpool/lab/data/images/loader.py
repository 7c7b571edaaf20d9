"""Multithreaded reading of many images into one uint8 array."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np

from ...console import create_progress_bars, suppress_logging_below_error
from ...errors import LabError
from ...formatting import format_count, format_item_list
from ..limits import get_max_unreadable_count
from .decode import ImageSource
from .image_files import (
    InputFile,
    UnreadableImageError,
    get_orientation,
    load_image,
    open_image,
    translate_image_errors,
)
from .intensity import UINT8_KIND, UINT8_RANGE, ValueRange, infer_intensity_ranges
from .preprocess import ImageShape, Preprocessing, decode_for_shape, measure_image_range, scale_and_resize
from .resizing import Resizing

_MAX_THREADS = 8  # Each thread holds one full-size decoded image in memory.
_IMAGES_PER_TASK = 32
_AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)


class DatasetImages(NamedTuple):
    """The result of `read_dataset_images`.

    Attributes:
        images: The readable images, as a uint8 array of shape (N, H, W, C).
        value_ranges: Range of the stored values of each readable image.
        preprocessing: Settings that reproduce `images`.
        errors: Error message for each unreadable image, by its index among the sources.
    """

    images: np.ndarray
    value_ranges: list[ValueRange]
    preprocessing: Preprocessing
    errors: dict[int, str]


def read_images(sources: Sequence[ImageSource], shape: ImageShape, preprocessing: Preprocessing) -> np.ndarray:
    """Return a uint8 array of shape (N, *shape), or raise one `LabError` that lists every unreadable file."""
    images = np.empty((len(sources), *shape), dtype=np.uint8)

    def read_image(index: int) -> None:
        images[index] = preprocessing.apply(sources[index], shape)

    _process_in_threads(read_image, range(len(sources)), names=sources, description="Reading")
    return images


def read_dataset_images(
    sources: Sequence[ImageSource], names: Sequence[object], shape: ImageShape, resizing: Resizing
) -> DatasetImages:
    """Infer the intensity ranges of a dataset and read its images, skipping a limited number of unreadable ones.

    Images that need rescaling are decoded twice, so that none is kept in memory at full size. `names` identify the
    sources in error messages.
    """
    images = np.empty((len(sources), *shape), dtype=np.uint8)
    value_ranges: dict[int, ValueRange] = {}

    def measure_image(index: int) -> None:
        decoded = decode_for_shape(sources[index], shape)
        value_range = measure_image_range(decoded)
        if value_range.kind == UINT8_KIND:
            images[index] = scale_and_resize(decoded, UINT8_RANGE, shape, resizing)
        value_ranges[index] = value_range

    max_errors = get_max_unreadable_count(len(sources))
    errors = _process_in_threads(measure_image, range(len(sources)), names, "Reading", max_errors=max_errors)
    readable_indices = sorted(value_ranges)
    intensity_ranges = infer_intensity_ranges(list(value_ranges.values()))

    def rescale_image(index: int) -> None:
        decoded = decode_for_shape(sources[index], shape)
        images[index] = scale_and_resize(decoded, intensity_ranges[value_ranges[index].kind], shape, resizing)

    indices_to_rescale = [
        index
        for index in readable_indices
        if value_ranges[index].kind != UINT8_KIND or intensity_ranges[UINT8_KIND] != UINT8_RANGE
    ]
    _process_in_threads(rescale_image, indices_to_rescale, names, "Scaling")
    if errors:
        move_to_front(images, readable_indices)
    return DatasetImages(
        images=images[: len(readable_indices)],
        value_ranges=[value_ranges[index] for index in readable_indices],
        preprocessing=Preprocessing(intensity_ranges, resizing),
        errors=errors,
    )


def move_to_front(images: np.ndarray, indices: Sequence[int] | np.ndarray) -> None:
    """Move the images at the ascending `indices` to the front, in place, because a copy would double the memory."""
    for target_index, source_index in enumerate(indices):
        images[target_index] = images[source_index]


def read_image_size(source: ImageSource) -> tuple[int, int] | None:
    """Return the upright height and width, from the header if possible, or None if the file is unreadable."""
    if isinstance(source, np.ndarray):
        return source.shape[:2]
    with _suppress_decoder_warnings(), suppress(UnreadableImageError), translate_image_errors(source):
        with suppress(Exception), source.open("rb") as stream:
            header = open_image(stream)
            if "exif" in header.info and get_orientation(header) in _AXIS_SWAPPING_ORIENTATIONS:
                return header.width, header.height
            return header.height, header.width
        # `load_image` also handles invalid metadata, and TIFF formats that Pillow cannot open.
        image = load_image(source).image
        return image.height, image.width
    return None


def read_full_size_pixels(file: InputFile) -> np.ndarray:
    """Return the upright pixels of `file` in their Pillow mode, without scaling or resizing."""
    with _suppress_decoder_warnings(), translate_image_errors(file):
        return np.asarray(load_image(file).image)


def _process_in_threads(
    process_image: Callable[[int], None],
    indices: Sequence[int],
    names: Sequence[object],
    description: str,
    max_errors: int = 0,
) -> dict[int, str]:
    """Call `process_image` for each of `indices` in a thread pool, with a progress bar.

    Returns:
        The error message for each index that failed, in ascending order of index.

    Raises:
        LabError: If more than `max_errors` indices failed.
    """
    errors: dict[int, str] = {}

    def process_chunk(start: int) -> None:
        chunk = indices[start : start + _IMAGES_PER_TASK]
        for index in chunk:
            try:
                with translate_image_errors(names[index]):
                    process_image(index)
            except UnreadableImageError as error:
                errors[index] = str(error)
        progress.advance(task_id, len(chunk))

    executor = ThreadPoolExecutor(max_workers=min(os.cpu_count() or 1, _MAX_THREADS))
    with _suppress_decoder_warnings(), create_progress_bars() as progress:
        task_id = progress.add_task(f"{description} {format_count(len(indices), 'image')}", total=len(indices))
        try:
            list(executor.map(process_chunk, range(0, len(indices), _IMAGES_PER_TASK)))
        finally:
            executor.shutdown(cancel_futures=True)  # Ctrl-C must not wait for the pending chunks.
    sorted_errors = dict(sorted(errors.items()))
    if len(errors) > max_errors:
        header = f"Cannot read {format_count(len(errors), 'image')}:"
        raise LabError(format_item_list(header, list(sorted_errors.values())))
    return sorted_errors


@contextmanager
def _suppress_decoder_warnings() -> Iterator[None]:
    """Silence warnings about invalid metadata, and about image sizes that `open_image` rejects anyway."""
    with (
        warnings.catch_warnings(action="ignore"),
        suppress_logging_below_error(logging.getLogger("tifffile")),
        suppress_logging_below_error(logging.getLogger("imagecodecs")),
    ):
        yield
