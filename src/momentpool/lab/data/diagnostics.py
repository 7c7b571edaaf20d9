"""Notes on how a custom dataset was read, and warnings about anomalies that may be intended. None changes the data."""

import numpy as np

from ..formatting import format_count, format_truncated_list
from .discovery.samples import Sample
from .images.intensity import UINT8_KIND, UINT8_RANGE
from .images.preprocess import Preprocessing
from .splits.duplicates import Duplicates

_MIN_CONTRAST = 16  # Max minus min of the uint8 pixels.


def format_preprocessing_notes(images: np.ndarray, preprocessing: Preprocessing) -> list[str]:
    """Describe the image size, the color mode, and every intensity range other than uint8's 0 to 255."""
    _, height, width, channel_count = images.shape
    color_mode = "grayscale" if channel_count == 1 else "color"
    notes = [f"Images are read as {height}x{width}, in {color_mode}."]
    for kind, intensity_range in preprocessing.scales.items():
        if kind != UINT8_KIND or intensity_range != UINT8_RANGE:
            notes.append(f"Their {kind} values are scaled with {intensity_range}.")
    return notes


def format_leakage_clause(duplicate_groups: np.ndarray, sample_groups: np.ndarray, is_test: np.ndarray) -> str:
    """Return a clause for the verdict on what the training and test splits share, or an empty string."""
    test_images = format_count(is_test.sum(), "test image")
    groups_by_description = {"a duplicate or near duplicate": duplicate_groups, "a patient or group": sample_groups}
    clauses = []
    for description, groups in groups_by_description.items():
        leaked_count = len(_find_leaked_indices(groups, is_test))
        if leaked_count:
            clauses.append(f"{description} of {leaked_count:,} of the {test_images}")
    return f"your training split has {' and '.join(clauses)}" if clauses else ""


def format_group_warnings(
    samples: list[Sample], sample_groups: np.ndarray, is_test: np.ndarray, grouped_by: str
) -> list[str]:
    """Report the number of groups, the groups that are in both splits, and the images that have no group."""
    if not grouped_by:
        return []
    group_names = {sample.group for sample in samples if sample.group}
    summary = f"Found {format_count(len(group_names), 'group')}, by {grouped_by}."
    shared_names = sorted({samples[index].group for index in _find_leaked_indices(sample_groups, is_test)})
    if shared_names:
        warnings = [
            f"{summary} Your splits share {len(shared_names):,} of them: {format_truncated_list(shared_names)}."
        ]
    else:
        warnings = [f"{summary} None is in both splits."]

    ungrouped_names = [sample.name for sample in samples if not sample.group]
    if ungrouped_names:
        warnings.append(
            f"Found {format_count(len(ungrouped_names), 'image')} in no group: "
            f"{format_truncated_list(ungrouped_names)}."
        )
    return warnings


def format_duplicate_warnings(
    samples: list[Sample], labels: np.ndarray, duplicates: Duplicates, is_test: np.ndarray
) -> list[str]:
    """Report duplicates across splits or classes, and clusters too large to be treated as duplicates."""
    groups = duplicates.groups

    def format_example_pair(index: int, is_candidate: np.ndarray) -> str:
        """Name image `index` and the first of its duplicates for which `is_candidate` is true."""
        other_index = np.flatnonzero(is_candidate & (groups == groups[index]))[0]
        return f"such as {samples[index].name} and {samples[other_index].name}"

    warnings = []
    all_indices = np.arange(len(groups))
    leaked_indices = _find_leaked_indices(groups, is_test)
    repeated_indices = np.flatnonzero(groups != all_indices)
    if len(leaked_indices):
        example = format_example_pair(leaked_indices[0], ~is_test)
        warnings.append(
            f"Your training split has a duplicate or near duplicate of {len(leaked_indices):,} of the "
            f"{format_count(is_test.sum(), 'test image')}, {example}."
        )
    elif len(repeated_indices):
        example = format_example_pair(repeated_indices[0], all_indices != repeated_indices[0])
        warnings.append(
            f"Found {format_count(len(repeated_indices), 'repeated image')} (duplicates or near duplicates), "
            f"{example}. All are kept, and none is in both splits."
        )

    conflicting_indices = np.flatnonzero(labels != labels[groups])
    if len(conflicting_indices):
        example = format_example_pair(conflicting_indices[0], labels != labels[conflicting_indices[0]])
        warnings.append(
            f"Found {format_count(len(conflicting_indices), 'image')} with a duplicate in another class, {example}."
        )

    similar_names = [samples[index].name for index in duplicates.similar_indices]
    if similar_names:
        warnings.append(
            f"Found {format_count(len(similar_names), 'similar image')} in clusters too large to be treated as "
            f"duplicates: {format_truncated_list(similar_names)}. "
            "If they are frames of a few scenes, assign a group to each scene."
        )
    return warnings


def format_untested_class_warnings(class_names: tuple[str, ...], test_labels: np.ndarray) -> list[str]:
    untested_labels = np.setdiff1d(range(len(class_names)), test_labels)
    untested_names = [class_names[label] for label in untested_labels]
    if not untested_names:
        return []
    return [f"There are no test images of {format_truncated_list(untested_names, format_item=repr)}."]


def format_low_contrast_warnings(samples: list[Sample], images: np.ndarray) -> list[str]:
    contrasts = np.ptp(images.reshape(len(images), -1), axis=1)
    names = [samples[index].name for index in np.flatnonzero(contrasts < _MIN_CONTRAST)]
    if not names:
        return []
    return [f"Found {format_count(len(names), 'nearly blank image')}: {format_truncated_list(names)}."]


def _find_leaked_indices(groups: np.ndarray, is_test: np.ndarray) -> np.ndarray:
    """Return the indices of the test images whose group also has training images."""
    return np.flatnonzero(is_test & np.isin(groups, groups[~is_test]))
