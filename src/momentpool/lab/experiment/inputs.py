"""Records the files that a trial function or a --model reads, so that a change to one prevents resuming."""

import functools
import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..filesystem import path_exists, write_atomically
from ..serialization.read_errors import translate_read_errors
from .fingerprint import is_library_path, list_user_modules

INPUTS_FILE = "inputs.json"
_SYSTEM_DIRECTORIES = ("/dev", "/etc", "/lib", "/proc", "/sys", "/usr")
_CACHE_PREFIXES = (".", "__pycache__", "torchinductor_")
_DIGEST_LENGTH = 16  # hexadecimal digits

Digests = dict[str, str]  # by path, which is relative if it is inside the working directory

_active_recordings: list[set[str]] = []  # a stack; the audit hook adds paths to the last set


@contextmanager
def record_inputs(function: object, referenced_strings: Collection[str]) -> Iterator[Digests]:
    """On exit, fill the yielded dict with the user's modules, and the paths that were read but not written.

    A file that `referenced_strings` names counts as read, since C libraries and other processes raise no audit event.
    """
    _install_audit_hook()
    with tempfile.TemporaryFile() as marker_file:  # file timestamps lag behind time.time_ns()
        start_time = os.fstat(marker_file.fileno()).st_mtime_ns
    paths: set[str] = set()
    digests: Digests = {}
    _active_recordings.append(paths)
    try:
        yield digests
    finally:
        _active_recordings.pop()

    paths |= {os.path.abspath(text) for text in referenced_strings if os.path.isfile(text)}  # noqa: PTH100, PTH113
    paths |= _list_module_paths(function)
    working_directory = Path.cwd()
    for path in map(Path, sorted(paths)):
        stored_path = path.relative_to(working_directory) if path.is_relative_to(working_directory) else path
        with suppress(OSError):  # it was deleted after it was read
            if _is_user_data(stored_path) and path.stat().st_mtime_ns < start_time:
                digests[str(stored_path)] = _compute_digest(path)


def save_inputs(directory: Path, digests: Digests) -> None:
    """Add new paths to the directory's inputs.json. A stored path keeps the digest that the earliest run recorded."""
    stored_digests = _read_digests(directory)
    if digests.keys() - stored_digests.keys():
        write_atomically(directory / INPUTS_FILE, json.dumps(digests | stored_digests, indent=0).encode())


def list_changed_inputs(directory: Path) -> list[str]:
    """Return the paths that the directory's runs read, and that have changed or moved since."""
    changed_paths = []
    for path, stored_digest in _read_digests(directory).items():
        with suppress(OSError):
            if _compute_digest(Path(path)) == stored_digest:
                continue
        changed_paths.append(path)
    return changed_paths


def _list_module_paths(function: object) -> set[str]:
    """Return the source paths of the user's modules, except `__main__` and the module that defines `function`.

    The fingerprint covers what the function uses of its own module, whose other lines may change.
    """
    unwrapped_function = getattr(function, "func", function)  # of a `functools.partial`
    ignored_names = ("__main__", getattr(unwrapped_function, "__module__", ""))
    return {str(module.__file__) for name, module in list_user_modules().items() if name not in ignored_names}


@functools.cache
def _install_audit_hook() -> None:
    """Cached, so that it is installed once: an audit hook cannot be removed."""
    sys.addaudithook(_record_audit_event)


def _record_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _active_recordings or event not in ("open", "os.listdir", "os.scandir"):
        return
    if event == "os.listdir" and "importlib" in sys._getframe(1).f_code.co_filename:
        return
    path = arguments[0]
    is_write_only = event == "open" and arguments[2] & os.O_WRONLY  # the arguments are (path, mode, flags)
    if isinstance(path, str | bytes | os.PathLike) and not is_write_only:
        _active_recordings[-1].add(os.path.abspath(os.fsdecode(path)))  # noqa: PTH100  (it removes "..")


def _is_user_data(path: Path) -> bool:
    is_cache = path.suffix == ".nbc" or any(part.startswith(_CACHE_PREFIXES) for part in path.parts)
    is_system_path = any(path.is_relative_to(directory) for directory in _SYSTEM_DIRECTORIES)
    if is_cache or is_system_path or is_library_path(str(path.absolute().parent)):
        return False
    return path.is_file() or path.is_dir()


def _compute_digest(path: Path) -> str:
    """Hash a file's content, or the names of a directory's entries."""
    if path.is_dir():
        names = sorted(entry.name for entry in path.iterdir() if not entry.name.startswith(_CACHE_PREFIXES))
        return hashlib.sha256(ascii(names).encode()).hexdigest()[:_DIGEST_LENGTH]
    file_status = path.stat()
    cache_key = (file_status.st_size, file_status.st_mtime_ns, file_status.st_ctime_ns)
    return _hash_file(path.absolute(), cache_key)


@functools.cache
def _hash_file(path: Path, cache_key: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGEST_LENGTH]


def _read_digests(directory: Path) -> Digests:
    path = directory / INPUTS_FILE
    if not path_exists(path):
        return {}
    with translate_read_errors(path, "inputs"):
        return dict(json.loads(path.read_bytes()))
