"""Repeats the conversion that a state dict records."""

import warnings
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn

from .._errors import PoolingError
from .._state_dict import CONFIG_KEY, STRENGTH_KEY, ZERO_STRENGTH_FLAG, PoolingConfig, decode_config, decode_strength
from .._strength import StrengthModule
from .._torch_compat import get_state_dict_metadata
from . import calls, module_replacement
from .errors import UnconvertibleError
from .methods import MOMENTPOOL_MODULES
from .targets import AVERAGE_POOLS


class _StoredSettings(NamedTuple):
    """What a state dict records for one module."""

    config: PoolingConfig
    strength: float


def restore_conversion(model: nn.Module, state_dict: Mapping[str, Tensor]) -> tuple[nn.Module, list[StrengthModule]]:
    """Convert the modules for which `state_dict` has pooling entries.

    Returns:
        `model` or its replacement, and its modules that have a strength but no entries.

    Raises:
        PoolingError: If an entry is invalid or does not match `model`. The model is then unchanged.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    settings_by_name = _read_settings(modules, state_dict)
    replacements = {}
    caller_names = []
    for name, settings in settings_by_name.items():
        module = modules[name]
        if isinstance(module, StrengthModule) and module._momentpool_get_config() == settings.config:
            continue
        if isinstance(module, module_replacement.POOLING_MODULES) and not module_replacement.has_custom_forward(module):
            replacements[module] = _build_stored_module(name, module, settings)
        elif calls.get_converted_class(module, settings.config) is not None:
            caller_names.append(name)
        else:
            raise PoolingError(
                f"state_dict has pooling entries for {name!r}, but that is a {type(module).__name__}, "
                "which has no max pooling that can be converted"
            )

    for name in caller_names:
        settings = settings_by_name[name]
        device = module_replacement.find_nearest_device(model, name)
        calls.convert_calls(modules[name], settings.config, settings.strength, device)
    unrecorded_modules = set(modules.values()) - {modules[name] for name in settings_by_name}
    unrecorded_pools = [module for module in unrecorded_modules if isinstance(module, StrengthModule)]
    return module_replacement.replace_modules(model, replacements), unrecorded_pools


def _build_stored_module(name: str, pool: nn.Module, settings: _StoredSettings) -> nn.Module:
    """Return the replacement for `pool` that has the stored `settings`."""
    build_module = partial(
        module_replacement.build_pooling_module,
        method=settings.config.method,
        mode=settings.config.mode,
        eval_mode=settings.config.eval_mode,
        strength=settings.strength,
    )
    try:
        return module_replacement.build_replacement(pool, build_module)
    except UnconvertibleError as error:
        raise PoolingError(f"state_dict has pooling entries for {name!r}, but {error}") from None


def _read_settings(modules: dict[str, nn.Module], state_dict: Mapping[str, Tensor]) -> dict[str, _StoredSettings]:
    """Return the settings of each module that `state_dict` records, by module name."""
    # A converted average pool computes max pooling at strength 0, so it must be converted although it has no entries.
    settings_by_name = {
        name: _StoredSettings(PoolingConfig(), strength=0.0)
        for name, metadata in get_state_dict_metadata(state_dict).items()
        if metadata.get(ZERO_STRENGTH_FLAG) and isinstance(modules.get(name), AVERAGE_POOLS)
    }
    names_with_assumed_config = []
    for key, strength_entry in state_dict.items():
        name, _, entry_name = key.rpartition(".")
        if entry_name != STRENGTH_KEY:
            continue
        if name not in modules:
            raise PoolingError(f"state_dict has pooling entries for {name!r}, but model has no module of that name")
        module = modules[name]
        config_entry = state_dict.get(key.removesuffix(STRENGTH_KEY) + CONFIG_KEY)
        try:
            config = _infer_legacy_config(module) if config_entry is None else decode_config(config_entry)
            strength = decode_strength(strength_entry, config, current_strength=0.0)
        except PoolingError as error:
            raise PoolingError(f"state_dict has an invalid entry for {name!r}: {error}") from None
        settings_by_name[name] = _StoredSettings(config, strength)
        if config_entry is None and strength > 0 and not isinstance(module, StrengthModule):
            names_with_assumed_config.append(name)
    if names_with_assumed_config:
        warnings.warn(
            "state_dict is in an earlier format, which does not record the method and modes of "
            f"{names_with_assumed_config}. Assuming {PoolingConfig().format_keywords()}. "
            "If the model was saved with other settings, pass them to convert first",
            stacklevel=4,
        )
    return settings_by_name


def _infer_legacy_config(module: nn.Module) -> PoolingConfig:
    """Return the config to assume for `module` in the legacy format, which stores only the strength."""
    config = module._momentpool_get_config() if isinstance(module, StrengthModule) else PoolingConfig()
    return config._replace(converts_global_calls=not isinstance(module, MOMENTPOOL_MODULES))
