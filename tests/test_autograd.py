"""Higher derivatives, torch.func transforms and torch's global modes."""

import functools

import pytest
import torch
from cases import METHOD_MODES, get_pooling_function
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, jacobian

from momentpool import MomentPool2d
from momentpool.functional import moment_pool2d

parametrize_method_modes = pytest.mark.parametrize(("method", "mode"), METHOD_MODES)
parametrize_training = pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])


def make_seeded_pool(method, mode):
    return functools.partial(get_pooling_function(method, 2), kernel_size=3, stride=2, padding=1, mode=mode, seed=1)


def make_loss_function(method, mode):
    pool = make_seeded_pool(method, mode)
    return lambda x: pool(x).square().sum()


@parametrize_method_modes
def test_double_backward(default_backend, method, mode):
    pool = make_seeded_pool(method, mode)
    x = torch.randn(1, 2, 4, 5, dtype=torch.float64, device=default_backend.device, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: pool(x).square(), x, nondet_tol=1e-12)
    assert ("forward" in default_backend.calls) == default_backend.supports_method(method)


@parametrize_method_modes
def test_jacobian_apis_agree(default_backend, method, mode):
    pool = make_seeded_pool(method, mode)
    x = torch.randn(2, 2, 4, 5, dtype=torch.float64, device=default_backend.device).to(
        memory_format=torch.channels_last
    )
    expected = jacobian(pool, x)
    assert expected.abs().sum() > 0
    torch.testing.assert_close(torch.func.jacrev(pool)(x), expected)
    torch.testing.assert_close(torch.func.jacfwd(pool)(x), expected)
    torch.testing.assert_close(jacobian(pool, x, vectorize=True), expected)
    torch.testing.assert_close(jacobian(pool, x, vectorize=True, create_graph=True), expected)
    torch.testing.assert_close(torch.func.grad(lambda x: pool(x).sum())(x), expected.sum((0, 1, 2, 3)))

    input_tangent = torch.randn_like(x)
    with forward_ad.dual_level():
        output_tangent = forward_ad.unpack_dual(pool(forward_ad.make_dual(x, input_tangent))).tangent
    torch.testing.assert_close(output_tangent, torch.tensordot(expected, input_tangent, dims=4))


@parametrize_method_modes
def test_hessian_apis_agree(default_backend, method, mode):
    compute_loss = make_loss_function(method, mode)
    x = torch.randn(2, 4, 4, dtype=torch.float64, device=default_backend.device)
    expected = hessian(compute_loss, x)
    torch.testing.assert_close(torch.func.hessian(compute_loss)(x), expected)
    torch.testing.assert_close(torch.func.jacfwd(torch.func.jacfwd(compute_loss))(x), expected)


@parametrize_method_modes
def test_per_sample_gradients(default_backend, method, mode):
    compute_loss = make_loss_function(method, mode)
    samples = torch.randn(3, 2, 4, 4, dtype=torch.float64, device=default_backend.device)
    expected = torch.stack([jacobian(compute_loss, x) for x in samples])
    torch.testing.assert_close(torch.vmap(torch.func.grad(compute_loss))(samples), expected)
    losses = torch.vmap(compute_loss)(samples.requires_grad_())
    (actual,) = torch.autograd.grad(losses.sum(), samples)
    torch.testing.assert_close(actual, expected)


@pytest.fixture
def repeated_batch(default_backend):
    """Four copies of one batch, along a leading dimension."""
    return torch.rand(2, 3, 8, 8, device=default_backend.device).expand(4, -1, -1, -1, -1)


def test_vmap_requires_randomness_argument(repeated_batch):
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(MomentPool2d(2))(repeated_batch)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_follows_randomness_argument(repeated_batch, randomness):
    outputs = torch.vmap(MomentPool2d(2), randomness=randomness)(repeated_batch)
    assert torch.equal(outputs[0], outputs[3]) == (randomness == "same")


def test_vmap_over_inner_dimension_in_eval(repeated_batch):
    pool = MomentPool2d(2).eval()
    actual = torch.vmap(pool, in_dims=1, out_dims=1)(repeated_batch)
    torch.testing.assert_close(actual, pool(repeated_batch[0]).expand(4, -1, -1, -1, -1))


@parametrize_training
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_preserves_input_dtype(default_backend, training, dtype):
    convolution = nn.Conv2d(3, 4, 3)
    pool = MomentPool2d(2)
    model = nn.Sequential(convolution, nn.ReLU(), pool).to(default_backend.device).train(training)
    x = torch.rand(2, 3, 8, 8, device=default_backend.device)
    with torch.autocast(default_backend.device, dtype):
        output = model(x)
        assert output.dtype == dtype
        assert pool(x).dtype == torch.float32
    output.sum().backward()
    assert convolution.weight.grad.abs().sum() > 0


@parametrize_training
def test_inference_mode(default_backend, training):
    pool = MomentPool2d(3, 2, return_indices=True).train(training)
    x = torch.rand(2, 3, 9, 9, device=default_backend.device)
    with torch.inference_mode():
        output, indices = pool(x.clone())
    if training:
        expected = x.flatten(2).gather(2, indices.flatten(2)).view_as(output)
    else:
        expected, _ = pool(x)
    assert torch.equal(output, expected)


@parametrize_training
def test_meta_tensor(training):
    x = torch.empty(2, 3, 9, 9, device="meta", requires_grad=True)
    output, indices = MomentPool2d(3, 2, return_indices=True).train(training)(x)
    output.sum().backward()
    assert output.is_meta
    assert output.shape == (2, 3, 4, 4)
    assert indices.dtype == torch.int64
    assert x.grad.shape == x.shape


@pytest.mark.parametrize("mode", ["sample", "expected"])
def test_deterministic_algorithms(default_backend, mode):
    x = torch.randn(8, 16, 33, 33)
    torch.use_deterministic_algorithms(True)  # also fills new tensors with NaN, which exposes unwritten elements
    try:
        first = default_backend.run_forward_and_backward(moment_pool2d, x, 3, 2, mode=mode, seed=1)
        second = default_backend.run_forward_and_backward(moment_pool2d, x, 3, 2, mode=mode, seed=1)
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("mode", ["sample", "expected"])
def test_functionalize(mode):
    def pool(x):
        return moment_pool2d(x.clone().relu_(), 2, mode=mode, seed=1)

    x = torch.randint(-4, 9, (2, 3, 4, 4)).float()
    torch.testing.assert_close(torch.func.functionalize(pool)(x), pool(x))
