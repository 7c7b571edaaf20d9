"""Pooling configs: a pooling name with optional settings, such as `moment:strength=0.5`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ..._backends import POOLING_METHODS
from ..errors import LabError
from .recipes import SETTING_NAMES, Recipe, SettingValue

CONVERT_KEYWORDS: dict[str, dict[str, Any]] = {
    "moment": {},
    **{method: {"method": method} for method in POOLING_METHODS if method != "moment"},
    "moment-nearest": {"mode": "nearest", "eval_mode": "nearest"},
    "moment-bilinear": {"mode": "expected"},
}
POOL_NAMES_WITH_STRENGTH = tuple(CONVERT_KEYWORDS)
POOL_NAMES = ("max", "avg", *POOL_NAMES_WITH_STRENGTH)

# A config's name becomes part of a file name, which restricts its characters and its length.
_SETTING_PATTERN = re.compile(r"\s*(?P<name>[A-Za-z][\w-]*)\s*=\s*(?P<value>[\w.+-]+)\s*", re.ASCII)
_MAX_CONFIG_LENGTH = 150


class PoolingConfig(NamedTuple):
    """A pooling, and the settings that apply to its runs only."""

    pool: str
    settings: dict[str, Any]

    @property
    def name(self) -> str:
        """The canonical spelling, by which an output directory recognizes the config's runs."""
        names = sorted(self.settings, key=_get_sort_key)
        assignments = [f"{name}={_format_value(self.settings[name])}" for name in names]
        return ":".join([self.pool, *assignments])


def _get_sort_key(name: str) -> tuple[int, str]:
    """Sort `Recipe` fields in declaration order, and then a trial's custom settings alphabetically."""
    index = SETTING_NAMES.index(name) if name in SETTING_NAMES else len(SETTING_NAMES)
    return index, name


def _format_value(value: SettingValue) -> str:
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)


def parse_pooling_configs(pools: str | Sequence[str]) -> list[PoolingConfig]:
    """Parse a comma-separated string or a sequence of configs, which must be distinct."""
    texts = pools.split(",") if isinstance(pools, str) else pools
    configs = [parse_pooling_config(text) for text in texts]
    if not configs:
        raise LabError(f"pools must have at least one pooling of {', '.join(POOL_NAMES)}, but got none.")
    lowercase_names = [config.name.lower() for config in configs]  # file systems may be case-insensitive
    for config in configs:
        if lowercase_names.count(config.name.lower()) > 1:
            raise LabError(f"The poolings must be distinct, but got {config.name!r} more than once.")
    return configs


def parse_pooling_config(text: str) -> PoolingConfig:
    """Parse `POOL[:NAME=VALUE...]`. The settings are validated later, against a recipe or a trial function."""
    pool, *assignments = str(text).strip().split(":")
    if pool not in POOL_NAMES:
        hint = " A setting follows its pooling after a colon, as in max:dropout=0.3." if "=" in pool else ""
        raise LabError(f"The pooling must be one of {', '.join(POOL_NAMES)}, but got {pool!r}.{hint}")
    if len(text) > _MAX_CONFIG_LENGTH:
        raise LabError(
            f"A pooling with its settings must have at most {_MAX_CONFIG_LENGTH} characters, "
            f"but got {len(text)} for {pool}."
        )
    settings = {}
    for assignment in assignments:
        match = _SETTING_PATTERN.fullmatch(assignment)
        if not match:
            raise LabError(
                f"Each setting in {text!r} must be NAME=VALUE, such as strength=0.5, but got {assignment!r}."
            )
        name = match["name"].replace("-", "_")
        if name in settings:
            raise LabError(f"{text!r} sets {name} more than once.")
        if name in ("strength", "ramp") and pool not in POOL_NAMES_WITH_STRENGTH:
            raise LabError(f"In {text!r}, {name} has no effect on {pool} pooling.")
        settings[name] = _parse_value(match["value"])
    return PoolingConfig(pool, settings)


def _parse_value(text: str) -> SettingValue:
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def get_pool_name(config_name: str) -> str:
    """Return a config's pooling without its settings: `moment` for `moment:strength=0.5`."""
    return config_name.partition(":")[0]


def check_strength(pool: str, recipe: Recipe) -> None:
    """Reject a fractional strength or a ramp for moment-nearest, which has no random numbers to mix by."""
    if pool == "moment-nearest" and (recipe.ramp or 0 < recipe.strength < 1):
        raise LabError(
            "moment-nearest does not sample, so --strength must be 0 or 1 and --ramp must be 0, "
            f"but got --strength {recipe.strength:g} and --ramp {recipe.ramp:g}."
        )
