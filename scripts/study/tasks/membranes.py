"""Segmentation of cell membranes in electron microscopy slices with a U-Net. Each slice gives one Dice score."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from ..stage import StageConfig
from ..training import TrainFunction, build_conv_block, run_trial

# Neighboring slices are correlated, so there are gaps between the splits.
TRAIN_SLICES = range(2)
VALIDATION_SLICES = range(6, 12)
TEST_SLICES = range(16, 30)

CHANNELS = (8, 16, 32, 64)
PATCH_SIZE = 64
STEP_COUNT = 500
BATCH_SIZE = 4


class UNet(nn.Module):
    """Maps images of shape (N, 1, H, W) to membrane logits of the same shape."""

    def __init__(self) -> None:
        super().__init__()
        decoder_channels = list(pairwise(reversed(CHANNELS)))
        self.encoder_blocks = nn.ModuleList(
            _build_double_conv(in_channels, out_channels) for in_channels, out_channels in pairwise((1, *CHANNELS))
        )
        self.pools = nn.ModuleList(nn.MaxPool2d(2) for _ in CHANNELS[1:])
        self.upsamplers = nn.ModuleList(
            nn.ConvTranspose2d(in_channels, out_channels, kernel_size=2, stride=2)
            for in_channels, out_channels in decoder_channels
        )
        self.decoder_blocks = nn.ModuleList(
            _build_double_conv(2 * out_channels, out_channels) for _, out_channels in decoder_channels
        )
        self.head = nn.Conv2d(CHANNELS[0], out_channels=1, kernel_size=1)

    def forward(self, images: Tensor) -> Tensor:
        features = self.encoder_blocks[0](images)
        skips = []
        for pool, block in zip(self.pools, self.encoder_blocks[1:], strict=True):
            skips.append(features)
            features = block(pool(features))
        for upsample, block in zip(self.upsamplers, self.decoder_blocks, strict=True):
            features = block(torch.cat([upsample(features), skips.pop()], dim=1))
        return self.head(features)


def _build_double_conv(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(
        *build_conv_block(in_channels, out_channels, ndim=2),
        *build_conv_block(out_channels, out_channels, ndim=2),
    )


def run_membranes(config: StageConfig) -> None:
    directory = config.data_directory / "membranes"
    train_slices = _read_slices(directory, TRAIN_SLICES)
    evaluation_slices = _read_slices(directory, TEST_SLICES if config.is_test else VALIDATION_SLICES)

    def compute_loss(model: nn.Module) -> Tensor:
        patches = torch.stack([_sample_patch(train_slices) for _ in range(BATCH_SIZE)])
        images, masks = patches.split(1, dim=1)
        return F.binary_cross_entropy_with_logits(model(images), masks)

    def train_and_score(train: TrainFunction) -> list[Tensor]:
        unet = UNet().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        model = train(unet, compute_loss, STEP_COUNT)
        scores = []
        with torch.no_grad():
            for batch in evaluation_slices.split(1):
                image, mask = batch.split(1, dim=1)
                scores.append(_compute_dice(model(image), mask))
        return scores

    run_trial(config, train_and_score, metric="Dice", higher_is_better=True)


def _read_slices(directory: Path, indices: range) -> Tensor:
    """Return shape (N, 2, H, W): channel 0 is the standardized image, and channel 1 is 1 on membranes."""
    images = _read_grayscale_images(directory / "image", indices)
    masks = _read_grayscale_images(directory / "label", indices)
    is_membrane = masks < 128  # membranes are black
    return torch.stack([F.layer_norm(images, images.shape[1:]), is_membrane.float()], dim=1)


def _read_grayscale_images(directory: Path, indices: range) -> Tensor:
    images = [Image.open(directory / f"{index}.png").convert("L") for index in indices]
    return torch.tensor(np.array(images)).float()


def _compute_dice(logits: Tensor, mask: Tensor) -> Tensor:
    """Return the Dice coefficient in percent, or NaN if any of `logits` is not finite."""
    prediction = logits > 0
    dice = 200 * (prediction * mask).sum() / (prediction.sum() + mask.sum())
    return torch.where(logits.isfinite().all(), dice, torch.nan)


def _sample_patch(slices: Tensor) -> Tensor:
    """Return a random crop of a random slice, with a random quarter-turn rotation and flip."""
    slice_count, _, height, width = slices.shape
    index = _sample_index(slice_count)
    top = _sample_index(height - PATCH_SIZE + 1)
    left = _sample_index(width - PATCH_SIZE + 1)
    patch = slices[index, :, top : top + PATCH_SIZE, left : left + PATCH_SIZE]
    patch = patch.rot90(k=_sample_index(4), dims=(1, 2))
    is_flipped = _sample_index(2) == 1
    return patch.flip(2) if is_flipped else patch


def _sample_index(count: int) -> int:
    return int(torch.randint(count, size=()))
