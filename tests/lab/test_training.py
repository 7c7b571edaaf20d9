"""The training loop: batches, reproducibility, metrics, precision and the strength ramp."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from momentpool import MomentPool2d, describe_fusion
from momentpool.lab import LabError, compare
from momentpool.lab.config import recipes
from momentpool.lab.config.pooling import POOL_NAMES
from momentpool.lab.config.recipes import Pixels
from momentpool.lab.data.dataset import Dataset, Split
from momentpool.lab.data.loading import load_dataset
from momentpool.lab.training.batches import DeviceData
from momentpool.lab.training.device import create_device_context
from momentpool.lab.training.distributed import ProcessGroup
from momentpool.lab.training.evaluation import evaluate_model
from momentpool.lab.training.trainer import Trainer

from .training_helpers import CPU_CONTEXT, clone_parameters, record_training_batches, requires_cuda

TRAIN_IMAGE_COUNT = 200
RAMP_OPTIONS = {"epochs": 2, "batch_size": 50, "strength": 0.5, "ramp": 0.5}


@pytest.fixture
def data(mnist_directory):
    return DeviceData(load_dataset("mnist", mnist_directory), Pixels.UNIT, CPU_CONTEXT.device)


@pytest.mark.parametrize(("pixels", "expected"), [(Pixels.UNIT, [1.0, 0.2]), (Pixels.CENTRED, [235.0, -49.0])])
def test_normalization_uses_only_training_statistics(pixels, expected):
    train_split = Split(np.array([[10, 0], [30, 200]], np.uint8).reshape(2, 1, 2, 1), np.array([0, 1]))
    test_split = Split(np.array([255, 51], np.uint8).reshape(1, 1, 2, 1), np.array([1]))
    data = DeviceData(Dataset("", "", 2, train_split, test_split), pixels, CPU_CONTEXT.device)
    images, _ = data.test.get_batch(torch.tensor([0]))
    assert images.flatten().tolist() == pytest.approx(expected)


def record_two_epochs(data, pool, seed):
    """Return a run's initial parameters, and the images of its first two epochs in training order."""
    trainer = Trainer(data, recipes.MNIST, CPU_CONTEXT, pool, seed)
    parameters = clone_parameters(trainer.model)
    batches = record_training_batches(trainer.model)
    trainer.train_epoch()
    trainer.train_epoch()
    return parameters, torch.cat(batches)


@pytest.mark.parametrize("pool", [name for name in POOL_NAMES if name != "max"])
def test_weights_and_batches_are_independent_of_pooling(data, pool):
    actual = record_two_epochs(data, pool, seed=3)
    expected = record_two_epochs(data, "max", seed=3)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_weights_and_batches_depend_on_seed(data):
    first_parameters, take_first_images = record_two_epochs(data, "max", seed=0)
    second_parameters, second_images = record_two_epochs(data, "max", seed=1)
    assert not torch.equal(first_parameters[0], second_parameters[0])
    assert not torch.equal(take_first_images, second_images)


def test_each_epoch_is_a_new_permutation(data):
    _, images = record_two_epochs(data, "max", seed=0)
    first_epoch, second_epoch = images.chunk(2)
    all_images, _ = data.train.get_batch(torch.arange(TRAIN_IMAGE_COUNT))
    assert not torch.equal(first_epoch, second_epoch)
    assert torch.equal(first_epoch.unique(dim=0), all_images.unique(dim=0))
    assert torch.equal(second_epoch.unique(dim=0), all_images.unique(dim=0))


def test_run_with_sampling_is_reproducible(data):
    first = Trainer(data, recipes.MNIST, CPU_CONTEXT, "moment", seed=0).train_epoch()
    second = Trainer(data, recipes.MNIST, CPU_CONTEXT, "moment", seed=0).train_epoch()
    assert replace(first, train_seconds=0) == replace(second, train_seconds=0)


def compute_loss_and_error(model, split):
    images, labels = split.get_batch(torch.arange(len(split)))
    logits = model(images)
    error_count = (logits.argmax(dim=1) != labels).sum().item()
    return F.cross_entropy(logits, labels).item(), 100 * error_count / len(split)


def test_running_metrics_cover_whole_split(data):
    trainer = Trainer(data, replace(recipes.MNIST, lr=0), CPU_CONTEXT, "max", seed=0)
    expected = compute_loss_and_error(trainer.model, data.train)
    for _ in range(2):
        epoch = trainer.train_epoch()  # batches of 64, 64, 64 and 8
        assert (epoch.running_train_loss, epoch.running_train_error) == pytest.approx(expected, rel=1e-5)


def test_evaluate_model_covers_whole_split(data):
    model = Trainer(data, recipes.MNIST, CPU_CONTEXT, "max", seed=0).model
    expected = compute_loss_and_error(model, data.train)
    assert evaluate_model(model, data.train, CPU_CONTEXT) == pytest.approx(expected, rel=1e-5)


def test_image_weight_is_independent_of_batch_size(data):
    def compute_velocity(indices):
        trainer = Trainer(data, replace(recipes.MNIST, weight_decay=0), CPU_CONTEXT, "max", seed=0)
        trainer.step(indices)
        return trainer.optimizer.velocities[-1]

    partial_batch = torch.arange(8)
    full_batch = partial_batch.repeat(8)
    torch.testing.assert_close(8 * compute_velocity(partial_batch), compute_velocity(full_batch))


@pytest.mark.parametrize(("precision", "expected_dtype"), [("float32", torch.float32), ("bfloat16", torch.bfloat16)])
def test_precision_applies_to_activations_only(data, precision, expected_dtype):
    trainer = Trainer(data, recipes.MNIST, create_device_context("cpu", precision), "max", seed=0)
    logit_dtypes = set()
    trainer.model.register_forward_hook(lambda model, inputs, logits: logit_dtypes.add(logits.dtype))
    trainer.train_epoch()
    assert logit_dtypes == {expected_dtype}
    assert {parameter.dtype for parameter in trainer.model.parameters()} == {torch.float32}


@pytest.mark.parametrize(("has_bfloat16", "expected"), [(True, "bfloat16"), (False, "float32")])
def test_auto_precision_follows_cpu_support(monkeypatch, has_bfloat16, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
    assert create_device_context("cpu").precision == expected


@requires_cuda
@pytest.mark.parametrize("pool", ["avg", "moment"])
def test_graphed_sgd_matches_eager(mnist_sample, pool):
    context = create_device_context("cuda", "float32")
    # Each epoch ends with a partial batch, and the learning rate drops after the capture.
    recipe = replace(recipes.MNIST, batch_size=2000, stepsize=3)
    data = DeviceData(mnist_sample, recipe.pixels, context.device)
    graphed = Trainer(data, recipe, context, pool, seed=0)
    actual = [graphed.train_epoch().test_loss for _ in range(6)]
    eager = Trainer(data, recipe, context, pool, seed=0)
    eager.step = eager.step.eager_step
    expected = [eager.train_epoch().test_loss for _ in range(6)]
    assert actual == pytest.approx(expected, rel=0.01)
    assert actual[-1] < actual[0] - 0.1


@pytest.mark.usefixtures("no_report")
def test_ramp_raises_strength_at_each_step(mnist_directory, monkeypatch):
    strengths = []
    original_forward = MomentPool2d.forward

    def record_strength(pool, x):
        if pool.training:
            strengths.append(pool.strength)
        return original_forward(pool, x)

    monkeypatch.setattr(MomentPool2d, "forward", record_strength)
    compare("mnist", "moment", seeds=1, data_dir=mnist_directory, **RAMP_OPTIONS)
    first_pool_strengths = strengths[-16::2]  # the run is the last 8 steps, with 2 pools each
    assert first_pool_strengths == [0.125, 0.25, 0.375, 0.5, 0.5, 0.5, 0.5, 0.5]


@pytest.mark.usefixtures("no_report")
def test_ramp_settings_are_stored(mnist_directory):
    comparison = compare("mnist", "moment", seeds=1, data_dir=mnist_directory, **RAMP_OPTIONS)
    assert comparison.model().net[1].pool.strength == 0.5
    assert "--strength 0.5 --ramp 0.5" in comparison.results["command"]


def test_ramp_is_rejected_for_moment_nearest(mnist_directory):
    with pytest.raises(LabError, match="moment-nearest does not sample"):
        compare("mnist", "moment-nearest", data_dir=mnist_directory, **RAMP_OPTIONS)


def test_max_pooling_trains_with_kernels_and_is_stored_as_torch_module(mnist_directory, default_backend):
    comparison = compare(
        "mnist", "max", seeds=1, data_dir=mnist_directory, epochs=1, ramp=1.0, device=default_backend.device
    )
    assert "index_backward" in default_backend.calls
    assert type(comparison.model().net[1].pool) is nn.MaxPool2d


def test_process_group_propagates_error_without_message(monkeypatch):
    monkeypatch.setattr(torch.distributed, "all_gather_object", lambda values, value: None)
    with pytest.raises(LabError), ProcessGroup(rank=0, world_size=2).propagate_errors():
        raise OSError


@pytest.mark.parametrize(
    ("recipe", "expected"), [(recipes.MODERN, "batch norm + ReLU + pooling"), (recipes.MNIST, "ReLU + pooling")]
)
@pytest.mark.parametrize("pool", ["max", "moment"])
def test_trainer_fuses_every_pooling(mnist_sample, recipe, pool, expected):
    context = create_device_context("cpu")
    data = DeviceData(mnist_sample.take_first_images(8), recipe.pixels, context.device)
    assert set(describe_fusion(Trainer(data, recipe, context, pool, seed=0).model).values()) == {expected}
