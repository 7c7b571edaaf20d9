"""Finds the names of numbered classes in a table such as classes.txt."""

import re

from ...errors import LabError
from .file_tree import FileTree, PathParts, get_stem, list_ancestors
from .labels import canonicalize_label
from .name_patterns import normalize_name, normalize_text
from .table_formats import TEXT_SUFFIXES, has_suffix, is_table_file, read_table
from .text_encoding import read_text_file

_CLASS_TABLE_STEM_PATTERN = re.compile(
    r"classes|categories|wnids|(class|label|category)(names|map|mapping|list|index|ids)"
)
_NUMBERED_LINE_PATTERN = re.compile(r"(?P<id>\d+)[\s,;:]+(?P<name>.+)")


def find_class_names(tree: FileTree, directory: PathParts, class_ids: set[str]) -> dict[str, str]:
    """Map each of `class_ids` to a distinct name from a table in or above `directory`, or return an empty dict."""
    keys_by_id = {class_id: canonicalize_label(class_id) for class_id in class_ids}
    required_keys = set(keys_by_id.values())
    paths = (parts for ancestor in list_ancestors(directory) for parts in tree.list_directory(ancestor))
    for parts in filter(_is_class_table_file, paths):
        try:
            names_by_key = _read_class_names(tree, parts, required_keys)
        except (LabError, UnicodeError):
            continue  # an unrelated file
        has_distinct_names = len(set(map(canonicalize_label, names_by_key.values()))) == len(names_by_key)
        if has_distinct_names and names_by_key.keys() >= required_keys:
            return {class_id: names_by_key[key] for class_id, key in keys_by_id.items()}
    return {}


def _is_class_table_file(parts: PathParts) -> bool:
    return is_table_file(parts) and bool(_CLASS_TABLE_STEM_PATTERN.fullmatch(normalize_name(get_stem(parts))))


def _read_class_names(tree: FileTree, parts: PathParts, required_keys: set[str]) -> dict[str, str]:
    """Return the class names by canonical id. A line of a .txt file is not split, since a name may contain spaces."""
    is_text_file = has_suffix(parts, TEXT_SUFFIXES)
    if is_text_file:
        raw_lines = read_text_file(tree.get_file(parts)).iterate_lines()
        lines = [line for line in map(normalize_text, raw_lines) if line]
    else:
        lines = _read_rows_as_lines(tree, parts)

    matches = [match for match in map(_NUMBERED_LINE_PATTERN.fullmatch, lines) if match]
    if len(matches) >= len(lines) - 1 and len(matches) > 1:
        return {canonicalize_label(match["id"]): match["name"] for match in matches}
    # Names without ids are numbered from 0 or from 1, and only the first or the last id distinguishes the two.
    if is_text_file and ("0" in required_keys or str(len(lines)) in required_keys):
        first_id = 0 if "0" in required_keys else 1
        return {str(class_id): line for class_id, line in enumerate(lines, start=first_id)}
    return {}


def _read_rows_as_lines(tree: FileTree, parts: PathParts) -> list[str]:
    """Format the first two cells of each row as "id name"."""
    table = read_table(tree, parts)
    rows = [table.headers[:2], *zip(*table.columns[:2], strict=True)]  # the first class may be parsed as the header
    id_first_rows = (sorted(row, key=lambda cell: not cell.isdecimal()) for row in rows if any(row))
    return [normalize_text(" ".join(row)) for row in id_first_rows]
