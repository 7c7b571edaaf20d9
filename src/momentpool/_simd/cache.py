"""Numba's disk cache with a checksum. Without one, Numba would execute the machine code of a corrupt file."""

import contextlib
import hashlib
import pickle
import uuid
from collections.abc import Callable
from pathlib import Path

import numba
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.serialize import dumps
from numba.core.typing import Signature

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def compile_cached_cfunc(function: Callable[..., None], signature: Signature) -> CFunc:
    """Like `numba.cfunc(signature, cache=True)`. The cache key is the name of `function` alone."""
    cfunc = CFunc(function, (signature.args, signature.return_type), locals={}, options={})
    with contextlib.suppress(RuntimeError):  # raised if no cache directory is writable
        cfunc._cache = _ChecksumCache(function)  # type: ignore[attr-defined]
    cfunc.compile()
    return cfunc


class _ChecksumCache(FunctionCache):
    def __init__(self, function: Callable[..., None]) -> None:
        super().__init__(function)
        self._cache_file = _ChecksumFile(Path(self.cache_path, f"{self._impl.filename_base}-{numba.__version__}.nbc"))

    def save_overload(self, signature: Signature, compile_result: object) -> None:
        with contextlib.suppress(OSError):  # if the disk is full, the next process compiles again
            super().save_overload(signature, compile_result)


class _ChecksumFile:
    """The cache file of one kernel. A corrupt file is a cache miss, so it is overwritten after compilation."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def load(self, key: object) -> object | None:
        try:
            content = self.path.read_bytes()
        except OSError:
            return None
        checksum = content[:_CHECKSUM_BYTES]
        payload = content[_CHECKSUM_BYTES:]
        return pickle.loads(payload) if hashlib.sha256(payload).digest() == checksum else None

    def save(self, key: object, compile_result: object) -> None:
        payload = dumps(compile_result)
        temporary_path = self.path.with_name(f"{uuid.uuid4().hex}.partial")
        try:
            temporary_path.write_bytes(hashlib.sha256(payload).digest() + payload)
            temporary_path.replace(self.path)
        finally:
            temporary_path.unlink(missing_ok=True)
