"""The memory format and the evaluation batch size for each device type."""

import torch
from torch import Tensor, nn

# On MPS, the backward of batch norm and of pooling crashes or is wrong in channels_last (pytorch#175189, #175190).
_CHANNELS_LAST_DEVICE_TYPES = ("cpu", "cuda")
_MIN_EVALUATION_BATCH_SIZE = 16
_REFERENCE_PIXEL_COUNT = 32 * 32  # larger images get proportionally smaller evaluation batches


def move_to_device[Module: nn.Module](model: Module, device: torch.device) -> Module:
    """Move `model` to `device` in place, in a memory format that the device supports."""
    if device.type not in _CHANNELS_LAST_DEVICE_TYPES:
        model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    return model.to(device)


def to_model_input(images: Tensor) -> Tensor:
    """Permute `images` from (N, H, W, C) to (N, C, H, W), in a memory format that their device supports."""
    batch = images.permute(0, 3, 1, 2)
    if batch.device.type in _CHANNELS_LAST_DEVICE_TYPES:
        return batch
    # `contiguous` is a no-op on single-channel images, which torch would still treat as channels_last.
    return batch.clone(memory_format=torch.contiguous_format)


def get_evaluation_batch_size(device: torch.device, image_shape: tuple[int, ...]) -> int:
    """Return a batch size that fits the cache on the CPU, and that needs few kernel launches on an accelerator."""
    height, width, _ = image_shape
    max_batch_size = 100 if device.type == "cpu" else 1000
    scaled_batch_size = max_batch_size * _REFERENCE_PIXEL_COUNT // (height * width)
    return max(_MIN_EVALUATION_BATCH_SIZE, min(max_batch_size, scaled_batch_size))
