"""Adds the splits whose images have no class yet, from tables that label them, as in Tiny ImageNet and GTSRB."""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property

from ...errors import LabError
from ...formatting import format_truncated_list
from .class_tables import find_class_names
from .columns import ColumnSelector
from .file_tree import FileTree, PathParts, format_path, get_file_key, is_below, list_ancestors
from .headers import LABEL_HEADERS
from .joins import read_joined_table
from .labels import canonicalize_label
from .name_patterns import (
    NO_GROUP,
    TEST,
    TRAIN,
    VAL,
    contains_label_keyword,
    contains_prediction_keyword,
    get_path_split,
    is_evaluation_directory_name,
    is_image_name,
    is_prediction_header,
    parse_split,
)
from .path_resolver import get_path_resolver
from .samples import Sample, SampleIndex
from .table import Table
from .table_formats import TEXT_SUFFIXES, has_suffix, is_metadata_file, is_split_list_file, is_table_file
from .table_samples import InvalidRowsError, index_rows


def add_labeled_splits(
    sample_index: SampleIndex,
    tree: FileTree,
    paths: list[PathParts],
    group: str | None,
    *,
    excluded_tables: Collection[PathParts] = (),
) -> set[PathParts]:
    """Extend `sample_index` with each split that it lacks and that a table labels. Return the tables that were used."""
    labeler = _SplitLabeler(sample_index, tree, paths, group if sample_index.grouped_by else NO_GROUP)
    tables = [parts for parts in paths if parts not in excluded_tables and labeler.is_candidate_table(parts)]
    added_samples: dict[str, Sample] = {}
    used_tables: set[PathParts] = set()
    for parts in tables:
        for sample in labeler.read_samples(parts):
            used_tables.add(parts)
            if added_samples.setdefault(sample.name, sample).label != sample.label:
                table_names = format_truncated_list(list(map(format_path, sorted(used_tables))))
                raise LabError(f"{sample.name} has different labels in {table_names}. Keep one label for each image.")
            if sample.split not in sample_index.split_origins:
                sample_index.split_origins[sample.split] = f"the table {format_path(parts)}"

    sample_index.samples = [sample for sample in sample_index.samples if sample.name not in added_samples]
    sample_index.samples += added_samples.values()
    for reason, names in list(sample_index.skipped_images.items()):
        remaining_names = [name for name in names if name not in added_samples]
        if len(remaining_names) < len(names):
            del sample_index.skipped_images[reason]
            sample_index.skipped_images.setdefault("that no table labels", []).extend(remaining_names)
    return used_tables


def _count_wrapper_directories(paths: list[PathParts]) -> int:
    """Return the number of leading directories that all `paths` share."""
    first_path = min(paths)
    last_path = max(paths)
    return max(len(directory) for directory in list_ancestors(first_path[:-1]) if is_below(last_path, directory))


class _SplitLabeler:
    """Reads labels from tables for the images of `paths` that have no class in `sample_index`."""

    def __init__(self, sample_index: SampleIndex, tree: FileTree, paths: list[PathParts], group: str | None) -> None:
        self._sample_index = sample_index
        self._tree = tree
        self._paths = paths
        self._group = group
        self._missing_splits = {TRAIN, VAL, TEST} - {sample.split or TRAIN for sample in sample_index.samples}
        self._wrapper_depth = _count_wrapper_directories(paths)
        class_names = sorted({sample.label for sample in sample_index.samples})
        self._class_names_by_key = {canonicalize_label(name): name for name in class_names}

    def is_candidate_table(self, parts: PathParts) -> bool:
        """True if the file is a table that may label a required split."""
        if self._missing_splits <= {VAL} or not is_table_file(parts) or contains_prediction_keyword(parts[-1]):
            return False
        return self._get_split(parts) in ("", *self._missing_splits) and bool(self._unlabeled_images)

    def read_samples(self, parts: PathParts) -> list[Sample]:
        """Return the samples that the table at `parts` adds: none if it lists other files or has no labels."""
        table_index = self._index_unlabeled_rows(parts)
        if table_index is None:
            return []
        class_names_by_label = self._match_classes(table_index, parts)
        if not class_names_by_label:
            return []
        table_split = self._get_split(parts)
        samples = []
        for sample in table_index.samples:
            image_parts = self._unlabeled_images.get(get_file_key(sample.source))
            if image_parts is None:
                continue
            split = sample.split or self._get_split(image_parts[:-1]) or table_split
            if split in self._missing_splits:
                label = class_names_by_label[sample.label]
                samples.append(sample._replace(name="/".join(image_parts), label=label, split=split))
        if samples:
            warnings = self._sample_index.warnings
            warnings += [warning for warning in table_index.warnings if warning not in warnings]
        return samples

    @cached_property
    def _unlabeled_images(self) -> dict[str, PathParts]:
        """The images without a class, by `get_file_key`. Next to two or more classes, a directory "val" is no class."""
        class_names = self._class_names_by_key.values()
        split_names = set(filter(is_evaluation_directory_name, class_names))
        if len(class_names) - len(split_names) < 2:
            split_names = set()
        labeled_files = {sample.source for sample in self._sample_index.samples if sample.label not in split_names}
        image_paths = [parts for parts in self._paths if is_image_name(parts[-1])]
        if len(labeled_files) >= len(image_paths):
            return {}
        labeled_keys = set(map(get_file_key, labeled_files))
        unlabeled_images = {}
        for parts in image_paths:
            key = get_file_key(self._tree.get_file(parts))
            if key not in labeled_keys:
                unlabeled_images[key] = parts
        return unlabeled_images

    @cached_property
    def _unlabeled_counts(self) -> Counter[str]:
        """The number of unlabeled images in each split."""
        return Counter(self._get_split(parts[:-1]) for parts in self._unlabeled_images.values())

    def _get_split(self, parts: PathParts) -> str:
        """Return the split of a path, ignoring the wrapper directories that contain the entire dataset."""
        return get_path_split(parts[self._wrapper_depth :])

    def _index_unlabeled_rows(self, parts: PathParts) -> SampleIndex | None:
        """Index the rows that refer to unlabeled images. Return None if the table appears to be unrelated."""
        try:
            table = read_joined_table(self._tree, parts)
        except LabError:
            if self._is_label_table(parts):
                raise
            return None
        try:
            split = self._get_split(parts) or self._infer_split(table)
            table = self._select_unlabeled_rows(table, parts, split)
            if not table.row_count:
                return None
            return index_rows(
                table, self._tree, parts, self._group, class_keys=self._class_names_by_key, default_split=split
            )
        except InvalidRowsError:
            raise
        except LabError:
            return None

    def _is_label_table(self, parts: PathParts) -> bool:
        """True if the path indicates the labels of a split. A labels.txt may instead list the class names."""
        split = self._get_split(parts)
        if not split or not self._unlabeled_counts[split] or has_suffix(parts, TEXT_SUFFIXES):
            return False
        return contains_label_keyword(parts[-1]) or is_metadata_file(parts) or is_split_list_file(parts)

    def _infer_split(self, table: Table) -> str:
        """Return the split with one unlabeled image per row of `table`. It selects among files with the same name."""
        return next((split for split, count in self._unlabeled_counts.items() if count == table.row_count), "")

    def _select_unlabeled_rows(self, table: Table, parts: PathParts, split: str) -> Table:
        """Select the rows of unlabeled images. The table of a `split` also keeps unresolved rows, to report them."""
        resolver = get_path_resolver(self._tree, parts[:-1])
        selector = ColumnSelector(table, parts[-1])
        path_cells = selector.pop_paths(resolver)
        split_cells = selector.pop_splits().cells
        is_unlabeled_by_row = {}
        for row_index, (path_cell, split_cell) in enumerate(zip(path_cells, split_cells, strict=True)):
            with suppress(ValueError):
                _, file = resolver.resolve_cell(path_cell, split=parse_split(split_cell) or split)
                is_unlabeled_by_row[row_index] = get_file_key(file) in self._unlabeled_images
        if not any(is_unlabeled_by_row.values()):
            return table.select_rows([])
        keep_unresolved = bool(split)
        row_indices = [index for index in range(table.row_count) if is_unlabeled_by_row.get(index, keep_unresolved)]
        return table.select_rows(row_indices)

    def _match_classes(self, table_index: SampleIndex, parts: PathParts) -> dict[str, str]:
        """Map each label of `table_index` to its class. Return {} for predictions, placeholders or other quantities."""
        labels = {sample.label for sample in table_index.samples}
        header = table_index.label_header
        is_placeholder = len(labels) < 2 and len(table_index.samples) > 1
        if is_prediction_header(header) or is_placeholder:
            return {}

        known_count = sum(canonicalize_label(label) in self._class_names_by_key for label in labels)
        # Under an unrecognized header, most of the labels must be known classes. Otherwise one is sufficient.
        min_known_count = 1 if header in ("", *LABEL_HEADERS) else len(labels) // 2 + 1
        if known_count >= min_known_count:
            names_by_label = {label: label for label in labels}
        else:
            names_by_label = find_class_names(self._tree, parts[:-1], labels)
        if names_by_label:
            return {
                label: self._class_names_by_key.get(canonicalize_label(name), name)
                for label, name in names_by_label.items()
            }

        class_names = list(self._class_names_by_key.values())
        if header in LABEL_HEADERS or (not header and len(labels) <= len(class_names)):
            raise LabError(
                f"The labels in {self._tree.get_file(parts)} must be the classes of the other images "
                f"({format_truncated_list(class_names)}), but got {format_truncated_list(sorted(labels))}. "
                "Use the same names, or add a classes.txt with an id and a name on each line."
            )
        return {}
