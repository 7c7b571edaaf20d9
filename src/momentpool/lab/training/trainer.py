"""The training loop of one run: one model with one pooling, from one seed."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from ... import set_strength
from ..._backends import has_kernels
from ..config.pooling import POOL_NAMES_WITH_STRENGTH
from ..config.recipes import Recipe
from ..nets.architectures import build_model, fuse_for_training
from ..nets.layout import move_to_device
from ..nets.pooling import install_fast_max_pools
from .batches import AugmentedSplit, DeviceData
from .cuda_graphs import GraphedStep
from .device import DeviceContext
from .evaluation import evaluate_model, refit_batch_norm
from .optimizers import create_optimizer
from .step import MetricAccumulator, run_ddp_training_step, run_training_step, wrap_in_ddp


class DivergenceError(Exception):
    """The loss is NaN or infinite."""


@dataclass(frozen=True)
class Epoch:
    """The metrics of one epoch. Errors are in percent.

    `running_*` values accumulate over the steps, in training mode. `test_*` values follow them, in evaluation mode.
    """

    lr: float
    running_train_loss: float
    running_train_error: float
    test_loss: float
    test_error: float
    train_seconds: float


class Trainer:
    """Builds the recipe's model with the pooling `pool`, and trains it one epoch at a time.

    Attributes:
        history: The metrics of each completed epoch.
        earlier_hardware: The hardware that a resumed run trained on before, if that was different.
        step: Takes one optimizer step on the training images at the given indices.
    """

    def __init__(self, data: DeviceData, recipe: Recipe, context: DeviceContext, pool: str, seed: int) -> None:
        self.data = data
        self.recipe = recipe
        self.context = context
        self.seed = seed
        self.history: list[Epoch] = []
        self.earlier_hardware: list[dict[str, object]] = []
        self._has_ramp = recipe.ramp > 0 and pool in POOL_NAMES_WITH_STRENGTH
        self._steps_per_epoch = math.ceil(len(data.train) / recipe.batch_size)

        # Three independent streams, so that a pooling's sampling changes neither the weights nor the batches.
        weights_seed, batches_seed, sampling_seed = np.random.SeedSequence(seed).generate_state(3).tolist()
        weights_generator = torch.Generator().manual_seed(weights_seed)
        self.model = build_model(recipe, pool, data.image_shape, data.class_count, weights_generator)
        if has_kernels(context.device, torch.float32):
            if pool == "max":
                install_fast_max_pools(self.model)
            fuse_for_training(self.model)
        move_to_device(self.model, context.device)
        self.batch_generator = torch.Generator().manual_seed(batches_seed)
        context.manual_seed(sampling_seed)

        self.optimizer = create_optimizer(self.model, recipe, self._steps_per_epoch)
        train_split = data.train
        if recipe.flip or recipe.crop:
            train_split = AugmentedSplit(train_split, flip=recipe.flip, crop=recipe.crop)
        training_model: nn.Module = self.model
        if context.data_parallel_group.world_size > 1:
            training_model = wrap_in_ddp(self.model, context, find_unused_parameters=bool(recipe.model))
        self.metrics = MetricAccumulator(training_model, train_split, context, recipe.label_smoothing)
        self.step = self._build_step_function()

    def train_epoch(self, on_step: Callable[[int], object] = lambda batch_size: None) -> Epoch:
        """Train on every image once, evaluate on the test split, and append the result to `history`.

        Args:
            on_step: Called with the batch size after each step.

        Returns:
            The metrics of this epoch.

        Raises:
            DivergenceError: If the training or test loss is not finite.
        """
        start_time = time.perf_counter()
        epoch_index = len(self.history)
        group = self.context.data_parallel_group
        # Each rank has its own stream, reseeded per epoch so that checkpoints need not store it.
        if group.world_size > 1:
            seed_sequence = np.random.SeedSequence(self.seed, spawn_key=(epoch_index, group.rank))
            self.context.manual_seed(seed_sequence.generate_state(1).item())
        self.model.train()
        self.optimizer.start_epoch(epoch_index)
        for step_number, indices in enumerate(self._sample_batches(), start=1):
            if self._has_ramp:
                set_strength(self.model, self.recipe.get_strength(epoch_index + step_number / self._steps_per_epoch))
            self.step(indices)
            on_step(len(indices))
        train_loss, train_error = self.metrics.compute_and_reset()
        train_seconds = time.perf_counter() - start_time

        refit_batch_norm(self.model, self.data.train, self.context, approximate=epoch_index + 1 < self.recipe.epochs)
        test_loss, test_error = evaluate_model(self.model, self.data.test, self.context)
        if not math.isfinite(train_loss + test_loss):
            raise DivergenceError
        epoch = Epoch(
            lr=self.recipe.get_learning_rate(epoch_index + 0.5),
            running_train_loss=train_loss,
            running_train_error=train_error,
            test_loss=test_loss,
            test_error=test_error,
            train_seconds=train_seconds,
        )
        self.history.append(epoch)
        return epoch

    def _build_step_function(self) -> Callable[[Tensor], None]:
        if self.context.data_parallel_group.world_size > 1:
            return partial(run_ddp_training_step, self.metrics, self.optimizer)
        step = partial(run_training_step, self.metrics, self.optimizer)
        # A user-defined model may synchronize or have data-dependent control flow, which a graph cannot replay.
        if self.context.device.type == "cuda" and not self.recipe.model:
            return GraphedStep(step, self.context.device)
        return step

    def _sample_batches(self) -> tuple[Tensor, ...]:
        """Shuffle the training split, sample its augmentations, and return the indices of each batch."""
        permutation = torch.randperm(len(self.data.train), generator=self.batch_generator).to(self.context.device)
        if isinstance(self.metrics.split, AugmentedSplit):
            self.metrics.split.sample_augmentations(self.batch_generator)
        if self.recipe.has_paper_architecture:
            return permutation.split(self.recipe.batch_size)
        # Batches of nearly equal size, because batch norm fails on a last batch of one or two images.
        return permutation.tensor_split(self._steps_per_epoch)
