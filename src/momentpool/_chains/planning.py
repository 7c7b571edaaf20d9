"""Decides which stages of a chain run as fused blocks. Dynamo traces this file."""

from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from .._convert.subclassing import get_unfused_class
from .._module_internals import get_children, is_plain_module_call
from .._torch_compat import BatchNorm, mark_constant_during_export
from ..modules import PoolingModule
from .analysis import ChainPaths, get_forward_paths
from .relu_functions import RELU_FUNCTIONS, get_relu_inplace_flag
from .stage_paths import ALL_ITEMS

type Stage = Callable[[Any], Any]

NO_RELU_REASON = "no call applies it directly to the output of a ReLU without hooks or other readers"
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
SEQUENTIAL_PATHS: ChainPaths = ((ALL_ITEMS,),)

# These return a new tensor, so nothing else can observe whether an in-place ReLU overwrites it.
_ALLOCATING_MODULES = (
    *BATCH_NORMS,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
    nn.GroupNorm,
    nn.InstanceNorm1d,
    nn.InstanceNorm2d,
    nn.InstanceNorm3d,
    nn.LayerNorm,
    nn.Linear,
    nn.SyncBatchNorm,
)
_SEQUENTIAL_FORWARD = nn.Sequential.forward


class Block(NamedTuple):
    """Consecutive stages that can be fused."""

    norm: BatchNorm | None
    relu: Stage
    pool: PoolingModule


def resolve_paths(module: nn.Module, paths: ChainPaths) -> list[Stage]:
    stages: list[Stage] = []
    for path in paths:
        if path[0] in RELU_FUNCTIONS:
            stages.append(RELU_FUNCTIONS[str(path[0])].function)
            continue
        value: Any = module
        for step in path:
            if step != ALL_ITEMS:
                value = value[step] if isinstance(step, int) else getattr(value, step)
        if path[-1] == ALL_ITEMS:
            stages.extend(value)
        else:
            stages.append(value)
    return stages


def plan_chain(stages: Iterable[Stage]) -> list[Stage | Block]:
    """Return the steps that are equivalent to `stages`, with a `Block` in place of those that can be fused."""
    steps: list[Stage | Block] = []
    for stage in stages:
        if isinstance(stage, PoolingModule):
            earlier_steps, preceding_stages = split_preceding_stages(steps)
            if get_unfused_reason(preceding_stages, stage) is None:
                steps = [*earlier_steps, *_make_block(preceding_stages, stage)]
                continue
        elif isinstance(stage, nn.Sequential) and _starts_with_pooling(stage):
            inner_stages = _get_inner_stages(stage)
            if inner_stages is not None:
                steps = plan_chain([*steps, *inner_stages])  # type: ignore[list-item]  # blocks pass through
                continue
        steps.append(stage)
    return steps


def split_preceding_stages(steps: Sequence[Stage | Block]) -> tuple[list[Stage | Block], list[Stage]]:
    """Split off the last two layers. A module that contains them is replaced by its stages, if it is a chain."""
    earlier_steps = list(steps)
    last_stages: list[Stage] = []
    while earlier_steps and len(last_stages) < 2:
        step = earlier_steps[-1]
        if isinstance(step, Block):
            break
        earlier_steps.pop()
        inner_stages = _get_inner_stages(step) if isinstance(step, nn.Module) else None
        if inner_stages is None:
            last_stages.insert(0, step)
        else:
            earlier_steps.extend(plan_chain(inner_stages))
    return earlier_steps, last_stages


def get_unfused_reason(preceding_stages: Sequence[Stage], pool: PoolingModule) -> str | None:
    """Return why `pool` cannot be fused with the ReLU that ends `preceding_stages`, or None if it can."""
    if not is_plain_module_call(pool, PoolingModule):
        return "it has a hook, or overrides forward"
    if pool.return_indices:
        return "it returns indices"
    is_inplace = get_relu_inplace_flag(preceding_stages[-1]) if preceding_stages else None
    if is_inplace is None:
        return NO_RELU_REASON
    if is_inplace and not (len(preceding_stages) > 1 and _returns_new_tensor(preceding_stages[-2])):
        return "its in-place ReLU overwrites a tensor that a hook or other code may read"
    return None


def has_sequential_forward(module_class: type) -> bool:
    """Return whether `module_class` is an `nn.Sequential` whose `forward` is torch's or `run_sequential`."""
    if not issubclass(module_class, nn.Sequential):
        return False
    return module_class.forward is _SEQUENTIAL_FORWARD or hasattr(module_class.forward, "is_fused_sequential")


def _make_block(preceding_stages: list[Stage], pool: PoolingModule) -> list[Stage | Block]:
    """Return the block, after the stage that it does not include, if any."""
    norm = preceding_stages[0]
    relu = preceding_stages[-1]
    if isinstance(norm, BATCH_NORMS) and is_plain_module_call(norm, BatchNorm):
        return [Block(norm, relu, pool)]
    return [*preceding_stages[:-1], Block(None, relu, pool)]


def _starts_with_pooling(sequential: nn.Sequential) -> bool:
    """Return whether the block of a pooling layer in `sequential` may begin before it."""
    first_layers = list(get_children(sequential).values())[:2]
    return any([isinstance(layer, PoolingModule) for layer in first_layers])  # noqa: C419  (Dynamo traces lists better)


def _returns_new_tensor(stage: Stage) -> bool:
    for module_class in _ALLOCATING_MODULES:
        if isinstance(stage, module_class):
            return is_plain_module_call(stage, module_class)
    # torchvision, timm and transformers each define a frozen batch norm, which returns `x * scale + shift`.
    is_frozen_norm = isinstance(stage, nn.Module) and type(stage).__name__.endswith("FrozenBatchNorm2d")
    return is_frozen_norm and is_plain_module_call(stage, type(stage))  # type: ignore[arg-type]


def _get_inner_stages(module: nn.Module) -> Sequence[Stage] | None:
    """Return the stages that a call of `module` is equivalent to, or None if it must be called."""
    if isinstance(module, nn.Identity):
        return [] if is_plain_module_call(module, nn.Identity) else None
    if not get_children(module) or not is_plain_module_call(module, type(module)):
        return None
    get_paths = _get_constant_class_paths if torch.compiler.is_compiling() else _get_class_paths
    paths = get_paths(type(module))
    return None if paths is None else resolve_paths(module, paths)


def _get_class_paths(module_class: type) -> ChainPaths | None:
    original_class = get_unfused_class(module_class)
    if has_sequential_forward(original_class):
        return SEQUENTIAL_PATHS
    forward = getattr(original_class, "forward", None)
    return get_forward_paths(forward, forward.__code__) if isinstance(forward, FunctionType) else None


_get_constant_class_paths = mark_constant_during_export(_get_class_paths)
