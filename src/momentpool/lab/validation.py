"""The validation split of `--validation N`, which allows tuning hyperparameters without using the test split."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from .data.dataset import Dataset, Split
from .data.splits.folds import select_groups, select_validation_images
from .data.splits.leakage_groups import find_first_occurrences, group_exact_duplicates
from .errors import LabError


class _ValidationDataset(Dataset):
    """A dataset whose `test` split was held out of the training split."""


def get_evaluation_split_name(dataset: Dataset) -> str:
    """Return "validation" for a result of `hold_out`, and "test" for any other dataset."""
    return "validation" if isinstance(dataset, _ValidationDataset) else "test"


def select_splits(dataset: Dataset, folds: bool, validation: int, stored_settings: Mapping[str, object]) -> Dataset:
    """Apply the `folds` and `validation` options to `dataset`.

    `stored_settings` are those of the output directory, and are empty for a new one. A directory whose splits were
    made without the validation reserve keeps those splits, so that it can resume.
    """
    if validation:
        if stored_settings:
            with suppress(LabError):
                without_reserve = hold_out(dataset, validation, folds=False)
                if without_reserve.fingerprint == stored_settings.get("data"):
                    return without_reserve
        return hold_out(dataset, validation, folds=folds)

    without_reserve = replace(dataset, train_folds=dataset.unreserved_folds)
    if dataset.fold_count > 1 and without_reserve.folds_fingerprint == stored_settings.get("folds"):
        dataset = without_reserve
    if not folds or dataset.fold_count == 1:
        return replace(dataset, train_folds=None)
    split_note, *other_notes = dataset.notes
    folds_note = (
        f"That is the first of {dataset.fold_count} cross-validation folds, and the counts above are for that fold. "
        "Each seed tests on the next fold, and trains on the rest."
    )
    return replace(dataset, notes=(split_note, folds_note, *other_notes))


def hold_out(dataset: Dataset, count: int, *, folds: bool = True) -> Dataset:
    """Replace the test split with a validation split that is held out of the training split.

    The selection is deterministic and stratified by class. Duplicates and the images of one group, such as a patient,
    stay in the same split, so the validation split may have a few more or fewer than `count` images.

    Args:
        dataset: Result of `load_dataset`.
        count: Number of images to hold out. With 0, `dataset` is returned unchanged.
        folds: If true and `dataset` has cross-validation folds, select only among the images that no fold tests on.
            There may be fewer than `count` of them. If false, select among all training images.

    Returns:
        A dataset whose `test` split has the held-out images, and whose `train` split has the other training images.

    Raises:
        LabError: If nothing can be held out, or if a class would have no training images.

    Example:
        >>> from momentpool.lab.data.loading import load_dataset
        >>> dataset = hold_out(load_dataset("mnist-sample"), 500)
        >>> len(dataset.train), len(dataset.test)
        (4500, 500)
    """
    if not count:
        return dataset
    if not folds:
        dataset = replace(dataset, train_folds=None)
    images = dataset.train.images
    labels = dataset.train.labels
    leakage_groups = dataset.train_leakage_groups
    if leakage_groups is None:
        leakage_groups = group_exact_duplicates(images)

    if dataset.fold_count > 1 and count < len(labels):
        is_reserved = np.asarray(dataset.train_folds) == 0
        is_held_out = _select_reserved_images(labels, leakage_groups, is_reserved, count)
    elif dataset.has_groups and count < len(labels):
        is_held_out = select_groups(labels, leakage_groups, fraction=count / len(labels))
    else:
        is_held_out = select_validation_images(labels, leakage_groups, count)
    _check_validation_split(dataset, is_held_out, count)

    note = _format_validation_note(dataset, actual_count=int(is_held_out.sum()), requested_count=count)
    return _ValidationDataset(
        name=f"{dataset.name} (validation)",
        attribution=dataset.attribution,
        class_count=dataset.class_count,
        class_names=dataset.class_names,
        train=Split(images[~is_held_out], labels[~is_held_out]),
        test=Split(images[is_held_out], labels[is_held_out]),
        test_leakage_groups=leakage_groups[is_held_out],
        notes=(note, *dataset.notes),
        preprocessing=dataset.preprocessing,
    )


def _select_reserved_images(
    labels: np.ndarray, leakage_groups: np.ndarray, is_reserved: np.ndarray, count: int
) -> np.ndarray:
    """Return a mask of about `count` reserved images.

    A very small class can be entirely reserved. Its leakage groups are excluded, because training needs them.
    """
    fully_reserved_labels = np.setdiff1d(labels, labels[~is_reserved])
    excluded_groups = leakage_groups[np.isin(labels, fully_reserved_labels)]
    candidates = np.flatnonzero(is_reserved & ~np.isin(leakage_groups, excluded_groups))
    if not len(candidates):
        raise LabError(
            "There are too few images or groups to keep --validation separate from every cross-validation fold. "
            "Pass --no-folds, both now and when you test."
        )
    candidate_labels = labels[candidates]
    candidate_groups = find_first_occurrences(leakage_groups[candidates].tolist())
    is_held_out = np.zeros(len(labels), dtype=bool)
    is_held_out[candidates] = select_validation_images(candidate_labels, candidate_groups, count)

    # A few large groups can reach `count` before every class is represented.
    if count >= len(np.unique(labels)):
        for label in np.unique(candidate_labels):
            if label not in labels[is_held_out]:
                first_candidate = candidates[candidate_labels == label][0]
                is_held_out |= leakage_groups == leakage_groups[first_candidate]
    return is_held_out


def _check_validation_split(dataset: Dataset, is_held_out: np.ndarray, count: int) -> None:
    """Raise unless the validation split is non-empty and every class keeps a training image."""
    if not is_held_out.any():
        raise LabError(f"--validation {count} cannot hold out a complete group and keep a training group per class.")
    labels = dataset.train.labels
    missing_labels = np.setdiff1d(labels, labels[~is_held_out]).tolist()
    if missing_labels:
        raise LabError(
            f"--validation {count} leaves none of the {len(labels):,} training images "
            f"for the class {dataset.class_names[missing_labels[0]]!r}."
        )


def _format_validation_note(dataset: Dataset, actual_count: int, requested_count: int) -> str:
    note = (
        f'This is a validation run: every "test" metric is measured on {actual_count:,} images held out of the '
        "training set, and the test split was not used."
    )
    if dataset.fold_count > 1:
        note += " No cross-validation fold tests on these images."
        if actual_count < requested_count:
            note += f" There are no more such images, although --validation is {requested_count}."
    elif dataset.unreserved_folds is not None:
        note += " Pass --no-folds for the final test too, because the other folds contain these images."
    return note
