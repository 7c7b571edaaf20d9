"""Moves the channel dimension to the end and back, in the form that suits eager mode, torch.export or ONNX."""

import torch
from torch import Tensor

from ..._torch_compat import is_directly_accessible, is_exporting_to_onnx


def move_channels_last(tensor: Tensor) -> Tensor:
    """Convert shape (N, C, *spatial) to a contiguous (N, *spatial, C)."""
    if is_exporting_to_onnx():
        # Through a flat shape, because onnxruntime would cancel a plain transpose against its inverse.
        batch_size, channel_count, *sizes = tensor.shape
        return tensor.flatten(2).transpose(1, 2).reshape(batch_size, *sizes, channel_count)
    moved = tensor.movedim(1, -1)
    return moved.contiguous() if is_directly_accessible(tensor) else clone_contiguous(moved)


def move_channels_first(tensor: Tensor) -> Tensor:
    """Convert shape (N, *spatial, C) to (N, C, *spatial). In eager mode, the result is a view."""
    if is_exporting_to_onnx():
        batch_size, *sizes, channel_count = tensor.shape
        return tensor.flatten(1, -2).transpose(1, 2).reshape(batch_size, channel_count, *sizes)
    moved = tensor.movedim(-1, 1)
    return moved if is_directly_accessible(tensor) else clone_contiguous(moved)


def clone_contiguous(tensor: Tensor) -> Tensor:
    """Always copy. Testing for contiguity, or mixing two layouts, would make torch.export constrain dynamic sizes."""
    return tensor.clone(memory_format=torch.contiguous_format)
