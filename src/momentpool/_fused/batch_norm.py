"""Batch norm's arguments and running statistics."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._backends import table_layout
from .._backends.fusion import NormParameters
from .._torch_compat import foreach_lerp_


class BatchNormArguments(NamedTuple):
    """The arguments of `F.batch_norm` after the input."""

    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    training: bool
    momentum: float
    eps: float

    def get_kernel_parameters(self) -> NormParameters:
        if self.training:
            return NormParameters(self.weight, self.bias, mean=None, variance=None)
        return NormParameters(self.weight, self.bias, self.running_mean, self.running_var)


def update_running_statistics(norm: BatchNormArguments, forward_table: Tensor) -> None:
    """Update them in place with the batch's statistics, if `norm` is in training and has any."""
    if not norm.training or norm.running_mean is None or norm.running_var is None:
        return
    channel_count = norm.running_mean.shape[0]
    running_statistics = [norm.running_mean, norm.running_var]
    batch_statistics = [
        forward_table[table_layout.MEAN_ROW, :channel_count],
        forward_table[table_layout.UNBIASED_VARIANCE_ROW, :channel_count],
    ]
    if not torch.compiler.is_compiling():
        # Like torch's kernels, leave the version counters: an unfused call of the same layer may have saved these.
        running_statistics = [tensor.data for tensor in running_statistics]
    if norm.running_mean.dtype == norm.running_var.dtype == forward_table.dtype:
        foreach_lerp_(running_statistics, batch_statistics, norm.momentum)
        return
    for running, batch in zip(running_statistics, batch_statistics, strict=True):
        running.copy_(torch.lerp(running.to(batch.dtype), batch, norm.momentum))
