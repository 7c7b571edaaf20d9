"""Infers the label column from the cell values, for tables without a known label header."""

import re
from collections.abc import Collection

from .labels import canonicalize_label, is_determined_by

_NUMBER_PATTERN = re.compile(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?", re.IGNORECASE)


def is_numeric(cells: list[str]) -> bool:
    """True if every non-empty cell is a number."""
    return all(_NUMBER_PATTERN.fullmatch(cell) for cell in set(cells) - {""})


def match_known_classes(cells_by_column: dict[int, list[str]], class_keys: Collection[str]) -> int | None:
    """Return the column with the highest Jaccard similarity to `class_keys`, among those that mostly contain them."""
    similarities = {}
    for column, cells in cells_by_column.items():
        keys = set(map(canonicalize_label, set(cells)))
        common_count = len(keys.intersection(class_keys))
        if 2 * common_count > len(keys):
            similarities[column] = common_count / len(keys.union(class_keys))
    return max(similarities, key=lambda column: similarities[column], default=None)


def infer_label_column(cells_by_column: dict[int, list[str]]) -> int | None:
    """Return the first column if no other could be the label, or else the only categorical text column, or None."""
    first_column = next(iter(cells_by_column))
    first_cells, *other_columns = cells_by_column.values()
    has_repeated_values = 1 < len(set(first_cells)) <= len(first_cells) / 2
    if has_repeated_values and all(is_determined_by(cells, first_cells) for cells in other_columns):
        return first_column
    if _is_categorical(first_cells) and not any(_is_alternative_label(cells, first_cells) for cells in other_columns):
        return first_column
    text_columns = [
        column for column, cells in cells_by_column.items() if _is_categorical(cells) and not is_numeric(cells)
    ]
    return text_columns[0] if len(text_columns) == 1 else None


def _is_categorical(cells: list[str]) -> bool:
    """True for repeated words, and for repeated integers that are numbered from 0 or 1."""
    values = set(cells)
    if not 1 < len(values) < len(cells):
        return False
    if not is_numeric(cells):
        return True
    return all(map(str.isdecimal, values)) and max(map(int, values)) <= len(values)


def _is_alternative_label(cells: list[str], labels: list[str]) -> bool:
    """False for a superclass, for a measurement, which has more distinct values than `labels`, and for unique text."""
    if is_determined_by(cells, labels):
        return False
    value_count = len(set(cells))
    if is_numeric(cells):
        return value_count <= len(set(labels))
    return value_count < len(cells)
