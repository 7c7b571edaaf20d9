"""Processes a large input a few (image, channel) planes at a time, to bound the size of intermediate tensors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..._geometry import Geometry
from ..._torch_compat import is_directly_accessible
from .layout import clone_contiguous
from .windows import is_sliced

_MIN_CHUNK_BYTES = 2**22  # in smaller chunks, the overhead of the calls dominates
_MAX_CPU_CHUNK_BYTES = 2**25  # larger chunks do not fit in the CPU cache

# The approximate measured memory of the forward pass's intermediate tensors.
_BYTES_PER_ELEMENT = 12
_BYTES_PER_WINDOW = 64
_BYTES_PER_GATHERED_TAP = 16


def run_in_chunks(
    function: Callable[..., Sequence[Tensor | None]], geometry: Geometry, *tensors: Tensor, relative_memory: float = 1
) -> list[Tensor | None]:
    """Return the results of `function(geometry, *tensors)`, in the geometry's memory format.

    All tensors start with the dimensions (N, C). `relative_memory` is the memory that `function` needs, divided by
    that of the forward pass. A call that autograd or a tracer records is not split.
    """
    # Lists, because torch.compile traces them better than generators.
    records_gradient = torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors])  # noqa: C419
    are_accessible = all([is_directly_accessible(tensor) for tensor in tensors])  # noqa: C419
    if records_gradient or not are_accessible or not geometry.batch_size:
        results = function(geometry, *tensors)
        return [None if result is None else _copy_to_memory_format(result, geometry) for result in results]

    planes_per_chunk = _compute_planes_per_chunk(geometry, tensors[0], relative_memory)
    images_per_chunk = max(1, planes_per_chunk // geometry.channel_count)
    chunks_per_image = math.ceil(geometry.channel_count / planes_per_chunk)
    channels_per_chunk = math.ceil(geometry.channel_count / chunks_per_image)
    outputs: list[Tensor | None] = []
    for image in range(0, geometry.batch_size, images_per_chunk):
        for channel in range(0, geometry.channel_count, channels_per_chunk):
            region = (slice(image, image + images_per_chunk), slice(channel, channel + channels_per_chunk))
            chunks = [tensor[region] for tensor in tensors]
            batch_size, channel_count = chunks[0].shape[:2]
            results = function(replace(geometry, batch_size=batch_size, channel_count=channel_count), *chunks)
            if not outputs:
                outputs = [None if result is None else _allocate_output(result, geometry) for result in results]
            for output, result in zip(outputs, results, strict=True):
                if output is not None and result is not None:
                    output[region] = result
    return outputs


def _compute_planes_per_chunk(geometry: Geometry, tensor: Tensor, relative_memory: float) -> int:
    """Return how many planes fit in a budget of twice the input's memory, within the limits on a chunk."""
    element_count = math.prod(geometry.input_shape[2:])
    window_count = math.prod(geometry.output_shape[2:])
    gathered_tap_count = 0 if is_sliced(geometry) else geometry.tap_count
    window_bytes = _BYTES_PER_WINDOW + _BYTES_PER_GATHERED_TAP * gathered_tap_count
    plane_bytes = _BYTES_PER_ELEMENT * element_count + window_bytes * window_count
    budget_bytes = max(_MIN_CHUNK_BYTES, 2 * math.prod(geometry.input_shape) * tensor.element_size())
    if tensor.is_cpu:
        budget_bytes = min(budget_bytes, _MAX_CPU_CHUNK_BYTES)
    return max(1, budget_bytes // int(relative_memory * plane_bytes))


def _allocate_output(chunk_result: Tensor, geometry: Geometry) -> Tensor:
    return geometry.new_empty(chunk_result, (geometry.batch_size, geometry.channel_count, *chunk_result.shape[2:]))


def _copy_to_memory_format(tensor: Tensor, geometry: Geometry) -> Tensor:
    if not geometry.channels_last:
        return clone_contiguous(tensor)
    view = clone_contiguous(tensor.movedim(1, -1)).movedim(-1, 1)
    return view.clone()  # autograd forbids in-place changes to a view that a custom function created
