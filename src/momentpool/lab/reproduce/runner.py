"""Estimates the time for the unfinished experiments, and runs them."""

import math
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from rich import box
from rich.table import Table

from ..console import stderr_console, stdout_console
from ..data.dataset import Dataset, Split
from ..data.loading import load_dataset
from ..experiment.runner import run_experiment
from ..experiment.work_items import ExperimentPlan
from ..serialization.results import Results, list_finished_jobs, read_results_if_present
from ..training.device import DeviceContext, create_device_context
from ..training.distributed import ProcessGroup, init_process_group
from ..training.time_estimate import estimate_run_seconds
from ..validation import hold_out
from .experiments import (
    QUICK_RUN_NOTE,
    QUICK_TEST_IMAGE_COUNT,
    QUICK_TRAIN_IMAGE_COUNT,
    VALIDATION_IMAGE_COUNT,
    Experiment,
    select_experiments,
)
from .figures import draw_dataset_samples
from .markdown_page import write_summary_page
from .robustness import probe_new_runs


def reproduce_experiments(
    only: str, quick: bool, estimate: bool, out: Path, data_dir: Path | None, device: str, precision: str
) -> list[Results]:
    """Run the selected experiments into `out`, write summary.md, and return each experiment's results.

    The parameters are the options of `momentpool reproduce`. With `estimate`, only the time estimate is printed.
    """
    experiments = select_experiments(only, quick=quick)
    process_group = init_process_group()
    load_cached_dataset = cache(partial(_load_experiment_dataset, data_dir=data_dir, quick=quick))
    with process_group.propagate_errors():
        context = create_device_context(device, precision, process_group)
        datasets = [
            load_cached_dataset(experiment.dataset_name, use_validation=experiment.is_tuning)
            for experiment in experiments
        ]
        with context.activate():
            _print_time_estimate(experiments, datasets, context, out, worker_count=process_group.world_size)
    if estimate:
        return []

    all_results = []
    for experiment, dataset in zip(experiments, datasets, strict=True):
        stderr_console.print(f"\n{experiment.title}", style="bold")
        all_results.append(_train_and_probe(experiment, dataset, context, process_group, out, quick=quick))
        if not experiment.is_tuning:
            process_group.call_and_broadcast(draw_dataset_samples, out, experiment.dataset_name, dataset)
    summary_path = process_group.call_and_broadcast(write_summary_page, out)
    stdout_console.print(f"\nTables and figures: {summary_path}")
    return all_results


def _train_and_probe(
    experiment: Experiment,
    dataset: Dataset,
    context: DeviceContext,
    process_group: ProcessGroup,
    output_directory: Path,
    *,
    quick: bool,
) -> Results:
    quick_option = " --quick" if quick else ""
    command = f"momentpool reproduce{quick_option} --only {experiment.group}"
    plan = ExperimentPlan(dataset, experiment.recipe, dict.fromkeys(experiment.pools, experiment.recipe))
    with context.activate():
        experiment_directory, results = run_experiment(
            plan, context, process_group, experiment.jobs, output_directory / experiment.name, lambda _jobs: command
        )
        process_group.call_and_broadcast(probe_new_runs, experiment_directory, results, dataset.test, context)
    return results


def _load_experiment_dataset(name: str, *, use_validation: bool, data_dir: Path | None, quick: bool) -> Dataset:
    dataset = load_dataset(name, data_dir)
    if quick:
        dataset = replace(
            dataset,
            name=f"{name} (quick)",
            train=_truncate_split(dataset.train, QUICK_TRAIN_IMAGE_COUNT),
            test=_truncate_split(dataset.test, QUICK_TEST_IMAGE_COUNT),
            notes=(QUICK_RUN_NOTE,),
        )
    validation_count = min(VALIDATION_IMAGE_COUNT, len(dataset.train) // 10) if use_validation else 0
    return hold_out(dataset, validation_count)


def _truncate_split(split: Split, image_count: int) -> Split:
    return Split(split.images[:image_count], split.labels[:image_count])


def _print_time_estimate(
    experiments: list[Experiment],
    datasets: list[Dataset],
    context: DeviceContext,
    output_directory: Path,
    worker_count: int,
) -> None:
    table = Table("Experiment", "Remaining runs", "Minutes", box=box.SIMPLE_HEAD)
    total_minutes = 0.0
    for experiment, dataset in zip(experiments, datasets, strict=True):
        run_count = _count_remaining_runs(experiment, output_directory)
        minutes = 0.0
        if run_count:
            run_seconds = estimate_run_seconds(dataset, experiment.recipe, context, "moment")
            minutes = math.ceil(run_count / worker_count) * run_seconds / 60
        table.add_row(experiment.name, str(run_count), f"{minutes:.1f}")
        total_minutes += minutes
    stdout_console.print(table)
    stdout_console.print(
        f"About {total_minutes:.0f} minutes on {context.device}, estimated from timed training steps. "
        "Run the same command again to resume."
    )


def _count_remaining_runs(experiment: Experiment, output_directory: Path) -> int:
    results = read_results_if_present(output_directory / experiment.name)
    finished_jobs = list_finished_jobs(results) if results else []
    return len(set(experiment.jobs) - set(finished_jobs))
