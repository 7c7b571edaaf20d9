"""Reduces the splits that discovery found, if any, to train and test."""

from collections import Counter

from ...formatting import format_count
from .labels import canonicalize_label, is_determined_by
from .name_patterns import TEST, TRAIN, VAL, parse_split
from .samples import Sample, SampleIndex


def finalize_splits(sample_index: SampleIndex) -> None:
    """Update `sample_index` in place, so that the split of every sample is TRAIN or TEST."""
    if not any(sample.split for sample in sample_index.samples):
        _infer_splits_from_paths(sample_index)
    _resolve_validation_split(sample_index)


def _infer_splits_from_paths(sample_index: SampleIndex) -> None:
    """Use paths such as train/1.jpg or cat/test_1.jpg, if every path names a split and some class is in several."""
    samples = sample_index.samples
    splits = []
    for sample in samples:
        split = _parse_sample_split(sample)
        if not split:
            return
        splits.append(split)
    if TRAIN in splits and not is_determined_by(splits, [sample.label for sample in samples]):
        sample_index.samples = [sample._replace(split=split) for sample, split in zip(samples, splits, strict=True)]
        sample_index.split_origins = {split: f"the paths that contain {split!r}" for split in set(splits)}


def _parse_sample_split(sample: Sample) -> str:
    """Return the split of the innermost directory that names one, or else of the file name, ignoring the label."""
    *directories, file_name = sample.name.split("/")
    label_key = canonicalize_label(sample.label)
    for component in (*reversed(directories), file_name):
        if canonicalize_label(component) != label_key:
            split = parse_split(component)
            if split:
                return split
    return ""


def _resolve_validation_split(sample_index: SampleIndex) -> None:
    """Use the val split as the test split if there is none, and otherwise drop it, since nothing is tuned on it."""
    counts = Counter(sample.split for sample in sample_index.samples)
    validation_size = format_count(counts[VAL], "image")
    replacements = {"": TRAIN}
    if counts[VAL] and counts[TEST]:
        sample_index.warnings.append(
            f"Skipped the val split ({validation_size}): no epoch or hyperparameter is selected, so it is not needed."
        )
    elif counts[VAL]:
        sample_index.warnings.append(
            f"The data has no test split, so the val split ({validation_size}) is used for testing."
        )
        sample_index.split_origins[TEST] = sample_index.split_origins[VAL]
        replacements[VAL] = TEST
    samples = (sample._replace(split=replacements.get(sample.split, sample.split)) for sample in sample_index.samples)
    sample_index.samples = [sample for sample in samples if sample.split != VAL]
