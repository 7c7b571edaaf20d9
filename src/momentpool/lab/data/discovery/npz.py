"""Reads an .npz file of images and labels. The arrays are identified by their keys, or else by their shapes."""

import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.npyio import NpzFile

from ...errors import LabError
from ...formatting import format_truncated_list
from ..limits import MAX_IMAGE_PIXELS, MAX_PIXEL_BYTES, check_sample_count
from .labels import decode_one_hot, find_missing_markers
from .masks import make_segmentation_error
from .multilabel import make_multilabel_error
from .name_patterns import (
    NO_GROUP,
    TEST,
    TRAIN,
    VAL,
    is_group_header,
    normalize_name,
    normalize_text,
    parse_split,
    strip_split_tokens,
)
from .samples import Sample, SampleIndex
from .split_values import parse_split_column

_IMAGE_KEYS = ("x", "images", "image", "imgs", "img", "data", "inputs", "")  # in order of preference
_LABEL_KEYS = ("y", "labels", "label", "targets", "target", "masks", "mask")
_CHANNEL_COUNTS = (1, 3, 4)


class _KeyPair(NamedTuple):
    """The keys of one split's arrays."""

    images: str
    labels: str


def index_npz(file: Path, group: str | None) -> SampleIndex:
    """Return the samples in `file`. `group` is the value of --group."""
    try:
        with zipfile.ZipFile(file) as archive:
            byte_count = sum(member.file_size for member in archive.infolist())
        if byte_count > MAX_PIXEL_BYTES:
            raise ValueError(f"its uncompressed size is over {MAX_PIXEL_BYTES:,} bytes, the limit for an .npz file")
        with np.load(file, allow_pickle=False) as arrays:
            return _index_arrays(arrays, file, group)
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise LabError(f"Cannot read {file}: {str(error).rstrip('.')}.") from error


def _index_arrays(arrays: NpzFile, file: Path, group: str | None) -> SampleIndex:
    key_pairs = _pair_keys_by_name(list(arrays)) or _pair_keys_by_shape(dict(arrays))
    unused_keys = [key for key in arrays if not any(key in key_pair for key_pair in key_pairs.values())]
    sample_index = SampleIndex([])
    for split, keys in key_pairs.items():
        images = _to_channels_last(arrays[keys.images], keys.images)
        image_count = len(images)
        check_sample_count(len(sample_index.samples) + image_count, file)
        labels = _parse_labels(arrays[keys.labels], keys.labels, image_count, file)
        group_key, groups = _pop_group_array(arrays, unused_keys, split, group, image_count)
        if split:
            split_key = ""
            splits = [split] * image_count
        else:
            split_key, splits = _pop_split_array(arrays, unused_keys, labels)

        rows = zip(images, labels, splits, groups, strict=True)
        sample_index.samples += [Sample(f"{keys.images}[{index}]", *row) for index, row in enumerate(rows)]
        sample_index.split_origins |= dict.fromkeys(set(splits) - {""}, f"the array {split_key or keys.images}")
        if group_key and not sample_index.grouped_by:
            sample_index.grouped_by = f"the array {group_key}"

    if not sample_index.has_evaluation_split:
        test_keys = [key for key in unused_keys if parse_split(key) == TEST and arrays[key].ndim < 2]
        if test_keys:
            raise ValueError(
                f"cannot determine how {format_truncated_list(test_keys)} defines the test split. "
                "Store it as x_test and y_test"
            )
    if unused_keys:
        sample_index.warnings.append(f"Skipped the arrays {format_truncated_list(unused_keys)}.")
    return sample_index


def _pop_group_array(
    arrays: NpzFile, unused_keys: list[str], split: str, group: str | None, image_count: int
) -> tuple[str, list[str]]:
    """Return the key and values of the group array of `split`, and remove the key from `unused_keys`.

    Without such an array, the key and the values are empty strings.
    """
    for key in unused_keys:
        if _is_group_key(key, group) and parse_split(key) == split:
            values = arrays[key]
            if values.size == image_count:
                unused_keys.remove(key)
                return key, _format_values(values)
    if group not in (None, NO_GROUP) and split in ("", TRAIN):
        raise ValueError(f"--group must name an array with one value per image, but got {group!r}")
    return "", [""] * image_count


def _is_group_key(key: str, group: str | None) -> bool:
    base_name = normalize_name(strip_split_tokens(key))
    if group is None:
        return is_group_header(base_name)
    return normalize_name(group) in (normalize_name(key), base_name)


def _pop_split_array(arrays: NpzFile, unused_keys: list[str], labels: list[str]) -> tuple[str, list[str]]:
    """Return the key and values of the array that assigns a split to each image, and remove it from `unused_keys`.

    Without such an array, the key and the values are empty strings.
    """
    for key in unused_keys:
        values = arrays[key]
        if values.size != len(labels):
            continue
        split_names = parse_split_column(key, _format_values(values), labels)
        if not split_names:
            continue
        splits = [parse_split(name) for name in split_names]
        if "" in splits:
            invalid_name = split_names[splits.index("")]
            raise ValueError(f"the values of {key} must be train, val or test, but got {invalid_name!r}")
        unused_keys.remove(key)
        return key, splits
    return "", [""] * len(labels)


def _pair_keys_by_name(keys: list[str]) -> dict[str, _KeyPair]:
    """Return the keys of each split's images and labels. Keys that refer to no split are stored under ""."""
    key_pairs = {}
    for split in ("", TRAIN, VAL, TEST):
        image_key = _find_key(keys, _IMAGE_KEYS, split)
        label_key = _find_key(keys, _LABEL_KEYS, split)
        if image_key and label_key:
            key_pairs[split] = _KeyPair(image_key, label_key)
        elif image_key and split == TRAIN:
            raise ValueError(f"it contains {image_key} but no labels for it")
        elif label_key and split:
            raise ValueError(f"it contains {label_key} but no images for it")
    return key_pairs


def _find_key(keys: list[str], base_names: tuple[str, ...], split: str) -> str:
    """Return the key of `split` that matches the earliest of `base_names`, or ""."""
    for base_name in base_names:
        for key in keys:
            if parse_split(key) == split and strip_split_tokens(key) == base_name:
                return key
    return ""


def _pair_keys_by_shape(arrays: dict[str, np.ndarray]) -> dict[str, _KeyPair]:
    """Pair the unnamed arrays of `np.savez(file, x, y)`. Of two pairs, the first and larger is the training split."""
    image_keys = [key for key, values in arrays.items() if values.ndim > 2]
    label_keys = [key for key, values in arrays.items() if 0 < values.ndim <= 2]
    if len(arrays) == 2 and len(image_keys) != 1:
        return {"": _KeyPair(*arrays)}  # validating the images and labels then gives a specific error
    if len(image_keys) == len(label_keys) == 1:
        return {"": _KeyPair(image_keys[0], label_keys[0])}
    if len(image_keys) == len(label_keys) == 2 and len(arrays[image_keys[0]]) > len(arrays[image_keys[1]]):
        return {TRAIN: _KeyPair(image_keys[0], label_keys[0]), TEST: _KeyPair(image_keys[1], label_keys[1])}
    raise ValueError(
        "its arrays must be x_train and y_train, train_images and train_labels, x and y, or images and labels, "
        f"but got {format_truncated_list(list(arrays), 6) or 'no arrays'}"
    )


def _to_channels_last(images: np.ndarray, key: str) -> np.ndarray:
    """Validate `images`, and return a view of shape (N, H, W) for grayscale or (N, H, W, C) otherwise."""
    description = f"{images.dtype} of shape {images.shape}"
    if images.ndim == 4 and images.shape[3] not in _CHANNEL_COUNTS and images.shape[1] in _CHANNEL_COUNTS:
        images = np.moveaxis(images, 1, 3)
    if images.ndim == 2 or (images.ndim in (3, 4) and _is_signal_shape(images.shape[1], images.shape[2])):
        raise ValueError(
            f"{key} must contain images of shape (count, height, width), but got {description}, "
            "which suggests signals or flattened pixels"
        )
    has_image_shape = images.ndim == 3 or (images.ndim == 4 and images.shape[3] in _CHANNEL_COUNTS)
    if not has_image_shape or not images.size or images.dtype.kind not in "buif":
        raise ValueError(
            f"{key} must be a numeric array of shape (count, height, width), with an optional axis of 1, 3 or 4 "
            f"channels, but got {description}. Volumes, videos and other numbers of channels are not supported"
        )
    if images.shape[1] * images.shape[2] > MAX_IMAGE_PIXELS:
        raise ValueError(f"the images of {key} have over {MAX_IMAGE_PIXELS:,} pixels, the limit for one image")
    return images[..., 0] if images.shape[3:] == (1,) else images


def _is_signal_shape(height: int, width: int) -> bool:
    """True for the shape of a time series: a few channels and many time steps."""
    shorter_size, longer_size = sorted((height, width))
    max_aspect_ratio = 8 if shorter_size <= 16 else 20
    return shorter_size < 4 or longer_size > max_aspect_ratio * shorter_size


def _parse_labels(values: np.ndarray, key: str, image_count: int, file: Path) -> list[str]:
    """Return one label per image from `values`, which holds class ids, class names or one-hot rows."""
    if not values.ndim or len(values) != image_count:
        raise ValueError(
            f"{key} must have one label per image, but got shape {values.shape} for {image_count:,} images"
        )
    if values.ndim > 2 and values.size > image_count:
        raise make_segmentation_error(file, f"{key} contains a mask for each image")
    if values.size == image_count:
        labels = _format_values(values)
    elif not np.isin(values, (0, 1)).all() or (values.sum(axis=1) > 1).any():
        raise make_multilabel_error(file, f"{key} has shape {values.shape}, and its rows are not one-hot")
    else:
        labels = decode_one_hot(values, [str(column) for column in range(values.shape[1])])

    missing_markers = find_missing_markers(set(labels))
    unlabeled_rows = [f"{key}[{index}]" for index, label in enumerate(labels) if label in missing_markers]
    if unlabeled_rows:
        raise ValueError(f"there is no label in {format_truncated_list(unlabeled_rows, 10)}")
    if values.dtype.kind == "f":
        non_integers = values[values != values.round()]
        if non_integers.size:
            raise ValueError(f"the labels in {key} must be integers or strings, but got {non_integers[0]}")
    return labels


def _format_values(values: np.ndarray) -> list[str]:
    """Return the flattened `values` as strings, with 1.0 as "1"."""
    texts = (value.decode() if isinstance(value, bytes) else str(value) for value in values.ravel().tolist())
    if values.dtype.kind == "f":
        return [text.removesuffix(".0") for text in texts]
    return [normalize_text(text) for text in texts]
