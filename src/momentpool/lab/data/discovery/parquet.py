"""Reads Parquet: a table of file names, or of embedded images as Hugging Face's `datasets` writes them."""

from __future__ import annotations

import json
import threading
from bisect import bisect_right
from functools import lru_cache, partial
from itertools import accumulate
from pathlib import Path
from typing import IO, TYPE_CHECKING

from ...errors import LabError
from ...formatting import format_truncated_list
from ..images.image_files import EmbeddedImage, InputFile
from ..limits import MAX_ROW_GROUP_BYTES, check_cell_count, check_sample_count, check_table_size
from .cell_values import format_cell
from .headers import LABEL_HEADERS
from .masks import make_segmentation_error
from .name_patterns import contains_mask_keyword, normalize_name
from .table import Table, make_empty_table_error

if TYPE_CHECKING:
    from pyarrow import ChunkedArray, DataType, Field, Schema
    from pyarrow.parquet import FileMetaData, ParquetFile

_CACHED_ROW_GROUP_COUNT = 4  # the decoding threads work on neighboring rows


def read_parquet(file: InputFile) -> Table:
    """Return the table in `file`.

    If images are embedded, the first column holds their keys in `Table.embedded_images`, which read lazily.
    """
    import pyarrow
    import pyarrow.parquet

    source = file if isinstance(file, Path) else file.open("rb")
    try:
        with pyarrow.parquet.ParquetFile(source) as parquet:
            return _read_columns(parquet, source, file)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise LabError(
            f"Cannot read {file}: it is corrupt, or is a Git LFS pointer and not a Parquet file ({error})."
        ) from error


def _read_columns(parquet: ParquetFile, source: Path | IO[bytes], file: InputFile) -> Table:
    row_count = parquet.metadata.num_rows
    check_sample_count(row_count, file)
    if not row_count:
        raise make_empty_table_error(file)
    features = _get_features(parquet.schema_arrow)
    image_column = _find_image_column(parquet, features, file)
    headers = [
        field.name for field in parquet.schema_arrow if field.name != image_column and _is_supported_type(field.type)
    ]
    _check_sizes(parquet.metadata, headers, file)
    values = parquet.read(headers).to_pydict()
    class_names = {header: _get_class_names(features.get(header)) for header in headers}
    columns = [_format_column(values[header], class_names[header], file) for header in headers]
    class_label_headers = [header for header in headers if class_names[header]]
    if len(class_label_headers) == 1 and not any(normalize_name(header) in LABEL_HEADERS for header in headers):
        headers[headers.index(class_label_headers[0])] = "label"
    line_numbers = list(range(1, row_count + 1))
    if not image_column:
        return Table(headers, line_numbers, columns)

    reader = _ImageReader(source, parquet.metadata, image_column)
    file_name = Path(str(file)).name
    images: dict[str, InputFile] = {}
    for row_index in range(row_count):
        suffix = f"[{row_index:06}]"  # zero-padded, since samples are sorted by name
        images[file_name + suffix] = EmbeddedImage(f"{file}{suffix}", partial(reader.read_bytes, row_index))
    return Table([image_column, *headers], line_numbers, [list(images), *columns], embedded_images=images)


def _get_features(schema: Schema) -> dict[str, object]:
    """Return the column descriptions that `datasets` stores in the schema's metadata."""
    metadata = schema.metadata or {}
    match json.loads(metadata.get(b"huggingface", "{}")):
        case {"info": {"features": dict(features)}}:
            return features
    return {}


def _get_class_names(feature: object) -> list[str]:
    """Return the names of a ClassLabel feature or of a sequence of them, and [] for any other feature."""
    match feature:
        case {"_type": "ClassLabel", "names": list(names)}:
            return names
        case {"feature": element} | [element]:
            return _get_class_names(element)
    return []


def _find_image_column(parquet: ParquetFile, features: dict[str, object], file: InputFile) -> str:
    """Return the name of the column of encoded images, or "" if there is none."""
    binary_columns = [field.name for field in parquet.schema_arrow if _is_binary_column(parquet, field)]
    for name in binary_columns:
        match features.get(name):
            case {"_type": feature_type} if feature_type not in ("Image", "Value"):
                raise LabError(f"The column {name!r} of {file} must contain images, but got {feature_type}.")

    mask_columns = list(filter(contains_mask_keyword, binary_columns))
    other_columns = [name for name in parquet.schema_arrow.names if name not in binary_columns]
    if mask_columns and not any(normalize_name(name) in LABEL_HEADERS for name in other_columns):
        raise make_segmentation_error(file, f"the column {mask_columns[0]!r} contains masks")
    image_columns = [name for name in binary_columns if name not in mask_columns]
    if len(image_columns) > 1:
        raise LabError(
            f"{file} must have one image column, but got {format_truncated_list(list(map(repr, image_columns)))}. "
            "Remove the others."
        )
    return image_columns[0] if image_columns else ""


def _is_binary_column(parquet: ParquetFile, field: Field) -> bool:
    """True for a binary column, and for a struct of `bytes` and `path` unless it contains only paths."""
    from pyarrow import types

    if not (types.is_struct(field.type) and "bytes" in field.type.names):
        return types.is_binary(field.type) or types.is_large_binary(field.type)
    row_group = parquet.metadata.row_group(0)
    chunks = map(row_group.column, range(row_group.num_columns))
    statistics = next(chunk.statistics for chunk in chunks if chunk.path_in_schema == f"{field.name}.bytes")
    return statistics is None or statistics.null_count != row_group.num_rows or not row_group.num_rows


def _is_supported_type(data_type: DataType) -> bool:
    """False for embeddings, boxes and masks, which are large and are never labels."""
    from pyarrow import types

    if types.is_struct(data_type):
        return "path" in data_type.names
    if types.is_list(data_type) or types.is_large_list(data_type):
        return types.is_integer(data_type.value_type) or types.is_string(data_type.value_type)
    return not (types.is_nested(data_type) or types.is_binary(data_type) or types.is_large_binary(data_type))


def _check_sizes(metadata: FileMetaData, column_names: list[str], file: InputFile) -> None:
    """Check the size limits from `metadata`, before any column is read."""
    check_cell_count(metadata.num_rows * len(column_names), file)
    row_groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
    if max(row_group.total_byte_size for row_group in row_groups) > MAX_ROW_GROUP_BYTES:
        raise LabError(
            f"{file} has a row group of over {MAX_ROW_GROUP_BYTES:,} bytes. Write it with a smaller row_group_size."
        )
    chunks = (row_group.column(index) for row_group in row_groups for index in range(row_group.num_columns))
    selected_chunks = (chunk for chunk in chunks if chunk.path_in_schema.partition(".")[0] in column_names)
    check_table_size(sum(chunk.total_uncompressed_size for chunk in selected_chunks), file)


def _format_column(values: list[object], class_names: list[str], file: InputFile) -> list[str]:
    """Return `values` as text, with class ids replaced by `class_names` if there are any."""

    def get_class_name(value: object) -> object:
        if isinstance(value, list):
            return list(map(get_class_name, value))
        if not isinstance(value, int):
            return value
        if value >= len(class_names):
            raise LabError(f"{file} has the label {value}, but its schema names only {len(class_names)} classes.")
        return class_names[value] if value >= 0 else None  # -1 marks an unlabeled row

    named_values = map(get_class_name, values) if class_names else values
    return list(map(format_cell, named_values))


class _ImageReader:
    """Thread-safe access to one column's bytes, which keeps only a few row groups in memory."""

    def __init__(self, source: Path | IO[bytes], metadata: FileMetaData, column_name: str) -> None:
        row_counts = (metadata.row_group(index).num_rows for index in range(metadata.num_row_groups))
        self._row_offsets = list(accumulate(row_counts, initial=0))
        self._lock = threading.Lock()
        read_row_group = partial(_read_row_group, source, metadata, column_name)
        self._read_row_group = lru_cache(maxsize=_CACHED_ROW_GROUP_COUNT)(read_row_group)

    def read_bytes(self, row_index: int) -> bytes:
        group_index = bisect_right(self._row_offsets, row_index) - 1
        with self._lock:
            column = self._read_row_group(group_index)
        value = column[row_index - self._row_offsets[group_index]].as_py()
        content = value["bytes"] if isinstance(value, dict) else value
        return content or b""


def _read_row_group(
    source: Path | IO[bytes], metadata: FileMetaData, column_name: str, group_index: int
) -> ChunkedArray:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(source, metadata=metadata) as parquet:
        return parquet.read_row_group(group_index, [column_name], use_threads=False).column(0)
