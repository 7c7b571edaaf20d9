"""The entry point of discovery: detects the format of a dataset path and returns its labeled samples."""

import zipfile
import zlib
from collections import Counter
from itertools import chain
from pathlib import Path

from ...errors import LabError
from ...formatting import format_count, format_skipped_warnings, format_truncated_list
from ..images.image_files import EmbeddedImage
from .auxiliary_tables import apply_auxiliary_tables
from .class_directories import index_class_directories
from .file_tree import EXTRACT_ADVICE, FileTree, PathParts, ZipTree, format_path, get_file_key
from .final_splits import finalize_splits
from .headers import LABEL_HEADERS
from .label_tables import LabelTableResult, group_tables_by_format, index_label_tables
from .labels import normalize_labels
from .name_patterns import (
    NO_GROUP,
    TEST,
    TRAIN,
    VAL,
    contains_image_keyword,
    contains_label_keyword,
    get_path_split,
    get_unsupported_media_type,
    is_image_name,
    is_serial_name,
    is_shard_name,
    normalize_text,
    parse_split,
)
from .npz import index_npz
from .samples import SampleIndex
from .split_labels import add_labeled_splits
from .table import NoLabelsError
from .table_formats import (
    CSV_SUFFIXES,
    TABLE_SUFFIXES,
    TEXT_SUFFIXES,
    has_suffix,
    is_metadata_file,
    is_split_list_file,
    is_table_file,
)
from .table_samples import index_table

_MAX_FIGURE_COUNT = 10  # image files that illustrate a dataset whose own images are embedded in tables


def discover_samples(path: Path, group: str | None) -> SampleIndex:
    """Return the samples of a custom dataset, without decoding the images.

    Args:
        path: A directory, a .zip archive, an .npz file or a table.
        group: The value of --group: a column or array name, "none" to disable grouping, or None to detect groups.

    Returns:
        An index in which the split of every sample is TRAIN or TEST. If the data defines no split, all are TRAIN.

    Raises:
        LabError: If `path` is unreadable, or is not a single-label image classification dataset.
    """
    try:
        sample_index = _index_path(path, group)
    except OSError as error:
        raise LabError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from error
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise LabError(f"Cannot read {path}: it is corrupt ({error}).") from error

    skip_warnings = []
    for reason, names in sample_index.skipped_images.items():
        skip_warnings += format_skipped_warnings(names, "image", reason)
    samples, label_warnings = normalize_labels(sample_index.samples, path, sample_index.label_header)
    sample_index.samples = samples
    sample_index.warnings = skip_warnings + sample_index.warnings + label_warnings
    if group == NO_GROUP:
        sample_index.samples = [sample._replace(group="") for sample in sample_index.samples]
        sample_index.grouped_by = ""
    finalize_splits(sample_index)
    return sample_index


def _index_path(path: Path, group: str | None) -> SampleIndex:
    suffix = path.suffix.lower()
    if path.is_dir():
        return _index_tree(FileTree(path), group)
    if suffix == ".zip":
        return _index_tree(ZipTree(path), group)
    if suffix == ".npz":
        return index_npz(path, group)
    if suffix in TABLE_SUFFIXES:
        return _index_table_file(path, group)
    advice = " Save the sheet as .xlsx." if suffix in (".xls", ".ods", ".numbers") else ""
    raise LabError(
        "The dataset must be a directory of class directories, a .zip, an .npz or a table "
        f"({', '.join(TABLE_SUFFIXES)}), but got {path}.{advice}"
    )


def _index_table_file(path: Path, group: str | None) -> SampleIndex:
    """Index the one table at `path`, with a warning if sibling tables define other splits."""
    directory = path.absolute().parent
    if contains_label_keyword(directory.name):  # the images of annotations/list.txt are outside its directory
        sample_index = index_table(FileTree(directory.parent), (directory.name, path.name), group)
    else:
        sample_index = index_table(FileTree(path.parent), (path.name,), group)
    if parse_split(path.stem) == TRAIN and not sample_index.split_origins:
        siblings = path.parent.glob(f"*{path.suffix}")
        unread_names = sorted(file.name for file in siblings if parse_split(file.stem) in (VAL, TEST))
        if unread_names:
            sample_index.warnings.append(
                f"{format_truncated_list(unread_names)} was not read. To use it too, pass the directory as the dataset."
            )
    return sample_index


def _index_tree(tree: FileTree, group: str | None) -> SampleIndex:
    """Index a directory or archive by its class directories, or else by its tables."""
    paths = tree.list_paths()
    _check_media_types(paths, tree.root)
    tables = list(dict.fromkeys(chain.from_iterable(group_tables_by_format(paths))))
    is_group_requested = group not in (None, NO_GROUP)
    if is_group_requested and not tables:
        raise LabError(f"--group names a column, but {tree.root} has no table. List its images in a CSV file.")

    try:
        directory_index = index_class_directories(tree, paths)
    except LabError as directory_error:
        if not tables or _is_training_table_missing(tables, paths):
            raise
        try:
            return _apply_other_tables(index_label_tables(tree, paths, group), tree, paths, group)
        except LabError as table_error:
            if not any(is_image_name(parts[-1]) for parts in paths):
                raise
            message = f"{table_error}\nThe directories do not define classes either: {directory_error}"
            raise LabError(message) from table_error

    if tables:
        table_result = _index_overriding_tables(directory_index, tree, paths, tables, group)
        if table_result is not None:
            return _apply_other_tables(table_result, tree, paths, group)
    _check_class_name_encoding(directory_index, tree)
    used_tables = add_labeled_splits(directory_index, tree, paths, group)
    auxiliary_tables = [parts for parts in tables if not has_suffix(parts, TEXT_SUFFIXES) or is_split_list_file(parts)]
    used_tables |= apply_auxiliary_tables(directory_index, tree, paths, auxiliary_tables, group)
    if is_group_requested and not directory_index.grouped_by.startswith("the column"):
        return index_label_tables(tree, paths, group).sample_index  # its error explains what the table lacks
    skipped_files = [
        format_path(parts) for parts in paths if parts[-1] and not is_image_name(parts[-1]) and parts not in used_tables
    ]
    directory_index.warnings += format_skipped_warnings(skipped_files, "file", "without an image extension")
    return directory_index


def _check_media_types(paths: list[PathParts], root: Path) -> None:
    """Raise for a dataset of audio, video or other non-image files. A single image may be a cover or a chart."""
    media_counts = Counter(filter(None, (get_unsupported_media_type(parts[-1]) for parts in paths)))
    if media_counts and sum(is_image_name(parts[-1]) for parts in paths) < 2:
        [(media_type, file_count)] = media_counts.most_common(1)
        raise LabError(f"{root} must contain images, but contains {media_type} ({format_count(file_count, 'file')}).")


def _check_class_name_encoding(directory_index: SampleIndex, tree: FileTree) -> None:
    undecodable_names = set(map(normalize_text, tree.undecodable_names))
    undecodable_labels = undecodable_names.intersection(sample.label for sample in directory_index.samples)
    if undecodable_labels:
        raise LabError(
            f"The class names in {tree.root} are not valid UTF-8: "
            f"{format_truncated_list(sorted(undecodable_labels))}. {EXTRACT_ADVICE}"
        )


def _is_training_table_missing(tables: list[PathParts], paths: list[PathParts]) -> bool:
    """True if there is a training directory, but tables only for val or test, which must not be trained on."""
    has_training_directory = any(get_path_split(parts[:-1]) == TRAIN for parts in paths)
    has_training_table = any(is_table_file(parts) and get_path_split(parts) == TRAIN for parts in paths)
    has_only_evaluation_tables = all(get_path_split(parts) in (VAL, TEST) for parts in tables)
    return has_training_directory and has_only_evaluation_tables and not has_training_table


def _apply_other_tables(
    table_result: LabelTableResult, tree: FileTree, paths: list[PathParts], group: str | None
) -> SampleIndex:
    """Return the samples of `table_result`, with the splits and groups that the remaining tables define."""
    sample_index, label_tables, other_tables = table_result
    add_labeled_splits(sample_index, tree, paths, group, excluded_tables=label_tables)
    if sample_index.grouped_by or not other_tables:
        group = NO_GROUP
    # Split lists apply to a single label table only.
    other_paths = [parts for parts in paths if parts not in label_tables] if len(label_tables) == 1 else []
    apply_auxiliary_tables(sample_index, tree, other_paths, other_tables, group)
    return sample_index


def _index_overriding_tables(
    directory_index: SampleIndex, tree: FileTree, paths: list[PathParts], tables: list[PathParts], group: str | None
) -> LabelTableResult | None:
    """Return the samples of the label tables if their labels take precedence over the directory names."""
    directory_names = {sample.label for sample in directory_index.samples}
    has_generic_directories = all(map(contains_image_keyword, directory_names))  # images_1 and images_2
    try:
        table_result = index_label_tables(tree, paths, group)
    except LabError as error:
        # Unless the directories are evidently not classes, the table may be unrelated or may have no labels.
        has_list_table = any(has_suffix(parts, CSV_SUFFIXES) or is_split_list_file(parts) for parts in tables)
        if has_generic_directories and has_list_table:
            raise
        has_shard_directories = has_generic_directories or all(map(is_shard_name, directory_names))
        has_label_table = any(is_metadata_file(parts) or contains_label_keyword(parts[-1]) for parts in tables)
        if has_shard_directories and has_label_table and not isinstance(error, NoLabelsError):
            raise
        return None
    samples = table_result.sample_index.samples
    is_categorical = 2 * len({sample.label for sample in samples}) <= len(samples)
    if (has_generic_directories and is_categorical) or _should_prefer_tables(directory_index, table_result):
        return table_result
    return None


def _should_prefer_tables(directory_index: SampleIndex, table_result: LabelTableResult) -> bool:
    """True if the tables' labels differ, and the directories are numbered or the tables add a split or groups.

    The "label" column of a metadata file is preferred too, as in Hugging Face's ImageFolder layout. If differing
    labels are not preferred, a warning is added to `directory_index`.
    """
    table_index, label_tables, other_tables = table_result
    if isinstance(table_index.samples[0].source, EmbeddedImage):
        return len(directory_index.samples) <= _MAX_FIGURE_COUNT < len(table_index.samples)
    if _has_equivalent_labels(directory_index, table_index):
        return False
    directory_names = {sample.label for sample in directory_index.samples}
    has_only_metadata_files = all(map(is_metadata_file, label_tables))
    if has_only_metadata_files and all(map(is_shard_name, directory_names)):
        return True
    if table_index.label_header not in ("", *LABEL_HEADERS):
        return False

    adds_split = table_index.has_evaluation_split and not directory_index.has_evaluation_split
    adds_information = (adds_split or bool(table_index.grouped_by)) and not other_tables
    is_hugging_face_layout = has_only_metadata_files and table_index.label_header in ("label", "labels")
    is_complete = len(table_index.samples) >= len(directory_index.samples)
    if ((adds_information or is_hugging_face_layout) and is_complete) or all(map(is_serial_name, directory_names)):
        return True
    directory_index.warnings.append(
        f"The classes are the directory names. {format_path(label_tables[0])} has other labels; "
        "to use those, pass it as the dataset."
    )
    return False


def _has_equivalent_labels(directory_index: SampleIndex, table_index: SampleIndex) -> bool:
    """True if the two sets of labels correspond one to one on the files that both indices contain."""
    directories_by_file = {get_file_key(sample.source): sample.label for sample in directory_index.samples}
    label_pairs = set()
    for sample in table_index.samples:
        directory_name = directories_by_file.get(get_file_key(sample.source))
        if directory_name is not None:
            label_pairs.add((directory_name, sample.label))
    directory_names = {directory_name for directory_name, _ in label_pairs}
    table_labels = {label for _, label in label_pairs}
    return len(directory_names) == len(table_labels) == len(label_pairs)
