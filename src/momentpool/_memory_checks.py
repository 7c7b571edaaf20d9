"""Checks that a tensor's storage matches its shape and strides, because the kernels read raw memory.

Saved-tensor hooks, assignments to `.data` and resized storage can each change a tensor without autograd noticing.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ._errors import PoolingError


def check_memory(
    name: str, tensor: Tensor | None, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> None:
    """Raise PoolingError unless `tensor` has the given shape, dtype and device, and enough storage."""
    if tensor is None or tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
        actual = None if tensor is None else f"{tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
        raise PoolingError(f"{name} must be {dtype} of shape {tuple(shape)} on {device}, but got {actual}")
    check_storage(name, tensor)


def check_storage(name: str, tensor: Tensor) -> None:
    """Raise PoolingError if the storage of `tensor` ends before its last element."""
    if tensor.is_cpu or tensor.is_cuda:
        required_bytes = (tensor.storage_offset() + compute_extent(tensor.shape, tensor.stride())) * tensor.itemsize
        actual_bytes = tensor.untyped_storage().nbytes()
        if actual_bytes < required_bytes:
            raise PoolingError(
                f"{name} must have at least {required_bytes} bytes of storage, but got {actual_bytes}. "
                "Its storage was freed or resized"
            )


@functools.lru_cache(maxsize=1024)
def compute_extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Return the number of storage elements from a tensor's first element to its last, inclusive."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
