"""Tensors whose storage does not plainly hold their values give a correct result or an error."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization
from torch.autograd.graph import saved_tensors_hooks

from momentpool import MomentPool2d
from momentpool.functional import moment_pool2d


class TensorSubclass(torch.Tensor):
    pass


def make_unaligned(x):
    if not x.is_cpu:
        return x
    return torch.frombuffer(bytearray(x.nbytes + 1), dtype=x.dtype, offset=1).view(x.shape).copy_(x)


# Each function returns a tensor of that kind, with the values of its argument or with zeros.
TENSOR_KINDS = {
    "lazy zeros": lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype, device=x.device),
    "lazy negation": lambda x: torch._neg_view(-x),
    "copy on write": torch._lazy_clone,
    "subclass": lambda x: x.as_subclass(TensorSubclass),
    "unaligned": make_unaligned,
}
GRADIENT_KINDS = {**TENSOR_KINDS, "sparse": torch.Tensor.to_sparse}

parametrize_kinds = pytest.mark.parametrize("kind", TENSOR_KINDS)
parametrize_modes = pytest.mark.parametrize("mode", ["sample", "expected"])


def copy_to_plain(x):
    return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x)


def run_pool(x, mode="expected", seed=1):
    return moment_pool2d(x, 3, 2, mode=mode, seed=seed)


@pytest.fixture
def x(default_backend):
    return torch.randn(2, 3, 9, 9, device=default_backend.device)


@parametrize_kinds
@parametrize_modes
def test_special_input(x, kind, mode):
    special_input = TENSOR_KINDS[kind](x)
    assert torch.equal(run_pool(special_input, mode), run_pool(copy_to_plain(special_input), mode))


@parametrize_kinds
def test_special_seed(x, kind):
    seed = TENSOR_KINDS[kind](torch.tensor(5, device=x.device))
    assert torch.equal(run_pool(x, "sample", seed), run_pool(x, "sample", copy_to_plain(seed)))


@pytest.mark.parametrize("kind", GRADIENT_KINDS)
@parametrize_modes
def test_special_grad_output(x, kind, mode):
    output = run_pool(x.requires_grad_(), mode)
    grad_output = GRADIENT_KINDS[kind](torch.randn_like(output))
    (actual,) = torch.autograd.grad(output, x, grad_output, retain_graph=True)
    (expected,) = torch.autograd.grad(output, x, copy_to_plain(grad_output.to_dense()))
    assert torch.equal(actual, expected)


@parametrize_kinds
@parametrize_modes
def test_special_saved_tensor(x, kind, mode):
    def compute_gradient(unpack_hook):
        with saved_tensors_hooks(torch.detach, unpack_hook):
            (grad_input,) = torch.autograd.grad(run_pool(x.requires_grad_(), mode).sum(), x)
        return grad_input

    make_special = TENSOR_KINDS[kind]
    actual = compute_gradient(make_special)
    expected = compute_gradient(lambda saved: copy_to_plain(make_special(saved)))
    assert torch.equal(actual, expected)


@parametrize_modes
def test_lazy_zero_gradient_from_sgn(x, mode):
    run_pool(x.requires_grad_(), mode).sgn().sum().backward()
    assert not x.grad.any()


@parametrize_modes
def test_lazy_zero_gradient_from_gradient_penalty(x, mode):
    def compute_penalty_gradient(backend):
        weight = torch.tensor(2.0, device=x.device, requires_grad=True)
        loss = moment_pool2d(x.requires_grad_() * weight, 2, mode=mode, seed=1, backend=backend).abs().sum()
        (grad_input,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(grad_input.square().sum(), weight)

    torch.testing.assert_close(compute_penalty_gradient(backend=None), compute_penalty_gradient(backend="reference"))


def test_functional_tensor_input(x):
    actual = torch._from_functional_tensor(run_pool(torch._to_functional_tensor(x)))
    assert torch.equal(actual, run_pool(x))


@pytest.mark.parametrize("byte_count", [0, 100])
def test_forward_rejects_resized_storage(x, byte_count):
    x.requires_grad_().untyped_storage().resize_(byte_count)
    with pytest.raises(RuntimeError, match=f"input must have at least 1944 bytes of storage, but got {byte_count}"):
        run_pool(x)


@pytest.mark.parametrize("byte_count", [0, 100])
def test_backward_rejects_resized_storage(x, byte_count):
    output = run_pool(x.requires_grad_())
    x.untyped_storage().resize_(byte_count)
    with pytest.raises(RuntimeError, match="storage"):
        output.sum().backward()


@parametrize_modes
@pytest.mark.parametrize("unpack_hook", [torch.Tensor.half, lambda saved: saved[:1]], ids=["dtype", "shape"])
def test_backward_rejects_changed_saved_tensor(x, mode, unpack_hook):
    with saved_tensors_hooks(torch.detach, unpack_hook):
        output = run_pool(x.requires_grad_(), mode)
    with pytest.raises(RuntimeError, match="the tensor saved for backward must be"):
        output.sum().backward()


def test_rejects_sparse_input(x):
    with pytest.raises(RuntimeError, match=r"dense tensor, but got torch\.sparse_coo"):
        run_pool(x.to_sparse())


def test_rejects_nested_input(x):
    nested = torch.nested.nested_tensor([x[0], x[1, :2]], layout=torch.jagged)
    with pytest.raises(RuntimeError, match="dense tensor, but got a nested tensor"):
        run_pool(nested)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="requires oneDNN")
def test_onednn_layout():
    x = torch.randn(2, 3, 9, 9)
    output = run_pool(x.to_mkldnn())
    assert output.is_mkldnn
    assert torch.equal(output.to_dense(), run_pool(x))


parametrize_quantized_dtypes = pytest.mark.parametrize("dtype", [torch.quint8, torch.qint8, torch.qint32])


@parametrize_quantized_dtypes
@pytest.mark.parametrize("mode", ["expected", "nearest"])
def test_quantized_output_keeps_input_scale(dtype, mode):
    x = torch.quantize_per_tensor(torch.tensor([[[[1.0, 3], [0, 4]]]]), scale=0.5, zero_point=7, dtype=dtype)
    output = moment_pool2d(x, 2, mode=mode)
    max_output = F.max_pool2d(x, 2)
    assert output.dtype == max_output.dtype
    assert output.q_scale() == max_output.q_scale()
    assert output.q_zero_point() == max_output.q_zero_point()
    assert output.dequantize().item() == 3.0  # "expected" gives 3.125, which rounds to this step


@parametrize_quantized_dtypes
def test_rejects_per_channel_quantization(dtype):
    scales = torch.ones(1)
    zero_points = torch.zeros(1, dtype=torch.int64)
    x = torch.quantize_per_channel(torch.ones(1, 1, 2, 2), scales, zero_points, axis=1, dtype=dtype)
    with pytest.raises(RuntimeError, match=r"must use torch\.per_tensor_affine"):
        moment_pool2d(x, 2)


def test_statically_quantized_model():
    model = nn.Sequential(quantization.QuantStub(), nn.ReLU(), MomentPool2d(2), quantization.DeQuantStub()).eval()
    model.qconfig = quantization.default_qconfig
    x = torch.rand(4, 3, 8, 8) + 1
    prepared = quantization.prepare(model)
    prepared(x)  # calibrates the observers
    quantized = quantization.convert(prepared)
    assert quantized[:3](x).is_quantized
    torch.testing.assert_close(quantized(x), model(x), rtol=0, atol=2 / 127 * 1.5)
