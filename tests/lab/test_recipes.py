"""The modern architecture, augmentation, recipe selection, validation splits and user-defined models."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from momentpool.lab import LabError
from momentpool.lab.config import recipes
from momentpool.lab.config.defaults import choose_recipe
from momentpool.lab.config.pooling import POOL_NAMES
from momentpool.lab.data.dataset import Dataset, Split
from momentpool.lab.data.loading import load_dataset
from momentpool.lab.nets.custom import build_custom_model, get_user_model
from momentpool.lab.nets.pooling import build_pool, restore_torch_max_pools
from momentpool.lab.training.batches import AugmentedSplit, DeviceData
from momentpool.lab.training.device import create_device_context
from momentpool.lab.training.trainer import Trainer
from momentpool.lab.validation import hold_out

from .training_helpers import (
    CPU_CONTEXT,
    clone_parameters,
    make_cpu_data,
    make_noise_dataset,
    record_training_batches,
    requires_cuda,
)

SMALL_RECIPE = replace(recipes.MODERN, width=4, convs=1, epochs=2, lr=0.1, flip=True, crop=2, dropout=0.2)


def test_standard_pixels_have_zero_mean_and_unit_std_per_channel():
    dataset = make_noise_dataset(50)
    dataset.train.images[..., 1] //= 4
    dataset.train.images[..., 2] = 7
    images, _ = make_cpu_data(dataset).train.get_batch(torch.arange(50))
    assert images.mean(dim=(0, 2, 3)).tolist() == pytest.approx([0, 0, 0], abs=1e-5)
    assert images.std(dim=(0, 2, 3), correction=0).tolist() == pytest.approx([1, 1, 0], abs=1e-5)


@pytest.mark.parametrize(("flip", "crop"), [(True, 0), (False, 1), (True, 2)])
def test_augmentation_produces_exactly_the_requested_variants(flip, crop):
    split = make_cpu_data(make_noise_dataset(1000)).train
    augmented_split = AugmentedSplit(split, flip, crop)
    augmented_split.sample_augmentations(torch.Generator().manual_seed(0))
    indices = torch.randperm(1000)
    images, _ = split.get_batch(indices)
    augmented_images, _ = augmented_split.get_batch(indices)

    padded = F.pad(images, [crop] * 4, mode="reflect")
    offsets = range(2 * crop + 1)
    variants = [padded[..., top : top + 6, left : left + 5] for top in offsets for left in offsets]
    if flip:
        variants += [variant.flip(3) for variant in variants]
    matches = (torch.stack(variants) == augmented_images).flatten(2).all(dim=2)  # (variant, image)
    assert matches.any(dim=0).all()
    assert matches.any(dim=1).all()


def record_two_epochs(pool):
    """Return the initial parameters and the training batches of a run on 65 images."""
    trainer = Trainer(make_cpu_data(make_noise_dataset(65)), SMALL_RECIPE, CPU_CONTEXT, pool, seed=1)
    parameters = clone_parameters(trainer.model)
    batches = record_training_batches(trainer.model)
    trainer.train_epoch()
    trainer.train_epoch()
    return parameters, batches


@pytest.mark.slow
@pytest.mark.parametrize("pool", [name for name in POOL_NAMES if name != "max"])
def test_weights_and_augmentation_are_independent_of_pooling(pool):
    torch.testing.assert_close(record_two_epochs(pool), record_two_epochs("max"), rtol=0, atol=0)


def test_modern_model_gets_balanced_batch_sizes():
    _, batches = record_two_epochs("max")
    assert [len(batch) for batch in batches] == [33, 32, 33, 32]  # not 64 and 1


def test_augmentation_differs_between_epochs():
    _, batches = record_two_epochs("max")
    first_epoch, second_epoch = torch.cat(batches).chunk(2)
    assert not torch.equal(first_epoch.unique(dim=0), second_epoch.unique(dim=0))


@pytest.mark.parametrize(
    "override", [{"dropout": 0}, {"label_smoothing": 0}, {"weight_decay": 0}, {"flip": False}, {"crop": 0}], ids=str
)
def test_each_regularizer_changes_training(override):
    data = make_cpu_data(make_noise_dataset(100))
    regularized = Trainer(data, SMALL_RECIPE, CPU_CONTEXT, "max", seed=0).train_epoch()
    unregularized = Trainer(data, replace(SMALL_RECIPE, **override), CPU_CONTEXT, "max", seed=0).train_epoch()
    assert regularized.test_loss != unregularized.test_loss


@pytest.mark.parametrize("pool", ["max", "moment", "stochastic"])
def test_batch_norm_statistics_match_evaluation_mode(mnist_directory, pool):
    data = make_cpu_data(load_dataset("mnist", mnist_directory))
    trainer = Trainer(data, replace(SMALL_RECIPE, epochs=1), CPU_CONTEXT, pool, seed=0)
    trainer.train_epoch()
    last_index = max(index for index, layer in enumerate(trainer.model) if isinstance(layer, nn.BatchNorm2d))
    batch_norm = trainer.model[last_index]
    images, _ = data.train.get_batch(torch.arange(200))
    expected_variance, expected_mean = torch.var_mean(trainer.model[:last_index](images), dim=(0, 2, 3))
    torch.testing.assert_close(batch_norm.running_mean, expected_mean, rtol=0.01, atol=0.002)
    torch.testing.assert_close(batch_norm.running_var, expected_variance, rtol=0.01, atol=0.002)
    assert batch_norm.momentum == 0.1


@pytest.mark.parametrize(
    ("dataset_recipe", "overrides", "expected"),
    [
        (recipes.CIFAR10, {}, recipes.CIFAR10),
        (None, {"net": "lenet"}, recipes.MNIST),
        (recipes.CIFAR10, {"net": "modern"}, recipes.MODERN_CIFAR),
    ],
)
def test_choose_recipe_follows_architecture(mnist_sample, dataset_recipe, overrides, expected):
    assert choose_recipe(mnist_sample, dataset_recipe, overrides) == expected


def test_choose_recipe_defaults_to_modern_architecture(mnist_sample):
    assert choose_recipe(mnist_sample, None, {}) == choose_recipe(mnist_sample, recipes.MNIST, {"net": "modern"})


def test_choose_recipe_adds_stage_for_larger_images():
    assert choose_recipe(make_noise_dataset(10, (64, 64, 3)), None, {}).stages == 4


def make_imbalanced_dataset(repeats=1):
    """Return 80 and 20 distinct images of two classes, each `repeats` times, and no test split."""
    images = make_noise_dataset(100).train.images
    labels = np.repeat([0, 1], [80, 20])
    return Dataset("", "", 2, Split(images.repeat(repeats, axis=0), labels.repeat(repeats)), test=None)


def test_hold_out_is_stratified():
    assert np.bincount(hold_out(make_imbalanced_dataset(), 10).test.labels).tolist() == [8, 2]


def test_hold_out_partitions_training_split():
    dataset = make_imbalanced_dataset()
    result = hold_out(dataset, 10)
    assert sorted(map(bytes, [*result.train.images, *result.test.images])) == sorted(map(bytes, dataset.train.images))


def test_hold_out_keeps_duplicates_together():
    result = hold_out(make_imbalanced_dataset(repeats=2), 20)
    assert set(map(bytes, result.test.images)).isdisjoint(map(bytes, result.train.images))


@pytest.fixture
def create_custom_trainer(custom_models):
    data = make_cpu_data(make_noise_dataset(40, (8, 8, 1)))
    recipe = replace(recipes.MODERN, model="custom_models:Net")
    return lambda pool, seed=0: Trainer(data, recipe, CPU_CONTEXT, pool, seed)


@pytest.mark.parametrize("pool", POOL_NAMES)
def test_custom_model_weights_are_independent_of_pooling(create_custom_trainer, pool):
    actual = dict(create_custom_trainer(pool).model.named_parameters())
    expected = dict(create_custom_trainer("max").model.named_parameters())
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("pool", POOL_NAMES)
def test_custom_model_weights_depend_on_seed(create_custom_trainer, pool):
    first_model = get_user_model(create_custom_trainer(pool, seed=0).model)
    second_model = get_user_model(create_custom_trainer("max", seed=1).model)
    assert not torch.equal(first_model.head.weight, second_model.head.weight)


@pytest.mark.parametrize("pool", POOL_NAMES)
def test_custom_model_gets_requested_pooling(create_custom_trainer, pool):
    actual = get_user_model(restore_torch_max_pools(create_custom_trainer(pool).model)).pool
    expected = build_pool(pool, kernel_size=2, stride=2)
    assert type(actual) is type(expected)
    assert getattr(actual, "mode", None) == getattr(expected, "mode", None)


@pytest.mark.parametrize("pool", POOL_NAMES)
def test_custom_model_trains_only_unfrozen_parameters(create_custom_trainer, pool):
    trainer = create_custom_trainer(pool)
    conv = get_user_model(trainer.model).conv
    initial_weight, initial_bias = clone_parameters(conv)
    trainer.train_epoch()
    assert not torch.equal(conv.weight, initial_weight)
    assert torch.equal(conv.bias, initial_bias)


@pytest.mark.usefixtures("custom_models")
@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (
            "build_with_two_classes",
            r"must return logits of shape \(2, 10\) for 2 images and 10 classes, but got \(2, 2\)",
        ),
        ("build_for_rgb", r"failed on a batch of shape \(2, 1, 28, 28\)"),
        ("build_without_pooling", "no max-pool module can be replaced"),
        ("absent", "has no attribute 'absent'"),
    ],
)
def test_build_custom_model_rejects_unusable_model(factory, message):
    recipe = recipes.Recipe(model=f"custom_models:{factory}")
    with pytest.raises(LabError, match=message):
        build_custom_model(recipe, "avg", image_shape=(28, 28, 1), class_count=10, seed=0)


@requires_cuda
def test_graphed_steps_follow_schedule_and_augmentation(mnist_sample):
    context = create_device_context("cuda", "float32")
    recipe = replace(SMALL_RECIPE, dropout=0, batch_size=600, epochs=3)
    data = DeviceData(mnist_sample, recipe.pixels, context.device)
    graphed = Trainer(data, recipe, context, "avg", seed=0)
    actual = [graphed.train_epoch().test_loss for _ in range(3)]
    eager = Trainer(data, recipe, context, "avg", seed=0)
    eager.step = eager.step.eager_step
    expected = [eager.train_epoch().test_loss for _ in range(3)]
    assert actual == pytest.approx(expected, rel=0.01)
