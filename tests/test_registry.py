"""A pooling method with only a reference implementation works throughout the library, given a registry entry."""

import copy
import io
from typing import get_args

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from momentpool import convert, load_converted_state_dict
from momentpool._backends import POOLING_METHODS, MethodName
from momentpool._backends.reference.method import ReferenceMethod
from momentpool._backends.reference.registry import PoolingMethod
from momentpool._dispatch import generic_pool


class FirstElementMethod(ReferenceMethod):
    """Selects the first element of each window. It supports only small windows without padding."""

    def select_offsets(self, uniforms):
        return torch.zeros_like(self.windows.scale, dtype=torch.int64)

    def compute_mean(self):
        return self.windows.get_value((0,) * len(self.taps.axes))

    def make_derivative_function(self):
        return lambda tap: torch.full_like(self.windows.scale, 0 if any(tap) else 1)


class FunctionalModel(nn.Module):
    def forward(self, x):
        return F.max_pool2d(x, 2)


@pytest.fixture
def first_method(monkeypatch):
    monkeypatch.setitem(POOLING_METHODS, "first", PoolingMethod(FirstElementMethod, state_dict_code=99))


@pytest.fixture
def input():
    return torch.rand(2, 3, 4, 6, requires_grad=True)


def build_model():
    return nn.Sequential(nn.MaxPool2d(2))


def test_method_name_type_lists_the_registry():
    assert get_args(MethodName) == tuple(POOLING_METHODS)


def test_state_dict_codes_are_unique():
    codes = [method.state_dict_code for method in POOLING_METHODS.values()]
    assert len(set(codes)) == len(codes)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("model_class", [build_model, FunctionalModel])
def test_convert_to_reference_only_method(first_method, input, model_class, training):
    actual = convert(model_class(), method="first", calls=True).train(training)(input)
    expected = input[..., ::2, ::2]
    assert torch.equal(actual, expected)
    assert torch.equal(*[torch.autograd.grad(output.sum(), input)[0] for output in (actual, expected)])


def test_reference_only_method_at_strength_zero(first_method, input):
    assert torch.equal(convert(build_model(), method="first", strength=0)(input), F.max_pool2d(input, 2))


def test_reference_only_method_state_dict_round_trip(first_method, input):
    state_dict = convert(build_model(), method="first").state_dict()
    assert torch.equal(load_converted_state_dict(build_model(), state_dict)(input), input[..., ::2, ::2])


def test_reference_only_method_pickle_round_trip(first_method, input):
    buffer = io.BytesIO()
    torch.save(copy.deepcopy(convert(build_model(), method="first")), buffer)
    buffer.seek(0)
    assert torch.equal(torch.load(buffer, weights_only=False)(input), input[..., ::2, ::2])


def test_reference_only_method_converts_back(first_method):
    assert type(convert(convert(build_model(), method="first"), method="max")[0]) is nn.MaxPool2d


def test_explicit_backend_without_kernels_raises(first_method, input):
    with pytest.raises(ValueError, match="backend='numba' has no kernels for first pooling"):
        generic_pool(input, 2, method="first", ndim=2, backend="numba")
