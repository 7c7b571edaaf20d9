"""Caffe's two kinds of local response normalization (LRN): x * (1 + alpha * mean of neighboring squares) ** -0.75."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._torch_compat import is_directly_accessible
from .fast_path import has_cpu_kernel


class _Lrn(nn.Module):
    """Runs the fused CPU kernel where it applies, and torch operations elsewhere."""

    is_across_channels: bool

    def __init__(self, size: int, alpha: float) -> None:
        super().__init__()
        self.size = size
        self.alpha = alpha

    def forward(self, x: Tensor) -> Tensor:
        return _FusedLrn.apply(x, self) if has_cpu_kernel(x) else self.forward_unfused(x)

    def forward_unfused(self, x: Tensor) -> Tensor:
        divisor = self._compute_divisor(x * x)
        # CUDA autocast would promote the power, and so all later activations, to float32.
        with torch.autocast(x.device.type, enabled=False):
            return x * divisor**-0.75

    def _compute_divisor(self, squares: Tensor) -> Tensor:
        """Return 1 + alpha * the mean of `squares` over each element's neighborhood."""
        raise NotImplementedError


class AcrossChannelLrn(_Lrn):
    """LRN over `size` neighboring channels, with zero padding, as in Hinton et al. (2012)."""

    is_across_channels = True
    band: Tensor
    ones: Tensor

    def __init__(self, channels: int, size: int = 9, alpha: float = 0.009) -> None:
        super().__init__(size, alpha)
        # A 1x1 convolution with a band matrix preserves channels_last, which nn.LocalResponseNorm does not.
        channel_indices = torch.arange(channels)
        is_neighbor = (channel_indices[:, None] - channel_indices).abs() <= size // 2
        self.register_buffer("band", is_neighbor[..., None, None] * (alpha / size), persistent=False)
        self.register_buffer("ones", torch.ones(channels), persistent=False)

    def _compute_divisor(self, squares: Tensor) -> Tensor:
        return F.conv2d(squares, weight=self.band.to(squares.dtype), bias=self.ones.to(squares.dtype))


class WithinChannelLrn(_Lrn):
    """LRN over a `size` x `size` window of one channel, with zero padding, as in Caffe's CIFAR-10 example."""

    is_across_channels = False

    def __init__(self, size: int = 3, alpha: float = 5e-5) -> None:
        super().__init__(size, alpha)

    def _compute_divisor(self, squares: Tensor) -> Tensor:
        # Before torch 2.14, avg_pool2d's `padding` shifts the gradient in channels_last on CUDA (pytorch#188344).
        padded = F.pad(squares, [self.size // 2] * 4)
        return 1 + self.alpha * F.avg_pool2d(padded, self.size, stride=1)


class _FusedLrn(torch.autograd.Function):
    """The CPU kernel. Double backward and tensors that the kernel cannot read use `forward_unfused`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: _Lrn) -> Tensor:
        from .lrn_kernel import compute_lrn

        ctx.layer = layer
        ctx.save_for_backward(x)
        return compute_lrn(x, layer.size, layer.alpha, is_across_channels=layer.is_across_channels)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        from .lrn_kernel import compute_lrn

        (x,) = ctx.saved_tensors
        layer = ctx.layer
        if not torch.is_grad_enabled() and is_directly_accessible(grad_output) and is_directly_accessible(x):
            grad_input = compute_lrn(
                x, layer.size, layer.alpha, is_across_channels=layer.is_across_channels, grad_output=grad_output
            )
        else:
            compute_vjp = torch.func.vjp(layer.forward_unfused, x)[1]
            (grad_input,) = compute_vjp(grad_output)
        return grad_input, None
