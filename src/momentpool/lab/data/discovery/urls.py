"""Extracts the local file name from a URL or from an annotation tool's upload path. Nothing is downloaded."""

import re
from urllib.parse import unquote

from .name_patterns import is_image_name

_URL_PATTERN = re.compile(r"[a-z][a-z0-9+.-]+://[^/]*(?P<path>[^?#]*)", re.IGNORECASE)
_LABEL_STUDIO_URL_PATTERN = re.compile(r"/data/local-files/?\?d=(?P<path>[^&]*)")
# A UUID, or its first field.
_UPLOAD_PREFIX_PATTERN = re.compile(r"(?P<id>[0-9a-f]{8}(?:(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12})?)[-_]")
_UPLOAD_DIRECTORY_PATTERN = re.compile(r"(^|/)uploads?/")


def get_url_path(cell: str) -> str:
    """Return the percent-decoded path without the host and the query, or "" if `cell` is not a URL."""
    match = _LABEL_STUDIO_URL_PATTERN.search(cell) or _URL_PATTERN.match(cell)
    return unquote(match["path"]) if match else ""


def is_image_reference(cell: str) -> bool:
    """True if `cell` is the path or the URL of an image file."""
    return is_image_name(cell) or is_image_name(get_url_path(cell))


def list_upload_names(path: str) -> list[str]:
    """Return the possible local names of an uploaded file with a random prefix, or [] if `path` is not an upload."""
    name = path.rpartition("/")[2]
    prefix_match = _UPLOAD_PREFIX_PATTERN.match(name)
    if prefix_match is None:
        return []
    original_name = name[prefix_match.end() :]
    if _UPLOAD_DIRECTORY_PATTERN.search(path):
        return [name, original_name]
    is_random_prefix = "/" not in path and not prefix_match["id"].isdigit()  # 8 digits may be a date
    return [original_name] if is_random_prefix else []


def sanitize_upload_name(name: str) -> str:
    """Return the name under which Django, and so Label Studio, stores an upload: "a (1).jpg" becomes "a_1.jpg"."""
    return re.sub(r"[^-\w.]", "", name.replace(" ", "_"))
