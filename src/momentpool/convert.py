"""Converts a model's pooling, sets its strength, and loads a converted model's state dict."""

import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from typing import TypedDict, Unpack, overload

from torch import Tensor, nn

from ._backends import POOLING_METHODS
from ._backends.interface import validate_strength
from ._chains.model_fusion import fuse_model, is_fused, unfuse_model
from ._convert import module_replacement
from ._convert.calls import ConvertedCallsModule, convert_calls, has_derived_class, inspect_calls, restore_calls
from ._convert.defaults import get_default_strength
from ._convert.methods import MOMENTPOOL_MODULES, ConversionMethod
from ._convert.module_replacement import POOLING_MODULES, SkipReasons, format_skipped
from ._convert.restoring import restore_conversion
from ._convert.targets import AVERAGE_POOLS, MAX_POOLS, TorchPool
from ._errors import PoolingError
from ._state_dict import PoolingConfig
from ._strength import StrengthModule, write_strength
from ._types import MomentMode
from ._validation import check_mode
from .fusion import NOT_FUSED_PREFIX, describe_fusion

_MAX_NAMES_IN_MESSAGE = 8


class _ConvertOptions(TypedDict, total=False):
    """The keyword arguments of `convert`, for its overloads."""

    method: ConversionMethod
    average: bool
    names: str | Iterable[str] | None
    exclude: str | Iterable[str] | None
    strength: float | None
    mode: MomentMode
    eval_mode: MomentMode
    calls: bool
    fuse: bool


@overload
def convert(model: TorchPool | StrengthModule, **options: Unpack[_ConvertOptions]) -> nn.Module: ...
@overload
def convert[Model: nn.Module](model: Model, **options: Unpack[_ConvertOptions]) -> Model: ...
def convert(
    model: nn.Module,
    *,
    method: ConversionMethod = "moment",
    average: bool = False,
    names: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    strength: float | None = None,
    mode: MomentMode = "sample",
    eval_mode: MomentMode = "expected",
    calls: bool = False,
    fuse: bool = False,
) -> nn.Module:
    """Replace a model's max pooling with moment or stochastic pooling, in place.

    Output shapes, weights, hooks and `training` flags are unchanged. Converting a model again replaces all of its
    settings. A warning lists the pooling that is skipped, such as global pooling, with the reasons.

    Args:
        model: The model to convert.
        method: `"moment"` selects an element near each window's centroid, and `"stochastic"` selects one with
            probability proportional to its value. `"max"` restores PyTorch's modules, and ignores `strength`, `mode`,
            `eval_mode`, `calls` and `fuse`.
        average: Whether to replace average pooling modules too.
        names: Convert only these modules and their submodules, named as in `model.named_modules()`. The default is
            the whole model. A pooling module with stride 1 is converted only if its own name is listed.
        exclude: Do not convert these modules and their submodules.
        strength: The probability, from 0 to 1, that a window uses `method` and not its maximum. At 0 the outputs are
            exactly those of max pooling. The default is 0.25 for a model with batch, group, layer or instance
            normalization, and 1 otherwise. With `"nearest"` it must be 0 or 1, and the default is 1.
            `set_strength` changes it later.
        mode: The output in training. `"sample"` selects one element of each window at random, `"expected"` returns
            the mean of that distribution, and `"nearest"` (moment pooling only) selects the element nearest to the
            centroid.
        eval_mode: The output in evaluation, with the same values as `mode`.
        calls: Whether to also convert calls of `F.max_pool*` in the model's own methods, which requires their source.
        fuse: Whether to run each converted module as one operator with the ReLU and batch norm before it, which is
            faster and needs less memory. It changes results only by rounding, and applies to the whole model.
            `describe_fusion` reports what is fused.

    Returns:
        `model`, or its replacement if `model` is itself a pooling module.

    Raises:
        TypeError: If `model` is not an `nn.Module`, or `strength` is not a number.
        ValueError: If an argument is invalid, or there is nothing to convert. The model is then unchanged.

    Example:
        >>> model = convert(nn.Sequential(nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2)))
        >>> type(model[2]).__name__, model[2].kernel_size, model[2].strength
        ('MomentPool2d', 3, 0.25)
        >>> type(convert(model, method="max")[2]).__name__
        'MaxPool2d'
    """
    _check_model(model)
    valid_methods = (*POOLING_METHODS, "max")
    if method not in valid_methods:
        raise PoolingError(f"method must be one of {valid_methods}, but got {method!r}")
    listed_names = _to_name_list(names)
    if names is not None and not listed_names:
        raise PoolingError("names must list at least one module, but it is empty. Omit it to convert the whole model")
    selected_modules = _select_modules(model, names=listed_names or [""], exclude=_to_name_list(exclude))
    non_max_classes = MOMENTPOOL_MODULES + AVERAGE_POOLS if average else MOMENTPOOL_MODULES
    if method == "max":
        return _restore_max_pooling(model, selected_modules, non_max_classes, stride_1_names=listed_names)

    check_mode(method, mode)
    check_mode(method, eval_mode, "eval_mode")
    if strength is None:
        strength = get_default_strength(model, mode, eval_mode)
    strength = validate_strength(strength, mode, eval_mode)

    build_module = partial(
        module_replacement.build_pooling_module, method=method, mode=mode, eval_mode=eval_mode, strength=strength
    )
    replacements, skipped = module_replacement.build_replacements(
        selected_modules, MAX_POOLS + non_max_classes, build_module, stride_1_names=listed_names
    )
    caller_names = _find_convertible_callers(model, selected_modules, skipped, calls=calls)
    if not (replacements or caller_names):
        explanation = _explain_empty_conversion(selected_modules, skipped, average=average)
        raise PoolingError(f"model has nothing to convert: {explanation}")
    _warn_about_skipped(skipped, stacklevel=3)

    config = PoolingConfig(method, mode, eval_mode)
    for name, module in selected_modules.items():
        if name in caller_names:
            convert_calls(module, config, strength, module_replacement.find_nearest_device(model, name))
        elif isinstance(module, ConvertedCallsModule):  # loaded from the legacy format, with global calls only
            restore_calls(module)
    model = module_replacement.replace_modules(model, replacements)
    if fuse:
        fuse_model(model)
        _warn_if_nothing_is_fused(model)
    else:
        unfuse_model(model)
    return model


@overload
def load_converted_state_dict(
    model: TorchPool | StrengthModule, state_dict: Mapping[str, Tensor], *, strict: bool = True
) -> nn.Module: ...
@overload
def load_converted_state_dict[Model: nn.Module](
    model: Model, state_dict: Mapping[str, Tensor], *, strict: bool = True
) -> Model: ...
def load_converted_state_dict(model: nn.Module, state_dict: Mapping[str, Tensor], *, strict: bool = True) -> nn.Module:
    """Convert `model` in place with the methods, modes and strengths that `state_dict` records, and load it.

    Args:
        model: A model of the saved architecture, converted or not.
        state_dict: From `state_dict()`, `torch.load` or `safetensors.torch.load_file`. If no weights are missing, a
            pooling module without entries was saved as max pooling, so it stays unconverted or gets strength 0.
        strict: Whether missing or unexpected keys are an error, as in `nn.Module.load_state_dict`.

    Returns:
        `model`, or its replacement if `model` is itself a pooling module.

    Raises:
        TypeError: If `model` is not an `nn.Module`, or `state_dict` is not a mapping.
        ValueError: If a pooling entry is invalid or does not match `model`. The model is then unchanged.
        RuntimeError: If the weights do not match `model`, as in `nn.Module.load_state_dict`.

    Example:
        >>> saved_model = convert(nn.Sequential(nn.ReLU(), nn.MaxPool2d(2)), method="stochastic", strength=0.5)
        >>> model = load_converted_state_dict(nn.Sequential(nn.ReLU(), nn.MaxPool2d(2)), saved_model.state_dict())
        >>> type(model[1]).__name__, model[1].strength
        ('StochasticPool2d', 0.5)
    """
    _check_model(model)
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be a mapping from keys to tensors, but got {type(state_dict).__name__}")
    model, unrecorded_pools = restore_conversion(model, state_dict)
    incompatible_keys = model.load_state_dict(state_dict, strict=strict)
    if not incompatible_keys.missing_keys:  # a partial state dict may omit pooling entries too
        for pool in unrecorded_pools:
            write_strength(pool, 0.0)
    return model


def set_strength(model: nn.Module, value: float | Tensor) -> None:
    """Set the strength of every momentpool module in `model`, and of every module converted with `calls=True`.

    It can be called at every training step: it causes no recompilation and, given a float, no device synchronization.

    Args:
        model: A converted model, a model that was built with momentpool modules, or one such module.
        value: The strength: the probability, from 0 to 1, that a window uses moment or stochastic pooling and not its
            maximum. At 0 the outputs are exactly those of max pooling. It must be 0 or 1 if a module's `mode` or
            `eval_mode` is `"nearest"`. A tensor must have one element.

    Raises:
        TypeError: If `model` is not an `nn.Module`, or `value` is not a number.
        ValueError: If `value` is invalid for any module, or no module has a strength. The model is then unchanged.

    Example:
        >>> model = convert(nn.Sequential(nn.ReLU(), nn.MaxPool2d(2)))
        >>> set_strength(model, 0.3)
        >>> model[1].strength
        0.3
    """
    _check_model(model)
    pools = [module for module in model.modules() if isinstance(module, StrengthModule)]
    if not pools:
        raise PoolingError("model must contain a pooling module with a strength, but has none: convert it first")
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    for pool in pools:
        config = pool._momentpool_get_config()
        strength = validate_strength(value, config.mode, config.eval_mode)
    for pool in pools:
        write_strength(pool, strength)


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, but got {type(model).__name__}")


def _to_name_list(names: str | Iterable[str] | None) -> list[str]:
    if names is None:
        return []
    return [names] if isinstance(names, str) else list(names)


def _select_modules(model: nn.Module, *, names: list[str], exclude: list[str]) -> dict[str, nn.Module]:
    """Return, by name, the modules under `names` and not under `exclude`.

    A shared module is excluded if any of its names is.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    unknown_names = [name for name in names + exclude if name not in modules]
    if unknown_names:
        pool_names = [name for name, module in modules.items() if isinstance(module, POOLING_MODULES)]
        raise PoolingError(
            f"names and exclude must list modules of the model, but got {unknown_names}. "
            f"Its pooling modules are {pool_names}"
        )
    prefixes = tuple(f"{name}." if name else "" for name in names)
    excluded_modules = {module for name in exclude for module in modules[name].modules()}
    return {
        name: module
        for name, module in modules.items()
        if f"{name}.".startswith(prefixes) and module not in excluded_modules
    }


def _find_convertible_callers(
    model: nn.Module, selected_modules: dict[str, nn.Module], skipped: SkipReasons, *, calls: bool
) -> set[str]:
    """Return the names of the modules whose max-pool calls will be converted, and update `skipped` for the others."""
    caller_names = set()
    model_module_ids = {id(module) for module in model.modules()}
    for name, module in selected_modules.items():
        has_convertible_calls, skip_reasons = inspect_calls(module, model_module_ids)
        if has_convertible_calls and (calls or isinstance(module, ConvertedCallsModule)):
            caller_names.add(name)
            skipped.pop(name, None)  # a pooling module that overrides `forward` is converted through its calls
        elif has_convertible_calls:
            skip_reasons = ["it calls a max-pool function: pass calls=True"]
        if skip_reasons:
            skipped.setdefault(name, []).extend(skip_reasons)
    return caller_names


def _restore_max_pooling(
    model: nn.Module,
    selected_modules: dict[str, nn.Module],
    classes: tuple[type[nn.Module], ...],
    *,
    stride_1_names: list[str],
) -> nn.Module:
    """Replace the selected modules of these `classes` with PyTorch's max pooling, and restore converted calls."""
    for name, module in selected_modules.items():
        if has_derived_class(module):
            raise PoolingError(
                f"the calls of {name or 'the model'!r} cannot be restored while another tool, such as fully_shard or "
                "parametrize, has replaced its class. Undo that first, or call set_strength(model, 0)"
            )
    replacements, skipped = module_replacement.build_replacements(
        selected_modules, classes, module_replacement.build_max_pool, stride_1_names=stride_1_names
    )
    _warn_about_skipped(skipped, stacklevel=4)
    for module in selected_modules.values():
        if isinstance(module, ConvertedCallsModule):
            restore_calls(module)
    model = module_replacement.replace_modules(model, replacements)
    if is_fused(model):
        fuse_model(model)  # only the modules that are still converted stay fused
    return model


def _warn_if_nothing_is_fused(model: nn.Module) -> None:
    descriptions = describe_fusion(model)
    if all(description.startswith(NOT_FUSED_PREFIX) for description in descriptions.values()):
        reasons = {name: [description.removeprefix(NOT_FUSED_PREFIX)] for name, description in descriptions.items()}
        warnings.warn(f"convert: fuse=True has no effect on {format_skipped(reasons)}", stacklevel=3)


def _warn_about_skipped(skipped: SkipReasons, *, stacklevel: int) -> None:
    if skipped:
        warnings.warn(f"convert: skipped the pooling in {format_skipped(skipped)}", stacklevel=stacklevel)


def _explain_empty_conversion(selected_modules: dict[str, nn.Module], skipped: SkipReasons, *, average: bool) -> str:
    """Return the reason why none of `selected_modules` can be converted."""
    if skipped:
        return f"skipped the pooling in {format_skipped(skipped)}"
    if not average and any(isinstance(module, AVERAGE_POOLS) for module in selected_modules.values()):
        return "there is no max pooling, only average pooling. Pass average=True to convert that"
    root = selected_modules.get("")
    if root is not None and len(selected_modules) == len(list(root.named_modules(remove_duplicate=False))):
        return "there is no max pooling"
    selected_names = list(selected_modules)[:_MAX_NAMES_IN_MESSAGE]
    return f"there is no max pooling in the modules that names and exclude select, which are {selected_names}"
