"""Identifies the path, label, split and group columns of a table, from their headers and their values."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from ...errors import LabError
from ...formatting import format_truncated_list
from .headers import LABEL_HEADERS, PATH_HEADERS
from .label_column import infer_label_column, is_numeric, match_known_classes
from .labels import decode_one_hot, is_determined_by
from .masks import make_segmentation_error
from .multilabel import make_multilabel_error
from .name_patterns import (
    TRAIN,
    contains_mask_keyword,
    get_unsupported_media_type,
    is_group_header,
    normalize_name,
    normalize_text,
    parse_split,
)
from .path_resolver import PathResolver
from .split_values import SPLIT_HEADERS, parse_booleans, parse_split_column
from .table import NoLabelsError, Table
from .text_encoding import check_label_encoding
from .urls import is_image_reference

_INDEX_HEADERS = ("", "unnamed0", "index")  # as pandas writes them
_MASK_HEADERS = ("encodedpixels", "rle", "rlemask", "maskrle")
_GROUP_OR_LABEL_HEADERS = ("group", "subject", "person")
_SAMPLED_CELL_COUNT = 50


class Column(NamedTuple):
    """A selected column."""

    name: str  # for messages; empty if the column is absent or has no header
    cells: list[str]


def make_empty_column(table: Table) -> Column:
    """Return the placeholder for a column that `table` lacks."""
    return Column("", [""] * table.row_count)


def subsample_cells(cells: list[str]) -> list[str]:
    """Return the non-empty cells among at most `_SAMPLED_CELL_COUNT` evenly spaced ones."""
    step = 1 + len(cells) // _SAMPLED_CELL_COUNT
    return [cell for cell in cells[::step] if cell]


class ColumnSelector:
    """Assigns roles to the columns of `table`. Each `pop_` method removes its columns from `unused_columns`.

    Columns are referred to by index, and `source` names the table in error messages.
    """

    def __init__(self, table: Table, source: object) -> None:
        self.table = table
        self.source = source
        self.normalized_headers = [normalize_name(header) for header in table.headers]
        self.unused_columns = [
            column for column, cells in enumerate(table.columns) if any(cells) or self.normalized_headers[column]
        ]

    def pop_paths(self, resolver: PathResolver) -> list[str]:
        """Return the cells of the column that identifies each row's image."""
        if self.table.embedded_images:
            return self._pop_column(0).cells
        column = self._find_path_column(resolver)
        if self.normalized_headers[column]:
            self._find_by_header([self.normalized_headers[column]])  # raises if the header is duplicated
        return self._pop_column(column).cells

    def pop_splits(self, labels: list[str] | None = None) -> Column:
        """Return the split column, with cells for `parse_split`. `labels` defaults to `peek_labels()`."""
        named_column = self._find_by_header(SPLIT_HEADERS)
        if named_column is not None:
            return self._pop_column(named_column)

        labels = labels or self.peek_labels()
        candidates = {}
        for column in self.unused_columns:
            if self.normalized_headers[column] not in LABEL_HEADERS:
                cells = parse_split_column(self.table.headers[column], self.table.columns[column], labels)
                if cells:
                    candidates[column] = cells
        if not candidates:
            return make_empty_column(self.table)

        train_masks = {tuple(parse_split(cell) == TRAIN for cell in cells) for cells in candidates.values()}
        if len(train_masks) > 1:
            raise LabError(
                f"{self.source} must have one split column, but got {self._format_columns(list(candidates))}. "
                'Give the one to use the header "split".'
            )
        for column in candidates:
            self._pop_column(column)
        first_column = next(iter(candidates))
        return Column(self._format_column(first_column), candidates[first_column])

    def peek_labels(self) -> list[str] | None:
        """Return the cells of the column with one of `LABEL_HEADERS`, if any, and leave the column unused."""
        column = self._find_by_header(LABEL_HEADERS)
        return None if column is None else self.table.columns[column]

    def has_label_header(self) -> bool:
        return any(self.normalized_headers[column] in LABEL_HEADERS for column in self.unused_columns)

    def pop_labels(self, class_keys: Collection[str] = ()) -> Column:
        """Return the label column. Its name is the unquoted header, and is empty for one-hot columns.

        `class_keys` are the canonical labels of other splits, which identify a column that has no known header.
        """
        mask_column = self._find_by_header(_MASK_HEADERS)
        if mask_column is not None:
            raise make_segmentation_error(self.source, f"the column {self._format_column(mask_column)} contains masks")

        candidates = self._list_label_candidates()
        column = self._find_named_label_column(candidates, class_keys)
        self._check_numbered_label_columns(column, candidates)
        if column is None:
            one_hot_columns = self._find_one_hot_columns(candidates)
            if one_hot_columns:
                return Column("", self._pop_one_hot_labels(one_hot_columns))
            if len(candidates) != 1:
                return self._pop_inferred_labels(candidates, class_keys)
            column = candidates[0]

        if self._has_image_references(column):
            raise make_segmentation_error(
                self.source, f"the column {self._format_column(column)} names a file for each image"
            )
        return Column(self.table.headers[column], self._pop_label_cells(column))

    def pop_named_groups(self, header: str) -> Column:
        """Return the column `header`, which is the value of --group."""
        normalized_header = normalize_name(header)
        if normalized_header not in self.normalized_headers:
            available_headers = format_truncated_list([repr(name) for name in self.table.headers if name], 20)
            raise LabError(
                f"--group must name a column of {self.source}, but got {header!r}. "
                f"The table has {available_headers or 'no headers'}."
            )
        return self._pop_column(self.normalized_headers.index(normalized_header))

    def pop_detected_groups(self, labels: list[str]) -> Column:
        """Return a column with a group header, unless it only repeats `labels`, as "group" with case and control."""
        sort_keys = {}
        for column in self.unused_columns:
            header = self.normalized_headers[column]
            cells = self.table.columns[column]
            if not is_group_header(header) or not any(cells) or cells == labels:
                continue
            if header in _GROUP_OR_LABEL_HEADERS and is_determined_by(cells, labels):
                continue
            sort_keys[column] = (header == "group", len(set(cells)))  # prefer patients to the finer-grained studies
        if not sort_keys:
            return make_empty_column(self.table)
        return self._pop_column(min(sort_keys, key=lambda column: sort_keys[column]))

    def _find_path_column(self, resolver: PathResolver) -> int:
        """Prefer a column whose cells resolve to files, then one of image names, then one with a path header."""
        named_columns = [column for header in PATH_HEADERS for column in self._list_by_header(header)]
        index_last_columns = sorted(
            self.unused_columns, key=lambda column: self.normalized_headers[column] in _INDEX_HEADERS
        )
        sampled_cells = {
            column: subsample_cells(self.table.columns[column])
            for column in named_columns + index_last_columns
            if not self._has_target_header(column)
        }
        image_columns = [column for column in sampled_cells if self._has_image_references(column)]
        id_columns = []
        for column, cells in sampled_cells.items():
            media_type = get_unsupported_media_type(cells[0]) if cells else ""
            if media_type and not image_columns:
                raise LabError(f"{self.source} must list images, but lists {media_type}, such as {cells[0]}.")
            # Values may repeat under a path header, except under "id", which may be a patient id.
            allows_repeats = column in named_columns and self.normalized_headers[column] != "id"
            if allows_repeats or 2 * len(set(cells)) > len(cells):
                id_columns.append(column)

        for column in image_columns or id_columns:
            cells = sampled_cells[column]
            if 2 * sum(map(resolver.has_match, cells)) > len(cells):
                return column
        fallback_columns = image_columns + named_columns
        if not fallback_columns:
            raise LabError(
                f"No column of {self.source} names image files in or below its directory. Rows of numbers, such as "
                'signals or flattened pixels, are not supported. Give the column of files the header "path".'
            )
        return fallback_columns[0]

    def _list_label_candidates(self) -> list[int]:
        """Return the unused columns, without index, id and group columns where possible."""
        id_headers = (*_INDEX_HEADERS, "id")
        columns = [column for column in self.unused_columns if self.normalized_headers[column] not in id_headers]
        columns = columns or self.unused_columns
        if len(self.table.headers) <= 2:
            return columns
        return [column for column in columns if not self._has_unambiguous_group_header(column)]

    def _find_named_label_column(self, candidates: list[int], class_keys: Collection[str]) -> int | None:
        column = self._find_by_header(LABEL_HEADERS)
        if column is None:
            return None
        if self.normalized_headers[column] == "y" and "x" in self.normalized_headers and len(candidates) > 1:
            return None  # x and y are coordinates
        if class_keys and match_known_classes({column: self.table.columns[column]}, class_keys) is None:
            # "label" may contain class ids, and another column the class names.
            matched_column = self._infer_label_column(candidates, class_keys)
            if matched_column is not None:
                return matched_column
        return column

    def _check_numbered_label_columns(self, label_column: int | None, candidates: list[int]) -> None:
        """Raise for columns such as "label1" and "label2" with empty cells, which hold a varying number of labels."""
        numbered_columns = [
            column for column in candidates if re.fullmatch(r"(label|tag)s?\d", self.normalized_headers[column])
        ]
        label_columns = numbered_columns if label_column is None else [label_column, *numbered_columns]
        if len(label_columns) > 1 and any("" in self.table.columns[column] for column in numbered_columns):
            raise make_multilabel_error(self.source, f"it has the columns {self._format_columns(label_columns)}")

    def _find_one_hot_columns(self, candidates: list[int]) -> dict[int, np.ndarray]:
        """Return the values of the boolean columns, if there are several and each has a header."""
        flags_by_column = {}
        for column in candidates:
            flags = parse_booleans(self.table.columns[column])
            if flags is not None:
                flags_by_column[column] = flags
        is_one_hot = len(flags_by_column) > 1 and all(self.normalized_headers[column] for column in flags_by_column)
        return flags_by_column if is_one_hot else {}

    def _pop_one_hot_labels(self, flags_by_column: dict[int, np.ndarray]) -> list[str]:
        rows = np.column_stack(list(flags_by_column.values()))
        labels = decode_one_hot(rows, [self.table.headers[column] for column in flags_by_column])
        multilabel_rows = np.flatnonzero(rows.sum(axis=1) > 1)
        if len(multilabel_rows):
            row_index = multilabel_rows[0]
            line_number = self.table.line_numbers[row_index]
            raise make_multilabel_error(self.source, f"line {line_number} has {labels[row_index]}")
        for column in flags_by_column:
            self._pop_column(column)
        return labels

    def _pop_inferred_labels(self, candidates: list[int], class_keys: Collection[str]) -> Column:
        if not candidates:
            raise NoLabelsError(self.source)
        column = self._infer_label_column(candidates, class_keys)
        if column is None:
            raise NoLabelsError(self.source, f"the candidates are {self._format_columns(candidates, max_count=6)}")
        return Column(self.table.headers[column] or self._format_column(column), self._pop_label_cells(column))

    def _infer_label_column(self, candidates: list[int], class_keys: Collection[str]) -> int | None:
        cells_by_column = {column: self.table.columns[column] for column in candidates}
        if any(self.normalized_headers[column] for column in candidates):
            # Numbers under a header such as "Width" are never labels, even if they equal class ids.
            text_columns = {column: cells for column, cells in cells_by_column.items() if not is_numeric(cells)}
            return match_known_classes(text_columns, class_keys)
        matched_column = match_known_classes(cells_by_column, class_keys)
        return infer_label_column(cells_by_column) if matched_column is None else matched_column

    def _pop_label_cells(self, column: int) -> list[str]:
        cells = self._pop_column(column).cells
        check_label_encoding(cells, self.table.code_page, self.source)
        return list(map(normalize_text, cells))

    def _list_by_header(self, header: str) -> list[int]:
        return [column for column in self.unused_columns if self.normalized_headers[column] == header]

    def _find_by_header(self, headers: Sequence[str]) -> int | None:
        """Return the unused column with the earliest of `headers`. Raise if that header is duplicated."""
        for header in headers:
            columns = self._list_by_header(header)
            if len(columns) > 1:
                raise LabError(
                    f"{self.source} has more than one column with the header {header!r}. Rename all but one."
                )
            if columns:
                return columns[0]
        return None

    def _has_unambiguous_group_header(self, column: int) -> bool:
        header = self.normalized_headers[column]
        return is_group_header(header) and header not in _GROUP_OR_LABEL_HEADERS

    def _has_target_header(self, column: int) -> bool:
        """True for a column of labels or masks."""
        return self.normalized_headers[column] in LABEL_HEADERS or contains_mask_keyword(self.table.headers[column])

    def _has_image_references(self, column: int) -> bool:
        """True if most of the sampled cells are image paths or URLs."""
        cells = subsample_cells(self.table.columns[column])
        return 2 * sum(map(is_image_reference, cells)) > len(cells)

    def _format_column(self, column: int) -> str:
        header = self.table.headers[column]
        return repr(header) if header else f"number {column + 1}"

    def _format_columns(self, columns: list[int], max_count: int = 3) -> str:
        return format_truncated_list(list(map(self._format_column, columns)), max_count)

    def _pop_column(self, column: int) -> Column:
        self.unused_columns = [other for other in self.unused_columns if other != column]
        return Column(self._format_column(column), self.table.columns[column])
