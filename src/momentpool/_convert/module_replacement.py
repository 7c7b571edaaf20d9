"""Builds replacements for a model's pooling modules, and installs them."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

import torch
from torch import nn

from .._module_internals import copy_module_state
from .._state_dict import KEYS
from .._strength import StrengthModule
from .errors import UnconvertibleError
from .methods import MOMENTPOOL_MODULES, MOMENTPOOL_WINDOW_KINDS, find_implementation, format_no_adaptive_reason
from .targets import GLOBAL_POOLING_REASON, TORCH_POOL_CLASSES, TORCH_WINDOW_KINDS, WindowKind, is_all_ones

type ModuleBuilder = Callable[[nn.Module], nn.Module]  # returns the replacement for a pooling module
type SkipReasons = dict[str, list[str]]  # by module name

_WINDOW_KINDS = TORCH_WINDOW_KINDS | MOMENTPOOL_WINDOW_KINDS
POOLING_MODULES = tuple(_WINDOW_KINDS)
_FRACTIONAL_POOLS = (nn.FractionalMaxPool2d, nn.FractionalMaxPool3d)


def build_replacements(
    modules: Mapping[str, nn.Module],
    classes: tuple[type, ...],
    build_module: ModuleBuilder,
    stride_1_names: Collection[str] = (),
) -> tuple[dict[nn.Module, nn.Module], SkipReasons]:
    """Build a replacement for each of `modules` that is an instance of `classes`, without modifying the model.

    A PyTorch pooling module with stride 1 is skipped, unless one of its names is in `stride_1_names`.

    Returns:
        The replacements by original module, and the reasons for the pooling modules that are skipped.
    """
    replacements = {}
    skipped = {}
    allowed_stride_1_modules = {module for name, module in modules.items() if name in stride_1_names}
    for name, module in modules.items():
        if isinstance(module, _FRACTIONAL_POOLS):
            skipped[name] = ["fractional pooling is not supported"]
        elif _has_max_pool_in_graph(module):
            skipped[name] = ["it is in a scripted, traced or exported graph: convert the original model"]
        elif isinstance(module, classes) and module not in replacements:
            try:
                _check_window(module, allow_stride_1=module in allowed_stride_1_modules)
                replacements[module] = build_replacement(module, build_module)
            except UnconvertibleError as error:
                skipped[name] = [str(error)]
    return replacements, skipped


def build_replacement(pool: nn.Module, build_module: ModuleBuilder) -> nn.Module:
    """Return `build_module(pool)` with the `training` flag and hooks of `pool`, and any buffers of its subclass.

    Raises:
        UnconvertibleError: If `pool` computes something that the replacement would not.
    """
    if has_custom_forward(pool):
        raise UnconvertibleError(f"{type(pool).__name__} overrides forward")
    if getattr(pool, "divisor_override", None) is not None:
        raise UnconvertibleError("divisor_override makes it a scaled sum")
    replacement = build_module(pool)
    copy_module_state(pool, replacement, excluded_buffers=KEYS)
    return replacement


def replace_modules(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """Install `replacements` in `model`. Return `model`, or its own replacement if it has one."""
    # A shared module is replaced under each of its names, so that it stays shared.
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, module in modules.items():
        if name and module in replacements:
            replacement = replacements[module]
            if isinstance(replacement, StrengthModule):
                replacement._momentpool_record.move_to(find_nearest_device(model, name))
            parent_name, _, attribute_name = name.rpartition(".")
            modules[parent_name].register_module(attribute_name, replacement)
    return replacements.get(model, model)


def find_nearest_device(model: nn.Module, name: str) -> torch.device:
    """Return the device of the parameters nearest to the submodule `name`, where compiled code reads the strength."""
    parameter = next(model.get_submodule(name).parameters(), None)
    if parameter is None and name:
        parent_name, _, _ = name.rpartition(".")
        return find_nearest_device(model, parent_name)
    if parameter is None or parameter.is_meta:
        return torch.device("cpu")
    return parameter.device


def format_skipped(skipped: SkipReasons) -> str:
    """Return text such as `"a, b (reason), c (reason; reason)"`, which groups the modules that have equal reasons."""
    names_by_reason: dict[str, list[str]] = {}
    for name, reasons in skipped.items():
        unique_reasons = dict.fromkeys(reasons)
        names_by_reason.setdefault("; ".join(unique_reasons), []).append(name or "the model")
    return ", ".join(f"{', '.join(names)} ({reason})" for reason, names in names_by_reason.items())


def build_pooling_module(pool: nn.Module, method: str, **settings: str | float) -> nn.Module:
    """Return a module of `method` with the windows of `pool`. `settings` are `mode`, `eval_mode` and `strength`."""
    implementation = find_implementation(method, _get_window_kind(pool))
    if implementation is None:
        raise UnconvertibleError(format_no_adaptive_reason(method))
    return implementation.build_module(**get_window_kwargs(pool), **settings)


def build_max_pool(pool: nn.Module) -> nn.Module:
    """Return a PyTorch max pooling module with the windows of `pool`."""
    return get_torch_class(pool, "Max")(**get_window_kwargs(pool))


def get_torch_class(pool: nn.Module, reduction: Literal["Max", "Avg"]) -> type[nn.Module]:
    """Return PyTorch's max or average pooling class for the kind of window that `pool` has."""
    return TORCH_POOL_CLASSES[reduction][_get_window_kind(pool)]


def get_window_kwargs(pool: nn.Module) -> dict[str, Any]:
    """Return the constructor arguments of a max pooling module that has the windows of `pool`."""
    # Average pooling has neither `return_indices` nor `dilation`.
    return_indices = getattr(pool, "return_indices", False)
    if _get_window_kind(pool).is_adaptive:
        return {"output_size": pool.output_size, "return_indices": return_indices}
    return {
        "kernel_size": pool.kernel_size,
        "stride": pool.stride,
        "padding": pool.padding,
        "ceil_mode": pool.ceil_mode,
        "dilation": getattr(pool, "dilation", 1),
        "return_indices": return_indices,
    }


def has_custom_forward(pool: nn.Module) -> bool:
    """Return whether a subclass or an instance attribute overrides the `forward` of `pool`."""
    return getattr(pool.forward, "__func__", None) is not _get_base_class(pool).forward


def _has_max_pool_in_graph(module: nn.Module) -> bool:
    """Return whether `module` is a TorchScript or FX graph that contains a max-pool operator."""
    if isinstance(module, torch.jit.ScriptModule):
        return "max_pool" in str(getattr(module, "graph", ""))
    if isinstance(module, torch.fx.GraphModule):
        functions = [node.target for node in module.graph.nodes if node.op == "call_function"]
        return any("max_pool" in str(getattr(function, "__name__", "")) for function in functions)
    return False


def _get_base_class(pool: nn.Module) -> type[nn.Module]:
    """Return the PyTorch or momentpool class of which `pool` is an instance."""
    return next(pool_class for pool_class in POOLING_MODULES if isinstance(pool, pool_class))


def _get_window_kind(pool: nn.Module) -> WindowKind:
    return _WINDOW_KINDS[_get_base_class(pool)]


def _check_window(pool: nn.Module, *, allow_stride_1: bool) -> None:
    """Raise UnconvertibleError if `pool` is a PyTorch module for global pooling, or has a disallowed stride of 1."""
    if isinstance(pool, MOMENTPOOL_MODULES) or has_custom_forward(pool):
        return
    if _get_window_kind(pool).is_adaptive:
        if is_all_ones(pool.output_size):
            raise UnconvertibleError(GLOBAL_POOLING_REASON)
    elif is_all_ones(pool.stride) and not allow_stride_1:
        raise UnconvertibleError("stride 1, as in peak finding and mask dilation: list it in names to convert it")
