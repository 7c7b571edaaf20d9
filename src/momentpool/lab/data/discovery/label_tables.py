"""Selects the tables of a directory or archive that label its images, and concatenates their samples."""

import posixpath
import re
from collections.abc import Hashable
from typing import NamedTuple

from ...errors import LabError
from ...formatting import format_skipped_warnings, format_truncated_list
from ..limits import check_sample_count
from .columns import ColumnSelector, subsample_cells
from .file_tree import FileTree, PathParts, format_path, get_stem
from .joins import read_joined_table
from .name_patterns import (
    NO_GROUP,
    TRAIN,
    contains_label_keyword,
    get_path_split,
    normalize_name,
    tokenize_name,
)
from .path_resolver import get_path_resolver
from .samples import SampleIndex
from .table import NoLabelsError
from .table_formats import (
    CSV_SUFFIXES,
    JSON_LINES_SUFFIXES,
    PARQUET_SUFFIXES,
    TEXT_SUFFIXES,
    WORKBOOK_SUFFIXES,
    has_suffix,
    is_metadata_file,
    is_split_list_file,
    is_table_file,
)
from .table_samples import index_table


class LabelTableResult(NamedTuple):
    """Samples that were labeled by tables, and the paths of the tables that were considered."""

    sample_index: SampleIndex
    label_tables: list[PathParts]
    other_tables: list[PathParts]  # of the same format; they may assign splits or groups


def group_tables_by_format(paths: list[PathParts]) -> list[list[PathParts]]:
    """Return the outermost tables of each format, in order of preference, without a competition's submission file."""
    tables = [parts for parts in paths if is_table_file(parts) and "submission" not in tokenize_name(parts[-1])]

    def select_tables(suffixes: tuple[str, ...]) -> list[PathParts]:
        return [parts for parts in tables if has_suffix(parts, suffixes)]

    text_files = select_tables(TEXT_SUFFIXES)
    table_groups = [
        select_tables(CSV_SUFFIXES),
        [parts for parts in text_files if is_split_list_file(parts)],
        select_tables(JSON_LINES_SUFFIXES),
        select_tables(WORKBOOK_SUFFIXES),
        select_tables(PARQUET_SUFFIXES),
        [parts for parts in text_files if contains_label_keyword(parts[-1]) or get_stem(parts) == "list"],
    ]
    return [_select_outermost_paths(table_group) for table_group in table_groups if table_group]


def index_label_tables(tree: FileTree, paths: list[PathParts], group: str | None) -> LabelTableResult:
    """Index the first format whose tables have labels. An error in tables that do list images is raised at once."""
    errors = []
    fallback_results = []  # results in which no label repeats, so that the labels are probably ids
    for table_group in group_tables_by_format(paths):
        tables = _add_training_tables(table_group, paths)
        label_tables = _select_label_tables(tree, tables)
        other_tables = [parts for parts in tables if parts not in label_tables]
        is_group_in_other_table = group and any(_has_column(tree, parts, group) for parts in other_tables)
        try:
            sample_index = _index_tables(tree, label_tables, NO_GROUP if is_group_in_other_table else group)
        except LabError as error:
            if not isinstance(error, NoLabelsError) and any(_inspect_columns(tree, parts) for parts in tables):
                raise
            errors.append(error)
            continue
        result = LabelTableResult(sample_index, label_tables, other_tables)
        if len({sample.label for sample in sample_index.samples}) < len(sample_index.samples):
            return result
        fallback_results.append(result)
    if fallback_results:
        return fallback_results[0]
    raise errors[0]


def _select_outermost_paths(paths: list[PathParts]) -> list[PathParts]:
    min_depth = min(map(len, paths))
    return [parts for parts in paths if len(parts) == min_depth]


def _add_training_tables(tables: list[PathParts], paths: list[PathParts]) -> list[PathParts]:
    """If `tables` cover only val and test, add the training tables, which may be deeper or in another format."""
    if any(get_path_split(parts) in ("", TRAIN) for parts in tables):
        return tables
    training_tables = [parts for parts in paths if is_table_file(parts) and get_path_split(parts) == TRAIN]
    table_groups = group_tables_by_format(training_tables)
    return tables + table_groups[0] if table_groups else tables


def _select_label_tables(tree: FileTree, tables: list[PathParts]) -> list[PathParts]:
    """Among unrelated `tables`, select the only one that has both files and a label header. Otherwise keep all."""
    if TRAIN in map(get_path_split, tables) or _is_one_sharded_table(tables):
        return tables
    labeled_tables = []
    for parts in tables:
        selector = _inspect_columns(tree, parts)
        if selector is not None and selector.has_label_header():
            labeled_tables.append(parts)
    return labeled_tables if len(labeled_tables) == 1 else tables


def _inspect_columns(tree: FileTree, parts: PathParts) -> ColumnSelector | None:
    """Return a selector with the path column removed, or None if the table is unreadable or lists no images."""
    try:
        selector = ColumnSelector(read_joined_table(tree, parts), parts[-1])
        resolver = get_path_resolver(tree, parts[:-1])
        path_cells = selector.pop_paths(resolver)
    except LabError:
        return None
    has_images = selector.table.embedded_images or any(map(resolver.has_match, subsample_cells(path_cells)))
    return selector if has_images else None


def _has_column(tree: FileTree, parts: PathParts, header: str) -> bool:
    selector = _inspect_columns(tree, parts)
    return selector is not None and normalize_name(header) in selector.normalized_headers


def _is_one_sharded_table(tables: list[PathParts]) -> bool:
    return len(set(map(_get_shard_key, tables))) == 1


def _get_shard_key(parts: PathParts) -> Hashable:
    """Return a key that is equal for train-00000-of-00002.parquet and its siblings, or for all metadata files."""
    if is_metadata_file(parts) and not has_suffix(parts, PARQUET_SUFFIXES):
        return parts[-1]
    if has_suffix(parts, PARQUET_SUFFIXES + JSON_LINES_SUFFIXES):
        return parts[:-1], re.sub(r"\d+(-of-\d+(-[0-9a-f]+)?)?", "", parts[-1])
    return parts


def _assign_table_splits(tree: FileTree, tables: list[PathParts]) -> dict[PathParts, str]:
    """Map each table to be read to its split, which may be "". Raise if `tables` are alternatives to each other."""
    if all(map(is_metadata_file, tables)):
        splits = {parts: get_path_split(parts) for parts in tables}
    else:
        splits = {parts: get_path_split(parts[-2:]) for parts in tables}  # the file name, or else its directory
    has_training_table = TRAIN in splits.values()
    if not has_training_table and _is_one_sharded_table(tables):
        has_one_split = len(set(splits.values())) == 1
        return dict.fromkeys(tables, "") if has_one_split else splits

    splits = {parts: split for parts, split in splits.items() if split}
    distinct_tables = {(split, _get_shard_key(parts)) for parts, split in splits.items()}
    if not has_training_table or len(set(splits.values())) < len(distinct_tables):
        raise LabError(
            f"{tree.root} has multiple tables: {format_truncated_list(list(map(format_path, tables)))}. "
            "Pass the one to use as the dataset."
        )
    return splits


def _index_tables(tree: FileTree, tables: list[PathParts], group: str | None) -> SampleIndex:
    """Index one table, or one table per split. Each table may consist of several shards."""
    if len(tables) == 1:
        sample_index = index_table(tree, tables[0], group)
        sample_index.warnings.insert(0, f"The labels are from {format_path(tables[0])}.")
        return sample_index

    splits = _assign_table_splits(tree, tables)
    skipped_tables = [format_path(parts) for parts in tables if parts not in splits]
    warnings = format_skipped_warnings(skipped_tables, "table", "not named after a split")
    combined_index = SampleIndex([], warnings)
    for parts in sorted(splits, key=lambda parts: splits[parts] != TRAIN):
        split = splits[parts]
        try:
            table_index = index_table(tree, parts, group)
        except NoLabelsError:
            if split in ("", TRAIN):
                raise
            combined_index.warnings.append(f"Skipped {format_path(parts)}, which has no labels.")
            continue
        combined_index.samples += [
            sample._replace(name=posixpath.join(*parts[:-1], sample.name), split=sample.split or split)
            for sample in table_index.samples
        ]
        check_sample_count(len(combined_index.samples), tree.root)
        combined_index.warnings += [
            warning for warning in table_index.warnings if warning not in combined_index.warnings
        ]
        if table_index.split_origins:
            combined_index.split_origins |= table_index.split_origins
        elif split:
            shard_names = [format_path(shard) for shard, shard_split in splits.items() if shard_split == split]
            combined_index.split_origins[split] = f"the table {format_truncated_list(shard_names, 1)}"
        combined_index.grouped_by = combined_index.grouped_by or table_index.grouped_by
        combined_index.label_header = table_index.label_header
    return combined_index
