"""Converts the calls of `F.max_pool*` in a module's methods, by replacing its class with a generated subclass."""

import functools
import inspect
import warnings
from collections.abc import Collection
from typing import NamedTuple, SupportsIndex, cast

import torch
from torch import nn

from .._introspection import get_unwrapped_names
from .._module_internals import MODULE_STATE_NAMES
from .._state_dict import PoolingConfig
from .._strength import StrengthModule, add_strength, remove_strength
from .reachability import can_reach_max_pool, get_names_used_by_methods
from .subclassing import build_overriding_subclasses, create_subclass, get_unfused_class
from .targets import MAX_POOLS, is_max_pool_name


class ConvertedCallsModule(StrengthModule):
    """The first base of the generated class of a module whose calls are converted."""

    _momentpool_original: type[nn.Module]
    _momentpool_converts_global_calls: bool
    _momentpool_rule: dict[str, str]  # `method`, `mode` and `eval_mode`; pickles store this attribute

    def __init__(self, *args: object, **kwargs: object) -> None:
        """Make `type(module)(...)` construct the original class, unconverted like any other new model."""
        warnings.warn(
            f"type(module)(...) constructs {type(self).__name__} with max pooling: call convert on the result",
            stacklevel=2,
        )
        _set_class(self, self._momentpool_original)
        type(self).__init__(self, *args, **kwargs)

    def _momentpool_get_config(self) -> PoolingConfig:
        settings = self._momentpool_rule
        return PoolingConfig(
            settings["method"], settings["mode"], settings["eval_mode"], self._momentpool_converts_global_calls
        )

    def _momentpool_load_config(self, config: PoolingConfig) -> None:
        if config.converts_global_calls != self._momentpool_converts_global_calls:
            _set_class(self, _require_converted_class(self._momentpool_original, config.converts_global_calls))

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        """Pickle a reference to the original class, because the generated class cannot be imported."""
        if has_derived_class(self):  # copies must keep it
            return super().__reduce_ex__(protocol)
        arguments = (self._momentpool_original, self._momentpool_converts_global_calls)
        return blank_module, arguments, self.__getstate__()


class CallInspection(NamedTuple):
    """Whether a module has max-pool calls that can be converted, and the reasons for those that cannot."""

    has_convertible_calls: bool
    skip_reasons: list[str]


class _ClassConversion(NamedTuple):
    """The generated subclass, or None if no call can be converted, and the reasons for the skipped calls."""

    converted_class: type[nn.Module] | None
    skip_reasons: list[str]


def blank_module(original: type[nn.Module], converts_global_calls: bool = True) -> nn.Module:
    """Return an uninitialized instance of the converted subclass of `original`, for unpickling.

    Stored pickles reference this function, so it cannot be moved or renamed. Earlier ones pass only `original`.
    """
    return object.__new__(_require_converted_class(original, converts_global_calls))


def inspect_calls(module: nn.Module, model_module_ids: Collection[int] = ()) -> CallInspection:
    """Search the methods and attributes of `module` for max pooling, without modifying it.

    `model_module_ids` holds the `id` of each module of the model. Those are not searched through attributes.
    """
    if isinstance(module, (StrengthModule, torch.fx.GraphModule)) and not isinstance(module, ConvertedCallsModule):
        return CallInspection(has_convertible_calls=False, skip_reasons=[])
    original_class = _get_original_class(module)
    conversion = _convert_class(original_class, converts_global_calls=False)
    skip_reasons = list(conversion.skip_reasons)
    for name, value in vars(module).items():
        if name in MODULE_STATE_NAMES or name.startswith("_momentpool"):
            continue
        is_reachable = can_reach_max_pool(value, get_names_used_by_methods(original_class), model_module_ids)
        if is_reachable or _is_max_pool_selector(original_class, name, value):
            skip_reasons.append(f"its attribute {name} references max pooling")
    return CallInspection(has_convertible_calls=conversion.converted_class is not None, skip_reasons=skip_reasons)


def get_converted_class(module: nn.Module, config: PoolingConfig) -> type[nn.Module] | None:
    """Return the class that `convert_calls` would give `module`, or None if it has no convertible calls."""
    conversion = _convert_class(_get_original_class(module), converts_global_calls=config.converts_global_calls)
    return conversion.converted_class


def convert_calls(module: nn.Module, config: PoolingConfig, strength: float, device: torch.device) -> None:
    """Convert the max-pool calls of `module` in place, or replace its settings if they are already converted."""
    if not has_derived_class(module):
        _set_class(module, _require_converted_class(_get_original_class(module), config.converts_global_calls))
    converted_module = cast(ConvertedCallsModule, module)
    converted_module._momentpool_rule = {"method": config.method, "mode": config.mode, "eval_mode": config.eval_mode}
    add_strength(converted_module, strength, device)


def restore_calls(module: ConvertedCallsModule) -> None:
    """Undo `convert_calls`."""
    remove_strength(module)
    del module._momentpool_rule
    _set_class(module, module._momentpool_original)


def has_derived_class(module: nn.Module) -> bool:
    """Return whether a tool such as `fully_shard` or `parametrize` has subclassed the module's generated class."""
    return isinstance(module, ConvertedCallsModule) and "_momentpool_original" not in vars(type(module))


def _is_max_pool_selector(module_class: type[nn.Module], attribute_name: str, value: object) -> bool:
    """Return whether `forward` reads this attribute, and it is a max-pool class or a function name for `getattr`."""
    forward_names = get_unwrapped_names(inspect.getattr_static(module_class, "forward"))
    is_function_name = "getattr" in forward_names and is_max_pool_name(value)
    is_max_pool_class = any(value is pool_class for pool_class in MAX_POOLS)
    return attribute_name in forward_names and (is_function_name or is_max_pool_class)


def _get_original_class(module: nn.Module) -> type:
    return module._momentpool_original if isinstance(module, ConvertedCallsModule) else get_unfused_class(type(module))


def _set_class(module: nn.Module, module_class: type[nn.Module]) -> None:
    module.__class__ = module_class


def _require_converted_class(original_class: type, converts_global_calls: bool) -> type[nn.Module]:
    """Return the generated subclass. Raise RuntimeError if there is none, as when a stored model's source changed."""
    conversion = _convert_class(original_class, converts_global_calls=converts_global_calls)
    if conversion.converted_class is None:
        raise RuntimeError(
            f"the max-pool calls of {original_class.__name__} can no longer be converted: "
            f"{conversion.skip_reasons or 'it has none'}"
        )
    return conversion.converted_class


@functools.lru_cache(maxsize=1024)
def _convert_class(original_class: type[nn.Module], *, converts_global_calls: bool) -> _ClassConversion:
    """Generate the subclass of `original_class` whose methods call the module's pooling method."""
    subclasses, skip_reasons = build_overriding_subclasses(original_class, converts_global_calls=converts_global_calls)
    if not subclasses:
        return _ClassConversion(converted_class=None, skip_reasons=skip_reasons)
    # Each subclass precedes its base in the method resolution order, so `super()` reaches the rewritten methods.
    subclass_by_base = {original_class: original_class, **subclasses}
    bases = (ConvertedCallsModule, *subclass_by_base.values())
    members = {"_momentpool_original": original_class, "_momentpool_converts_global_calls": converts_global_calls}
    return _ClassConversion(create_subclass(original_class, bases, members), skip_reasons)
