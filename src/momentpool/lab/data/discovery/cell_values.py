"""Converts the typed values of JSON, workbook and Parquet cells to the text that a CSV file would contain."""


def format_cell(value: object) -> str:
    """Return `value` as text. A list is joined with "|", so that multiple labels for one image are detected."""
    match value:
        case None:
            return ""
        case float() if value.is_integer():
            return str(int(value))
        case list():
            return "|".join(map(format_cell, value))
        case {"path": path}:  # Hugging Face's image feature
            return format_cell(path)
        case _:
            return str(value).strip()
