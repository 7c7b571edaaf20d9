"""Turns the options of `compare`, and the settings that its output directory stores, into an `ExperimentPlan`."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from ..config.defaults import add_stored_overrides, check_overrides, choose_pooling_recipes, choose_recipe
from ..config.pooling import PoolingConfig
from ..config.recipes import BUILTIN_DATASET_RECIPES, Overrides, Resize
from ..data.dataset import Dataset
from ..data.images.resizing import STRETCH
from ..data.loading import load_dataset
from ..errors import LabError
from ..filesystem import expand_user_path
from ..nets.timm_models import get_pretrained_config
from ..serialization.results import Settings
from ..validation import hold_out, select_splits
from .model_info import inspect_model
from .resume import get_stored_recipe
from .work_items import ExperimentPlan

_FINE_TUNING_LR_WITHOUT_BATCH_NORM = 0.0001


class DataOptions(NamedTuple):
    """The options of `compare` that select the images and their splits. None means that an option was omitted."""

    source: str  # the name of a built-in dataset, or a path
    data_dir: str | Path | None
    image_size: int | None
    group: str | None
    validation: int
    folds: bool | None


def plan_comparison(
    data_options: DataOptions,
    given_overrides: Overrides,
    pooling_configs: Sequence[PoolingConfig],
    stored_settings: Settings,
    model_version: str | None,
) -> tuple[ExperimentPlan, dict[str, object]]:
    """Load the dataset and choose the recipes.

    Returns:
        The plan, and the CLI options that reproduce it in a new directory. An option that is not needed is None.
    """
    builtin_recipe = BUILTIN_DATASET_RECIPES.get(data_options.source)
    stored_values: Overrides = asdict(get_stored_recipe(stored_settings)) if stored_settings else {}
    stored_values = {name: value for name, value in stored_values.items() if name not in given_overrides}
    stored_strength = stored_values.pop("strength", None)  # its default is known only after the model is built

    timm_name = check_overrides(given_overrides).timm_name
    overrides = _add_timm_overrides(timm_name, given_overrides, stored_values, is_builtin=builtin_recipe is not None)
    image_size = data_options.image_size
    if image_size is None and overrides.get("pretrained") and builtin_recipe is None:
        image_size = get_pretrained_config(timm_name).image_size
    dataset = load_dataset(
        data_options.source,
        expand_user_path(data_options.data_dir),
        image_size=image_size,
        group=data_options.group,
        resizing=get_pretrained_config(timm_name).resizing if overrides.get("resize") == Resize.MODEL else STRETCH,
    )

    # The recipes are chosen before images are held out, so that validation uses the same recipes as testing.
    overrides = add_stored_overrides(dataset, builtin_recipe, overrides, stored_values)
    model_info = inspect_model(choose_recipe(dataset, builtin_recipe, overrides), dataset, model_version)
    default_strength = model_info.default_strength
    if stored_strength is not None and stored_strength != default_strength:
        overrides["strength"] = stored_strength
    recipe = choose_recipe(dataset, builtin_recipe, {"strength": default_strength, **overrides})
    pooling_recipes = choose_pooling_recipes(dataset, builtin_recipe, overrides, pooling_configs, default_strength)

    use_folds = data_options.folds
    if use_folds is None:
        use_folds = _infer_use_folds(dataset, data_options.validation, stored_settings)
    command_options: dict[str, object] = {
        "data_dir": data_options.data_dir,
        "image_size": image_size,
        "group": data_options.group,
        "validation": data_options.validation or None,
        "folds": False if dataset.fold_count > 1 and not use_folds else None,
        **overrides,
    }
    dataset = select_splits(dataset, use_folds, data_options.validation, stored_settings)
    return ExperimentPlan(dataset, recipe, pooling_recipes, model_info), command_options


def _add_timm_overrides(
    timm_name: str, given_overrides: Overrides, stored_values: Overrides, *, is_builtin: bool
) -> Overrides:
    """Add `pretrained` and `resize`, which are needed to load the dataset, and the fine-tuning learning rate."""
    overrides = dict(given_overrides)
    if stored_values.get("pretrained"):
        overrides["pretrained"] = True
    if overrides.get("pretrained"):
        if not get_pretrained_config(timm_name).has_batch_norm:
            overrides.setdefault("lr", _FINE_TUNING_LR_WITHOUT_BATCH_NORM)
        default_resize = Resize.STRETCH if is_builtin else Resize.MODEL
        overrides.setdefault("resize", stored_values.get("resize", default_resize))
    elif stored_values.get("resize") == Resize.MODEL:
        overrides["resize"] = Resize.MODEL
    return overrides


def _infer_use_folds(dataset: Dataset, validation: int, stored_settings: Settings) -> bool:
    """Return the value of `--folds` that the stored runs were made with, or True for a new directory."""
    if not stored_settings or dataset.fold_count == 1:
        return True
    if not validation:
        return bool(stored_settings.get("folds"))
    # A validation run stores no folds, but `--folds` determines which images it holds out.
    with suppress(LabError):
        return hold_out(dataset, validation, folds=False).fingerprint != stored_settings.get("data")
    return True
