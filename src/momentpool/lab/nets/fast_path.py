"""Decides whether the LRN and FFT kernels can run. Callers import them only then, since Numba may be unusable."""

import torch
from torch import Tensor

from ... import _backends
from ..._torch_compat import is_directly_accessible

_KERNEL_DTYPES = (torch.float32, torch.bfloat16)


def has_cpu_kernel(x: Tensor) -> bool:
    """Return whether the kernels support the input `x` in the current execution mode."""
    if not (is_directly_accessible(x) and x.is_cpu and x.dim() == 4 and x.dtype in _KERNEL_DTYPES):
        return False
    default_backend = _backends.select_backend(None, x.device, x.dtype)
    return default_backend is not _backends.reference and x.numel() > 0
