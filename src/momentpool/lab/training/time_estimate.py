"""Estimates the duration of a run from a few timed steps."""

import time

import torch
from torch import Tensor

from ..config.recipes import Recipe
from ..data.dataset import Dataset
from .batches import DeviceData
from .device import DeviceContext
from .evaluation import get_batch_norm_image_count
from .trainer import Trainer

_WARMUP_STEPS = 5  # kernels compile in these, and on CUDA the graph is captured
_MAX_TIMED_STEPS = 20
_TIME_BUDGET_SECONDS = 0.4  # for the warmup, and again for the timed steps
_RELATIVE_EVALUATION_COST = 1 / 3  # the time to evaluate an image, as a fraction of the time to train on it


def estimate_run_seconds(dataset: Dataset, recipe: Recipe, context: DeviceContext, pool: str) -> float:
    """Return the expected duration of one run with the pooling `pool`, including its evaluations."""
    data = DeviceData(dataset.take_first_images(recipe.batch_size), recipe.pixels, context.device, recipe.timm_name)
    trainer = Trainer(data, recipe, context, pool, seed=0)
    indices = torch.arange(len(data.train), device=context.device)
    train_count = len(dataset.train)
    test_count = len(dataset.test)
    trained_images = recipe.epochs * train_count

    min_steps = 1 if context.device.type == "cpu" else _WARMUP_STEPS
    _measure_step_seconds(trainer, indices, min_steps, max_steps=_WARMUP_STEPS)
    max_steps = min(_MAX_TIMED_STEPS, trained_images // len(indices))
    seconds_per_image = _measure_step_seconds(trainer, indices, min_steps, max_steps) / len(indices)

    batch_norm_count = 0 if recipe.has_paper_architecture else get_batch_norm_image_count(train_count, approximate=True)
    # After its last epoch, a run also predicts the training split, the test split and the noisy test split.
    evaluated_images = recipe.epochs * (test_count + batch_norm_count) + train_count + 2 * test_count
    return seconds_per_image * (trained_images + _RELATIVE_EVALUATION_COST * evaluated_images)


def _measure_step_seconds(trainer: Trainer, indices: Tensor, min_steps: int, max_steps: int) -> float:
    """Return the mean duration of a step. Stops at `max_steps`, or after `min_steps` once the time budget is spent."""
    start_time = time.perf_counter()
    deadline = start_time + _TIME_BUDGET_SECONDS
    step_count = 0
    while step_count < max_steps and (step_count < min_steps or time.perf_counter() < deadline):
        trainer.step(indices)
        step_count += 1
    trainer.metrics.compute_and_reset()  # synchronizes with the device
    return (time.perf_counter() - start_time) / step_count
