"""The text of the summary table and of its notes, for the terminal and the report."""

import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from statistics import fmean, stdev

import numpy as np

from ..config.defaults import NOISE_STD
from ..formatting import format_count
from ..serialization.results import Results, get_fold_sizes, get_groups, is_trial
from .metrics import Metric, RunRecord, get_noise_metric, get_primary_metric, has_imbalanced_classes
from .statistics import group_runs_by_pool
from .timing import compute_median_seconds, format_timing_notes

MISSING_VALUE = "\N{EN DASH}"
POOLING_HEADER = "Pooling"
GAP_HEADER = "Gap"
EPOCH_TIME_HEADER = "Epoch, s"


def format_summary_columns(results: Results) -> dict[str, list[str]]:
    """Return the table's cells by column header. Each row is a pooling."""
    runs_by_pool = group_runs_by_pool(results)
    metric = get_primary_metric(results)

    def format_means(get_value: Callable[[RunRecord], float]) -> list[str]:
        return [metric.format_value(fmean(map(get_value, runs))) for runs in runs_by_pool.values()]

    def format_means_and_stds(get_value: Callable[[RunRecord], float]) -> list[str]:
        return [format_mean_and_std([get_value(run) for run in runs], metric) for runs in runs_by_pool.values()]

    seconds = compute_median_seconds(results)
    times = [f"{seconds[pool]:.2f}" if pool in seconds else MISSING_VALUE for pool in runs_by_pool]
    columns = {POOLING_HEADER: list(runs_by_pool), "Seeds": [str(len(runs)) for runs in runs_by_pool.values()]}
    if is_trial(results):
        columns[f"Mean {metric.name}"] = format_means_and_stds(metric.compute_value)
        columns["Run, s"] = times
        return columns

    columns["Train error, %"] = format_means_and_stds(itemgetter("train_error"))
    columns[f"{results['data']['scored_on'].title()} error, %"] = format_means_and_stds(itemgetter("test_error"))
    if has_imbalanced_classes(results):
        columns["Balanced error, %"] = format_means_and_stds(metric.compute_value)
    noise_metric = get_noise_metric(results)
    if noise_metric:
        columns["With noise, %"] = format_means(noise_metric.compute_value)
    columns[GAP_HEADER] = format_means(lambda run: run["test_error"] - run["train_error"])
    columns[EPOCH_TIME_HEADER] = times
    return columns


def format_mean_and_std(values: Sequence[float], metric: Metric) -> str:
    """Format `values` as "mean ± standard deviation", or a single value by itself."""
    mean = metric.format_value(fmean(values))
    return f"{mean} ± {metric.format_value(stdev(values))}" if len(values) > 1 else mean


def format_table_notes(results: Results) -> list[str]:
    """Return the sentences that define the table's columns and state their uncertainty."""
    notes = []
    if any(len(runs) > 1 for runs in group_runs_by_pool(results).values()):
        replicates = "seeds and their cross-validation folds" if len(get_fold_sizes(results)) > 1 else "seeds"
        notes.append(f"± is the standard deviation over {replicates}.")
    notes += _format_trial_notes(results) if is_trial(results) else _format_error_notes(results)
    if "test_groups" in results["data"]:
        groups = format_count(_count_test_groups(results), "test group")
        notes.append(f"The confidence intervals use the {groups} as the sampling units.")
    return notes + format_timing_notes(results)


def _count_test_groups(results: Results) -> int:
    """Count the groups, such as patients or sets of duplicates, in the folds that were run."""
    folds = {run.get("fold", 0) for run in results["runs"]}
    return sum(1 + int(get_groups(results, fold).max()) for fold in folds)


def _format_trial_notes(results: Results) -> list[str]:
    metric = get_primary_metric(results)
    [example_count] = get_fold_sizes(results)
    direction = "higher" if metric.higher_is_better else "lower"
    notes = [f"A {direction} {metric.name} is better."]
    if example_count > 1:
        notes.append(f"Each run scored the same {example_count:,} test examples.")
    else:
        notes.append("Each run returned one score, so the confidence intervals omit the test set's sampling variance.")
    return notes


def _format_error_notes(results: Results) -> list[str]:
    split = results["data"]["scored_on"]
    class_counts_by_fold = {run.get("fold", 0): np.sum(run["confusion"], axis=1) for run in results["runs"]}
    class_counts = np.sum(list(class_counts_by_fold.values()), axis=0)
    image_count = int(class_counts.sum())

    notes = [f"Gap is {split} error minus train error."]
    if get_noise_metric(results):
        notes.append(f"The noise on the {split} images has a standard deviation of {NOISE_STD}, on a 0-255 scale.")
    notes.append(_format_standard_error_note(results, image_count))
    majority_error = 100 * (1 - class_counts.max() / image_count)
    majority_note = f"Always predicting the majority class gives {majority_error:.2f}% error"
    if has_imbalanced_classes(results):
        notes.append(
            "The classes are imbalanced, so the verdict and the noise column use balanced error: "
            "the mean of the per-class errors."
        )
        balanced_error = 100 - 100 / np.count_nonzero(class_counts)
        majority_note += f", and {balanced_error:.2f}% balanced error"
    notes.append(f"{majority_note}.")
    return notes


def _format_standard_error_note(results: Results, image_count: int) -> str:
    error_count = image_count * fmean(run["test_error"] for run in results["runs"]) / 100
    # The Agresti-Coull adjustment keeps the standard error above 0 when no image is misclassified.
    adjusted_count = image_count + 4
    error_rate = (error_count + 2) / adjusted_count
    standard_error = 100 * math.sqrt(error_rate * (1 - error_rate) / adjusted_count)
    split = results["data"]["scored_on"]
    determiner = "the mean" if len(get_fold_sizes(results)) > 1 else "a"
    qualifier = "at least" if "test_groups" in results["data"] else "about"
    return (
        f"With {image_count:,} {split} images, {determiner} {split} error "
        f"has a standard error of {qualifier} {standard_error:.2f} points."
    )
