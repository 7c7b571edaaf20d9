"""Pixel normalization, from uint8 images to a model's input."""

import numpy as np
import torch
from torch import Tensor, nn

from ..config.recipes import Pixels
from .layout import to_model_input
from .timm_models import get_pretrained_config

_MAX_VALUES_FOR_STATISTICS = 10_000_000


class Normalizer(nn.Module):
    """Computes `(images - mean) * scale`, from uint8 of shape (N, H, W, C) to float32 of shape (N, C, H, W).

    Args:
        mean: A tensor that broadcasts to (H, W, C).
        scale: A tensor that broadcasts to (H, W, C).
        default_layout: Whether the output is in the contiguous format. Otherwise it is channels_last on the devices
            that support that.

    Example:
        >>> normalizer = Normalizer(mean=torch.tensor(128), scale=torch.tensor(1 / 64))
        >>> normalizer(torch.zeros(2, 8, 8, 3, dtype=torch.uint8)).shape
        torch.Size([2, 3, 8, 8])
    """

    mean: Tensor
    scale: Tensor
    default_layout = False  # for pickles that predate the attribute

    def __init__(self, mean: Tensor, scale: Tensor, default_layout: bool = False) -> None:
        super().__init__()
        self.register_buffer("mean", mean.float().contiguous())
        self.register_buffer("scale", scale.float().contiguous())
        self.default_layout = default_layout

    def forward(self, images: Tensor) -> Tensor:
        batch = to_model_input(images.float().sub_(self.mean).mul_(self.scale))
        return batch.clone(memory_format=torch.contiguous_format) if self.default_layout else batch


def fit_normalizer(images: np.ndarray, pixels: Pixels, timm_name: str = "") -> Normalizer:
    """Return the normalization that `pixels` selects, for uint8 training `images` of shape (N, H, W, C)."""
    if pixels == Pixels.UNIT:
        return Normalizer(mean=torch.zeros(()), scale=torch.tensor(1 / 255))
    if pixels == Pixels.CENTRED:
        return Normalizer(mean=torch.from_numpy(images.mean(axis=0)), scale=torch.ones(()))
    _, _, width, channels = images.shape
    if pixels == Pixels.MODEL:
        mean, std = _get_pretrained_statistics(timm_name, channels)
    else:
        mean, std = _compute_channel_statistics(images)
    # Expanded to a row of pixels, because broadcasting over only three channels is slow.
    return Normalizer(mean=mean.expand(width, -1), scale=1 / std.expand(width, -1))


def _get_pretrained_statistics(timm_name: str, channels: int) -> tuple[Tensor, Tensor]:
    """Return the per-channel mean and standard deviation that a timm model expects, on a scale of 0 to 255."""
    config = get_pretrained_config(timm_name)
    mean = 255 * torch.tensor(config.mean, dtype=torch.float32)
    std = 255 * torch.tensor(config.std, dtype=torch.float32)
    if channels == 1:  # timm sums the filters of the three input channels
        return mean.mean(dim=0, keepdim=True), std.mean(dim=0, keepdim=True)
    return mean, std


def _compute_channel_statistics(images: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return the per-channel mean and standard deviation (at least 1) of evenly spaced images."""
    step = 1 + images.size // _MAX_VALUES_FOR_STATISTICS
    values_by_channel = torch.tensor(images[::step]).flatten(0, 2).T.contiguous()
    std, mean = torch.std_mean(values_by_channel.double(), dim=1, correction=0)
    return mean, std.clamp(min=1)
