"""Chooses the default recipe for a dataset, and applies the user's overrides to it."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from ..data.dataset import Dataset
from ..errors import LabError, add_error_context, format_option_name
from . import recipes
from .pooling import PoolingConfig, check_strength
from .recipes import SETTING_NAMES, Net, Optimizer, Overrides, Pixels, Recipe, Resize, Schedule

NOISE_STD = 16  # standard deviation of the pixel noise that each model is also tested with, on the 0-255 scale

_PAPER_RECIPES = {Net.LENET: recipes.MNIST, Net.CIFAR10: recipes.CIFAR10, Net.CIFAR100: recipes.CIFAR100}
_SHARED_SETTINGS = {"net", "model", "pretrained", "resize"}  # a pooling config cannot set these

_SMALL_DATASET_SIZE = 2_000  # training images
_LARGE_DATASET_SIZE = 20_000
_MIN_EPOCHS = 20
_MIN_STEPS = 300
_FINE_TUNING_MIN_EPOCHS = 3
_FINE_TUNING_MIN_STEPS = 150
_FINE_TUNING_BATCH_SIZE = 32


def check_overrides(overrides: Overrides, pooling_configs: Sequence[PoolingConfig] = ()) -> Recipe:
    """Run the checks that need no dataset, and return the default recipe with `overrides` applied."""
    unknown_names = overrides.keys() - set(SETTING_NAMES)
    if unknown_names:
        raise LabError(f"There is no setting {min(unknown_names)!r}. The settings are {', '.join(SETTING_NAMES)}.")
    recipe = _apply_overrides(Recipe(), overrides)
    timm_options = {
        "--pretrained": recipe.pretrained,
        "--pixels model": recipe.pixels == Pixels.MODEL,
        "--resize model": recipe.resize == Resize.MODEL,
    }
    for option, is_given in timm_options.items():
        if is_given and not recipe.timm_name:
            raise LabError(f"{option} is for a timm model, such as --model timm:resnet18.")
    for config in pooling_configs:
        with _add_config_context(config):
            shared_names = config.settings.keys() & _SHARED_SETTINGS
            if shared_names:
                option = format_option_name(min(shared_names))
                raise LabError(f"All poolings share one model, so pass {option} as an option.")
            check_strength(config.pool, check_overrides(overrides | config.settings))
    return recipe


def choose_recipe(dataset: Dataset, builtin_recipe: Recipe | None, overrides: Overrides) -> Recipe:
    """Return the dataset's default recipe with `overrides` applied. `builtin_recipe` is None for a custom dataset."""
    default_recipe = _choose_default_recipe(dataset, builtin_recipe, overrides)
    recipe = _apply_overrides(default_recipe, overrides)
    for name, reason in get_unused_settings(recipe).items():
        if getattr(recipe, name) != getattr(default_recipe, name):
            raise LabError(f"{format_option_name(name)} has no effect with {reason}.")
    return recipe


def choose_pooling_recipes(
    dataset: Dataset,
    builtin_recipe: Recipe | None,
    overrides: Overrides,
    pooling_configs: Sequence[PoolingConfig],
    default_strength: float,
) -> dict[str, Recipe]:
    """Return the recipe of each pooling config, by its name."""
    pooling_recipes = {}
    for config in pooling_configs:
        # moment-nearest allows neither a fractional strength nor the default ramp of --pretrained.
        defaults: Overrides = {"ramp": 0} if config.pool == "moment-nearest" else {"strength": default_strength}
        with _add_config_context(config):
            recipe = choose_recipe(dataset, builtin_recipe, defaults | overrides | config.settings)
            check_strength(config.pool, recipe)
        pooling_recipes[config.name] = recipe
    return pooling_recipes


def add_stored_overrides(
    dataset: Dataset, builtin_recipe: Recipe | None, overrides: Overrides, stored_values: Overrides
) -> Overrides:
    """Return `overrides`, with those of `stored_values` that `choose_recipe` would not otherwise reproduce.

    They are added one at a time, in field order, because one setting changes the defaults of later ones: `optimizer`
    changes that of `lr`. A value that was only a default must stay one, for a config such as `max:optimizer=sgd`.
    """
    overrides = dict(overrides)
    while True:
        recipe = _apply_overrides(_choose_default_recipe(dataset, builtin_recipe, overrides), overrides)
        unused_settings = get_unused_settings(recipe)
        for name, value in stored_values.items():
            if name not in unused_settings and getattr(recipe, name) != value:
                overrides[name] = value
                break
        else:
            return overrides


def get_unused_settings(recipe: Recipe) -> dict[str, str]:
    """Map each setting that `recipe` ignores to the option that causes that."""
    modern_settings = ["width", "stages", "convs"]
    if recipe.model:
        unused = dict.fromkeys(["net", "lrn", *modern_settings], "--model")
    else:
        other_architecture_settings = modern_settings if recipe.has_paper_architecture else ["lrn"]
        names = [*other_architecture_settings, "swap_stride_1", "swap_same_padding"]
        unused = dict.fromkeys(names, f"--net {recipe.net}")
    if not recipe.timm_name:
        unused |= dict.fromkeys(["pretrained", "resize"], "a model that is not from timm")
    other_schedule_settings = ["warmup"] if recipe.schedule == Schedule.STEP else ["stepsize", "gamma"]
    return unused | dict.fromkeys(other_schedule_settings, f"--schedule {recipe.schedule}")


def _apply_overrides(recipe: Recipe, overrides: Mapping[str, Any]) -> Recipe:
    """Return `recipe` with `overrides`, whose types `Recipe` checks at run time."""
    return replace(recipe, **overrides)


def _add_config_context(config: PoolingConfig) -> AbstractContextManager[None]:
    """Prefix a `LabError` with the config's name, if its settings may be the cause."""
    return add_error_context(config.name, LabError) if config.settings else nullcontext()


def _choose_default_recipe(dataset: Dataset, builtin_recipe: Recipe | None, overrides: Overrides) -> Recipe:
    """Return the defaults for the model and the optimizer that `overrides` selects."""
    recipe = _choose_architecture_recipe(dataset, builtin_recipe, overrides)
    if overrides.get("model"):
        # The learning rate is low because the model may have no batch norm.
        recipe = replace(recipe, lr=0.02, swap_stride_1=False, swap_same_padding=True)
    default_optimizer = Optimizer.SGD
    if overrides.get("pretrained"):
        default_optimizer = Optimizer.ADAMW
        epochs = _count_epochs(_FINE_TUNING_MIN_STEPS, len(dataset.train), _FINE_TUNING_BATCH_SIZE)
        recipe = replace(
            recipe,
            pixels=Pixels.MODEL,
            batch_size=_FINE_TUNING_BATCH_SIZE,
            epochs=max(_FINE_TUNING_MIN_EPOCHS, epochs),
            ramp=0.5,
            lr=0.01,
        )
    if overrides.get("optimizer", default_optimizer) == Optimizer.ADAMW:
        recipe = replace(recipe, optimizer=Optimizer.ADAMW, lr=0.001, weight_decay=0.01)
    return recipe


def _choose_architecture_recipe(dataset: Dataset, builtin_recipe: Recipe | None, overrides: Overrides) -> Recipe:
    architecture = overrides.get("net")
    if architecture == Net.MODERN and builtin_recipe in (recipes.CIFAR10, recipes.CIFAR100):
        return recipes.MODERN_CIFAR
    if overrides.get("model") or architecture == Net.MODERN or not (builtin_recipe or architecture):
        return _scale_modern_recipe(len(dataset.train), dataset.train.images.shape[1:])
    if builtin_recipe == recipes.MNIST_SAMPLE and overrides.keys().isdisjoint({"epochs", "stepsize"}):
        return recipes.MNIST_SAMPLE_SHORT
    return builtin_recipe or _PAPER_RECIPES[Net(str(architecture))]


def _scale_modern_recipe(image_count: int, image_shape: tuple[int, ...]) -> Recipe:
    """Return the modern recipe for a dataset. A small one gets a narrow model, and small batches for more steps."""
    height, width, _ = image_shape
    if image_count < _SMALL_DATASET_SIZE:
        batch_size = 32
    elif image_count < _LARGE_DATASET_SIZE:
        batch_size = 64
    else:
        batch_size = 128
    stage_count = round(math.log2(max(height, width))) - 2  # the last stage's feature map is then about 8x8
    return replace(
        recipes.MODERN,
        width=16 if image_count < _SMALL_DATASET_SIZE else 32,
        stages=min(max(stage_count, 2), 6),
        crop=round(min(height, width) / 16),
        batch_size=batch_size,
        epochs=max(_MIN_EPOCHS, _count_epochs(_MIN_STEPS, image_count, batch_size)),
        lr=0.1,
    )


def _count_epochs(step_count: int, image_count: int, batch_size: int) -> int:
    """Return the number of epochs that gives at least `step_count` optimizer steps."""
    steps_per_epoch = math.ceil(image_count / batch_size)
    return math.ceil(step_count / steps_per_epoch)
