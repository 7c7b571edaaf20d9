"""A differentiable convolution, computed as a product of Fourier transforms."""

import math
from typing import Any

import torch
from torch import Tensor

from .fft_kernel import TransformConfig, to_spatial, to_spectrum


def fft_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    """Compute `F.conv2d` at stride 1. The result is channels_last, in the dtype of `x`."""
    input_size = tuple(x.shape[2:])
    kernel_size = tuple(weight.shape[2:])
    output_size = tuple(size + 2 * padding - taps + 1 for size, taps in zip(input_size, kernel_size, strict=True))
    # With these periods, the circular convolution wraps around only into padding.
    periods = tuple(2 * math.ceil((size + padding) / 2) for size in input_size)
    input_spectrum = _ToSpectrum.apply(x, TransformConfig(input_size, periods, exponent_sign=-1), x.dtype)
    weight_spectrum = _ToSpectrum.apply(weight.transpose(0, 1), TransformConfig(kernel_size, periods), x.dtype)
    output_config = TransformConfig(output_size, periods, scale=8 / 3 / math.prod(periods))
    return _ToSpatial.apply(torch.bmm(input_spectrum, weight_spectrum), output_config, x.dtype, bias)


class _ToSpectrum(torch.autograd.Function):
    """`to_spectrum`. It is linear, so its backward is its transpose."""

    @staticmethod
    def forward(ctx: Any, spatial: Tensor, config: TransformConfig, dtype: torch.dtype) -> Tensor:
        ctx.config = config
        ctx.input_dtype = spatial.dtype
        return to_spectrum(spatial, config, dtype)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        bias = None  # `apply` takes no keyword arguments
        return _ToSpatial.apply(grad_output, ctx.config, ctx.input_dtype, bias), None, None


class _ToSpatial(torch.autograd.Function):
    """`to_spatial`, the transpose of `_ToSpectrum` plus a bias."""

    @staticmethod
    def forward(ctx: Any, spectrum: Tensor, config: TransformConfig, dtype: torch.dtype, bias: Tensor | None) -> Tensor:
        ctx.config = config
        ctx.input_dtype = spectrum.dtype
        return to_spatial(spectrum, config, dtype, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, Tensor | None]:
        grad_bias = grad_output.sum(dim=(0, 2, 3)) if ctx.needs_input_grad[3] else None
        return _ToSpectrum.apply(grad_output, ctx.config, ctx.input_dtype), None, None, grad_bias
