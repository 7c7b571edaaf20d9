"""Runs a chain, with its fused blocks. Dynamo traces this file."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._fused.batch_norm import BatchNormArguments
from .._fused.dispatch import can_fuse, dispatch_fused_pooling
from .._module_call import call_with_module_settings
from .._torch_compat import BatchNorm, has_function_mode, is_exporting, is_plain_eager_mode
from .analysis import ChainPaths
from .planning import BATCH_NORMS, Block, Stage, plan_chain, resolve_paths


def _get_fused_torch_functions() -> tuple[object, ...]:
    return nn.ReLU.forward, BatchNorm.forward, F.relu, F.batch_norm, torch.relu


_ORIGINAL_TORCH_FUNCTIONS = _get_fused_torch_functions()


def run_chain(stages: Iterable[Stage], input: Any) -> Any:
    """Apply `stages` in order. Tracers and exporters get the original calls, so their graphs keep the module names."""
    if torch.compiler.is_compiling():
        may_fuse = not is_exporting()
    else:
        may_fuse = is_plain_eager_mode() and not isinstance(input, torch.fx.Proxy) and not _is_torch_overridden()
    steps: Iterable[Stage | Block] = plan_chain(stages) if may_fuse else stages
    for step in steps:
        input = _run_block(step, input) if isinstance(step, Block) else step(input)
    return input


def run_module_chain(module: nn.Module, paths: ChainPaths, input: Any) -> Any:
    """The function that a rewritten method calls in place of a chain."""
    return run_chain(resolve_paths(module, paths), input)


def _is_torch_overridden() -> bool:
    """Return whether a mode or a patch may change what ReLU or batch norm computes, as attribution tools do."""
    return has_function_mode() or _get_fused_torch_functions() != _ORIGINAL_TORCH_FUNCTIONS


def _run_block(block: Block, input: Any) -> Any:
    pool = block.pool
    window = pool._get_window()
    if not (can_fuse(input, window) and _is_valid_rank(block.norm, input)):
        return pool(block.relu(input if block.norm is None else block.norm(input)))
    norm = None if block.norm is None else _start_batch_norm_call(block.norm)
    function = functools.partial(dispatch_fused_pooling, norm=norm, window=window, method=pool._method)
    return call_with_module_settings(pool, function, input, pool.mode, pool.eval_mode)


def _is_valid_rank(norm: BatchNorm | None, input: Tensor) -> bool:
    """If it is not, the layer's own call raises torch's error."""
    return norm is None or isinstance(norm, BATCH_NORMS[input.dim() - 3])


def _start_batch_norm_call(norm: BatchNorm) -> BatchNormArguments:
    """Count the batch, and return the arguments that the layer would pass to `F.batch_norm`."""
    momentum = norm.momentum
    if norm.training and norm.track_running_stats and norm.num_batches_tracked is not None:
        norm.num_batches_tracked.add_(1)
        if momentum is None:  # a cumulative average
            momentum = 1 / float(norm.num_batches_tracked)
    uses_buffers = norm.track_running_stats or not norm.training
    running_mean = norm.running_mean if uses_buffers else None
    running_var = norm.running_var if uses_buffers else None
    return BatchNormArguments(
        running_mean=running_mean,
        running_var=running_var,
        weight=norm.weight,
        bias=norm.bias,
        training=norm.training or (running_mean is None and running_var is None),
        momentum=momentum or 0.0,
        eps=norm.eps,
    )


def run_sequential(self: nn.Sequential, input: Any) -> Any:
    """The `forward` of a fused `nn.Sequential`."""
    return run_chain(self, input)


run_sequential.is_fused_sequential = True  # type: ignore[attr-defined]
