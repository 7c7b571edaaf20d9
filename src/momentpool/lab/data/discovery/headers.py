"""The recognized column headers, and detection of a table's header row and delimiter."""

from collections import Counter
from itertools import dropwhile

from ..images.image_files import InputFile
from .name_patterns import get_unsupported_media_type, normalize_name
from .table import HeaderRow, NoLabelsError, Row
from .urls import is_image_reference

# Headers after `normalize_name`, in order of preference.
PATH_HEADERS = (
    *("path", "filepath", "imagepath", "file", "filename", "image", "imagename", "img", "photo", "imgpath", "imgname"),
    *("imagefile", "imageid", "imgid", "fileid", "fname", "idcode", "id"),
)
LABEL_HEADERS = (
    *("label", "labels", "class", "classname", "category", "target", "labelname", "classid", "labelid", "categoryid"),
    *("classes", "tags", "diagnosis", "dx", "species", "breed", "klasse", "classe", "clase", "etiqueta"),
    *("etiquette", "etichetta", "etykieta", "categorie", "categoria", "kategorie", "класс", "标签", "类别", "ラベル"),
    "y",
    "finelabel",  # CIFAR-100
    "choice",  # Label Studio
)
PREVIEW_ROW_COUNT = 60  # the number of rows that `detect_header` needs


def detect_header(previews: dict[str, list[Row]], file: InputFile) -> HeaderRow:
    """Return the header row and the delimiter. The header row may be absent, or may follow a title.

    `previews` maps each candidate delimiter to the first rows of `file`, split at that delimiter.
    """
    for delimiter, rows in previews.items():
        header = _find_known_header(rows, delimiter)
        if header is not None:
            return header
    for delimiter in sorted(previews, key=lambda delimiter: not _is_file_delimiter(delimiter, previews[delimiter])):
        header = _infer_header(previews[delimiter], delimiter)
        if header is not None:
            return header

    # The table has at most one column.
    if not previews[","]:
        raise NoLabelsError(file)
    line_number, cells = previews[","][0]
    if normalize_name(cells[0]) in PATH_HEADERS:
        return HeaderRow(cells, line_number)
    return HeaderRow([""])


def _find_known_header(rows: list[Row], delimiter: str) -> HeaderRow | None:
    """Return the first row that has several names, including one of `PATH_HEADERS`, and precedes all file names."""
    if delimiter == " ":
        return None
    for line_number, cells in rows:
        if _has_file_reference(cells):
            break
        names = set(map(normalize_name, cells)) - {""}
        if len(names) > 1 and names.intersection(PATH_HEADERS):
            return HeaderRow(cells, line_number, delimiter)
    return None


def _infer_header(rows: list[Row], delimiter: str) -> HeaderRow | None:
    """Classify the first full-width row as a header or as data. Return None if `delimiter` gives a single column."""
    if delimiter == " ":
        rows = _skip_comments(rows)
    width_counts = Counter(len(cells) for _, cells in rows)
    column_count = max(width_counts, key=lambda width: (width_counts[width], width), default=0)
    if column_count < 2:
        return None

    full_rows = [
        (line_number, cells) for line_number, cells in rows if len(cells) >= column_count and sum(map(bool, cells)) > 1
    ]
    first_row, *later_rows = full_rows or rows
    line_number, first_cells = first_row
    is_data = _has_file_reference(first_cells)
    if not is_data and not any(_has_file_reference(cells) for _, cells in later_rows):
        # A label recurs in later rows, and a header does not.
        is_data = any(cell in cells for _, cells in later_rows for cell in first_cells if cell)
    if is_data:
        return HeaderRow([""] * len(first_cells), line_number - 1, delimiter)
    return HeaderRow(first_cells, line_number, delimiter)


def _skip_comments(rows: list[Row]) -> list[Row]:
    """Drop leading "#" lines, whose words would be parsed as cells. A single one as wide as the data is the header."""
    data_rows = list(dropwhile(_is_comment, rows))
    if not data_rows:
        return rows
    _, first_cells = rows[0]
    _, first_data_cells = data_rows[0]
    is_header = len(rows) - len(data_rows) == 1 and len(first_cells) == len(first_data_cells)
    return rows if is_header else data_rows


def _is_comment(row: Row) -> bool:
    _, cells = row
    return cells[0].startswith("#") and not _has_file_reference(cells)


def _is_file_delimiter(delimiter: str, rows: list[Row]) -> bool:
    """True if `delimiter` isolates the file names in `rows`.

    A row with a decimal comma, such as "0,5;1.jpg", also splits at ",", but no cell is then just the file name.
    """
    if delimiter == " ":
        return False
    file_cells = [cell for _, cells in rows if len(cells) > 1 for cell in cells if _has_file_reference([cell])]
    return bool(file_cells) and not any(";" in cell or "\t" in cell for cell in file_cells)


def _has_file_reference(cells: list[str]) -> bool:
    return any(is_image_reference(cell) or get_unsupported_media_type(cell) for cell in cells)
