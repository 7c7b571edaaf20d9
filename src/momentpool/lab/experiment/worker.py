"""Trains the jobs of a comparison that the coordinator assigns to this rank."""

import time
from dataclasses import asdict, fields

import torch
from rich.progress import Progress
from torch import Tensor

from ..config.defaults import NOISE_STD
from ..config.pooling import get_pool_name
from ..config.recipes import Pixels, Recipe
from ..console import stderr_console
from ..models import TrainedModel
from ..nets.pooling import restore_torch_max_pools
from ..serialization.archives import Archive
from ..serialization.results import Job, Record
from ..training.batches import DeviceData, DeviceSplit
from ..training.checkpoint import create_checkpoint, restore_checkpoint
from ..training.device import DeviceContext
from ..training.evaluation import add_noise, predict_classes
from ..training.thread_count import choose_thread_count
from ..training.trainer import DivergenceError, Epoch, Trainer
from .work_items import ExperimentPlan, FinishedRun, PausedRun, WorkItem


class Worker:
    """Trains one run at a time, and pauses it whenever a checkpoint is due."""

    def __init__(
        self, plan: ExperimentPlan, device_context: DeviceContext, progress: Progress, worker_count: int
    ) -> None:
        self._plan = plan
        self._device_context = device_context
        self._worker_count = worker_count
        self._max_threads = torch.get_num_threads()
        self._trainer: Trainer | None = None  # of the run in progress
        self._data_cache: dict[tuple[int, Pixels], DeviceData] = {}  # at most one entry, by fold and normalization
        self._progress = progress
        self._total_task = progress.add_task("all runs", visible=False, status="")
        self._run_task = progress.add_task("", visible=False, status="")
        self._trained_image_count = 0

    def process_item(self, item: WorkItem) -> PausedRun | FinishedRun:
        """Train `item.job` until it finishes, or until an epoch ends after `item.checkpoint_interval` seconds."""
        deadline = time.monotonic() + item.checkpoint_interval
        if self._trainer is None:
            self._trainer = self._start_run(item)
        trainer = self._trainer
        try:
            while len(trainer.history) < trainer.recipe.epochs:
                epoch = trainer.train_epoch(self._advance_progress)
                self._report_epoch(item.job, trainer, epoch)
                # Under DDP, rank 0's clock decides, so that all ranks pause after the same epoch.
                is_checkpoint_due = self._device_context.data_parallel_group.call_and_broadcast(
                    lambda: time.monotonic() > deadline
                )
                if is_checkpoint_due and len(trainer.history) < trainer.recipe.epochs:
                    return PausedRun(item.job, create_checkpoint(trainer))
            record = _evaluate_run(trainer, fold=item.job.seed % self._plan.dataset.fold_count)
            result = FinishedRun(item.job, record, _create_model_archive(trainer, item.job, record["test_error"]))
        except DivergenceError:
            result = FinishedRun(item.job, {"epoch": len(trainer.history) + 1}, diverged=True)
        self._trainer = None
        return result

    def restore_thread_count(self) -> None:
        """Restore the thread count that torch had when this worker was created."""
        _set_thread_count(self._max_threads)

    def _start_run(self, item: WorkItem) -> Trainer:
        if self._device_context.device.type == "cpu":
            _set_thread_count(self._select_thread_count(item.checkpoint))
        job = item.job
        recipe = self._plan.pooling_recipes[job.pool]
        data = self._load_fold(job.seed, recipe)
        trainer = Trainer(data, recipe, self._device_context, get_pool_name(job.pool), job.seed)
        if item.checkpoint:
            restore_checkpoint(trainer, item.checkpoint)
        self._reset_progress(item, trainer)
        return trainer

    def _select_thread_count(self, checkpoint: Archive | None) -> int:
        """A resumed run keeps its stored thread count, so that it rounds as an uninterrupted run does."""
        hardware = checkpoint.header.get("hardware") if checkpoint else None
        if hardware and hardware["device"] == "cpu":
            return min(hardware["threads"], self._max_threads)
        return choose_thread_count(self._max_threads)

    def _load_fold(self, seed: int, recipe: Recipe) -> DeviceData:
        dataset = self._plan.dataset
        key = (seed % dataset.fold_count, recipe.pixels)
        if key not in self._data_cache:
            self._data_cache.clear()  # first, so that memory holds one fold at a time
            device = self._device_context.device
            self._data_cache[key] = DeviceData(dataset.for_seed(seed), recipe.pixels, device, recipe.timm_name)
        return self._data_cache[key]

    def _reset_progress(self, item: WorkItem, trainer: Trainer) -> None:
        run_images = len(trainer.data.train) * trainer.recipe.epochs
        completed_images = len(trainer.data.train) * len(trainer.history)
        remaining_images = run_images - completed_images
        self._progress.reset(
            self._run_task,
            total=run_images,
            completed=completed_images,
            description=str(item.job),
            visible=True,
            status="",
        )
        pending_images = run_images * (item.pending_count // self._worker_count)
        total_images = self._trained_image_count + remaining_images + pending_images
        self._progress.update(self._total_task, total=total_images, visible=total_images > remaining_images)

    def _advance_progress(self, image_count: int) -> None:
        self._trained_image_count += image_count
        self._progress.advance(self._run_task, image_count)
        self._progress.advance(self._total_task, image_count)

    def _report_epoch(self, job: Job, trainer: Trainer, epoch: Epoch) -> None:
        epoch_number = len(trainer.history)
        split_name = trainer.data.evaluation_split_name
        status = f"epoch {epoch_number}/{trainer.recipe.epochs}, {split_name} {epoch.test_error:.2f}%"
        self._progress.update(self._run_task, status=status)
        if self._progress.disable:  # a log file gets lines instead of progress bars
            stderr_console.print(
                f"{job}: {status}, running train {epoch.running_train_error:.2f}%, {epoch.train_seconds:.1f} s"
            )


def _set_thread_count(thread_count: int) -> None:
    if thread_count != torch.get_num_threads():
        torch.set_num_threads(thread_count)


def _create_model_archive(trainer: Trainer, job: Job, test_error: float) -> Archive:
    data = trainer.data
    model = restore_torch_max_pools(trainer.model)
    trained_model = TrainedModel.from_training(
        job, trainer.recipe, model, data.normalizer, data.image_shape, data.class_names, data.preprocessing
    )
    archive = trained_model.to_archive()
    archive.header.update(test_error=test_error, scored_on=data.evaluation_split_name)
    return archive


def _evaluate_run(trainer: Trainer, fold: int) -> Record:
    """Evaluate the trained model on the training, test and noisy test images, and return the run's record."""
    train = trainer.data.train
    test = trainer.data.test
    train_mistakes = _find_misclassified(predict_classes(trainer.model, train, trainer.context), train)
    test_predictions = predict_classes(trainer.model, test, trainer.context)
    test_mistakes = _find_misclassified(test_predictions, test)
    noisy_test = DeviceSplit(add_noise(test.images, NOISE_STD), test.labels, test.normalizer)
    noisy_mistakes = _find_misclassified(predict_classes(trainer.model, noisy_test, trainer.context), noisy_test)

    class_count = trainer.data.class_count
    confusion_indices = test.labels.cpu() * class_count + test_predictions
    confusion_matrix = torch.bincount(confusion_indices, minlength=class_count**2).view(class_count, class_count)
    record = {
        "fold": fold,
        "epochs": len(trainer.history),
        "train_error": 100 * len(train_mistakes) / len(train),
        "test_error": 100 * len(test_mistakes) / len(test),
        "confusion": confusion_matrix.tolist(),
        "test_mistakes": test_mistakes,
        "noisy_error": 100 * len(noisy_mistakes) / len(test),
        "noisy_mistakes": noisy_mistakes,
        "curves": {field.name: [getattr(epoch, field.name) for epoch in trainer.history] for field in fields(Epoch)},
        "recipe": asdict(trainer.recipe),
        **trainer.context.describe_environment(),
    }
    if trainer.earlier_hardware:
        record["earlier_hardware"] = trainer.earlier_hardware
    return record


def _find_misclassified(predictions: Tensor, split: DeviceSplit) -> list[int]:
    """Return the indices of the misclassified images."""
    return (predictions != split.labels.cpu()).nonzero().flatten().tolist()
