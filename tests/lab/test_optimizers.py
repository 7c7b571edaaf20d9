"""The optimizers' schedules, parameter groups and checkpoints."""

import copy
import os
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from momentpool.lab import LabError
from momentpool.lab.config import recipes
from momentpool.lab.serialization.archives import read_archive
from momentpool.lab.training.batches import DeviceData
from momentpool.lab.training.checkpoint import create_checkpoint, restore_checkpoint
from momentpool.lab.training.cuda_graphs import GraphedStep
from momentpool.lab.training.device import create_device_context
from momentpool.lab.training.optimizers import CaffeSGD, ScheduledAdamW
from momentpool.lab.training.trainer import Trainer

from .training_helpers import CPU_CONTEXT, make_noise_dataset, requires_cuda

# The recipe of the checkpoints in tests/released/adamw-checkpoints.zip.
ADAMW_RECIPE = replace(
    recipes.MODERN,
    width=2,
    convs=1,
    stages=2,
    epochs=2,
    batch_size=10,
    optimizer="adamw",
    lr=0.01,
    weight_decay=0.1,
    bias_lr_mult=2,
    last_decay_mult=5,
)


def create_adamw_trainer(context=CPU_CONTEXT, recipe=ADAMW_RECIPE):
    data = DeviceData(make_noise_dataset(40, (8, 8, 1)), recipe.pixels, context.device)
    return Trainer(data, recipe, context, "avg", seed=0)


def build_conv_model():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(4, 2))
    return model.to(memory_format=torch.channels_last)


def test_triangle_schedule_changes_learning_rate_at_every_step():
    recipe = replace(recipes.MODERN, epochs=2, lr=1, warmup=0.5, momentum=0, weight_decay=0)
    optimizer = CaffeSGD(nn.Linear(1, 1, bias=False), recipe, steps_per_epoch=4)
    learning_rates = []
    for epoch_index in range(2):
        optimizer.start_epoch(epoch_index)
        for _ in range(4):
            optimizer.update([torch.ones(1, 1)])
            learning_rates.append(-optimizer.velocities[0].item())
    assert learning_rates == [eighths / 8 for eighths in (1, 3, 5, 7, 7, 5, 3, 1)]


def test_sgd_last_decay_mult_applies_only_to_last_weight():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    optimizer = CaffeSGD(model, replace(recipes.MNIST, lr=0.1, weight_decay=0.1, last_decay_mult=50))
    optimizer.start_epoch(0)
    optimizer.update([torch.zeros_like(parameter) for parameter in optimizer.parameters])
    assert [parameter.item() for parameter in model.parameters()] == pytest.approx([0.99, 0.98, 0.5, 0.98])


@pytest.mark.parametrize("is_dense", [True, False], ids=["fused", "unfused"])
def test_adamw_applies_schedule_and_multipliers(is_dense):
    model = build_conv_model()
    if not is_dense:
        model[2].weight = nn.Parameter(torch.randn(2, 8)[:, ::2])
    expected_model = copy.deepcopy(model)
    conv, _, linear = expected_model
    expected_optimizer = torch.optim.AdamW(
        [
            {"params": [conv.weight], "weight_decay": 0.1},
            {"params": [linear.weight], "weight_decay": 0.5},
            {"params": [conv.bias, linear.bias], "weight_decay": 0},
        ]
    )
    optimizer = ScheduledAdamW(model, ADAMW_RECIPE, steps_per_epoch=8)
    optimizer.start_epoch(0)
    for step in range(8):
        gradients = [torch.randn(parameter.shape) for parameter in model.parameters()]  # not channels_last
        optimizer.update(gradients)
        for group, multiplier in zip(expected_optimizer.param_groups, [1, 1, 2], strict=True):
            group["lr"] = multiplier * ADAMW_RECIPE.get_learning_rate((step + 0.5) / 8)
        for parameter, gradient in zip(expected_model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        expected_optimizer.step()
    torch.testing.assert_close(model.state_dict(), expected_model.state_dict())


def test_adamw_leaves_no_gradients_on_model():
    trainer = create_adamw_trainer()
    trainer.train_epoch()
    assert all(parameter.grad is None for parameter in trainer.model.parameters())


@pytest.mark.usefixtures("custom_models")
def test_adamw_skips_frozen_and_decays_unused_parameters():
    trainer = create_adamw_trainer(recipe=replace(ADAMW_RECIPE, model="custom_models:Net", schedule="step"))
    initial_model = copy.deepcopy(trainer.model[1])
    trainer.train_epoch()
    model = trainer.model[1]
    assert torch.equal(model.conv.bias, initial_model.conv.bias)
    assert torch.equal(model.unused.bias, initial_model.unused.bias)
    torch.testing.assert_close(model.unused.weight, initial_model.unused.weight * (1 - 0.01 * 0.1 * 5) ** 4)


def test_adamw_rejects_momentum_of_1():
    with pytest.raises(LabError, match="--momentum must be less than 1 with --optimizer adamw, but got 1"):
        ScheduledAdamW(build_conv_model(), replace(ADAMW_RECIPE, momentum=1))


def test_adamw_resumes_exactly():
    uninterrupted = create_adamw_trainer()
    uninterrupted.train_epoch()
    checkpoint = create_checkpoint(uninterrupted)
    uninterrupted.train_epoch()
    expected = create_checkpoint(uninterrupted).tensors

    resumed = create_adamw_trainer()
    restore_checkpoint(resumed, checkpoint)
    resumed.train_epoch()
    torch.testing.assert_close(create_checkpoint(resumed).tensors, expected, rtol=0, atol=0)


@pytest.mark.parametrize("commit", ["9db3281", "f52ae41"])
def test_adamw_resumes_released_checkpoint(commit):
    with zipfile.ZipFile(Path(__file__).parents[1] / "released" / "adamw-checkpoints.zip") as archive:
        archive.extractall()
    trainer = create_adamw_trainer()
    restore_checkpoint(trainer, read_archive(Path(f"{commit}-adamw-epoch1.safetensors"), "checkpoint"))
    trainer.train_epoch()
    actual = create_checkpoint(trainer)
    expected = read_archive(Path(f"{commit}-adamw-epoch2.safetensors"), "checkpoint")
    for group in ("net", "velocity"):
        torch.testing.assert_close(actual.get_group(group), expected.get_group(group), rtol=1e-4, atol=1e-6)


@requires_cuda
@pytest.mark.filterwarnings("error:.*capturable")
@pytest.mark.parametrize("schedule", ["triangle", "step"])
def test_graphed_adamw_matches_eager(schedule):
    context = create_device_context("cuda", "float32")
    recipe = replace(ADAMW_RECIPE, epochs=4, schedule=schedule, stepsize=2)  # the graph is captured in epoch 0
    graphed = create_adamw_trainer(context, recipe)
    eager = create_adamw_trainer(context, recipe)
    assert isinstance(graphed.step, GraphedStep)
    eager.step = eager.step.eager_step
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        for _ in range(recipe.epochs):
            graphed.train_epoch()
            eager.train_epoch()
    torch.testing.assert_close(graphed.model.state_dict(), eager.model.state_dict(), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(graphed.optimizer.state_dict(), eager.optimizer.state_dict(), rtol=1e-3, atol=1e-4)


DDP_SCRIPT = """
import numpy as np, torch
from momentpool.lab.config.recipes import Recipe
from momentpool.lab.data.dataset import Dataset, Split
from momentpool.lab.training.batches import DeviceData
from momentpool.lab.training.device import create_device_context
from momentpool.lab.training.distributed import init_process_group
from momentpool.lab.training.trainer import Trainer

def train_model(context):
    split = Split(np.random.default_rng(0).integers(256, size=(40, 8, 8, 1), dtype=np.uint8), np.arange(40) % 2)
    recipe = Recipe(model="custom_models:Net", optimizer="adamw", schedule="triangle", epochs=1, batch_size=10)
    data = DeviceData(Dataset("noise", "", 2, split, split), recipe.pixels, context.device)
    trainer = Trainer(data, recipe, context, "avg", seed=0)
    trainer.train_epoch()
    return trainer.model.state_dict()

group = init_process_group()
assert group.world_size == 2
expected = train_model(create_device_context("cpu", "float32"))
actual = train_model(create_device_context("cpu", "float32", group, ddp=True))
torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
"""


@pytest.mark.slow
@pytest.mark.usefixtures("custom_models")
def test_ddp_adamw_matches_single_process():
    Path("script.py").write_text(DDP_SCRIPT)
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    process = subprocess.run(
        [sys.executable, *torchrun.split(), "--local-addr", "127.0.0.1", "script.py"],
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
