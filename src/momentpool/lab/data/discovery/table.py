"""The in-memory form of every table format: columns of strings, with headers and line numbers."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import NamedTuple, Self

from ...errors import LabError
from ..images.image_files import InputFile
from ..limits import MAX_IMAGES, check_sample_count
from .name_patterns import normalize_text

Row = tuple[int, list[str]]  # line number and cells; a plain tuple, since one is created for each row


class NoLabelsError(LabError):
    """The table has no identifiable label column. It may only list files, as a competition's test.csv does."""

    def __init__(self, file: object, detail: str = "") -> None:
        detail_suffix = f": {detail}" if detail else ""
        super().__init__(
            f"Cannot determine which columns of {file} contain the paths and the labels{detail_suffix}. "
            'Give them the headers "path" and "label".'
        )


class HeaderRow(NamedTuple):
    """The header row of a table, and the delimiter that produced its cells."""

    cells: list[str]  # empty strings if the table has no header row
    line_number: int = 0  # the data starts after this line
    delimiter: str = ","


class Table(NamedTuple):
    """A parsed table, stored by column."""

    headers: list[str]  # empty strings if the table has no header row
    line_numbers: list[int]
    columns: list[list[str]]
    code_page: str = ""  # the detected encoding; empty for Unicode
    embedded_images: Mapping[str, InputFile] = {}  # keyed by the cells of the first column

    @property
    def row_count(self) -> int:
        return len(self.line_numbers)

    def select_rows(self, indices: list[int]) -> Self:
        line_numbers = [self.line_numbers[index] for index in indices]
        columns = [[cells[index] for index in indices] for cells in self.columns]
        return self._replace(line_numbers=line_numbers, columns=columns)


def make_empty_table_error(file: InputFile) -> LabError:
    return LabError(f"{file} has no rows, and so no training images.")


def build_table(rows: Iterable[Row], header: HeaderRow, file: InputFile) -> Table:
    """Collect the `rows` below `header` into columns, padding short rows with empty cells."""
    headers = header.cells
    header_line_number = header.line_number
    # Concatenated tables repeat the header row.
    remaining_rows = (row for row in rows if row[0] > header_line_number and row[1] != headers)
    data_rows = list(islice(remaining_rows, MAX_IMAGES + 1))
    check_sample_count(len(data_rows), file)
    if not data_rows:
        raise make_empty_table_error(file)

    column_count = len(headers)
    for line_number, cells in data_rows:
        if any(cells[column_count:]):
            raise LabError(
                f"Cannot use {file}, line {line_number}: a row must have at most {column_count} cells, "
                f"but got {len(cells)}. Quote any cell that contains {header.delimiter!r}."
            )
    columns = [
        [cells[column] if column < len(cells) else "" for _, cells in data_rows] for column in range(column_count)
    ]
    line_numbers = [line_number for line_number, _ in data_rows]
    return Table(list(map(normalize_text, headers)), line_numbers, columns)
