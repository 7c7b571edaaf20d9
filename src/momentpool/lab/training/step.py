"""One training step, and the metrics that it shares with evaluation. A step never synchronizes with the device."""

from functools import cache
from typing import cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .batches import DeviceSplit
from .device import DeviceContext
from .optimizers import ScheduledOptimizer


class MetricAccumulator:
    """Runs `model` on batches of `split`, and sums the loss and the error count on the device."""

    def __init__(
        self, model: nn.Module, split: DeviceSplit, context: DeviceContext, label_smoothing: float = 0.0
    ) -> None:
        self.model = model
        self.split = split
        self.context = context
        self._label_smoothing = label_smoothing
        self._loss_sum = torch.zeros((), device=context.device)
        self._error_count = torch.zeros((), dtype=torch.int64, device=context.device)

    def add_batch(self, indices: Tensor) -> Tensor:
        """Run the model on the images at `indices`, and return their summed loss."""
        images, labels = self.split.get_batch(indices)
        with self.context.autocast():
            logits = self.model(images)
        loss = F.cross_entropy(logits.float(), labels, reduction="sum", label_smoothing=self._label_smoothing)
        self._loss_sum.add_(loss.detach())
        self._error_count.add_((logits.argmax(dim=1) != labels).sum())
        return loss

    def compute_and_reset(self) -> tuple[float, float]:
        """Return the mean loss and percent error after one pass over the split. Synchronizes with the device."""
        sums_by_rank = self.context.data_parallel_group.all_gather((self._loss_sum.item(), self._error_count.item()))
        loss_sums, error_counts = zip(*sums_by_rank, strict=True)
        self._loss_sum.zero_()
        self._error_count.zero_()
        return sum(loss_sums) / len(self.split), 100 * sum(error_counts) / len(self.split)


def run_training_step(metrics: MetricAccumulator, optimizer: ScheduledOptimizer, indices: Tensor) -> None:
    """Take one optimizer step on the images at `indices`."""
    loss = metrics.add_batch(indices) / _get_loss_divisor(metrics, optimizer)
    optimizer.update(torch.autograd.grad(loss, optimizer.parameters, materialize_grads=True))


def run_ddp_training_step(metrics: MetricAccumulator, optimizer: ScheduledOptimizer, indices: Tensor) -> None:
    """Run this rank's part of `run_training_step`. `metrics.model` is from `wrap_in_ddp`, and averages gradients."""
    group = metrics.context.data_parallel_group
    local_indices = indices.tensor_split(group.world_size)[group.rank]
    loss = metrics.add_batch(local_indices) * group.world_size / _get_loss_divisor(metrics, optimizer)
    loss.backward()
    gradients = [
        torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in optimizer.parameters
    ]
    optimizer.update(gradients)
    metrics.model.zero_grad()


def wrap_in_ddp(model: nn.Module, context: DeviceContext, *, find_unused_parameters: bool) -> nn.Module:
    """Wrap `model` in `DistributedDataParallel`, with NCCL on CUDA and the default Gloo group elsewhere."""
    group = _get_nccl_group() if context.device.type == "cuda" else None
    return DistributedDataParallel(model, process_group=group, find_unused_parameters=find_unused_parameters)


@cache
def _get_nccl_group() -> dist.ProcessGroup:
    return cast(dist.ProcessGroup, dist.new_group(backend="nccl"))  # every rank is a member


def _get_loss_divisor(metrics: MetricAccumulator, optimizer: ScheduledOptimizer) -> int:
    """Return the full batch size, even for a partial batch, so that every image has the same weight.

    The mean over an epoch's short last batch would cause a noisy update immediately before evaluation.
    """
    return min(optimizer.recipe.batch_size, len(metrics.split))
