"""Reads CSV and other delimited text, detecting the encoding, the delimiter and the header row."""

import csv
from collections.abc import Iterator
from itertools import islice

from ...errors import LabError
from ..images.image_files import InputFile
from .headers import PREVIEW_ROW_COUNT, detect_header
from .table import Row, Table, build_table
from .text_encoding import TextFile, read_text_file

_DELIMITERS = ",;\t| "  # in order of preference


def read_csv(file: InputFile) -> Table:
    text = read_text_file(file)
    # Under a wrong code page, a letter can decode to a Unicode space, which `check_label_encoding` must see.
    strip_characters = " \t" if text.code_page else None
    try:
        previews = {
            delimiter: list(islice(_iterate_rows(text, delimiter), PREVIEW_ROW_COUNT)) for delimiter in _DELIMITERS
        }
        header = detect_header(previews, file)
        rows = _iterate_rows(text, header.delimiter, strict=True, strip_characters=strip_characters)
        return build_table(rows, header, file)._replace(code_page=text.code_page)
    except csv.Error as error:
        raise LabError(f"Cannot read {file}: {error}. Check for an unclosed quotation mark.") from error


def _iterate_rows(
    text: TextFile, delimiter: str, *, strict: bool = False, strip_characters: str | None = None
) -> Iterator[Row]:
    """Yield the non-empty rows, with `strip_characters` (by default, whitespace) stripped from each cell."""
    reader = csv.reader(text.iterate_lines(), delimiter=delimiter, skipinitialspace=True, strict=strict)
    for raw_cells in reader:
        cells = [cell.strip(strip_characters) for cell in raw_cells]
        if any(cells):
            yield reader.line_num, cells
