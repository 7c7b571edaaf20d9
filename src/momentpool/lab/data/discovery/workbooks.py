"""Reads an Excel workbook that has either one sheet that lists images, or one sheet per split."""

import zipfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from ...errors import LabError
from ...formatting import format_truncated_list
from ..images.image_files import InputFile
from ..limits import check_cell_count, check_table_size
from .cell_values import format_cell
from .headers import PATH_HEADERS, PREVIEW_ROW_COUNT, detect_header
from .name_patterns import normalize_name, parse_split
from .table import Row, Table, build_table
from .urls import is_image_reference


def read_workbook(file: InputFile) -> Table:
    """Return the sheet that lists images, or the concatenation of the sheets that are named after splits."""
    all_sheets = _read_sheets(file)
    if not all_sheets:
        raise LabError(f"{file} has no visible sheet with rows.")
    sheets = {name: table for name, table in all_sheets.items() if _has_file_column(table)} or all_sheets
    first_table, *other_tables = sheets.values()
    if not other_tables:
        return first_table
    if not all(map(parse_split, sheets)) or any(table.headers != first_table.headers for table in other_tables):
        raise LabError(
            f"{file} has multiple sheets: {format_truncated_list(list(map(repr, sheets)))}. "
            "Keep one, or name them after their splits and give them the same columns."
        )
    return _concatenate_splits(sheets)


def _read_sheets(file: InputFile) -> dict[str, Table]:
    """Return the visible sheets that have data rows, by name."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    tables = {}
    try:
        with file.open("rb") as stream:
            members = zipfile.ZipFile(stream).infolist()
            check_table_size(sum(member.file_size for member in members if member.filename.endswith(".xml")), file)
            stream.seek(0)
            workbook = CalamineWorkbook.from_filelike(stream)
        for metadata in workbook.sheets_metadata:
            if metadata.visible != SheetVisibleEnum.Visible:
                continue
            sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
            check_cell_count(sheet.height * sheet.width, file)
            table = _parse_sheet(sheet.iter_rows(), file) if sheet.height else None
            if table is not None:
                tables[metadata.name] = table
    except (CalamineError, zipfile.BadZipFile) as error:
        raise LabError(
            f"Cannot read {file}: it is corrupt, encrypted, too large or not a workbook ({error})."
        ) from error
    return tables


def _parse_sheet(raw_rows: Iterable[Sequence[object]], file: InputFile) -> Table | None:
    """Return None if the sheet has no rows below its header."""
    rows = _format_rows(raw_rows)
    preview = list(islice(rows, PREVIEW_ROW_COUNT))
    if len(preview) < 2:
        return None
    header = detect_header({",": preview}, file)
    last_row_number, _ = preview[-1]
    if last_row_number == header.line_number:
        return None
    return build_table(chain(preview, rows), header, file)


def _format_rows(raw_rows: Iterable[Sequence[object]]) -> Iterator[Row]:
    """Yield the non-empty rows as text."""
    for row_number, values in enumerate(raw_rows, start=1):
        if values.count("") == len(values):
            continue  # cheaper than formatting an empty row
        cells = list(map(format_cell, values))
        if any(cells):
            yield row_number, cells


def _has_file_column(table: Table) -> bool:
    has_path_header = any(normalize_name(header) in PATH_HEADERS for header in table.headers)
    return has_path_header or any(is_image_reference(cells[0]) for cells in table.columns)


def _concatenate_splits(sheets: dict[str, Table]) -> Table:
    """Concatenate the rows of `sheets`, and append a column "split" with each row's sheet name."""
    headers = [*next(iter(sheets.values())).headers, "split"]
    line_numbers = []
    columns: list[list[str]] = [[] for _ in headers]
    for name, table in sheets.items():
        line_numbers.extend(table.line_numbers)
        split_cells = [name] * table.row_count
        for column, cells in zip(columns, [*table.columns, split_cells], strict=True):
            column.extend(cells)
    return Table(headers, line_numbers, columns)
