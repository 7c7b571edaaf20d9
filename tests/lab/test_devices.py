"""The models' gradients on each device and dispatch path, and the check that rejects a device with wrong ones."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from momentpool import _backends
from momentpool.lab.config import recipes
from momentpool.lab.config.recipes import Lrn, Recipe
from momentpool.lab.errors import LabError
from momentpool.lab.nets.architectures import build_model
from momentpool.lab.nets.custom import build_custom_model
from momentpool.lab.nets.layout import move_to_device, to_model_input
from momentpool.lab.nets.lrn import WithinChannelLrn
from momentpool.lab.training import gradient_check

ACCELERATOR = torch.accelerator.current_accelerator(check_available=True)
SECOND_CPU = torch.device("cpu", 0)  # compares unequal to torch.device("cpu"), so it can stand in for an accelerator
IMAGE_SHAPE = (16, 16, 3)
FFT_BATCH_SIZE = 32  # the smallest that FftConv2d computes by FFT
RECIPES = {
    "within": recipes.CIFAR10,
    "across": replace(recipes.CIFAR10, lrn=Lrn.ACROSS),
    "modern": replace(recipes.MODERN, width=8, dropout=0.5),
}
parametrize_paper_models = pytest.mark.parametrize("recipe_name", ["within", "across"])


def build_test_model(recipe_name, pool="moment", image_shape=IMAGE_SHAPE):
    generator = torch.Generator().manual_seed(0)
    return build_model(RECIPES[recipe_name], pool, image_shape, class_count=4, generator=generator)


def make_batch(batch_size):
    return to_model_input(torch.randn(batch_size, *IMAGE_SHAPE) * 1e5)  # large enough for LRN to have an effect


def assert_within_one_percent(actual, expected):
    assert expected.norm() > 0
    assert (actual - expected).norm() < 0.01 * expected.norm()


class AvgPoolPaddingRecorder(TorchFunctionMode):
    """Records the `padding` argument of each call of `F.avg_pool2d`."""

    def __init__(self):
        self.paddings = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.avg_pool2d:
            self.paddings.append(args[3] if len(args) > 3 else kwargs.get("padding", 0))
        return function(*args, **(kwargs or {}))


def test_lrn_avoids_padded_average_pool():
    with AvgPoolPaddingRecorder() as recorder:
        WithinChannelLrn()(torch.rand(2, 8, 5, 5, dtype=torch.float64))
    assert recorder.paddings == [0]


def build_padded_pool_model(num_classes):
    model = nn.Sequential(
        nn.Conv2d(3, 4, kernel_size=1),
        nn.MaxPool2d(3, stride=2, padding=1),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(16, num_classes),
    )
    return model.to(memory_format=torch.channels_last)


@pytest.mark.parametrize(("device", "expected"), [("cpu", False), ("meta", True)])
def test_padded_average_pool_input_is_contiguous_on_accelerator(device, expected):
    recipe = Recipe(model=f"{__name__}:build_padded_pool_model")
    _, user_model = build_custom_model(recipe, "avg", IMAGE_SHAPE, class_count=4, seed=0)
    pool = user_model[1]
    contiguity_flags = []
    pool.register_forward_hook(lambda _, inputs, output: contiguity_flags.append(inputs[0].is_contiguous()))
    pool(make_batch(2).to(device))
    assert contiguity_flags == [expected]


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("recipe_name", RECIPES)
def test_other_accelerators_use_contiguous_format(recipe_name, channels):
    device = torch.device("meta")
    image_shape = (16, 16, channels)
    x = to_model_input(torch.empty(2, *image_shape, device=device))
    model = move_to_device(build_test_model(recipe_name, image_shape=image_shape), device)
    for tensor in [x, *model.parameters()]:
        assert tensor.stride() == torch.empty(tensor.shape).stride()


@pytest.mark.parametrize("recipe_name", RECIPES)
def test_check_gradients_passes_without_modifying_model(recipe_name):
    model = build_test_model(recipe_name)
    expected = {key: value.clone() for key, value in model.state_dict().items()}
    gradient_check.check_gradients(model, IMAGE_SHAPE, ACCELERATOR or SECOND_CPU)
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "corrupt_gradient", [lambda grad: grad.roll(1, dims=-1), lambda grad: grad * torch.nan], ids=["shift", "nan"]
)
def test_check_gradients_rejects_wrong_gradient(monkeypatch, corrupt_gradient):
    def register_corruption(module, inputs, output):
        output.register_hook(corrupt_gradient)

    def move_to_faulty_device(model, device):
        if device == SECOND_CPU:
            model[0].register_forward_hook(register_corruption)
        return model

    monkeypatch.setattr(gradient_check, "move_to_device", move_to_faulty_device)
    with pytest.raises(LabError, match=r"On cpu:0, the gradient of 0\.weight differs from the CPU's by .*--device cpu"):
        gradient_check.check_gradients(build_test_model("modern"), IMAGE_SHAPE, SECOND_CPU)


@parametrize_paper_models
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.slow
def test_paper_models_support_func_grad(recipe_name, training):
    model = build_test_model(recipe_name, "moment-bilinear").train(training)
    x = make_batch(FFT_BATCH_SIZE).requires_grad_()
    (expected,) = torch.autograd.grad(model(x).square().sum(), x)
    actual = torch.func.grad(lambda x: model(x).square().sum())(x)
    assert_within_one_percent(actual, expected)


@parametrize_paper_models
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.slow
def test_paper_models_support_vmap(recipe_name, training):
    model = build_test_model(recipe_name, "moment-bilinear").train(training)
    x = make_batch(FFT_BATCH_SIZE).requires_grad_()
    expected = model(x)[:2]
    actual = torch.vmap(model)(x[:2, None])[:, 0]
    assert_within_one_percent(actual, expected)


@parametrize_paper_models
def test_paper_models_support_double_backward(recipe_name):
    def compute_penalty_gradient(model, x):
        (grad_input,) = torch.autograd.grad(model(x.requires_grad_()).abs().sum(), x, create_graph=True)
        penalty = (grad_input * 1e6).square().sum()
        return torch.autograd.grad(penalty, model[0].weight)[0]

    x = make_batch(FFT_BATCH_SIZE)
    actual = compute_penalty_gradient(build_test_model(recipe_name, "max"), x)
    expected = compute_penalty_gradient(build_test_model(recipe_name, "max").double(), x.double())
    assert_within_one_percent(actual, expected)


@parametrize_paper_models
@pytest.mark.parametrize("layer_count", [3, 4], ids=["lrn", "fft_conv"])
def test_paper_models_accept_lazy_zero_gradient(recipe_name, layer_count):
    model = build_test_model(recipe_name, "max")[:layer_count]
    x = make_batch(FFT_BATCH_SIZE).requires_grad_()
    (grad_input,) = torch.autograd.grad(model(x).sgn().sum(), x)  # the backward of sgn returns a lazy zero tensor
    assert not grad_input.any()


@parametrize_paper_models
def test_paper_models_run_without_numba(monkeypatch, recipe_name):
    model = build_test_model(recipe_name, "moment-bilinear")
    x = make_batch(FFT_BATCH_SIZE)
    expected = model(x)
    monkeypatch.setitem(_backends.selection._selected_backends, (None, x.device, x.dtype), _backends.reference)
    monkeypatch.setattr("momentpool._simd.compiler.compile_kernel", None)
    assert_within_one_percent(model(x), expected)
