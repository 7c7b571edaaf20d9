"""Paired differences between each pooling and the baseline, with Bonferroni-adjusted confidence intervals."""

import math
from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

import numpy as np

from ..config.pooling import get_pool_name
from ..serialization.results import Results, get_groups, is_trial
from .intervals import ALPHA, FoldDifferences, VarianceComponents, estimate_variance
from .metrics import Metric, RunRecord, get_primary_metric


class Difference(NamedTuple):
    """A pooling's metric minus the baseline's, over the seeds that both finished."""

    pool: str
    seed_count: int
    mean: float
    margin: float  # the half-width of the adjusted confidence interval; infinite if there is no interval
    variance: VarianceComponents
    metric: Metric

    @property
    def gain(self) -> float:
        """The mean difference, with the sign for which higher is better."""
        return self.metric.compute_gain(self.mean)

    @property
    def has_interval(self) -> bool:
        return math.isfinite(self.margin)

    @property
    def is_significant(self) -> bool:
        """Whether the difference is significant: its confidence interval excludes zero."""
        return abs(self.mean) > self.margin


def group_runs_by_pool(results: Results) -> dict[str, list[RunRecord]]:
    """Return the finished runs by the name of their pooling config, in stored order."""
    runs_by_pool: dict[str, list[RunRecord]] = {}
    for run in results["runs"]:
        runs_by_pool.setdefault(run["pool"], []).append(run)
    return runs_by_pool


def select_baseline(results: Results) -> str:
    """Return "max", or else the first max pooling with settings, or else the first pooling. Scores play no part."""
    return min(group_runs_by_pool(results), key=lambda name: (name != "max", get_pool_name(name) != "max"))


def get_alpha_per_comparison(results: Results) -> float:
    """Return the Bonferroni-corrected significance level, at which all the intervals hold simultaneously."""
    comparison_count = len(group_runs_by_pool(results)) - 1
    return ALPHA / max(1, comparison_count)


def compute_differences(results: Results, metric: Metric | None = None) -> list[Difference]:
    """Compare each pooling that shares a seed with the baseline. `metric` defaults to the primary metric."""
    metric = metric or get_primary_metric(results)
    alpha = get_alpha_per_comparison(results)
    runs_by_pool = group_runs_by_pool(results)
    baseline_runs = runs_by_pool.pop(select_baseline(results))
    baseline_scores = {run["seed"]: metric.get_scores(run) for run in baseline_runs}
    has_independent_seeds = not find_seed_error(results)

    differences = []
    for pool, runs in runs_by_pool.items():
        rows_by_fold: dict[int, list[np.ndarray]] = {}
        for run in runs:
            if run["seed"] in baseline_scores:
                row = metric.get_scores(run) - baseline_scores[run["seed"]]
                rows_by_fold.setdefault(run.get("fold", 0), []).append(row)
        if not rows_by_fold:
            continue
        seed_means = [row.mean() for rows in rows_by_fold.values() for row in rows]
        folds = [FoldDifferences(np.array(rows), get_groups(results, fold)) for fold, rows in rows_by_fold.items()]
        variance = estimate_variance(folds, metric.misclassification_score)
        margin = variance.compute_margin(alpha) if has_independent_seeds else math.inf
        differences.append(Difference(pool, len(seed_means), fmean(seed_means), margin, variance, metric))
    return differences


def has_single_test_group(differences: Iterable[Difference]) -> bool:
    """Return whether all the test examples belong to one group, which leaves no degrees of freedom."""
    return any(difference.variance.group_count == 1 for difference in differences)


def find_seed_error(results: Results) -> str | None:
    """Return the reason why a trial's runs are not independent replicates, or None if they are."""
    if not is_trial(results):
        return None
    distinct_scores_by_pool = []
    for runs in group_runs_by_pool(results).values():
        states = [run["random_state"] for run in runs if "random_state" in run]
        if len(set(states)) < len(states):
            return "the function resets torch's seed, so every seed gets the same random numbers"
        if len(runs) > 1:
            distinct_scores_by_pool.append({tuple(run["scores"]) for run in runs})
    is_constant_over_seeds = all(len(scores) == 1 for scores in distinct_scores_by_pool)
    # If the poolings also have identical scores, as on a trivial task, they are tied and nothing is wrong.
    differs_between_pools = len(set().union(*distinct_scores_by_pool)) > 1
    if is_constant_over_seeds and differs_between_pools:
        return "every seed gave identical scores, as when the function sets its own fixed seed"
    return None
