"""The FFT convolution against `F.conv2d`."""

from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F

from momentpool.lab.nets import fft_functional
from momentpool.lab.nets.fft_conv import FftConv2d
from momentpool.lab.nets.fft_functional import fft_conv2d


def make_operands(in_channels, out_channels, spatial_size):
    """Return an input of 3 images, a 5x5 weight and a bias."""
    torch.manual_seed(0)
    shapes = [(3, in_channels, *spatial_size), (out_channels, in_channels, 5, 5), (out_channels,)]
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(
    ("in_channels", "out_channels", "spatial_size", "padding", "dtype", "tolerance"),
    [
        (64, 128, (8, 8), 2, torch.bfloat16, 5e-3),
        (20, 50, (12, 12), 0, torch.float32, 1e-6),
        (17, 3, (7, 10), 2, torch.float32, 1e-6),
        (16, 1, (9, 6), 0, torch.float32, 1e-6),
        (16, 16, (32, 31), 2, torch.float32, 1e-6),
    ],
)
def test_fft_conv2d_matches_conv2d(in_channels, out_channels, spatial_size, padding, dtype, tolerance):
    operands = make_operands(in_channels, out_channels, spatial_size)
    x, weight, bias = operands
    actual = fft_conv2d(x.to(dtype), weight, bias, padding)
    expected = F.conv2d(x.double(), weight.double(), bias.double(), padding=padding)
    assert actual.shape == expected.shape
    assert actual.dtype == dtype
    assert actual.is_contiguous(memory_format=torch.channels_last)
    assert compute_relative_error(actual, expected) < tolerance

    grad_output = torch.randn_like(actual)
    actual_gradients = torch.autograd.grad(actual, operands, grad_output)
    expected_gradients = torch.autograd.grad(expected, operands, grad_output.double())
    assert max(map(compute_relative_error, actual_gradients, expected_gradients)) < tolerance


def test_fft_conv2d_supports_double_backward():
    operands = make_operands(in_channels=20, out_channels=50, spatial_size=(12, 12))

    def compute_second_gradients(convolve):
        output = convolve(*operands, padding=0)
        (grad_input,) = torch.autograd.grad(output.square().sum(), operands[0], create_graph=True)
        return torch.autograd.grad(grad_input.square().sum(), operands)

    actual = compute_second_gradients(fft_conv2d)
    expected = compute_second_gradients(F.conv2d)
    assert max(map(compute_relative_error, actual, expected)) < 1e-5


def test_fft_conv2d_confines_nan_to_its_image():
    x, weight, bias = make_operands(in_channels=64, out_channels=128, spatial_size=(8, 8))
    x.data[1, 5, 2, 3] = torch.nan
    output = fft_conv2d(x.bfloat16(), weight, bias, padding=2)
    assert output.isnan().flatten(1).any(dim=1).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("shape", "training", "use_autocast", "expects_fft"),
    [
        pytest.param((32, 20, 12, 12), True, False, True, id="training"),
        pytest.param((32, 20, 12, 12), False, True, True, id="autocast"),
        pytest.param((32, 20, 12, 12), False, False, False, id="inference"),
        pytest.param((2, 20, 12, 12), True, False, False, id="small_batch"),
        pytest.param((32, 3, 12, 12), True, False, False, id="few_channels"),
        pytest.param((32, 20, 12, 33), True, False, False, id="large_image"),
        pytest.param((20, 12, 12), True, False, False, id="unbatched"),
    ],
)
def test_layer_uses_fft_only_where_faster(shape, training, use_autocast, expects_fft, monkeypatch):
    fft_spy = Mock(wraps=fft_conv2d)
    monkeypatch.setattr(fft_functional, "fft_conv2d", fft_spy)
    layer = FftConv2d(in_channels=shape[-3], out_channels=50, kernel_size=5, padding=0).train(training)
    x = torch.randn(shape)
    with torch.autocast("cpu", enabled=use_autocast):
        actual = layer(x)
        expected = F.conv2d(x, layer.weight, layer.bias)
    assert fft_spy.called == expects_fft
    assert actual.dtype == expected.dtype
    assert compute_relative_error(actual.float(), expected.float()) < (1e-2 if use_autocast else 1e-6)
