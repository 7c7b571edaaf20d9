"""Atomic file writes, and path checks that do not hide permission errors."""

import errno
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from stat import S_ISREG

from .errors import LabError

_RETRY_DELAYS_SECONDS = (0.01, 0.05, 0.2, 1.0)
# Windows reports an invalid file name as EINVAL.
_MISSING_PATH_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EINVAL)


class FileInUseError(LabError):
    """A file cannot be replaced. On Windows, this happens while another process has it open."""


def expand_user_path(path: str | Path | None) -> Path | None:
    """Expand a leading `~`. Unlike `Path.expanduser`, this does not raise on a name such as `~old`."""
    if path is None:
        return None
    return Path(os.path.expanduser(path))  # noqa: PTH111


def write_new_file(path: Path, make_content: Callable[[], bytes]) -> None:
    """Write the result of `make_content` to `path`, which must not exist.

    `make_content` may be slow, so `path` is checked both before and after the call.
    """
    _check_path_is_unused(path)
    content = make_content()
    _check_path_is_unused(path)
    write_atomically(path, content)


def _check_path_is_unused(path: Path) -> None:
    if path_exists(path):
        raise LabError(f"{path} already exists. Choose another name, or move the existing file.")


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to a temporary file and rename it to `path`, so that `path` is never partially written."""
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            replace_file(temporary_path, path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise LabError(f"Cannot write {path}: {error.strerror}.") from error


def replace_file(source: Path, target: Path) -> None:
    """Rename `source` to `target`. Retries with backoff, because virus scanners and indexers briefly open new files."""
    for delay_seconds in (0, *_RETRY_DELAYS_SECONDS):
        time.sleep(delay_seconds)
        with suppress(PermissionError):
            source.replace(target)
            return
    raise FileInUseError(f"Cannot replace {target}: it is open in another program, or read-only.")


def path_exists(path: Path) -> bool:
    """Return whether `path` exists. Unlike `Path.exists`, this raises if permission is denied."""
    return _get_file_mode(path) is not None


def is_regular_file(path: Path) -> bool:
    """Return whether `path` is a regular file. Unlike `Path.is_file`, this raises if permission is denied."""
    mode = _get_file_mode(path)
    return mode is not None and S_ISREG(mode)


def _get_file_mode(path: Path) -> int | None:
    """Return the `st_mode` of `path`, or None if it does not exist."""
    try:
        return path.stat().st_mode
    except ValueError:  # The path contains a null character.
        return None
    except OSError as error:
        if error.errno in _MISSING_PATH_ERRNOS:
            return None
        raise
