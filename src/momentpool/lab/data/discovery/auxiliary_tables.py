"""Assigns splits or groups from tables to samples that already have labels, from directories or another table."""

from ...errors import LabError
from ...formatting import format_skipped_warnings, format_truncated_list
from .file_tree import FileTree, PathParts, format_path, get_file_key, get_stem
from .name_patterns import TEST, TRAIN, VAL, parse_split
from .samples import SampleIndex
from .table_formats import is_split_list_file, read_table
from .table_samples import InvalidSplitRowsError, index_table


def apply_auxiliary_tables(
    sample_index: SampleIndex, tree: FileTree, paths: list[PathParts], tables: list[PathParts], group: str | None
) -> set[PathParts]:
    """Add splits and groups to `sample_index` in place, and return the paths of the tables that were used.

    The candidates are `tables`, which may be unrelated to the images, and split lists such as train.txt in `paths`.
    """
    needs_split = not sample_index.has_evaluation_split
    split_lists = list(filter(is_split_list_file, paths)) if needs_split else []
    if not split_lists and not tables:
        return set()
    indices_by_table = _index_usable_tables(sample_index, tree, split_lists, tables, group)

    group_tables = {parts: table_index for parts, table_index in indices_by_table.items() if table_index.grouped_by}
    if group_tables:
        _assign_groups(sample_index, group_tables)
    split_tables = {}
    if needs_split and any(table_index.has_evaluation_split for table_index in indices_by_table.values()):
        split_tables = {
            parts: table_index for parts, table_index in indices_by_table.items() if table_index.split_origins
        }
        _assign_splits(sample_index, split_tables, tree)
    return group_tables.keys() | split_tables.keys()


def _index_usable_tables(
    sample_index: SampleIndex, tree: FileTree, split_lists: list[PathParts], tables: list[PathParts], group: str | None
) -> dict[PathParts, SampleIndex]:
    """Index the tables that are valid. Raise if skipping an invalid table would lose the dataset's own split."""
    labels_by_file = {get_file_key(sample.source): sample.label for sample in sample_index.samples}
    splits_by_list = {parts: parse_split(get_stem(parts)) for parts in split_lists}
    is_single_list = len(split_lists) == 1 and all(splits_by_list.values())  # a single test.txt may be unrelated
    indices_by_table = {}
    split_errors = {}
    for parts in dict.fromkeys(split_lists + tables):
        try:
            if read_table(tree, parts).embedded_images:
                continue
            table_index = index_table(tree, parts, group, labels_by_file=labels_by_file)
        except LabError as error:
            if isinstance(error, InvalidSplitRowsError) or (parts in split_lists and not is_single_list):
                split_errors[parts] = error
            continue
        split = splits_by_list.get(parts)
        if split and not table_index.split_origins:
            table_index.samples = [sample._replace(split=split) for sample in table_index.samples]
            table_index.split_origins = {split: f"the table {format_path(parts)}"}
        indices_by_table[parts] = table_index

    has_split = any(index.has_evaluation_split for index in (sample_index, *indices_by_table.values()))
    if split_errors and not has_split:
        parts, first_error = next(iter(split_errors.items()))
        raise LabError(
            f"{first_error}\n{format_path(parts)} appears to define the split of {tree.root}. Fix it, or move it away."
        )
    return indices_by_table


def _assign_groups(sample_index: SampleIndex, indices_by_table: dict[PathParts, SampleIndex]) -> None:
    groups_by_file = {
        get_file_key(sample.source): sample.group
        for table_index in indices_by_table.values()
        for sample in table_index.samples
    }
    sample_index.samples = [
        sample._replace(group=groups_by_file.get(get_file_key(sample.source), "")) for sample in sample_index.samples
    ]
    parts, first_index = next(iter(indices_by_table.items()))
    sample_index.grouped_by = f"{first_index.grouped_by} of {format_path(parts)}"


def _assign_splits(sample_index: SampleIndex, indices_by_table: dict[PathParts, SampleIndex], tree: FileTree) -> None:
    """Assign the listed splits. Unlisted images are training images if no table lists any, and else are skipped."""
    splits_by_file: dict[str, str] = {}
    for table_index in indices_by_table.values():
        for sample in table_index.samples:
            key = get_file_key(sample.source)
            previous_split = splits_by_file.setdefault(key, sample.split)
            if previous_split == sample.split:
                continue
            if TEST in (previous_split, sample.split):
                raise LabError(
                    f"The tables in {tree.root} assign {sample.name} to two splits, {previous_split} and "
                    f"{sample.split}. Keep one set of tables."
                )
            splits_by_file[key] = VAL  # one of the lists is "trainval"

    sample_index.split_origins = {
        split: f"the table {format_path(parts)}"
        for parts, table_index in indices_by_table.items()
        for split in table_index.split_origins
    }
    default_split = "" if TRAIN in sample_index.split_origins else TRAIN
    samples = [
        sample._replace(split=splits_by_file.get(get_file_key(sample.source), default_split))
        for sample in sample_index.samples
    ]
    sample_index.samples = [sample for sample in samples if sample.split]
    unlisted_names = [sample.name for sample in samples if not sample.split]
    table_names = format_truncated_list(list(map(format_path, indices_by_table)))
    sample_index.warnings += format_skipped_warnings(unlisted_names, "image", f"not listed in {table_names}")
