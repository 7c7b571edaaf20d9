"""Converts table rows to samples. Each row has a path, a label, and optionally a split and a group."""

from collections.abc import Collection

from ...errors import LabError
from ...formatting import format_count, format_item_list, format_skipped_warnings, format_truncated_list
from ..limits import MAX_UNREADABLE_COUNT, get_max_unreadable_count
from .columns import Column, ColumnSelector, make_empty_column
from .file_tree import FileTree, PathParts, get_file_key
from .joins import read_joined_table
from .labels import canonicalize_label, find_missing_markers
from .name_patterns import NO_GROUP, TRAIN, get_path_split, normalize_name, normalize_text, parse_split
from .path_resolver import NoMatchingFileError, PathResolver, get_path_resolver
from .samples import Sample, SampleIndex
from .table import NoLabelsError, Table


class InvalidRowsError(LabError):
    """The table has path and label columns, but some of its rows are invalid."""


class InvalidSplitRowsError(InvalidRowsError):
    """The table assigns splits to the dataset's images, but some of its rows are invalid."""


def index_table(
    tree: FileTree, parts: PathParts, group: str | None, *, labels_by_file: dict[str, str] | None = None
) -> SampleIndex:
    """Read the table at `parts` and return its samples. See `index_rows` for the parameters."""
    return index_rows(read_joined_table(tree, parts), tree, parts, group, labels_by_file=labels_by_file)


def index_rows(
    table: Table,
    tree: FileTree,
    parts: PathParts,
    group: str | None,
    *,
    labels_by_file: dict[str, str] | None = None,
    class_keys: Collection[str] = (),
    default_split: str = "",
) -> SampleIndex:
    """Return a sample for each valid row of `table`.

    Args:
        table: The rows to convert.
        tree: The files that the paths refer to.
        parts: The path of the table in `tree`.
        group: The value of --group.
        labels_by_file: Known labels by `get_file_key`. If given, the table needs only a split or a group column.
        class_keys: The canonical labels of other splits, which help to identify the label column.
        default_split: Selects among files with the same name, for rows without a split.

    Raises:
        NoLabelsError: If there is no label column.
        InvalidRowsError: If a row is invalid, or too many files are missing.
    """
    file = tree.get_file(parts)
    resolver = get_path_resolver(tree, parts[:-1] if labels_by_file is None else ())
    default_split = default_split or get_path_split(parts)
    if labels_by_file is None and len(table.columns) < 2:
        raise NoLabelsError(file)

    selector = ColumnSelector(table, file)
    paths = selector.pop_paths(resolver)
    group_column = make_empty_column(table)
    if group and group != NO_GROUP:
        group_column = selector.pop_named_groups(group)
    row_labels = selector.peek_labels()
    if labels_by_file is None:
        split_column = selector.pop_splits(row_labels)
        label_column = selector.pop_labels(class_keys)
    else:
        row_labels = row_labels or make_empty_column(table).cells
        label_column = Column("", _look_up_labels(paths, row_labels, resolver, labels_by_file))
        split_column = selector.pop_splits(label_column.cells)
    labels = label_column.cells
    missing_markers = find_missing_markers(set(labels))
    if missing_markers.issuperset(labels) and len(labels) > 1:
        raise NoLabelsError(file, "every label is missing")
    if group is None:
        group_column = selector.pop_detected_groups(labels)

    splits = [parse_split(cell) for cell in split_column.cells]
    labeled_splits = {split for split, label in zip(splits, labels, strict=True) if label not in missing_markers}
    included_splits = labeled_splits | {TRAIN, ""}
    missing_group_markers = find_missing_markers(set(group_column.cells))
    samples = []
    row_errors = []
    missing_files = []
    unlabeled_paths = []
    rows = zip(table.line_numbers, paths, labels, split_column.cells, splits, group_column.cells, strict=True)
    for line_number, path, label, split_cell, split, group_cell in rows:
        if split not in included_splits:
            unlabeled_paths.append(path)
            continue
        try:
            if not path:
                raise ValueError("the path is empty")
            if label in missing_markers:
                raise ValueError(f"{path} has no label, only {label!r}" if label else f"{path} has no label")
            if not split and split_column.name:
                raise ValueError(f"the split must be train, val or test, but got {split_cell!r}")
            name = path
            image_file = table.embedded_images.get(path)
            if image_file is None:
                name, image_file = resolver.resolve_cell(path, label=label, split=split or default_split)
        except ValueError as error:
            row_errors.append(f"line {line_number}: {error}")
            if isinstance(error, NoMatchingFileError):
                missing_files.append(f"{path} (line {line_number})")
            continue
        group_key = "" if group_cell in missing_group_markers else canonicalize_label(normalize_text(group_cell))
        samples.append(Sample(name, image_file, label, split, group_key))

    # If the labels are known, the directories may contain only a subset of the images that the table lists.
    max_missing_count = get_max_unreadable_count(len(paths)) if labels_by_file is None else len(paths) - 1
    if len(row_errors) > len(missing_files) or len(missing_files) > max_missing_count:
        message = format_item_list(f"Cannot use {format_count(len(row_errors), 'row')} of {file}:", row_errors)
        if split_column.name and len(missing_files) < len(paths):
            raise InvalidSplitRowsError(message)
        raise InvalidRowsError(message)

    warnings = format_skipped_warnings(missing_files, "row", "whose file is missing", MAX_UNREADABLE_COUNT)
    warnings += format_skipped_warnings(unlabeled_paths, "image", "of a split that has no labels")
    warnings += _format_column_warnings(selector, label_column, parts[-1])
    split_origins = dict.fromkeys(labeled_splits - {""}, f"the column {split_column.name}")
    # Use directory order, so that the generated test split does not depend on the order of the rows.
    samples.sort(key=lambda sample: (sample.name.split("/"), sample.label))
    return SampleIndex(
        samples,
        warnings,
        split_origins,
        grouped_by=f"the column {group_column.name}" if group_column.name else "",
        label_header=normalize_name(label_column.name),
    )


def _look_up_labels(
    paths: list[str], row_labels: list[str], resolver: PathResolver, labels_by_file: dict[str, str]
) -> list[str]:
    """Return the known label of each row's file. `row_labels`, which may be empty, select among equal file names."""
    labels = []
    for path, row_label in zip(paths, row_labels, strict=True):
        try:
            _, file = resolver.resolve_cell(path, label=row_label)
            labels.append(labels_by_file[get_file_key(file)])
        except (ValueError, KeyError):
            labels.append(row_label or "unknown")  # `index_rows` reports an unresolved path with its line number
    return labels


def _format_column_warnings(selector: ColumnSelector, label_column: Column, file_name: str) -> list[str]:
    """Report unused columns, a label column that is not the obvious choice, and a guessed encoding."""
    table = selector.table
    warnings = []
    unused_headers = [repr(table.headers[column]) for column in selector.unused_columns if table.headers[column]]
    if unused_headers:
        column_count = format_count(len(unused_headers), "column")
        warnings.append(f"Skipped {column_count}: {format_truncated_list(unused_headers)}.")
    is_ambiguous = bool(unused_headers) or label_column.name not in table.headers
    if is_ambiguous and normalize_name(label_column.name) not in ("", "label", "class"):
        warnings.append(f"The labels are from the column {label_column.name!r}.")
    if table.code_page and not all(map(str.isascii, label_column.cells)):
        warnings.append(
            f"{file_name} is not Unicode, and was decoded as {table.code_page}. "
            'If the class names look wrong, save it as "CSV UTF-8".'
        )
    return warnings
