"""The test stage's differences from tuned max pooling, which the tables and the chart show."""

from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from momentpool.lab.report.statistics import Difference, compute_differences, group_runs_by_pool
from momentpool.lab.serialization.results import read_results

from .plan import TASKS
from .selection import get_task_metrics, is_stage_finished, list_test_configs, read_selection


class TaskComparison(NamedTuple):
    """The test results for one metric of one task."""

    title: str
    seed_count: int
    baseline_value: float
    differences: dict[str, Difference]  # by pooling config; only those that have a confidence interval


def compute_task_comparisons(study_directory: Path) -> list[TaskComparison]:
    """Compare the poolings on each task whose test stage is finished.

    Partial results are withheld, so that they cannot influence whether the remaining seeds are run.
    """
    selection = read_selection(study_directory)
    if not selection:
        return []
    comparisons = []
    for task in TASKS:
        if not is_stage_finished(study_directory, task, "test", list_test_configs(selection)):
            continue
        results = read_results(study_directory / task.name / "test")
        baseline_runs = group_runs_by_pool(results)["max"]
        for title, metric in get_task_metrics(task, results).items():
            baseline_value = fmean(map(metric.compute_value, baseline_runs))
            differences = {
                difference.pool: difference
                for difference in compute_differences(results, metric)
                if difference.has_interval
            }
            comparisons.append(TaskComparison(title, len(baseline_runs), baseline_value, differences))
    return comparisons


def list_compared_pools(comparisons: list[TaskComparison]) -> list[str]:
    """Return the pooling configs in display order: moment pooling with settings, then without, then the others."""
    pools = dict.fromkeys(pool for comparison in comparisons for pool in comparison.differences)
    return sorted(pools, key=lambda pool: (not pool.startswith("moment"), pool == "moment"))
