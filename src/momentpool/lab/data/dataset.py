"""In-memory image classification datasets, independent of the source format."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from .images.preprocess import Preprocessing


@dataclass(frozen=True)
class Split:
    """The images and labels of one split. `len(split)` is the number of images.

    Attributes:
        images: uint8 array of shape (N, H, W, C).
        labels: Integer array of shape (N,), with indices into `Dataset.class_names`.
    """

    images: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Dataset:
    """A training split and a test split, with optional cross-validation folds. `load_dataset` creates one.

    Attributes:
        name: Display name.
        attribution: Attribution and license. Empty for a custom dataset.
        class_count: Number of classes.
        train: Training split of the first fold.
        test: Test split of the first fold.
        class_names: Class names in label order. Defaults to the labels as strings.
        notes: Messages for the user, such as how the test split was made and which files were skipped.
        preprocessing: Preprocessing that converts a new file to an image like those in the splits.
        train_leakage_groups: Leakage group of each training image (see the `splits` package). None groups only
            exact duplicates.
        test_leakage_groups: Leakage group of each test image. None puts each image in its own group.
        has_groups: Whether the data defines groups, such as patients, in addition to duplicates.
        train_folds: For each training image, the fold that tests on it, or 0 if none does. None if the data has
            its own test split.
        unreserved_folds: `train_folds` before images were reserved for validation.
        leakage_clause: Clause for the verdict if the splits share leakage groups, and otherwise empty.

    Example:
        >>> from momentpool.lab.data.loading import load_dataset
        >>> dataset = load_dataset("mnist-sample")
        >>> dataset.class_names[dataset.test.labels[0]]
        '7'
    """

    name: str
    attribution: str
    class_count: int
    train: Split
    test: Split
    class_names: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    train_leakage_groups: np.ndarray | None = None
    test_leakage_groups: np.ndarray | None = None
    has_groups: bool = False
    train_folds: np.ndarray | None = None
    unreserved_folds: np.ndarray | None = None
    leakage_clause: str = ""

    def __post_init__(self) -> None:
        if not self.class_names:
            object.__setattr__(self, "class_names", tuple(str(label) for label in range(self.class_count)))

    @property
    def fold_count(self) -> int:
        """The number of cross-validation folds. Fold 0 is `train` and `test`."""
        return 1 if self.train_folds is None else 1 + int(self.train_folds.max())

    def list_test_labels(self) -> list[np.ndarray]:
        """Return the labels of the test images of each fold."""
        return self._select_test_values(self.train.labels, self.test.labels)

    def list_test_groups(self) -> list[np.ndarray]:
        """Return the leakage groups of the test images of each fold, renumbered consecutively from 0."""
        train_groups = np.arange(len(self.train)) if self.train_leakage_groups is None else self.train_leakage_groups
        test_groups = np.arange(len(self.test)) if self.test_leakage_groups is None else self.test_leakage_groups
        groups_by_fold = self._select_test_values(train_groups, test_groups)
        return [np.unique_inverse(groups).inverse_indices for groups in groups_by_fold]

    def _select_test_values(self, train_values: np.ndarray, test_values: np.ndarray) -> list[np.ndarray]:
        """Given one value per image of `train` and `test`, return the values of each fold's test images."""
        return [test_values, *(train_values[self.train_folds == fold] for fold in range(1, self.fold_count))]

    def for_seed(self, seed: int) -> Self:
        """Return the cross-validation fold that a run with `seed` trains and tests on.

        Args:
            seed: Seed of the run. Seeds cycle through the folds.

        Returns:
            A dataset with the `train` and `test` splits of that fold. For the first fold, or if there is only one,
            this is the dataset itself.

        Example:
            >>> from momentpool.lab.data.loading import load_dataset
            >>> len(load_dataset("mnist-sample").for_seed(3).test)
            2000
        """
        fold = seed % self.fold_count
        if fold == 0:
            return self
        is_test = self.train_folds == fold
        train = Split(
            images=np.concatenate([self.train.images[~is_test], self.test.images]),
            labels=np.concatenate([self.train.labels[~is_test], self.test.labels]),
        )
        test = Split(self.train.images[is_test], self.train.labels[is_test])
        return self._replace_splits(train, test)

    def take_first_images(self, count: int) -> Self:
        """Return a dataset with the first `count` training images in both splits, to build a model or time a step."""
        subset = Split(self.train.images[:count], self.train.labels[:count])
        return self._replace_splits(train=subset, test=subset)

    def _replace_splits(self, train: Split, test: Split) -> Self:
        """Return a copy with new splits, and without the leakage groups and folds that index the old splits."""
        return replace(
            self, train=train, test=test, train_leakage_groups=None, test_leakage_groups=None, train_folds=None
        )

    @property
    def folds_fingerprint(self) -> str:
        """A hash of `train_folds`, or an empty string if every seed has the same split."""
        if self.train_folds is None:
            return ""
        return hashlib.sha256(self.train_folds.astype(np.uint8).data).hexdigest()

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the pixels, labels and class names. It does not depend on the source files' names or format."""
        digest = hashlib.sha256(json.dumps([self.class_names, self.train.images.shape]).encode())
        for split in (self.train, self.test):
            digest.update(np.ascontiguousarray(split.images).data)
            digest.update(split.labels.astype("<i8").data)
        return digest.hexdigest()
