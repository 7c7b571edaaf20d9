"""Requests transparent huge pages for large outputs on Linux, as NumPy does. Page faults cost more than pooling."""

import ctypes
import mmap
import sys

from torch import Tensor

_HUGE_PAGE_BYTES = 2**21
_MIN_TENSOR_BYTES = 2**25  # glibc reuses smaller blocks, whose pages are already mapped

if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]


def advise_huge_pages(tensor: Tensor) -> None:
    """A failure of `madvise` is ignored, since it costs only speed."""
    if sys.platform == "linux" and tensor.nbytes >= _MIN_TENSOR_BYTES:
        first_page = (tensor.data_ptr() + _HUGE_PAGE_BYTES - 1) // _HUGE_PAGE_BYTES
        end_page = (tensor.data_ptr() + tensor.nbytes) // _HUGE_PAGE_BYTES
        _madvise(first_page * _HUGE_PAGE_BYTES, (end_page - first_page) * _HUGE_PAGE_BYTES, mmap.MADV_HUGEPAGE)
