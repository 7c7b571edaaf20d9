"""Times the forward and backward pass of `momentpool.lab`'s 5x5 FFT convolution against PyTorch's, on the CPU."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from timing import Timing, describe_machine, print_header, print_row, time_interleaved
from torch import Tensor

from momentpool.lab.nets.fft_functional import fft_conv2d
from momentpool.lab.training.allocator import disable_malloc_trimming

KERNEL_SIZE = 5
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


class ConvLayer(NamedTuple):
    """The sizes of one convolution and its input."""

    batch_size: int
    in_channels: int
    out_channels: int
    image_size: int
    padding: int


LAYERS = {
    "CIFAR, second": ConvLayer(100, 64, 64, image_size=16, padding=2),
    "CIFAR-100, third": ConvLayer(100, 64, 128, image_size=8, padding=2),
    "LeNet, second": ConvLayer(64, 20, 50, image_size=12, padding=0),
    "least batch, largest side": ConvLayer(32, 64, 64, image_size=32, padding=2),
    "least batch and side": ConvLayer(32, 20, 50, image_size=6, padding=0),
    "LeNet on 50 pixels": ConvLayer(128, 20, 50, image_size=23, padding=0),
}


def apply_torch_conv2d(x: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Tensor:
    return F.conv2d(x, weight.to(x.dtype), bias.to(x.dtype), padding=padding)


def run_forward_backward(convolve: Callable[..., Tensor], inputs: list[Tensor], padding: int) -> None:
    output = convolve(*inputs, padding)
    torch.autograd.grad(output, inputs, output.detach())


def time_layer(layer: ConvLayer, dtype: torch.dtype) -> dict[str, Timing]:
    """Time both implementations on channels-last tensors."""
    x = torch.randn(layer.batch_size, layer.image_size, layer.image_size, layer.in_channels, dtype=dtype)
    weight = torch.randn(layer.out_channels, KERNEL_SIZE, KERNEL_SIZE, layer.in_channels)
    bias = torch.randn(layer.out_channels)
    inputs = [tensor.requires_grad_() for tensor in (x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), bias)]
    workloads = {
        "fft": partial(run_forward_backward, fft_conv2d, inputs, layer.padding),
        "torch": partial(run_forward_backward, apply_torch_conv2d, inputs, layer.padding),
    }
    return time_interleaved(workloads, "cpu", seconds=0.3)


def main() -> None:
    disable_malloc_trimming()
    print(describe_machine("cpu"))
    print_header("Layer", "Type", "By spectra, ms", "Torch, ms", "Ratio")
    for layer_name, layer in LAYERS.items():
        for dtype_name, dtype in DTYPES.items():
            timings = time_layer(layer, dtype)
            speedup = timings["torch"].median_ms / timings["fft"].median_ms
            print_row(layer_name, dtype_name, timings["fft"], timings["torch"], f"{speedup:.1f}")


if __name__ == "__main__":
    main()
