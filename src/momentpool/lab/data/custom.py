"""Loading of a custom dataset. Checks that need no pixels run first, so that they fail before any decoding."""

from pathlib import Path
from statistics import median_low

import numpy as np

from ..errors import LabError
from ..formatting import format_count, format_skipped_warnings, format_truncated_list
from . import diagnostics
from .dataset import Dataset
from .discovery.detect_format import discover_samples
from .discovery.name_patterns import TEST, TRAIN
from .discovery.samples import Sample, SampleIndex
from .images.intensity import UINT8_KIND, compute_trimmed_ranges
from .images.loader import DatasetImages, read_dataset_images, read_image_size
from .images.resizing import Resizing
from .limits import MAX_CLASSES, MAX_IMAGE_SIZE, MAX_PIXEL_BYTES, MAX_UNREADABLE_COUNT, MIN_IMAGE_SIZE
from .splits.duplicates import find_duplicates
from .splits.folds import TEST_FRACTION, assign_remaining_folds, select_groups, select_test_images, split_in_place
from .splits.leakage_groups import find_first_occurrences, merge_groups
from .splits.validation_reserve import reserve_for_validation

_MIN_DEFAULT_IMAGE_SIZE = 16
_MAX_DEFAULT_IMAGE_SIZE = 64
_SIZE_SAMPLE_COUNT = 100  # Approximate number of images whose sizes determine the default image size.
_MAX_SPLIT_SPAN_RATIO = 8  # Between the intensity ranges of the training and test splits.
_MIN_SPAN_FRACTION = 0.01  # Of the dataset's intensity range: fewer than three uint8 levels.


def load_custom_dataset(path: Path, image_size: int | None, group: str | None, resizing: Resizing) -> Dataset:
    """Discover, decode and split the images at `path`. `load_dataset` documents the arguments."""
    if image_size is not None and image_size not in range(MIN_IMAGE_SIZE, MAX_IMAGE_SIZE + 1):
        raise LabError(f"--image-size must be from {MIN_IMAGE_SIZE} to {MAX_IMAGE_SIZE}, but got {image_size}.")
    sample_index = discover_samples(path, group)
    all_samples = sample_index.samples
    _check_classes(all_samples, path)

    decoded = _read_samples(all_samples, image_size or _infer_image_size(all_samples), resizing)
    images = decoded.images
    samples = [sample for index, sample in enumerate(all_samples) if index not in decoded.errors]
    _check_classes(samples, path)  # Skipping unreadable images may have emptied a class.
    class_names = _list_class_names(samples)
    labels_by_name = {name: label for label, name in enumerate(class_names)}
    labels = np.array([labels_by_name[sample.label] for sample in samples])
    is_test = np.array([sample.split == TEST for sample in samples], dtype=bool)
    _check_split_intensity_ranges(decoded, is_test, path)
    _check_image_intensity_ranges(decoded, path)

    duplicates = find_duplicates(images, labels)
    sample_groups = find_first_occurrences(sample.group or index for index, sample in enumerate(samples))
    leakage_groups = merge_groups(duplicates.groups, sample_groups)
    unreserved_folds = None
    train_folds = None
    if is_test.any():
        split_note = _describe_provided_split(sample_index)
    else:
        select_test_split = select_groups if sample_index.grouped_by else select_test_images
        is_test = select_test_split(labels, leakage_groups)
        _check_generated_split(class_names, labels, is_test, sample_index.grouped_by)
        split_note = _describe_generated_split(sample_index, is_test)
        unreserved_folds = assign_remaining_folds(labels, leakage_groups, is_test)
        train_folds = reserve_for_validation(labels[~is_test], leakage_groups[~is_test], unreserved_folds)

    read_errors = list(decoded.errors.values())
    notes = (
        split_note,
        *diagnostics.format_preprocessing_notes(images, decoded.preprocessing),
        *sample_index.warnings,
        *format_skipped_warnings(read_errors, "image", "that cannot be read", max_items=MAX_UNREADABLE_COUNT),
        *diagnostics.format_group_warnings(samples, sample_groups, is_test, sample_index.grouped_by),
        *diagnostics.format_duplicate_warnings(samples, labels, duplicates, is_test),
        *diagnostics.format_untested_class_warnings(class_names, labels[is_test]),
        *diagnostics.format_low_contrast_warnings(samples, images),
    )
    train, test = split_in_place(images, labels, is_test)  # This reorders `images`, so it must follow the notes.
    return Dataset(
        name=path.resolve().name if path.is_dir() else path.stem,
        attribution="",
        class_count=len(class_names),
        train=train,
        test=test,
        class_names=class_names,
        notes=notes,
        preprocessing=decoded.preprocessing,
        train_leakage_groups=find_first_occurrences(leakage_groups[~is_test].tolist()),
        test_leakage_groups=leakage_groups[is_test],
        train_folds=train_folds,
        unreserved_folds=unreserved_folds,
        has_groups=bool(sample_index.grouped_by),
        leakage_clause=diagnostics.format_leakage_clause(duplicates.groups, sample_groups, is_test),
    )


def _list_class_names(samples: list[Sample]) -> tuple[str, ...]:
    """Return the class names of the training samples, sorted numerically if they are all integers."""
    names = sorted({sample.label for sample in samples if sample.split == TRAIN})
    if all(name.isdecimal() for name in names):
        names.sort(key=int)
    return tuple(names)


def _check_classes(samples: list[Sample], path: Path) -> None:
    """Raise unless there are 2 to `MAX_CLASSES` classes, and each has training images."""
    names = _list_class_names(samples)
    if not names:
        raise LabError(f"{path} has no training images.")
    test_only_names = sorted({sample.label for sample in samples}.difference(names))
    if test_only_names:
        listed_names = format_truncated_list(test_only_names, max_items=10, format_item=repr)
        raise LabError(f"{path} has test images but no training images of {listed_names}.")
    if len(names) == 1:
        raise LabError(f"{path} must have at least two classes, but has only one class, {names[0]!r}.")
    if len(names) > MAX_CLASSES:
        raise LabError(
            f"{path} has {len(names):,} classes ({format_truncated_list(names)}), but the limit is {MAX_CLASSES:,}."
        )


def _infer_image_size(samples: list[Sample]) -> int:
    """Return the median longer side of evenly spaced training images, clamped to the bounds of the default size."""
    train_samples = [sample for sample in samples if sample.split == TRAIN]
    step = max(1, len(train_samples) // _SIZE_SAMPLE_COUNT)
    sizes = [read_image_size(sample.source) for sample in train_samples[::step]]
    longer_sides = [max(size) for size in sizes if size is not None]
    if not longer_sides:
        return _MIN_DEFAULT_IMAGE_SIZE
    return min(max(median_low(longer_sides), _MIN_DEFAULT_IMAGE_SIZE), _MAX_DEFAULT_IMAGE_SIZE)


def _read_samples(samples: list[Sample], image_size: int, resizing: Resizing) -> DatasetImages:
    """Decode and resize the images. They get one channel if all are gray, even if the files are RGB."""
    required_bytes = len(samples) * image_size * image_size * 3
    if required_bytes > MAX_PIXEL_BYTES:
        max_image_size = int((MAX_PIXEL_BYTES / 3 / len(samples)) ** 0.5)
        raise LabError(
            f"{len(samples):,} images of {image_size}x{image_size} need {required_bytes / 1e9:.2f} GB, but the limit "
            f"is {MAX_PIXEL_BYTES / 1e9:g} GB. Use --image-size {max_image_size} or less, or fewer images."
        )
    sources = [sample.source for sample in samples]
    names = [sample.name if isinstance(sample.source, np.ndarray) else sample.source for sample in samples]
    decoded = read_dataset_images(sources, names, (image_size, image_size, 3), resizing)
    if _is_grayscale(decoded.images):
        return decoded._replace(images=decoded.images[..., :1].copy())
    return decoded


def _is_grayscale(images: np.ndarray) -> bool:
    # Chunks bound the temporary memory, and let the comparison stop at the first color image.
    for chunk in np.array_split(images, 100):
        red, green, blue = np.moveaxis(chunk, -1, 0)
        if not (np.array_equal(red, green) and np.array_equal(red, blue)):
            return False
    return True


def _check_split_intensity_ranges(decoded: DatasetImages, is_test: np.ndarray, path: Path) -> None:
    """Raise if the splits have very different value ranges, as when only one of them was normalized."""
    train_ranges = compute_trimmed_ranges([decoded.value_ranges[index] for index in np.flatnonzero(~is_test)])
    test_ranges = compute_trimmed_ranges([decoded.value_ranges[index] for index in np.flatnonzero(is_test)])
    for kind, train_range in train_ranges.items():
        if kind == UINT8_KIND or kind not in test_ranges:
            continue
        test_range = test_ranges[kind]
        min_span, max_span = sorted((train_range.span, test_range.span))
        if 0 < _MAX_SPLIT_SPAN_RATIO * min_span < max_span:
            raise LabError(
                f"The splits of {path} differ in intensity range: {train_range.black:g} to {train_range.white:g} in "
                f"the training split, but {test_range.black:g} to {test_range.white:g} in the test split."
            )


def _check_image_intensity_ranges(decoded: DatasetImages, path: Path) -> None:
    """Raise if at least half of the images would be blank, as when they range to 1 and the others to 255."""
    for kind, intensity_range in decoded.preprocessing.scales.items():
        if kind == UINT8_KIND:
            continue
        spans = np.array([values.high - values.low for values in decoded.value_ranges if values.kind == kind])
        narrow_spans = spans[(spans > 0) & (spans < _MIN_SPAN_FRACTION * intensity_range.span)]
        if 2 * len(narrow_spans) >= len(decoded.value_ranges):
            raise LabError(
                f"The images of {path} differ in intensity range: the dataset has {intensity_range}, but "
                f"{len(narrow_spans):,} images span {narrow_spans.max():g} or less, and would be blank. "
                "Rescale all images to one range, or save them as 8-bit."
            )


def _describe_provided_split(sample_index: SampleIndex) -> str:
    train_origin = sample_index.split_origins.get(TRAIN, "the rest")
    test_origin = sample_index.split_origins[TEST]
    if train_origin == test_origin:
        return f"The split is yours: it is from {test_origin}."
    return f"The split is yours: the training images are from {train_origin}, and the test images from {test_origin}."


def _describe_generated_split(sample_index: SampleIndex, is_test: np.ndarray) -> str:
    if sample_index.grouped_by:
        selection = f"complete groups, {is_test.mean():.0%} of all images"
    else:
        selection = f"{TEST_FRACTION:.0%} of each class"
    origin = f" from {sample_index.split_origins[TRAIN]}" if TRAIN in sample_index.split_origins else ""
    return (
        f"The data has no test split, so {format_count(is_test.sum(), 'image')} ({selection}) "
        f"were held out{origin} for testing, at random with a fixed seed."
    )


def _check_generated_split(
    class_names: tuple[str, ...], labels: np.ndarray, is_test: np.ndarray, grouped_by: str
) -> None:
    """Raise unless the test split is non-empty and every class keeps a training image."""
    if is_test.any():
        train_labels = set(labels[~is_test].tolist())
        small_classes = [name for label, name in enumerate(class_names) if label not in train_labels]
    else:
        small_classes = list(class_names)
    if not small_classes:
        return
    listed_names = format_truncated_list(small_classes, format_item=repr)
    if grouped_by:
        raise LabError(
            f"Cannot make a test split: by {grouped_by}, there are too few groups of {listed_names}. "
            "To allow the images of a group in both splits, use --group none."
        )
    raise LabError(
        f"Cannot make a test split: there are too few distinct images of {listed_names}. "
        "Duplicates and near duplicates count as one image."
    )
