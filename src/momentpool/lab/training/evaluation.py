"""Evaluation of a model on a split."""

import math

import torch
from torch import Tensor, nn

from ..._torch_compat import BatchNorm
from ..nets.layout import get_evaluation_batch_size
from .batches import DeviceSplit
from .device import DeviceContext
from .step import MetricAccumulator

_MIN_BATCH_NORM_IMAGES = 64
_MAX_BATCH_NORM_IMAGES = 1000
_NOISE_CHUNK_ELEMENTS = 2**25


@torch.no_grad()
def evaluate_model(model: nn.Module, split: DeviceSplit, context: DeviceContext) -> tuple[float, float]:
    """Return the mean loss and the percent error over `split`. Data-parallel ranks divide the batches."""
    metrics = MetricAccumulator(model.eval(), split, context)
    group = context.data_parallel_group
    for indices in _split_into_batches(split, context)[group.rank :: group.world_size]:
        metrics.add_batch(indices)
    return metrics.compute_and_reset()


@torch.no_grad()
def predict_classes(model: nn.Module, split: DeviceSplit, context: DeviceContext) -> Tensor:
    """Return the predicted class index of each image of `split`, on the CPU."""
    model.eval()
    predictions = []
    with context.autocast():
        for indices in _split_into_batches(split, context):
            images, _ = split.get_batch(indices)
            predictions.append(model(images).argmax(dim=1))
    return torch.cat(predictions).cpu()


@torch.no_grad()
def refit_batch_norm(model: nn.Module, train_split: DeviceSplit, context: DeviceContext, *, approximate: bool) -> None:
    """Recompute the batch-norm statistics on training images, with every other layer in evaluation mode.

    A sampled element has a higher variance than its expected value, so training statistics do not fit evaluation.
    `approximate` is for intermediate epochs: it uses fewer images of a small split, where all would be expensive.
    """
    model.train()
    # A layer that the model keeps frozen in training keeps its statistics.
    original_momenta = {
        layer: layer.momentum for layer in model.modules() if isinstance(layer, BatchNorm) and layer.training
    }
    if not original_momenta:
        return
    model.eval()
    image_count = get_batch_norm_image_count(len(train_split), approximate=approximate)
    permutation = torch.randperm(len(train_split), generator=torch.Generator().manual_seed(0))
    selected_indices = permutation[:image_count].to(context.device)
    batch_size = get_evaluation_batch_size(context.device, train_split.images.shape[1:])
    batch_count = math.ceil(len(selected_indices) / batch_size)
    for batch_number, indices in enumerate(selected_indices.tensor_split(batch_count), start=1):
        for layer in original_momenta:
            layer.train()
            layer.momentum = 1 / batch_number  # a cumulative mean over the batches
        with context.autocast():
            images, _ = train_split.get_batch(indices)
            model(images)
    for layer, momentum in original_momenta.items():
        layer.eval()
        layer.momentum = momentum


def get_batch_norm_image_count(train_image_count: int, *, approximate: bool) -> int:
    """Return the maximum number of images that `refit_batch_norm` uses."""
    if not approximate:
        return _MAX_BATCH_NORM_IMAGES
    return min(_MAX_BATCH_NORM_IMAGES, max(_MIN_BATCH_NORM_IMAGES, train_image_count // 4))


def add_noise(images: Tensor, std: float) -> Tensor:
    """Return uint8 `images` plus Gaussian noise. The noise is the same in every call, on any device."""
    generator = torch.Generator().manual_seed(0)
    noisy_images = images.clone(memory_format=torch.contiguous_format)
    for chunk in noisy_images.view(-1).split(_NOISE_CHUNK_ELEMENTS):
        noise = torch.randn(chunk.shape, generator=generator).to(chunk.device) * std
        chunk.copy_((chunk + noise).round().clamp(0, 255))
    return noisy_images


def _split_into_batches(split: DeviceSplit, context: DeviceContext) -> tuple[Tensor, ...]:
    """Return the indices of each evaluation batch."""
    batch_size = get_evaluation_batch_size(context.device, split.images.shape[1:])
    return torch.arange(len(split), device=context.device).split(batch_size)
