"""Compares a fused model with an unfused one."""

import copy
from contextlib import contextmanager

import pytest
import torch
from torch import nn

from momentpool import convert
from momentpool._fused import dispatch

WITH_NORM = "batch norm + ReLU + pooling"
WITH_RELU = "ReLU + pooling"


def build_block():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2))


def make_images(size=10):
    return torch.randn(4, 3, size, size, dtype=torch.float64)


def convert_fused_and_unfused(model, **kwargs):
    """Return a fused and an unfused conversion. They are in float64, so that rounding changes no selection."""
    return [convert(copy.deepcopy(model).double(), fuse=fuse, **kwargs) for fuse in (True, False)]


@contextmanager
def record_fused_calls():
    """Yield a list that receives `WITH_NORM` or `WITH_RELU` for each fused call in eager mode."""
    calls = []
    original_route = dispatch._route_fused_pooling

    def route_and_record(input, norm, *args, **kwargs):
        calls.append(WITH_RELU if norm is None else WITH_NORM)
        return original_route(input, norm, *args, **kwargs)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(dispatch, "_route_fused_pooling", route_and_record)
        yield calls


def run_step(model, input, call_model=None):
    """Return the outputs, gradients and state dict after one seeded forward and backward pass."""
    torch.manual_seed(1)
    model.zero_grad()
    result = (call_model or model)(input.clone())
    outputs = [result] if isinstance(result, torch.Tensor) else list(result)
    sum(output.square().mean() for output in outputs).backward()
    return outputs, [parameter.grad for parameter in model.parameters()], dict(model.state_dict())


def assert_same_step(fused_model, unfused_model, input, expected_calls):
    with record_fused_calls() as calls:
        actual = run_step(fused_model, input)
    assert calls == expected_calls
    torch.testing.assert_close(actual, run_step(unfused_model, input))
