"""Joins a table that identifies images by id with the table that maps those ids to files, as in CUB-200-2011."""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ...errors import LabError
from .class_tables import find_class_names
from .file_tree import FileTree, PathParts, get_stem, list_ancestors
from .headers import LABEL_HEADERS
from .labels import canonicalize_label
from .name_patterns import (
    contains_label_keyword,
    contains_mask_keyword,
    contains_prediction_keyword,
    normalize_name,
    parse_split,
    tokenize_name,
)
from .split_values import parse_booleans
from .table import Table
from .table_formats import is_table_file, read_table
from .urls import is_image_reference

_ID_HEADERS = {"id", "imageid", "imgid", "fileid", "photoid"}
_MAX_SEARCHED_TABLE_COUNT = 30  # per directory
_MIN_TRAIN_FRACTION = 0.4  # if fewer rows are flagged, the flag more probably marks the test split


class _IdMap(NamedTuple):
    """A mapping from image ids to paths, read from two columns of a table."""

    header: str  # the normalized header of the id column; empty in a table without headers
    paths: dict[str, str]  # by canonical id


def read_joined_table(tree: FileTree, parts: PathParts) -> Table:
    """Return the table at `parts`, with its id column replaced by paths if another table maps the ids to files."""
    return tree.get_cached((_IdMap, parts), lambda: _join_table(tree, parts))


def _join_table(tree: FileTree, parts: PathParts) -> Table:
    table = read_table(tree, parts)
    stem = get_stem(parts)
    if _has_split_flags(table, stem):
        return table._replace(headers=["path", _infer_header(stem, table.columns[1])])
    if table.embedded_images or _find_file_columns(table) or _is_class_table(table):
        return table
    for directory in list_ancestors(parts[:-1]):
        id_maps = tree.get_cached((_IdMap, "directory", directory), partial(_read_id_maps, tree, directory))
        for id_map in id_maps:
            id_column = _find_id_column(table, id_map)
            if id_column is not None:
                joined_table = _replace_image_ids(table, id_column, id_map, stem)
                return _replace_class_ids(joined_table, tree, parts[:-1])
    return table


def _has_split_flags(table: Table, stem: str) -> bool:
    """True for a train_test_split.txt without headers, which has a path and a 0 or 1 on each line."""
    if table.headers != ["", ""] or normalize_name(stem) != "traintestsplit":
        return False
    return _find_file_columns(table) == [0] and parse_booleans(table.columns[1]) is not None


def _find_file_columns(table: Table) -> list[int]:
    return [column for column, cells in enumerate(table.columns) if any(map(is_image_reference, cells[:10]))]


def _is_class_table(table: Table) -> bool:
    """True for a one-to-one mapping of ids to values. Those are class ids, which may equal image ids."""
    return len(table.columns) == 2 and all(len(set(cells)) == table.row_count for cells in table.columns)


def _read_id_maps(tree: FileTree, directory: PathParts) -> list[_IdMap]:
    """Read the tables in `directory`, except those named after a split, since each split may number from 0."""
    table_paths = [
        parts
        for parts in tree.list_directory(directory)
        if is_table_file(parts) and not parse_split(parts[-1]) and not contains_prediction_keyword(parts[-1])
    ]
    id_maps = []
    for parts in table_paths[:_MAX_SEARCHED_TABLE_COUNT]:
        with suppress(LabError, OSError):  # an unrelated file
            id_maps += _build_id_maps(read_table(tree, parts))
    return id_maps


def _build_id_maps(table: Table) -> list[_IdMap]:
    """Return a mapping for each column of unique values, if `table` has a column of files."""
    file_columns = [column for column in _find_file_columns(table) if not contains_mask_keyword(table.headers[column])]
    if not file_columns:
        return []
    paths = table.columns[file_columns[0]]
    id_maps = []
    for column, cells in enumerate(table.columns):
        header = normalize_name(table.headers[column])
        is_candidate = column not in file_columns and (bool(header) or not any(table.headers))
        if is_candidate and len(set(cells)) == len(cells):
            paths_by_id = dict(zip(map(canonicalize_label, cells), paths, strict=True))
            id_maps.append(_IdMap(header, paths_by_id))
    return id_maps


def _find_id_column(table: Table, id_map: _IdMap) -> int | None:
    """Return the column that mostly contains ids of `id_map` and has its header, or is first if a header is absent."""
    for column, header in enumerate(map(normalize_name, table.headers)):
        has_only_id_headers = {header, id_map.header} - {""} <= _ID_HEADERS
        if header and id_map.header:
            is_candidate = header == id_map.header or has_only_id_headers
        else:
            is_candidate = column == 0 and has_only_id_headers
        cells = table.columns[column]
        if is_candidate and 2 * sum(canonicalize_label(cell) in id_map.paths for cell in cells) > len(cells):
            return column
    return None


def _replace_image_ids(table: Table, id_column: int, id_map: _IdMap, stem: str) -> Table:
    """Replace `id_column` with a column "path". An unknown id becomes an empty path, which is reported with its row."""
    paths = [id_map.paths.get(canonicalize_label(cell), "") for cell in table.columns[id_column]]
    other_columns = [column for column in range(len(table.columns)) if column != id_column]
    headers = [table.headers[column] for column in other_columns]
    columns = [table.columns[column] for column in other_columns]
    if headers == [""]:
        headers = [_infer_header(stem, columns[0])]
    return table._replace(headers=["path", *headers], columns=[paths, *columns])


def _infer_header(stem: str, cells: list[str]) -> str:
    """Return a header for a table's only value column, based on the `stem` of the file name."""
    if tokenize_name(stem)[:1] == ("is",):
        return stem
    if "split" in normalize_name(stem) and not parse_split(stem):
        flags = parse_booleans(cells)
        return "is_train" if flags is not None and flags.mean() >= _MIN_TRAIN_FRACTION else "split"
    return "label" if contains_label_keyword(stem) or parse_split(stem) else stem


def _replace_class_ids(table: Table, tree: FileTree, directory: PathParts) -> Table:
    """Replace class ids with names, if a table such as classes.txt in or above `directory` defines them."""
    columns = list(table.columns)
    for column, header in enumerate(table.headers):
        if normalize_name(header) in LABEL_HEADERS:
            names_by_id = find_class_names(tree, directory, set(columns[column]) - {""})
            if names_by_id:
                columns[column] = [names_by_id.get(cell, cell) for cell in columns[column]]
    return table._replace(columns=columns)
