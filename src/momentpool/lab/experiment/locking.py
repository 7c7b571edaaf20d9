"""The lock that gives an output directory a single writer."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, SoftFileLock, Timeout

from ..errors import LabError


@contextmanager
def lock_output_directory(directory: Path) -> Iterator[None]:
    """Hold the directory's lock, or raise `LabError` immediately if another process holds it."""
    message = f"Another process is writing to {directory}. Wait for it, or choose another --out."
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(directory / ".lock", timeout=0, fallback_to_soft=False))
        except Timeout:
            raise LabError(message) from None
        except OSError:  # many cluster file systems lack flock, so the existence of a file is the lock
            marker_path = directory / ".writing"
            try:
                stack.enter_context(SoftFileLock(marker_path, timeout=0))
            except Timeout:
                raise LabError(f"{message} If that process was killed, delete {marker_path}.") from None
        yield
