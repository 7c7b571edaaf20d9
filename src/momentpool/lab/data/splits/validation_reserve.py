"""Reserves training images for `--validation`, so that no fold tests on images used to tune hyperparameters."""

from collections import Counter

import numpy as np

from .folds import FOLD_COUNT

_SEED = 2016


def reserve_for_validation(labels: np.ndarray, groups: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Return `folds` with a fifth of each class's leakage groups set to 0, which no fold tests on.

    A class with several groups reserves at least one, unless that would empty a fold.
    """
    _, first_indices, inverse_indices = np.unique(groups, return_index=True, return_inverse=True)
    group_folds = folds[first_indices]
    group_labels = labels[first_indices]
    fold_sizes = Counter(group_folds.tolist())
    shuffled_groups = np.random.RandomState(_SEED).permutation(len(first_indices))
    for label in np.unique(group_labels):
        class_groups = shuffled_groups[group_labels[shuffled_groups] == label]
        if len(class_groups) == 1:
            continue
        candidates = {fold: class_groups[group_folds[class_groups] == fold].tolist() for fold in fold_sizes if fold}
        reserve_count = max(1, round(len(class_groups) / FOLD_COUNT))
        for _ in range(reserve_count):
            # Take from the fold with the most groups of this class. Every fold must keep a group to test on.
            eligible_folds = [fold for fold in candidates if candidates[fold] and fold_sizes[fold] > 1]
            if not eligible_folds:
                break
            fold = max(eligible_folds, key=lambda fold: (len(candidates[fold]), fold_sizes[fold]))
            group_folds[candidates[fold].pop()] = 0
            fold_sizes[fold] -= 1
    return group_folds[inverse_indices]
