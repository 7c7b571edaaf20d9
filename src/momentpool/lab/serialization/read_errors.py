"""Errors for stored files that are corrupt or have an unknown format version."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import LabError


def check_format_version(path: Path, version: object, latest_version: int) -> None:
    """Raise `LabError` unless `version`, which was read from `path`, is from 1 to `latest_version`."""
    if version not in range(1, latest_version + 1):
        raise LabError(
            f"{path} has format version {version}, but this momentpool reads versions 1 to {latest_version}."
        )


@contextmanager
def translate_read_errors(path: Path, format_name: str, *extra_error_types: type[Exception]) -> Iterator[None]:
    """Turn the exceptions that parsing a malformed file raises into a `LabError` that names `path`."""
    error_types: tuple[type[Exception], ...] = (ValueError, KeyError, TypeError, RuntimeError, *extra_error_types)
    try:
        yield
    except error_types as error:
        cause = f"missing key {error}" if isinstance(error, KeyError) else error
        raise LabError(f"{path} is corrupt, or is not a momentpool {format_name} file: {cause}") from error
