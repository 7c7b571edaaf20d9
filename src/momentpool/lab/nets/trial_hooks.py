"""The forward pre-hooks that `Swap` registers on pooling layers. Pickled models refer to them by name."""

import sys

import torch
from torch import Tensor, nn

from ..._strength import StrengthModule, get_strength
from ..._torch_compat import is_exporting

# The examples that sampling pools have processed since the last optimizer step, keyed by their `training` flag.
# It is global so that copies and pickles of a model update it too.
_example_counts = {True: 0, False: 0}


def count_examples(pool: nn.Module, inputs: tuple[object, ...]) -> None:
    """Add the batch size to the count for the pool's mode, if its training and evaluation outputs differ."""
    if not isinstance(pool, StrengthModule):  # converted back to max pooling, which keeps the hooks
        return
    config = pool._momentpool_get_config()
    if config.mode == config.eval_mode or is_exporting():
        return
    if torch.compiler.is_compiling():  # reading the count or the strength would cause a recompilation at every step
        _example_counts[pool.training] = sys.maxsize
    elif not pool.training or get_strength(pool) > 0:
        batch = inputs[0] if inputs else None
        _example_counts[pool.training] += len(batch) if isinstance(batch, Tensor) and batch.dim() else 1


def get_example_count(*, training: bool) -> int:
    return _example_counts[training]


def reset_example_counts(*_: object) -> None:
    _example_counts[True] = 0
    _example_counts[False] = 0


def record_call(call_flags: set[bool], *_: object) -> None:
    call_flags.add(True)


def advance_rng(pool: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """Consume one random number in training, unless the pool samples its own seed.

    Every pooling then advances the generator equally, so all of them get the same batches and dropout masks.
    """
    if torch.compiler.is_compiling() or not (pool.training and inputs):
        return
    if getattr(pool, "mode", None) != "sample" or pool.strength == 0:
        torch.randint(2**63 - 1, (), device=inputs[0].device)
