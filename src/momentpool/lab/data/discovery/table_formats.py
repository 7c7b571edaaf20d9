"""Reads a file of any supported table format into a `Table` of strings."""

from ...errors import LabError
from ..images.image_files import InputFile
from .csv_reader import read_csv
from .file_tree import FileTree, PathParts, get_stem
from .json_lines import read_json_lines
from .name_patterns import is_split_list_name
from .parquet import read_parquet
from .table import Table
from .workbooks import read_workbook

CSV_SUFFIXES = (".csv", ".tsv")
TEXT_SUFFIXES = (".txt",)
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
PARQUET_SUFFIXES = (".parquet",)
_READERS = {
    CSV_SUFFIXES + TEXT_SUFFIXES: read_csv,
    JSON_LINES_SUFFIXES: read_json_lines,
    WORKBOOK_SUFFIXES: read_workbook,
    PARQUET_SUFFIXES: read_parquet,
}
TABLE_SUFFIXES = tuple(suffix for suffixes in _READERS for suffix in suffixes)


def has_suffix(parts: PathParts, suffixes: tuple[str, ...]) -> bool:
    return parts[-1].lower().endswith(suffixes)


def is_table_file(parts: PathParts) -> bool:
    return parts[-1].lower().endswith(TABLE_SUFFIXES)


def is_metadata_file(parts: PathParts) -> bool:
    """True for the table of Hugging Face's ImageFolder layout, which describes the images below its directory."""
    return get_stem(parts).lower() == "metadata"


def is_split_list_file(parts: PathParts) -> bool:
    """True for a table such as train.txt or train_test_split.csv."""
    return is_table_file(parts) and is_split_list_name(get_stem(parts))


def read_table(tree: FileTree, parts: PathParts) -> Table:
    """Return the table at `parts`. Each file of `tree` is parsed once, and a parsing error is cached too."""
    result = tree.get_cached((Table, parts), lambda: _parse_file(tree.get_file(parts), parts))
    if isinstance(result, LabError):
        raise result
    return result


def _parse_file(file: InputFile, parts: PathParts) -> Table | LabError:
    [reader] = (reader for suffixes, reader in _READERS.items() if has_suffix(parts, suffixes))
    try:
        return reader(file)
    except UnicodeError:
        return LabError(f'Cannot detect the text encoding of {file}. Save it again as "CSV UTF-8".')
    except LabError as error:
        return error.with_traceback(None)  # the frames would keep the file's content in memory
