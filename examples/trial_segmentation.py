"""Compare max and moment pooling in a small U-Net, with a Dice score for each test image."""

import torch
import torch.nn.functional as F
from torch import nn

from momentpool.lab import trial

STEP_COUNT = 60
BATCH_SIZE = 8
IMAGE_SIZE = 24


def generate_disk_images(image_count, seed):
    """Return noisy images of one disk, and their masks. A separate generator gives every run the same data."""
    generator = torch.Generator().manual_seed(seed)
    row_fraction, column_fraction, radius_fraction = torch.rand(3, image_count, 1, 1, 1, generator=generator)
    coordinates = torch.arange(IMAGE_SIZE)
    row_offsets = coordinates[:, None] - 4 - 16 * row_fraction
    column_offsets = coordinates - 4 - 16 * column_fraction
    radius = 3 + 3 * radius_fraction
    masks = (torch.hypot(row_offsets, column_offsets) < radius).float()
    return masks + torch.randn(masks.shape, generator=generator), masks


def build_conv_block(in_channels, out_channels):
    return nn.Sequential(nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.BatchNorm2d(out_channels), nn.ReLU())


class UNet(nn.Module):
    """A U-Net with one downsampling level."""

    def __init__(self):
        super().__init__()
        self.encoder = build_conv_block(1, 8)
        self.decoder = nn.Sequential(build_conv_block(16, 8), nn.Conv2d(8, 1, 1))
        self.bottleneck = nn.Sequential(
            nn.MaxPool2d(2), build_conv_block(8, 8), build_conv_block(8, 8), nn.Upsample(scale_factor=2)
        )

    def forward(self, x):
        features = self.encoder(x)
        return self.decoder(torch.cat([features, self.bottleneck(features)], dim=1))


train_images, train_masks = generate_disk_images(32, seed=0)
test_images, test_masks = generate_disk_images(200, seed=1)


def train_and_evaluate(swap, seed):
    """Return the Dice score of each test image. `trial` has already seeded PyTorch, NumPy and Python with `seed`."""
    model = swap(UNet())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(STEP_COUNT):
        indices = torch.randint(len(train_images), (BATCH_SIZE,))
        optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(model(train_images[indices]), train_masks[indices])
        loss.backward()
        optimizer.step()

    model.eval()
    with torch.no_grad():
        predicted_masks = model(test_images) > 0
    intersection = (predicted_masks * test_masks).sum(dim=(1, 2, 3))
    total_area = (predicted_masks + test_masks).sum(dim=(1, 2, 3))
    return 2 * intersection / total_area


result = trial(train_and_evaluate, seeds=5, higher_is_better=True, metric="Dice", out="dice")
