"""The pooling methods in standard torch operators.

This is their readable definition, and the back end for other devices, for export and for higher derivatives.
"""

import torch

from .fused import compute_backward_table, compute_forward_table, fused_backward, fused_forward
from .pooling import expected_backward, forward, index_backward
from .registry import POOLING_METHODS

__all__ = [
    "compute_backward_table",
    "compute_forward_table",
    "expected_backward",
    "forward",
    "fused_backward",
    "fused_forward",
    "get_unsupported_reason",
    "index_backward",
    "supports_method",
]


def supports_method(method: str) -> bool:
    return method in POOLING_METHODS


def get_unsupported_reason(device: torch.device, dtype: torch.dtype) -> str | None:
    """Return None: the reference runs on every device, with every dtype that the pooling functions accept."""
    return None
