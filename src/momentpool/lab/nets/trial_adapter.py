"""The `swap` object that `trial` passes to the user's function. It applies one pooling config to a model."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from ... import convert, set_strength
from ..._convert import module_replacement
from ..._convert.defaults import get_default_strength
from ..._convert.targets import MAX_POOLS
from ..._strength import StrengthModule
from ..config.pooling import CONVERT_KEYWORDS, POOL_NAMES_WITH_STRENGTH, PoolingConfig, check_strength
from ..config.recipes import Recipe
from ..errors import LabError, add_error_context
from .last_layer_dropout import LastLayerDropout
from .pooling import has_max_pool_calls, replace_pooling
from .trial_hooks import advance_rng, count_examples, get_example_count, record_call, reset_example_counts

_BUILTIN_SETTINGS = ("strength", "ramp", "dropout")  # `Swap` applies these, and the user's function all others
_RANDOM_STATE_LENGTH = 12

# Detects a reused model, which would start its second run already trained.
_swapped_modules: WeakSet[nn.Module] = WeakSet()


class Swap:
    """Replaces the max pooling of models with the pooling of one trial run.

    Args:
        config: The pooling and its settings.
        strength: The strength, unless `config` sets one. With None, each model gets the default of `convert`.
        swap_stride_1: Whether to replace max pools with stride 1 too.

    Attributes:
        name: The pooling with its settings, such as `"moment:strength=0.5"`.
        pool: The pooling alone, such as `"moment"`.

    Raises:
        LabError: If the strength, ramp or dropout is invalid.

    Example:
        >>> swap = Swap(PoolingConfig("moment", {"lr": 0.01}))
        >>> model = swap(nn.Sequential(nn.Conv2d(1, 4, 3), nn.MaxPool2d(2)))
        >>> type(model[1]).__name__
        'MomentPool2d'
        >>> swap.setting("lr", default=0.1)
        0.01
    """

    def __init__(self, config: PoolingConfig, strength: float | None = None, swap_stride_1: bool = False) -> None:
        self.name = config.name
        self.pool = config.pool
        self.has_converted_calls = False
        self._settings = config.settings
        self._swap_stride_1 = swap_stride_1
        self._uses_default_strength = self._settings.get("strength", strength) is None
        with add_error_context(self.name, LabError):
            base_recipe = Recipe() if strength is None else Recipe(strength=strength)
            builtin_settings = {name: value for name, value in self._settings.items() if name in _BUILTIN_SETTINGS}
            self._recipe = replace(base_recipe, **builtin_settings)
            check_strength(self.pool, self._recipe)
        self._unread_settings = set(self._settings) - set(_BUILTIN_SETTINGS)
        self._recipes_by_model: dict[nn.Module, Recipe] = {}
        self._call_flags: set[bool] = set()  # `deepcopy` copies it with the model, so only the original fills this one
        self._dropouts: list[LastLayerDropout] = []
        self._random_digest = hashlib.sha256()
        self._has_progress = False

    def __call__(self, model: nn.Module) -> nn.Module:
        """Replace the max pooling of `model`, in place.

        Args:
            model: A newly built model with max pooling.

        Returns:
            `model`, or its replacement if it is itself a max pool.

        Raises:
            LabError: If `model` has no replaceable max pooling, or was already swapped or converted.
        """
        _check_new_model(model)
        self._hash_weights(model)
        self._hash_rng_state()
        modules = dict(model.named_modules())
        names = list(modules) if self._swap_stride_1 else [""]
        max_pools, _ = module_replacement.build_replacements(
            modules, MAX_POOLS, module_replacement.build_max_pool, names
        )
        has_calls = any(has_max_pool_calls(module) for module in modules.values())
        if not (max_pools or has_calls):
            raise LabError(
                "swap cannot change this model: there is no max pooling in it, other than global or at stride 1."
            )

        convert_kwargs = CONVERT_KEYWORDS.get(self.pool, {})
        recipe = self._recipe
        if self._uses_default_strength:
            recipe = replace(recipe, strength=get_default_strength(model, convert_kwargs.get("mode", "sample")))
        for pool in max_pools:
            pool.register_forward_pre_hook(advance_rng)
        with add_error_context(f"The model cannot use {self.pool} pooling"):
            if self.pool in POOL_NAMES_WITH_STRENGTH:
                self.has_converted_calls |= has_calls
                model = convert(model, names=names, strength=recipe.strength, calls=True, **convert_kwargs)
            else:
                model = replace_pooling(model, self.pool, strength=0, swap_stride_1=self._swap_stride_1)
        if recipe.dropout:
            self._dropouts.append(LastLayerDropout(model, recipe.dropout))
        self._track_model(model, recipe)
        return model

    def setting(self, name: str, default: object) -> Any:
        """Return a setting of this run's pooling config, such as the `lr` of `"max:lr=0.01"`.

        Args:
            name: The name of the setting.
            default: The result if the config does not set `name`.

        Returns:
            The setting as a bool, int, float or str, or `default`.

        Raises:
            LabError: If `name` is strength, ramp or dropout, which `swap` applies itself.

        Example:
            >>> Swap(PoolingConfig("max", {})).setting("lr", default=0.1)
            0.1
        """
        if name in _BUILTIN_SETTINGS:
            raise LabError(
                f"swap applies {name} by itself. For a setting that your function applies, use another name."
            )
        self._unread_settings.discard(name)
        return self._settings.get(name, default)

    def progress(self, done: float) -> None:
        """Report the training progress. A pooling config with a ramp needs this before each step.

        Args:
            done: The completed fraction of training, from 0 to 1.

        Raises:
            LabError: If `done` is outside that range.

        Example:
            >>> swap = Swap(PoolingConfig("moment", {"ramp": 0.5}))
            >>> pool = swap(nn.MaxPool2d(2))
            >>> swap.progress(0.25)
            >>> pool.strength
            0.5
        """
        if not 0 <= done <= 1:
            raise LabError(f"swap.progress: done must be a fraction from 0 to 1, but got {done!r}.")
        self._has_progress = True
        for model, recipe in self._recipes_by_model.items():
            if recipe.ramp:
                set_strength(model, recipe.get_strength(done * recipe.epochs))

    @property
    def random_state_hash(self) -> str:
        """A hash of the initial weights and of torch's RNG state. It differs between seeds that have an effect."""
        return self._random_digest.hexdigest()[:_RANDOM_STATE_LENGTH]

    @property
    def device(self) -> torch.device:
        """The device of the first parameter of the swapped models, or the default device if they have none."""
        parameters = (parameter for model in self._recipes_by_model for parameter in model.parameters())
        return next(parameters, torch.empty(0)).device

    @property
    def strength(self) -> float:
        """The strength of the first swapped model, at the end of its ramp."""
        return next(iter(self._recipes_by_model.values()), self._recipe).strength

    @contextmanager
    def monitor_run(self) -> Iterator[None]:
        """Record optimizer steps and the final RNG state. Call the user's function inside, and `check_usage` after."""
        reset_example_counts()
        with register_optimizer_step_post_hook(reset_example_counts):
            yield
        self._hash_rng_state()

    def check_usage(self, score_count: int) -> None:
        """Raise `LabError` if the user's function ignored part of the pooling config, or scored in training mode.

        Its `score_count` scores would otherwise be attributed to a config that did not produce them.
        """
        if not self._recipes_by_model:
            raise LabError("The function never called swap(model), so every pooling would get the same model.")
        if self._unread_settings:
            name = min(self._unread_settings)
            raise LabError(f"{self.name} sets {name}, but the function never read swap.setting({name!r}, default).")
        if self._recipe.ramp and not self._has_progress:
            raise LabError(f"{self.name} has a ramp, but the function never called swap.progress(fraction_done).")
        if self._recipe.ramp and not self._call_flags:
            raise LabError(
                f"{self.name} has a ramp, so the function must train the model that swap returned, not a copy."
            )
        if not all(dropout.is_installed for dropout in self._dropouts):
            raise LabError(
                f"{self.name} needs the swapped model to be called, and to have a linear or convolutional layer."
            )
        # Training-mode passes may follow the last step, as in `update_bn`, but evaluation-mode passes must then too.
        if get_example_count(training=False) < min(get_example_count(training=True), score_count):
            raise LabError(
                f"The function scored the model in training mode, where {self.pool} pooling gives different outputs. "
                "Call model.eval() before scoring."
            )

    def _hash_weights(self, model: nn.Module) -> None:
        parameter_sums = [
            parameter.detach().sum().item()
            for parameter in model.parameters()
            if not (nn.parameter.is_lazy(parameter) or parameter.is_meta)
        ]
        self._random_digest.update(repr(parameter_sums).encode())

    def _hash_rng_state(self) -> None:
        self._random_digest.update(torch.get_rng_state().numpy().data)

    def _track_model(self, model: nn.Module, recipe: Recipe) -> None:
        """Register the swapped `model` for `progress`, `check_usage` and the check against reuse."""
        self._recipes_by_model[model] = recipe
        _swapped_modules.add(model)
        for module in model.modules():
            if any(parameter.requires_grad for parameter in module.parameters(recurse=False)):
                _swapped_modules.add(module)
            if isinstance(module, StrengthModule):
                module.register_forward_pre_hook(count_examples)
                if recipe.ramp:
                    module.register_forward_pre_hook(partial(record_call, self._call_flags))


def _check_new_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise LabError(f"swap: model must be a torch.nn.Module, but got {type(model).__name__}.")
    if any(module in _swapped_modules or isinstance(module, StrengthModule) for module in model.modules()):
        raise LabError(
            "swap takes a new model with max pooling, but this one, or a part of it, was swapped or converted "
            "before. Build all of it within the function."
        )
