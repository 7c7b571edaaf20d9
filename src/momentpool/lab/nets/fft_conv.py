"""The paper's 5x5 convolutions as products of spectra on the CPU, which need a tenth of the multiplications."""

import torch
from torch import Tensor, nn

from .fast_path import has_cpu_kernel

# Outside these limits, the transforms cost about as much as they save.
_MIN_BATCH_SIZE = 32
_MIN_CHANNELS = 16
_SPATIAL_SIZES = range(6, 33)


class FftConv2d(nn.Conv2d):
    """A stride-1 `nn.Conv2d` that uses `fft_conv2d` for the input shapes where that is faster."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, padding: int) -> None:
        super().__init__(in_channels, out_channels, kernel_size, padding=padding)

    def forward(self, x: Tensor) -> Tensor:
        is_autocast = torch.is_autocast_enabled("cpu")
        # Inference with a stored model uses torch's convolution, which needs no compilation.
        if (self.training or is_autocast) and has_cpu_kernel(x) and _is_fft_faster(x):
            from .fft_functional import fft_conv2d

            if is_autocast:
                x = x.to(torch.get_autocast_dtype("cpu"))
            return fft_conv2d(x, self.weight, self.bias, int(self.padding[0]))
        return super().forward(x)


def _is_fft_faster(x: Tensor) -> bool:
    batch_size, channels, height, width = x.shape
    has_supported_size = height in _SPATIAL_SIZES and width in _SPATIAL_SIZES
    return batch_size >= _MIN_BATCH_SIZE and channels >= _MIN_CHANNELS and has_supported_size
