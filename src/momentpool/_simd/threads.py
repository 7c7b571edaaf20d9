"""Runs a kernel's tiles on torch's intra-op thread pool."""

import ctypes
import functools
from collections.abc import Callable

from .._torch_compat import load_c_function

CALLBACK_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
Callback = Callable[[int, int, int], None]


def run_tiles(callback: Callback, tile_count: int, arguments_address: int) -> None:
    """Call `callback(begin, end, arguments_address)` on ranges that partition `range(tile_count)`."""
    if tile_count == 1:
        callback(0, 1, arguments_address)
        return
    grain_size = 1
    status = load_parallel_for()(0, tile_count, grain_size, callback, arguments_address)
    if status:
        raise RuntimeError(f"torch_parallel_for failed with status {status}, so the kernel's output is incomplete")


@functools.cache
def load_parallel_for() -> Callable[[int, int, int, Callback, int], int]:
    """Load `at::parallel_for` from torch's stable C interface.

    Numba's thread pool would compete with torch's for the cores, reset its thread count and abort forked workers.
    """
    function = load_c_function("torch_parallel_for")
    function.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, CALLBACK_TYPE, ctypes.c_void_p]
    function.restype = ctypes.c_int32
    return function
