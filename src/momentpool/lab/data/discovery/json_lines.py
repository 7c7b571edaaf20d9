"""Reads JSON Lines: one object per line, whose keys are the column headers."""

import json
from itertools import islice

from ...errors import LabError
from ..images.image_files import InputFile
from ..limits import MAX_IMAGES, check_cell_count, check_sample_count
from .cell_values import format_cell
from .table import HeaderRow, Table, build_table
from .text_encoding import read_text_file


def read_json_lines(file: InputFile) -> Table:
    """Return a table with a column for each key that occurs in any record."""
    text = read_text_file(file)
    numbered_lines = enumerate(text.iterate_lines(), start=1)
    nonempty_lines = ((line_number, line) for line_number, line in numbered_lines if line.strip())
    lines = list(islice(nonempty_lines, MAX_IMAGES + 1))
    check_sample_count(len(lines), file)
    records = [(line_number, _parse_record(line, line_number, file)) for line_number, line in lines]
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    check_cell_count(len(keys) * len(records), file)
    rows = ((line_number, [format_cell(record.get(key)) for key in keys]) for line_number, record in records)
    return build_table(rows, HeaderRow(keys), file)._replace(code_page=text.code_page)


def _parse_record(line: str, line_number: int, file: InputFile) -> dict[str, object]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = error.msg if isinstance(error, json.JSONDecodeError) else error
        raise LabError(f"Cannot read {file}, line {line_number}: it is not valid JSON ({reason}).") from error
    if not isinstance(record, dict):
        raise LabError(f"Cannot read {file}, line {line_number}: expected a JSON object, but got {line.strip()[:40]}")
    return record
