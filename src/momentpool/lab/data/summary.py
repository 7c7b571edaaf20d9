"""Per-class image counts and example images, for the console and the report."""

from typing import NamedTuple

import numpy as np

from .dataset import Dataset

_MAX_LISTED_CLASSES = 30
_MAX_EXAMPLES_PER_CLASS = 6
_MAX_TOTAL_EXAMPLE_BYTES = 3_000_000  # Keeps the report small enough to send.


class ClassSummary(NamedTuple):
    """The image counts of one class, and a few of its preprocessed training images, of shape (N, H, W, C)."""

    name: str
    train_count: int
    test_count: int
    examples: np.ndarray


def summarize_classes(dataset: Dataset) -> list[ClassSummary]:
    """Return a summary of each class, with examples evenly spaced among its training images.

    The examples share a size budget. If it does not allow one per class, the last classes get none.
    """
    images = dataset.train.images
    max_total_examples = max(1, _MAX_TOTAL_EXAMPLE_BYTES // images[0].size)
    examples_per_class = min(max(1, max_total_examples // dataset.class_count), _MAX_EXAMPLES_PER_CLASS)
    test_counts = np.bincount(dataset.test.labels, minlength=dataset.class_count).tolist()
    summaries = []
    for label, name in enumerate(dataset.class_names):
        indices = np.flatnonzero(dataset.train.labels == label)
        example_count = min(examples_per_class, len(indices)) if label < max_total_examples else 0
        example_indices = indices[np.linspace(0, len(indices), example_count, endpoint=False, dtype=int)]
        summaries.append(ClassSummary(name, len(indices), test_counts[label], images[example_indices]))
    return summaries


def format_class_table(summaries: list[ClassSummary], evaluation_split_name: str) -> list[str]:
    """Return the lines of a table of image counts. Class names are last, because their display width is unknown."""
    rows = [("train", evaluation_split_name, "class")]
    for summary in summaries[:_MAX_LISTED_CLASSES]:
        rows.append((f"{summary.train_count:,}", f"{summary.test_count:,}", summary.name))
    test_width = len(evaluation_split_name) + 4
    lines = [f"{train_count:>9} {test_count:>{test_width}}  {name}" for train_count, test_count, name in rows]
    unlisted_count = len(summaries) - _MAX_LISTED_CLASSES
    if unlisted_count > 0:
        lines.append(f"    and {unlisted_count:,} more, which the report lists")
    return lines
