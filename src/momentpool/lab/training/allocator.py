"""Tunes the C allocator. This is irreversible, so only the CLI's own processes may use it."""

import ctypes
import platform

# Parameters of `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MEBIBYTE = 2**20


def disable_malloc_trimming() -> None:
    """Stop glibc from returning freed activations to the OS, which costs the next step a page fault per 4 KB."""
    libc_name, _ = platform.libc_ver()
    if libc_name == "glibc":
        libc = ctypes.CDLL(name=None)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 * _MEBIBYTE)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MEBIBYTE)
