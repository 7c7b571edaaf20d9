"""Stratified test splits, validation splits and cross-validation folds that keep each leakage group intact."""

from collections import Counter, defaultdict

import numpy as np

from ..dataset import Split
from ..images.loader import move_to_front

FOLD_COUNT = 5
TEST_FRACTION = 1 / FOLD_COUNT

# The seeds are independent of a run's seed, so that every experiment on a dataset gets the same splits. They seed
# `RandomState`, whose stream is guaranteed not to change between NumPy versions.
_TEST_SEED = 2016
_VALIDATION_SEED = 0


def select_test_images(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return a mask of `TEST_FRACTION` of each class's leakage groups. Each class keeps at least one for training."""
    shuffled_groups = _shuffle_groups(groups)
    is_test_group = np.zeros(len(labels), dtype=bool)
    for label in np.unique(labels):
        class_groups = shuffled_groups[labels[shuffled_groups] == label]
        if len(class_groups) > 1:
            test_count = max(1, round(TEST_FRACTION * len(class_groups)))
            is_test_group[class_groups[:test_count]] = True
    return is_test_group[groups]


def select_validation_images(labels: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """Return a stratified mask of `count` images, or a few more to complete the last leakage group."""
    unique_groups, group_sizes = np.unique(groups, return_counts=True)
    permutation = np.random.RandomState(_VALIDATION_SEED).permutation(len(unique_groups))
    # Sorting by the quantile within the class interleaves the classes, so every prefix is stratified.
    quantiles = np.empty(len(unique_groups))
    for label in np.unique(labels):
        class_indices = permutation[labels[unique_groups[permutation]] == label]
        quantiles[class_indices] = (np.arange(len(class_indices)) + 0.5) / len(class_indices)
    order = np.argsort(quantiles, kind="stable")
    selected_count = np.searchsorted(group_sizes[order].cumsum(), count) + 1
    return np.isin(groups, unique_groups[order[:selected_count]])


def select_groups(labels: np.ndarray, groups: np.ndarray, fraction: float = TEST_FRACTION) -> np.ndarray:
    """Return a mask of complete leakage groups with about `fraction` of each class's images.

    Groups may have any size and contain several classes. Each class keeps at least one training image.
    """
    order = np.argsort(groups, kind="stable")
    unique_groups, starts = np.unique(groups[order], return_index=True)
    labels_by_group = dict(zip(unique_groups.tolist(), np.split(labels[order], starts[1:]), strict=True))
    class_sizes = np.bincount(labels)

    def compute_imbalance(class_counts: np.ndarray) -> float:
        """Return the chi-squared distance from `fraction` of each class, up to a constant factor."""
        return float(((class_counts - fraction * class_sizes) ** 2 / class_sizes.clip(min=1)).sum())

    def can_add_group(selected_counts: np.ndarray, group_counts: np.ndarray) -> bool:
        has_training_images = selected_counts + group_counts < class_sizes
        return bool(has_training_images[group_counts > 0].all())

    selected_groups: set[int] = set()
    selected_counts = np.zeros_like(class_sizes)
    shuffled_groups = _shuffle_groups(groups).tolist()
    for group in shuffled_groups:
        group_counts = np.bincount(labels_by_group[group], minlength=len(class_sizes))
        improves_balance = compute_imbalance(selected_counts + group_counts) < compute_imbalance(selected_counts)
        if improves_balance and can_add_group(selected_counts, group_counts):
            selected_groups.add(group)
            selected_counts += group_counts

    # Add the smallest possible group for each class that still has no selected image.
    for group in sorted(shuffled_groups, key=lambda group: len(labels_by_group[group])):
        group_counts = np.bincount(labels_by_group[group], minlength=len(class_sizes))
        has_missing_class = not selected_counts[group_counts > 0].all()
        if has_missing_class and can_add_group(selected_counts, group_counts):
            selected_groups.add(group)
            selected_counts += group_counts
    return np.isin(groups, list(selected_groups))


def assign_remaining_folds(labels: np.ndarray, groups: np.ndarray, is_test: np.ndarray) -> np.ndarray:
    """Distribute the training images among folds 1 to `FOLD_COUNT - 1`. The `is_test` images form the first fold.

    Leakage groups are assigned in descending order of size, each to the fold with the least of its classes.

    Returns:
        For each training image, the fold that tests on it, or 0 if that would leave a class without training images.
    """
    train_groups = groups[~is_test]
    counts_by_group: dict[int, Counter[int]] = defaultdict(Counter)
    for group, label in zip(train_groups.tolist(), labels[~is_test].tolist(), strict=True):
        counts_by_group[group][label] += 1
    class_sizes = np.bincount(labels).tolist()
    counts_by_fold = {fold: Counter[int]() for fold in range(1, FOLD_COUNT)}
    fold_sizes = dict.fromkeys(counts_by_fold, 0)
    fold_by_group = np.zeros(len(labels), dtype=int)

    shuffled_groups = _shuffle_groups(train_groups).tolist()
    for group in sorted(shuffled_groups, key=lambda group: -counts_by_group[group].total()):
        group_counts = counts_by_group[group]
        candidates = []
        for fold, fold_counts in counts_by_fold.items():
            if all(fold_counts[label] + count < class_sizes[label] for label, count in group_counts.items()):
                overlap = sum(count * fold_counts[label] / class_sizes[label] for label, count in group_counts.items())
                candidates.append((overlap, fold_sizes[fold], fold))
        if candidates:
            _, _, best_fold = min(candidates)
            counts_by_fold[best_fold].update(group_counts)
            fold_sizes[best_fold] += group_counts.total()
            fold_by_group[group] = best_fold
    return fold_by_group[train_groups]


def split_in_place(images: np.ndarray, labels: np.ndarray, is_test: np.ndarray) -> tuple[Split, Split]:
    """Reorder `images` and return the training and test splits as views of it. A copy would double the memory."""
    test_images = images[is_test]
    train_indices = np.flatnonzero(~is_test)
    train_count = len(train_indices)
    move_to_front(images, train_indices)
    images[train_count:] = test_images
    return Split(images[:train_count], labels[train_indices]), Split(images[train_count:], labels[is_test])


def _shuffle_groups(groups: np.ndarray) -> np.ndarray:
    """Return the unique values of `groups` in a fixed pseudorandom order."""
    return np.random.RandomState(_TEST_SEED).permutation(np.unique(groups))
