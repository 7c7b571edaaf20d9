"""Determines from its name and values whether a column or an array assigns each image to a split."""

import numpy as np

from .labels import canonicalize_label, is_determined_by
from .name_patterns import TEST, TRAIN, normalize_name, parse_split, strip_split_tokens, tokenize_name

SPLIT_HEADERS = ("split", "splits", "set", "subset", "partition")
# Under a header with one of these keywords, a single value that names a split is sufficient evidence.
_SPLIT_HEADER_KEYWORDS = {"split", "phase", "usage", "fold", "dataset"}
_BOOLEANS = {
    **dict.fromkeys(("1", "true", "yes", "x", "wahr", "vrai", "verdadero", "vero", "истина"), True),
    **dict.fromkeys(("0", "false", "no", "falsch", "faux", "falso", "ложь"), False),
}
_MAX_SPLIT_NAME_COUNT = 10


def parse_split_column(header: str, cells: list[str], labels: list[str] | None) -> list[str] | None:
    """Return a split name for each cell, or None if the column is not a split column.

    Flags are converted to names. Other cells are returned unchanged, so the caller must validate them with
    `parse_split`. `labels` is None if the label column is not known.
    """
    if normalize_name(header) in SPLIT_HEADERS:
        return cells
    values = set(cells)
    if not 1 < len(values) <= _MAX_SPLIT_NAME_COUNT:
        return None
    splits = [parse_split(cell) for cell in cells]
    if len(set(splits) - {""}) > 1 and 2 * splits.count("") < len(cells):
        return cells

    # A column with the values "test" and "control" may only repeat the label.
    varies_within_classes = labels is not None and not is_determined_by(cells, labels)
    has_test_value = any(parse_split(value) == TEST and not strip_split_tokens(value) for value in values)
    has_split_keyword = not _SPLIT_HEADER_KEYWORDS.isdisjoint(tokenize_name(header))
    if (any(splits) and has_split_keyword) or (varies_within_classes and has_test_value):
        marks_only_test_rows = len(values) == 2 and TRAIN not in splits
        return [cell or TRAIN for cell in cells] if marks_only_test_rows else cells
    return _parse_split_flags(header, cells, varies_within_classes=varies_within_classes)


def _parse_split_flags(header: str, cells: list[str], *, varies_within_classes: bool) -> list[str] | None:
    """Convert a boolean column such as "is_test" to split names.

    Without the prefix "is", the header is ambiguous: "train" may be a class in a one-hot table, and "valid" may
    mean anything.
    """
    header_tokens = tokenize_name(header)
    header_splits = set(map(parse_split, header_tokens)) - {""}
    if not header_splits or strip_split_tokens(header) not in ("", "is", "is image", "is set", "split"):
        return None
    if len(header_splits) > 1:
        return cells  # "train_test" does not say which value is which split, so the caller rejects the cells

    has_is_prefix = header_tokens[0] == "is"
    flags = parse_booleans(cells)
    if flags is None:
        return cells if has_is_prefix else None
    if has_is_prefix or (varies_within_classes and normalize_name(header) != "valid"):
        [flagged_split] = header_splits
        other_split = TEST if flagged_split == TRAIN else TRAIN
        return [flagged_split if flag else other_split for flag in flags]
    return None


def parse_booleans(cells: list[str]) -> np.ndarray | None:
    """Return `cells` as a boolean array, or None if they are not all flags or are all empty. Empty cells are False."""
    flags_by_cell = {cell: _BOOLEANS.get(canonicalize_label(cell or "0").lower()) for cell in set(cells)}
    if None in flags_by_cell.values() or not any(cells):
        return None
    return np.array([flags_by_cell[cell] for cell in cells])
