"""Runs a comparison: one run after another in this process, or distributed among torchrun's ranks."""

import math
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean

from rich.progress import TextColumn

from ..config.pooling import get_pool_name
from ..console import create_progress_bars, stderr_console
from ..data.summary import ClassSummary, format_class_table, summarize_classes
from ..errors import LabError
from ..formatting import format_count, format_duration
from ..serialization.results import Job, Results, Settings, create_comparison_results
from ..training.batches import DeviceData
from ..training.device import DeviceContext
from ..training.distributed import ProcessGroup
from ..training.gradient_check import check_gradients
from ..training.time_estimate import estimate_run_seconds
from ..training.trainer import Trainer
from ..validation import get_evaluation_split_name
from .coordinator import Coordinator, print_resume_hint_on_error, run_jobs
from .inputs import save_inputs
from .output_directory import CommandBuilder, create_numbered_directory, open_output_directory
from .work_items import ExperimentPlan
from .worker import Worker

_MIN_IMAGES_PER_RANK = 2  # in a batch under DDP


def run_experiment(
    plan: ExperimentPlan,
    device_context: DeviceContext,
    process_group: ProcessGroup,
    jobs: list[Job],
    output_directory: Path | None,
    build_command: CommandBuilder,
) -> tuple[Path, Results]:
    """Train those of `jobs` that the directory lacks, and return its path and results. Every rank calls this.

    If `output_directory` is None, a new one is created under runs/.
    """
    with process_group.propagate_errors():
        _check_recipes(plan, device_context)
        settings = _collect_settings(plan, device_context)
    rank_config = (settings, plan.pooling_recipes)
    if any(other_config != rank_config for other_config in process_group.all_gather(rank_config)):
        raise LabError("The ranks have different data, settings or --precision. Use the same on every node.")

    worker_count = process_group.world_size // device_context.data_parallel_group.world_size
    coordinator = None
    with ExitStack() as stack:
        with process_group.propagate_errors():
            if process_group.is_coordinator:
                default_name = plan.dataset.name.replace(" (validation)", "-validation")
                path = output_directory or create_numbered_directory(default_name)
                fingerprint = plan.model_info.fingerprint if plan.model_info else None
                if fingerprint:
                    settings["model_version"] = fingerprint.digest
                empty_results = create_comparison_results(plan.dataset, settings)
                class_summaries = summarize_classes(plan.dataset)
                directory = stack.enter_context(
                    open_output_directory(path, empty_results, class_summaries, build_command, fingerprint)
                )
                save_inputs(path, plan.model_info.input_digests if plan.model_info else {})
                coordinator = Coordinator(directory, jobs, worker_count)
                _print_overview(plan, class_summaries, device_context, path)
                _print_time_estimate(plan, device_context, coordinator.pending_jobs, worker_count)
        with (
            print_resume_hint_on_error(coordinator, "run the same command with --out {}"),
            create_progress_bars(TextColumn("{task.fields[status]}")) as progress,
        ):
            worker = Worker(plan, device_context, progress, worker_count)
            stack.callback(worker.restore_thread_count)
            run_jobs(coordinator, process_group, worker_count, worker.process_item)
        return process_group.call_and_broadcast(Coordinator.finish_experiment, coordinator)


def _check_recipes(plan: ExperimentPlan, device_context: DeviceContext) -> None:
    """Set up a trainer for each pooling config, so that an invalid one fails now and not hours later."""
    device = device_context.device
    ddp_world_size = device_context.data_parallel_group.world_size
    min_batch_size = _MIN_IMAGES_PER_RANK * ddp_world_size
    data = DeviceData(plan.dataset.take_first_images(2), plan.recipe.pixels, device, plan.recipe.timm_name)
    for config_name, recipe in plan.pooling_recipes.items():
        batch_size = min(recipe.batch_size, len(plan.dataset.train))
        if ddp_world_size > 1 and batch_size < min_batch_size:
            raise LabError(
                f"A batch must have at least {min_batch_size} images for {ddp_world_size} processes, "
                f"but got {batch_size}. Increase --batch-size."
            )
        trainer = Trainer(data, recipe, _disable_ddp(device_context), get_pool_name(config_name), seed=0)
        if device.type != "cpu":
            check_gradients(trainer.model, data.image_shape, device)


def _collect_settings(plan: ExperimentPlan, device_context: DeviceContext) -> Settings:
    """Return the settings that all runs in an output directory must share."""
    settings = {
        "data": plan.dataset.fingerprint,
        **asdict(plan.recipe),
        "precision": device_context.precision,
        "processes": device_context.data_parallel_group.world_size,
    }
    if plan.recipe.model and plan.model_info:
        settings["layers"] = plan.model_info.layers_hash
    settings["folds"] = plan.dataset.folds_fingerprint
    return settings


def _disable_ddp(device_context: DeviceContext) -> DeviceContext:
    """Return a context in which a trainer does not communicate with the other ranks."""
    return replace(device_context, data_parallel_group=ProcessGroup())


def _print_overview(
    plan: ExperimentPlan, class_summaries: list[ClassSummary], device_context: DeviceContext, path: Path
) -> None:
    dataset = plan.dataset
    split_name = get_evaluation_split_name(dataset)
    model_name = plan.recipe.model or plan.recipe.net
    epochs = format_count(plan.recipe.epochs, "epoch")
    stderr_console.print(
        f"{dataset.name}: {len(dataset.train):,} training and {len(dataset.test):,} {split_name} images; "
        f"{epochs} of {model_name} on {device_context.device} in {device_context.precision}",
        *format_class_table(class_summaries, split_name),
        *dataset.notes,
        f"Saving to {path}",
        sep="\n",
    )


def _print_time_estimate(
    plan: ExperimentPlan, device_context: DeviceContext, jobs: list[Job], worker_count: int
) -> None:
    """Time a few steps of the last job, and extrapolate to all of `jobs`."""
    if not jobs:
        return
    config_name = jobs[-1].pool
    recipe = plan.pooling_recipes[config_name]
    run_seconds = estimate_run_seconds(plan.dataset, recipe, _disable_ddp(device_context), get_pool_name(config_name))
    epoch_seconds = run_seconds / recipe.epochs / device_context.data_parallel_group.world_size
    mean_epochs = fmean(plan.pooling_recipes[job.pool].epochs for job in jobs)
    total_seconds = epoch_seconds * mean_epochs * math.ceil(len(jobs) / worker_count)

    concurrent_count = min(worker_count, len(jobs))
    concurrency = f", {concurrent_count} at a time," if concurrent_count > 1 else ""
    stderr_console.print(
        f"{format_count(len(jobs), 'run')}{concurrency} should take about {format_duration(total_seconds)}."
    )
