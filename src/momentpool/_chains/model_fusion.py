"""Selects the modules of a model that get a fused class, and the chains that it rewrites."""

from collections.abc import Iterator, Sequence

import torch
from torch import nn

from .._convert.calls import ConvertedCallsModule
from .._convert.subclassing import get_unfused_class
from .._module_internals import get_children
from ..modules import PoolingModule
from .analysis import ChainPaths
from .fused_classes import FusedModule, build_fused_class, list_class_chains
from .planning import SEQUENTIAL_PATHS, Block, Stage, has_sequential_forward, plan_chain, resolve_paths


def fuse_model(model: nn.Module) -> None:
    """Give a fused class to each module whose own code connects the stages of a block, in place."""
    unfuse_model(model)
    for module in model.modules():
        chains = [_select_fusible_end(module, paths) for paths in list_chains(module)]
        fusible_chains = tuple(dict.fromkeys(paths for paths in chains if paths))
        if fusible_chains:
            module.__class__ = build_fused_class(type(module), fusible_chains)


def unfuse_model(model: nn.Module) -> None:
    """Undo `fuse_model`. A class that another tool has derived from a fused class stays fused."""
    for module in model.modules():
        module.__class__ = get_unfused_class(type(module))


def is_fused(model: nn.Module) -> bool:
    return any(isinstance(module, FusedModule) for module in model.modules())


def list_chains(module: nn.Module) -> list[ChainPaths]:
    """Return the chains of `module` that end in a child with a pooling layer, unless its class must not be replaced."""
    has_generated_class = isinstance(module, ConvertedCallsModule | torch.fx.GraphModule | torch.jit.ScriptModule)
    if has_generated_class or nn.utils.parametrize.is_parametrized(module) or "forward" in vars(module):
        return []
    child_names = frozenset(
        name
        for name, child in get_children(module).items()
        if child is not None and any(isinstance(descendant, PoolingModule) for descendant in child.modules())
    )
    return list_class_chains(get_unfused_class(type(module)), child_names) if child_names else []


def iterate_fused_blocks(module: nn.Module) -> Iterator[Block]:
    """Yield the blocks that the methods of `module` run fused, with its current layers and hooks."""
    chains: Sequence[ChainPaths] = ()
    if isinstance(module, FusedModule):
        chains = module._momentpool_fused_chains
    elif has_sequential_forward(type(module)) and hasattr(module.forward, "is_fused_sequential"):
        chains = [SEQUENTIAL_PATHS]
    for paths in chains:
        yield from _list_blocks(try_resolve_paths(module, paths))


def try_resolve_paths(module: nn.Module, paths: ChainPaths) -> list[Stage]:
    """Return no stages if the chain is in a branch that this instance never takes, and so lacks its attributes."""
    try:
        return resolve_paths(module, paths)
    except (AttributeError, IndexError, KeyError, TypeError):
        return []


def _select_fusible_end(module: nn.Module, paths: ChainPaths) -> ChainPaths | None:
    """Return the shortest end of a chain that fuses as much as all of it, or None if it fuses nothing."""
    stages = try_resolve_paths(module, paths)
    if len(stages) != len(paths) or len(paths) == 1:  # a container, which is rewritten as a whole
        inner_blocks = [block for stage in stages for block in _list_blocks([stage])]
        return paths if any(block not in inner_blocks for block in _list_blocks(stages)) else None
    last_blocks = _list_blocks(stages)[len(_list_blocks(stages[:-1])) :]
    for length in range(1, len(paths) + 1):
        if _list_blocks(stages[-length:])[len(_list_blocks(stages[-length:-1])) :] == last_blocks:
            return paths[-length:] if length > 1 else None
    return None


def _list_blocks(stages: Sequence[Stage]) -> list[Block]:
    return [step for step in plan_chain(stages) if isinstance(step, Block)]
