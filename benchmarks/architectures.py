"""Common architectures with max pooling, for the benchmarks that time complete models."""

import itertools

import torch
from torch import Tensor, nn

CLASS_COUNT = 1000


def build_conv_norm(in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels))


def build_conv4(channel_count: int = 32) -> nn.Module:
    """Return the four-block model of few-shot learning, for 84x84 images."""
    blocks = [
        nn.Sequential(build_conv_norm(in_channels, channel_count), nn.ReLU(inplace=True), nn.MaxPool2d(2))
        for in_channels in (3, channel_count, channel_count, channel_count)
    ]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(channel_count * 5 * 5, 5))


def build_vgg11(*, batch_norm: bool = False) -> nn.Module:
    """Return VGG-11 with global average pooling in place of the 120 million weights of its classifier."""
    layers = []
    in_channels = 3
    for stage_channels in ([64], [128], [256, 256], [512, 512], [512, 512]):
        for out_channels in stage_channels:
            layers.append(nn.Conv2d(in_channels, out_channels, 3, padding=1))
            if batch_norm:
                layers.append(nn.BatchNorm2d(out_channels))
            layers.append(nn.ReLU(inplace=True))
            in_channels = out_channels
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, CLASS_COUNT))


class ResidualBlock(nn.Module):
    """ResNet's basic block. It downsamples where the number of channels doubles."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = out_channels // in_channels
        self.body = nn.Sequential(
            build_conv_norm(in_channels, out_channels, stride=stride),
            nn.ReLU(inplace=True),
            build_conv_norm(out_channels, out_channels),
        )
        if stride > 1:
            self.shortcut = build_conv_norm(in_channels, out_channels, kernel_size=1, stride=stride)
        else:
            self.shortcut = nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(self.shortcut(x)).relu_()


def build_resnet18() -> nn.Module:
    stem = [build_conv_norm(3, 64, kernel_size=7, stride=2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, padding=1)]
    channels = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    blocks = [ResidualBlock(in_channels, out_channels) for in_channels, out_channels in itertools.pairwise(channels)]
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, CLASS_COUNT))


def build_double_conv(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(
        build_conv_norm(in_channels, out_channels),
        nn.ReLU(inplace=True),
        build_conv_norm(out_channels, out_channels),
        nn.ReLU(inplace=True),
    )


class UNet(nn.Module):
    """One level of a U-Net, which recursively contains `depth` lower levels."""

    def __init__(self, in_channels: int = 3, out_channels: int = 16, depth: int = 4) -> None:
        super().__init__()
        self.encoder = build_double_conv(in_channels, out_channels)
        self.lower_levels = None
        if depth > 0:
            self.lower_levels = nn.Sequential(
                nn.MaxPool2d(2),
                UNet(out_channels, 2 * out_channels, depth - 1),
                nn.ConvTranspose2d(2 * out_channels, out_channels, 2, stride=2),
            )
            self.decoder = build_double_conv(2 * out_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        x = self.encoder(x)
        if self.lower_levels is None:
            return x
        return self.decoder(torch.cat([x, self.lower_levels(x)], dim=1))


class FireBlock(nn.Module):
    """SqueezeNet's block."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.squeeze = nn.Conv2d(in_channels, out_channels // 8, 1)
        self.expand = nn.ModuleList(
            nn.Conv2d(out_channels // 8, out_channels // 2, kernel_size, padding=kernel_size // 2)
            for kernel_size in (1, 3)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.squeeze(x).relu()
        return torch.cat([convolution(x).relu() for convolution in self.expand], dim=1)


def build_squeezenet1_1() -> nn.Module:
    layers = [nn.Conv2d(3, 64, 3, stride=2), nn.ReLU()]
    in_channels = 64
    for stage_channels in ([128, 128], [256, 256], [384, 384, 512, 512]):
        layers.append(nn.MaxPool2d(3, 2, ceil_mode=True))
        for out_channels in stage_channels:
            layers.append(FireBlock(in_channels, out_channels))
            in_channels = out_channels
    return nn.Sequential(*layers, nn.Conv2d(512, CLASS_COUNT, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def build_conv_stack(
    conv_class: type[nn.Module], pool_class: type[nn.Module], *, channels: list[int], pool_size: int
) -> nn.Module:
    """Return a convolution, ReLU and pooling stage for each pair of consecutive `channels`."""
    stages = [
        nn.Sequential(conv_class(in_channels, out_channels, 3, padding=1), nn.ReLU(), pool_class(pool_size))
        for in_channels, out_channels in itertools.pairwise(channels)
    ]
    return nn.Sequential(*stages)
