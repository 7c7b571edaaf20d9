"""Pooling configs with their own settings, the default strength, and the AdamW optimizer."""

import copy
import shlex
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from momentpool.lab import LabError, compare
from momentpool.lab.config.pooling import parse_pooling_config
from momentpool.lab.config.recipes import Recipe
from momentpool.lab.experiment import model_info
from momentpool.lab.models import load_model
from momentpool.lab.training.optimizers import create_optimizer

from .conftest import read_reproducible_outputs

pytestmark = pytest.mark.usefixtures("no_report")

TINY_OPTIONS = {"seeds": 1, "epochs": 1, "width": 4, "convs": 1, "precision": "float32"}


def list_pools(comparison):
    return [run["pool"] for run in comparison.results["runs"]]


def get_strengths(comparison):
    return {run["pool"]: run["recipe"]["strength"] for run in comparison.results["runs"]}


def build_model_without_norm(num_classes, in_channels):
    return nn.Sequential(
        nn.Conv2d(in_channels, 4, 3),
        nn.MaxPool2d(3, stride=1, padding=1),
        nn.MaxPool2d(2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, num_classes),
    )


@pytest.fixture
def options(mnist_directory):
    return {"data_dir": mnist_directory, "epochs": 1, "precision": "float32", "seeds": 1}


@pytest.fixture
def comparison(options):
    """A comparison of three configs, of which two have settings."""
    return compare("mnist", "max,max:dropout=0.3,moment:pixels=standard:strength=.5", out="out", **options)


def test_config_settings_equal_options(comparison, options):
    assert list_pools(comparison) == ["max", "max:dropout=0.3", "moment:strength=0.5:pixels=standard"]
    equivalents = [("max", {}), ("max", {"dropout": 0.3}), ("moment", {"strength": 0.5, "pixels": "standard"})]
    for actual, (pool, settings) in zip(comparison.results["runs"], equivalents, strict=True):
        [expected] = compare("mnist", pool, **options, **settings).results["runs"]
        assert actual["curves"]["test_loss"] == expected["curves"]["test_loss"]
        assert actual["recipe"] == expected["recipe"]


def test_config_models_are_stored_by_name(comparison):
    assert comparison.model().job.pool == "moment:strength=0.5:pixels=standard"
    assert comparison.model("max:dropout=.30").recipe.dropout == 0.3
    assert not any(":" in path.name for path in Path("out/models").iterdir())


def test_command_reproduces_configs(comparison, run_cli):
    run_cli(*shlex.split(comparison.results["command"])[1:], "--out=again")
    assert read_reproducible_outputs("again") == read_reproducible_outputs("out")


def test_config_name_is_canonical():
    config = parse_pooling_config(" moment: weight-decay = 1e-3:flip=True:strength=1.0")
    assert config.name == "moment:strength=1:flip=true:weight_decay=0.001"


@pytest.mark.parametrize(
    ("pools", "message"),
    [
        ("max,dropout=0.3", "after a colon"),
        ("max:dropout", "must be NAME=VALUE"),
        ("max:lr=../x", "must be NAME=VALUE"),
        ("max:drop=0.3", "max:drop=0.3: There is no setting 'drop'"),
        ("max:dropout=3", "must be from 0 to 0.99"),
        ("max:lr=1:lr=2", "sets lr more than once"),
        ("max:strength=0.5", "no effect on max pooling"),
        ("max:width=3", "--width has no effect with --net lenet"),
        ("max:net=modern", "share one model"),
        ("max:lr=.1,max:lr=0.10", "got 'max:lr=0.1' more than once"),
        ("moment-nearest:ramp=0.5", "moment-nearest does not sample"),
    ],
)
def test_invalid_config_is_rejected_before_writing(pools, message, tmp_path):
    with pytest.raises(LabError, match=message):
        compare(pools=pools)
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("custom_models")
def test_dropout_applies_to_custom_model(mnist_directory):
    comparison = compare(
        "mnist", "max,max:dropout=0.9", seeds=1, data_dir=mnist_directory, epochs=1, model="custom_models:Net"
    )
    loss_without_dropout, loss_with_dropout = (
        run["curves"]["running_train_loss"] for run in comparison.results["runs"]
    )
    assert loss_without_dropout != loss_with_dropout
    expected_keys = comparison.model("max").net.state_dict().keys()
    assert comparison.model("max:dropout=0.9").net.state_dict().keys() == expected_keys


def test_adamw_matches_torch():
    actual_model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))
    expected_model = copy.deepcopy(actual_model)
    x = torch.randn(8, 3)
    recipe = Recipe(optimizer="adamw", lr=0.01, weight_decay=0.5, bias_lr_mult=1)
    optimizer = create_optimizer(actual_model, recipe, 1)
    linear_layers = [expected_model[0], expected_model[2]]
    parameter_groups = [
        {"params": [layer.weight for layer in linear_layers]},
        {"params": [layer.bias for layer in linear_layers], "weight_decay": 0},
    ]
    torch_optimizer = torch.optim.AdamW(parameter_groups, lr=0.01, weight_decay=0.5)
    for _ in range(10):
        optimizer.update(torch.autograd.grad(actual_model(x).square().sum(), optimizer.parameters))
        torch_optimizer.zero_grad()
        expected_model(x).square().sum().backward()
        torch_optimizer.step()
    torch.testing.assert_close(actual_model.state_dict(), expected_model.state_dict())


def test_compare_default_strength_with_batch_norm(image_directory):
    comparison = compare(image_directory, out="out", **TINY_OPTIONS)
    assert list_pools(comparison) == ["max", "avg", "moment"]
    assert comparison.results["settings"]["strength"] == 0.25
    assert comparison.model("moment").net[2].pool.strength == 0.25


def test_train_default_strength_with_batch_norm(run_cli, image_directory):
    assert run_cli("train", image_directory, "--epochs=1", "--width=4", "--out=out").exit_code == 0
    assert load_model("out").recipe.strength == 0.25


def test_explicit_strength_and_nearest_override_default(image_directory):
    comparison = compare(image_directory, "moment:strength=1,moment-nearest,stochastic", **TINY_OPTIONS)
    assert get_strengths(comparison) == {"moment:strength=1": 1, "moment-nearest": 1, "stochastic": 0.25}


@pytest.mark.filterwarnings("ignore:these pools were not replaced")
@pytest.mark.parametrize("swap_stride_1", [None, True])
def test_custom_model_gets_convert_defaults(image_directory, swap_stride_1):
    options = {"model": build_model_without_norm, "swap_stride_1": swap_stride_1}
    model = compare(image_directory, "moment", seeds=1, epochs=1, **options).model().net
    assert isinstance(model[1], nn.MaxPool2d) == (swap_stride_1 is None)
    assert model[2].strength == 1


@pytest.mark.usefixtures("custom_models")
def test_custom_model_is_inspected_with_one_build(mnist_sample, monkeypatch):
    build_model = Mock(wraps=model_info.build_model)
    monkeypatch.setattr(model_info, "build_model", build_model)
    model_info.inspect_model(Recipe(model="custom_models:Net"), mnist_sample, model_version=None)
    assert build_model.call_count == 1


def test_pool_name_selects_its_only_config(image_directory):
    comparison = compare(image_directory, "max,moment:strength=0.5", out="out", **TINY_OPTIONS)
    assert comparison.model("moment").job.pool == "moment:strength=0.5"


def test_pool_name_with_several_configs_is_rejected(image_directory):
    compare(image_directory, "moment:strength=0.5,moment:strength=0.75", out="out", **TINY_OPTIONS)
    with pytest.raises(LabError, match="no such run"):
        load_model("out", "moment")
