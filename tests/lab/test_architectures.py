"""The paper's architectures and their layers."""

import math
from dataclasses import replace

import pytest
import torch
from torch import nn

from momentpool.lab.config import recipes
from momentpool.lab.config.pooling import POOL_NAMES
from momentpool.lab.config.recipes import Lrn
from momentpool.lab.nets.architectures import FlattenKeepingLayout, ReluThenPool, build_model
from momentpool.lab.nets.fft_conv import FftConv2d
from momentpool.lab.nets.lrn import AcrossChannelLrn, WithinChannelLrn
from momentpool.lab.nets.pooling import build_pool

MNIST_SHAPE = (28, 28, 1)
CIFAR_SHAPE = (32, 32, 3)


def build_max_pool_model(recipe, image_shape, class_count=10):
    return build_model(recipe, "max", image_shape, class_count, torch.Generator().manual_seed(0))


def list_weights(model):
    return [parameter for name, parameter in model.named_parameters() if name.endswith("weight")]


def compute_output_and_gradient(output, x):
    (grad_input,) = torch.autograd.grad(output, x, grad_outputs=x.detach().sin())
    return output, grad_input


@pytest.mark.parametrize(
    ("recipe", "image_shape", "class_count", "expected"),
    [
        (recipes.MNIST, MNIST_SHAPE, 10, [(20, 12, 12), (50, 4, 4)]),
        (recipes.CIFAR10, CIFAR_SHAPE, 10, [(64, 16, 16), (64, 8, 8), (64, 4, 4)]),
        (recipes.CIFAR100, CIFAR_SHAPE, 100, [(64, 16, 16), (64, 8, 8), (128, 4, 4)]),
    ],
)
def test_activations_have_paper_shapes_in_channels_last(recipe, image_shape, class_count, expected):
    x = torch.rand(2, *image_shape).permute(0, 3, 1, 2)
    pooled_shapes = []
    for layer in build_max_pool_model(recipe, image_shape, class_count):
        x = layer(x)
        assert x.ndim == 2 or x.is_contiguous(memory_format=torch.channels_last)
        if isinstance(layer, ReluThenPool):
            pooled_shapes.append(x.shape[1:])
    assert pooled_shapes == expected
    assert x.shape == (2, class_count)


@pytest.mark.parametrize(
    ("recipe", "image_shape", "class_count", "expected"),
    [
        (recipes.MNIST, MNIST_SHAPE, 10, 520 + 25_050 + 400_500 + 5_010),
        (recipes.CIFAR10, CIFAR_SHAPE, 10, 4_864 + 2 * 102_464 + 10_250),
        (recipes.CIFAR100, CIFAR_SHAPE, 100, 107_328 + 204_928 + 204_900),
    ],
)
def test_parameter_count_matches_paper(recipe, image_shape, class_count, expected):
    model = build_max_pool_model(recipe, image_shape, class_count)
    assert sum(parameter.numel() for parameter in model.parameters()) == expected


@pytest.mark.parametrize(
    ("lrn", "lrn_types"), [(Lrn.ACROSS, [AcrossChannelLrn]), (Lrn.WITHIN, [WithinChannelLrn]), (Lrn.NONE, [])]
)
def test_lrn_follows_first_two_poolings(lrn, lrn_types):
    stage = [FftConv2d, ReluThenPool]
    expected = [*stage, *lrn_types, *stage, *lrn_types, *stage, FlattenKeepingLayout, nn.Linear]
    model = build_max_pool_model(replace(recipes.CIFAR10, lrn=lrn), CIFAR_SHAPE)
    assert [type(layer) for layer in model] == expected


def test_flatten_returns_channels_last_gradient():
    x = torch.rand(2, 8, 4, 4).to(memory_format=torch.channels_last).requires_grad_()
    activation = x * 1
    gradients = []
    activation.grad_fn.register_prehook(gradients.extend)
    output = FlattenKeepingLayout()(activation)
    output.backward(output.detach())
    assert torch.equal(output, x.flatten(1))
    assert torch.equal(gradients[0], x)
    assert gradients[0].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("pool", POOL_NAMES)
@pytest.mark.parametrize("training", [True, False])
def test_relu_then_pool_matches_naive_order(pool, training):
    layer = ReluThenPool(build_pool(pool, kernel_size=3, stride=2)).train(training)
    x = torch.randn(4, 8, 8, 8, requires_grad=True)
    torch.manual_seed(0)
    actual = layer(x.clone())
    torch.manual_seed(0)
    expected = layer.pool(x.relu())
    assert torch.equal(actual, expected)
    actual_gradient = torch.autograd.grad(actual.sum(), x)
    expected_gradient = torch.autograd.grad(expected.sum(), x)
    torch.testing.assert_close(actual_gradient, expected_gradient, rtol=0, atol=0)


@pytest.mark.parametrize("channels", [3, 20, 64])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2), (torch.float64, 1e-6)])
def test_across_channel_lrn_matches_torch(channels, dtype, tolerance):
    x = (torch.randn(3, channels, 10, 11) * 50).to(dtype).requires_grad_()
    actual = compute_output_and_gradient(AcrossChannelLrn(channels).to(dtype)(x), x)
    expected = compute_output_and_gradient(nn.LocalResponseNorm(size=9, alpha=0.009)(x.double()).to(dtype), x)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("shape", [(3, 20, 5, 7), (2, 64, 1, 1)])
def test_within_channel_lrn_kernel_matches_unfused(shape):
    x = (torch.randn(shape) * 200).requires_grad_()
    actual = compute_output_and_gradient(WithinChannelLrn()(x), x)
    expected = compute_output_and_gradient(WithinChannelLrn()(x.double()).float(), x)  # float64 has no kernel
    torch.testing.assert_close(actual, expected)


def test_cifar_weights_use_caffe_gaussian_initialization():
    weights = list_weights(build_max_pool_model(recipes.CIFAR10, CIFAR_SHAPE))
    assert [weight.std().item() for weight in weights] == pytest.approx([1e-4, 0.01, 0.01, 0.01], rel=0.05)


def test_lenet_weights_use_caffe_xavier_initialization():
    weights = list_weights(build_max_pool_model(recipes.MNIST, MNIST_SHAPE))
    expected_bounds = [math.sqrt(3 / fan_in) for fan_in in (25, 500, 800, 500)]
    assert [weight.abs().max().item() for weight in weights] == pytest.approx(expected_bounds, rel=0.02)


@pytest.mark.parametrize(("recipe", "image_shape"), [(recipes.CIFAR10, CIFAR_SHAPE), (recipes.MNIST, MNIST_SHAPE)])
def test_initial_biases_are_zero(recipe, image_shape):
    model = build_max_pool_model(recipe, image_shape)
    assert not any(layer.bias.any() for layer in model if isinstance(layer, nn.Conv2d | nn.Linear))


@pytest.mark.parametrize(
    ("name", "mode", "eval_mode"),
    [
        ("moment", "sample", "expected"),
        ("moment-nearest", "nearest", "nearest"),
        ("moment-bilinear", "expected", "expected"),
    ],
)
def test_build_pool_sets_modes_from_name(name, mode, eval_mode):
    pool = build_pool(name, kernel_size=3, stride=2)
    assert (pool.mode, pool.eval_mode) == (mode, eval_mode)
    assert pool.ceil_mode
