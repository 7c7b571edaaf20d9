"""Builds pooling layers by name, each as the replacement for a max pool."""

import importlib
import warnings
from functools import partial

import torch
from torch import Tensor, nn

from ... import convert
from ..._convert import calls, module_replacement
from ..._convert.targets import MAX_POOLS, is_all_ones
from ..config.pooling import CONVERT_KEYWORDS
from .timm_models import is_same_padded_max_pool


def build_pool(name: str, kernel_size: int, stride: int, strength: float = 1.0) -> nn.Module:
    """Build the pooling `name` with Caffe's geometry, in which the last window may extend past the input."""
    return replace_pooling(nn.MaxPool2d(kernel_size, stride, ceil_mode=True), name, strength)


def replace_pooling(
    model: nn.Module, name: str, strength: float, swap_stride_1: bool = False, swap_same_padding: bool = True
) -> nn.Module:
    """Replace the max-pool modules of `model` with the pooling `name`, in place, and warn about skipped ones.

    Args:
        model: The model, or a single max pool.
        name: One of `POOL_NAMES`.
        strength: As in `convert`. Average pooling ignores it.
        swap_stride_1: Whether to replace max pools with stride 1 too.
        swap_same_padding: Whether to replace timm's `MaxPool2dSame` too.

    Returns:
        `model`, or its replacement if it is itself a max pool.

    Raises:
        ValueError: If no module can be replaced.
    """
    if name == "max":
        return model
    modules = {}
    same_padded_pools = []
    for path, module in model.named_modules():
        if swap_same_padding and is_same_padded_max_pool(module) and not is_all_ones(module.stride):
            same_padded_pools.append(module)
        else:
            modules[path] = module

    build_layer = _build_average_pool if name == "avg" else partial(_build_momentpool_layer, name, strength)
    stride_1_names = modules if swap_stride_1 else ()
    replacements, skipped = module_replacement.build_replacements(modules, MAX_POOLS, build_layer, stride_1_names)
    for path, module in modules.items():
        if has_max_pool_calls(module):
            skipped.setdefault(path, ["it calls F.max_pool*, and only modules such as nn.MaxPool2d are replaced"])
    if not (replacements or same_padded_pools):
        details = f": {module_replacement.format_skipped(skipped)}" if skipped else ""
        raise ValueError(f"no max-pool module can be replaced{details}")
    if skipped:
        warnings.warn(f"these pools were not replaced: {module_replacement.format_skipped(skipped)}", stacklevel=2)

    for pool in same_padded_pools:
        if name == "avg":
            replacements[pool] = _SamePaddedAvgPool2d(pool)
        else:
            convert(pool, strength=strength, calls=True, **CONVERT_KEYWORDS[name])
    return module_replacement.replace_modules(model, replacements)


def has_max_pool_calls(module: nn.Module) -> bool:
    """Return whether the code of `module` calls a function such as `F.max_pool2d`."""
    return bool(calls.inspect_calls(module)[0])


def install_fast_max_pools(model: nn.Module) -> nn.Module:
    """Replace torch's max pools with momentpool's kernels at strength 0, which give the same outputs faster.

    This is for training only. Stored models keep torch's layers, which need no compilation.
    """
    modules = dict(model.named_modules())
    replacements, _ = module_replacement.build_replacements(
        modules, MAX_POOLS, _build_fast_max_pool, stride_1_names=modules
    )
    return module_replacement.replace_modules(model, replacements)


def restore_torch_max_pools(model: nn.Module) -> nn.Module:
    """Undo `install_fast_max_pools`, in place."""
    fast_pools = {path: layer for path, layer in model.named_modules() if getattr(layer, "is_fast_max_pool", False)}
    replacements, _ = module_replacement.build_replacements(
        fast_pools, module_replacement.MOMENTPOOL_MODULES, module_replacement.build_max_pool
    )
    return module_replacement.replace_modules(model, replacements)


class _SamePaddedAvgPool2d(nn.Module):
    """The mean of each window's in-bounds elements. timm's `AvgPool2dSame` counts its padding as zeros."""

    def __init__(self, max_pool: nn.Module) -> None:
        super().__init__()
        timm_pooling = importlib.import_module("timm.layers.pool2d_same")
        self.pool = timm_pooling.AvgPool2dSame(max_pool.kernel_size, max_pool.stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.pool(x) / self.pool(torch.ones_like(x[:1, :1]))


def _build_average_pool(max_pool: nn.Module) -> nn.Module:
    kwargs = module_replacement.get_window_kwargs(max_pool)
    return_indices = kwargs.pop("return_indices")
    dilation = kwargs.pop("dilation", 1)
    if return_indices or torch.tensor(dilation).ne(1).any():
        raise ValueError(f"average pooling needs dilation=1 and return_indices=False, but got {max_pool}")
    if "padding" in kwargs:
        kwargs["count_include_pad"] = False
    return module_replacement.get_torch_class(max_pool, "Avg")(**kwargs)


def _build_momentpool_layer(name: str, strength: float, max_pool: nn.Module) -> nn.Module:
    kwargs = {"method": "moment", **CONVERT_KEYWORDS[name]}
    return module_replacement.build_pooling_module(max_pool, **kwargs, strength=strength)


def _build_fast_max_pool(max_pool: nn.Module) -> nn.Module:
    layer = _build_momentpool_layer("moment-nearest", strength=0, max_pool=max_pool)
    # Distinguishes it from the momentpool layers that a user-defined model may already contain.
    layer.is_fast_max_pool = True  # type: ignore[assignment]
    return layer
