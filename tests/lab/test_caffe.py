"""The layers and the optimizer against values recorded from Caffe 1.0, the paper's framework."""

import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from momentpool.lab.config.recipes import MNIST
from momentpool.lab.nets.lrn import AcrossChannelLrn, WithinChannelLrn
from momentpool.lab.nets.pooling import build_pool
from momentpool.lab.training.optimizers import CaffeSGD

from .builtin_files import FIXTURES

CAFFE_CASES = json.loads((FIXTURES / "caffe.json").read_text())
POOL_NAMES_BY_CAFFE_NAME = {"MAX": "max", "AVE": "avg"}


def assert_layer_matches(layer, case):
    recorded = {key: torch.tensor(case[key], dtype=torch.float32) for key in ("x", "y", "dx", "dy")}
    x = recorded["x"].contiguous(memory_format=torch.channels_last).requires_grad_()
    output = layer(x)
    (grad_input,) = torch.autograd.grad(output, x, grad_outputs=recorded["dy"])
    torch.testing.assert_close(output, recorded["y"])
    torch.testing.assert_close(grad_input, recorded["dx"])


@pytest.mark.parametrize("case", CAFFE_CASES["pooling"], ids=lambda case: f"{case['pool']}-{len(case['x'][0][0])}")
def test_pooling_matches_caffe(case):
    layer = build_pool(POOL_NAMES_BY_CAFFE_NAME[case["pool"]], case["kernel"], case["stride"])
    assert_layer_matches(layer, case)


@pytest.mark.parametrize("case", CAFFE_CASES["lrn"], ids=lambda case: case["region"])
def test_default_lrn_matches_caffe(case):
    layer = AcrossChannelLrn(channels=12) if case["region"] == "ACROSS_CHANNELS" else WithinChannelLrn()
    assert_layer_matches(layer, case)


def test_sgd_matches_caffe_across_learning_rate_drop():
    case = CAFFE_CASES["sgd"]
    settings = {key: case[key] for key in ("lr", "gamma", "stepsize", "momentum", "weight_decay", "bias_lr_mult")}
    model = nn.Linear(5, 3)
    model.load_state_dict({key: torch.tensor(case[key]) for key in ("weight", "bias")})
    optimizer = CaffeSGD(model, replace(MNIST, **settings))
    assert len(case["after_step"]) > case["stepsize"]
    for epoch_index, recorded_state in enumerate(case["after_step"]):
        optimizer.start_epoch(epoch_index)
        loss = F.cross_entropy(model(torch.tensor(case["x"])), torch.tensor(case["label"]))
        optimizer.update(torch.autograd.grad(loss, optimizer.parameters))
        expected = {key: torch.tensor(value) for key, value in recorded_state.items()}
        torch.testing.assert_close(dict(model.state_dict()), expected, rtol=1e-5, atol=1e-7)
