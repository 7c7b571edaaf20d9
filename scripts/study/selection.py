"""Model selection on validation data: each task's hyperparameters, and one pooling config of each family."""

import json
import math
from pathlib import Path
from statistics import fmean

from momentpool.lab.config.pooling import parse_pooling_config
from momentpool.lab.filesystem import write_atomically
from momentpool.lab.report.metrics import Metric, get_noise_metric, get_primary_metric
from momentpool.lab.report.statistics import group_runs_by_pool
from momentpool.lab.serialization.results import Job, Results, get_results_path, list_finished_jobs, read_results

from .plan import ALWAYS_TESTED_CONFIGS, CONFIGS_BY_FAMILY, TASKS, Task

SELECTION_FILE = "choice.json"

Selection = dict[str, str]  # the selected pooling config, by family
ScoreTable = dict[str, dict[str, float]]  # by metric title, then by pooling config; higher is better


def is_stage_finished(study_directory: Path, task: Task, stage: str, pools: list[str]) -> bool:
    """Return whether each of `pools` has a finished or diverged run for every seed of `stage`."""
    directory = study_directory / task.name / stage
    finished_jobs = list_finished_jobs(read_results(directory)) if get_results_path(directory).exists() else []
    planned_jobs = {Job(pool, seed) for pool in pools for seed in task.get_seeds(stage)}
    return planned_jobs <= set(finished_jobs)


def get_task_metrics(task: Task, results: Results) -> dict[str, Metric]:
    """Return the metrics of `task`, by their titles in the study's tables."""
    metrics = {task.title: get_primary_metric(results)}
    noise_metric = get_noise_metric(results) if task.includes_noise_metric else None
    if noise_metric:
        metrics[f"{task.title}, noisy"] = noise_metric
    return metrics


def compute_stage_scores(study_directory: Path, task: Task, stage: str) -> ScoreTable:
    """Return each config's mean metric, negated if lower is better. A config with a diverged run scores -inf."""
    results = read_results(study_directory / task.name / stage)
    table: ScoreTable = {}
    for title, metric in get_task_metrics(task, results).items():
        table[title] = {}
        for pool, runs in group_runs_by_pool(results).items():
            table[title][pool] = metric.compute_gain(fmean(map(metric.compute_value, runs)))
        for run in results["diverged"]:
            table[title][run["pool"]] = -math.inf
    return table


def compute_mean_score(table: ScoreTable, pool: str) -> float:
    return fmean(scores[pool] for scores in table.values())


def _select_best_config(table: ScoreTable, pools: list[str]) -> str:
    return max(pools, key=lambda pool: compute_mean_score(table, pool))


def select_hyperparameters(study_directory: Path, task: Task) -> dict[str, float]:
    """Return the "lr" and "weight_decay" with which max pooling scored best in the "tune" stage."""
    table = compute_stage_scores(study_directory, task, "tune")
    return parse_pooling_config(_select_best_config(table, task.tuning_configs)).settings


def compute_validation_gains(study_directory: Path) -> ScoreTable:
    """Return each candidate's gain over max pooling in points, on the tasks that have a "choose" stage."""
    gains = {}
    for task in TASKS:
        if task.get_seeds("choose"):
            for title, scores in compute_stage_scores(study_directory, task, "choose").items():
                gains[title] = {pool: score - scores["max"] for pool, score in scores.items() if pool != "max"}
    return gains


def read_selection(study_directory: Path) -> Selection | None:
    path = study_directory / SELECTION_FILE
    return json.loads(path.read_bytes()) if path.exists() else None


def read_or_create_selection(study_directory: Path) -> Selection | None:
    """Return the selection, or None until every task has finished its "choose" stage. A stored one is final."""
    stored = read_selection(study_directory)
    if stored:
        return stored
    if not all(is_stage_finished(study_directory, task, "choose", task.candidate_configs) for task in TASKS):
        return None
    gains = compute_validation_gains(study_directory)
    selection = {family: _select_best_config(gains, pools) for family, pools in CONFIGS_BY_FAMILY.items()}
    write_atomically(study_directory / SELECTION_FILE, f"{json.dumps(selection, indent=2)}\n".encode())
    return selection


def list_test_configs(selection: Selection) -> list[str]:
    """Return the pooling configs of the "test" stage."""
    return list(dict.fromkeys([*ALWAYS_TESTED_CONFIGS, *selection.values()]))
