"""Detects the encoding of a text table, and rejects labels that a misdetected code page could merge."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import NamedTuple

import chardet

from ...errors import LabError
from ..images.image_files import InputFile
from ..limits import MAX_TABLE_BYTES, check_table_size
from .labels import canonicalize_label
from .name_patterns import normalize_text

# Unicode and Windows code pages. cp1250 and Big5 are excluded: they outscore cp1252 on Spanish and French labels.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"),
    *("cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp932", "cp949", "gb18030"),
)


class TextFile(NamedTuple):
    """The undecoded content of a text file, and its detected encoding."""

    content: bytes
    encoding: str

    @property
    def code_page(self) -> str:
        """The encoding, or "" for Unicode and ASCII."""
        return "" if self.encoding.startswith(("utf", "ascii")) else self.encoding

    def iterate_lines(self) -> Iterator[str]:
        """Decode lazily, so that a reader can reject an oversized table after `MAX_IMAGES` rows."""
        return io.TextIOWrapper(io.BytesIO(self.content), self.encoding)


def read_text_file(file: InputFile) -> TextFile:
    """Read at most `MAX_TABLE_BYTES` from `file`, and detect the encoding."""
    with file.open("rb") as stream:
        content = stream.read(MAX_TABLE_BYTES + 1)
    check_table_size(len(content), file)
    detection = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)
    encoding = detection["encoding"] or "utf-8"  # chardet returns None if NUL bytes are frequent
    return TextFile(content, codecs.lookup(encoding).name)


def check_label_encoding(labels: list[str], code_page: str, source: object) -> None:
    """Raise if labels decoded with `code_page` would be merged although their non-ASCII characters differ.

    Under a wrong code page, two characters of another script can decode to "É" and "é", or one to a space.
    """
    if not code_page:
        return
    sequences_by_key: dict[str, list[str]] = {}
    for label in sorted(set(labels)):
        non_ascii_sequences = re.findall(r"[^\x00-\x7f].?", label)
        key = canonicalize_label(normalize_text(label))
        if sequences_by_key.setdefault(key, non_ascii_sequences) != non_ascii_sequences:
            raise LabError(
                f"{source} is not Unicode, so {label!r} may be a separate class or a spelling variant of another "
                'label. Save it again as "CSV UTF-8".'
            )
