"""The metrics by which poolings are compared. A run's value is the mean of its per-example scores."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..config.defaults import NOISE_STD
from ..serialization.results import Results, get_fold_sizes, is_trial

RunRecord = dict[str, Any]  # one entry of "runs" or "diverged" in results.json

_SIGNIFICANT_DIGITS = 4  # of a trial's metric, as displayed


class Metric(NamedTuple):
    """How to score a run, and how to display the values."""

    name: str
    get_scores: Callable[[RunRecord], np.ndarray]  # returns one score for each test example
    higher_is_better: bool = False
    decimals: int = 2
    is_error_rate: bool = True  # in percent, so that a misclassified example scores 100
    misclassification_score: float = 0  # the difference between the two values of a binary score; otherwise 0

    def compute_value(self, run: RunRecord) -> float:
        """Return the mean score of `run`."""
        return float(self.get_scores(run).mean())

    def compute_gain(self, difference: float) -> float:
        """Return `difference` with the sign for which higher is better."""
        return difference if self.higher_is_better else -difference

    def format_value(self, value: float, *, signed: bool = False) -> str:
        sign = "+" if signed else ""
        return f"{value:{sign}z.{self.decimals}f}"

    def format_difference(self, difference: float, *, signed: bool = False) -> str:
        """Format `difference` with its unit, if it has one: "1.50 points"."""
        text = self.format_value(difference, signed=signed)
        return f"{text} points" if self.is_error_rate else text

    def format_named_difference(self, difference: float) -> str:
        """Format `difference` with the metric's name: "1.50 points of test error" or "0.1000 in Dice"."""
        preposition = "of" if self.is_error_rate else "in"
        return f"{self.format_difference(difference)} {preposition} {self.name}"


def get_primary_metric(results: Results) -> Metric:
    """Return the metric on which the verdict is based."""
    if is_trial(results):
        return _build_trial_metric(results)
    return _build_error_metric(results, name=f"{results['data']['scored_on']} error", key="test_mistakes")


def get_noise_metric(results: Results) -> Metric | None:
    """Return the error rate under pixel noise, or None if a run lacks it, as trials and format version 1 do."""
    if not all("noisy_mistakes" in run for run in results["runs"]):
        return None
    return _build_error_metric(results, name=f"error under pixel noise of {NOISE_STD}", key="noisy_mistakes")


def has_imbalanced_classes(results: Results) -> bool:
    """Return whether the metrics are balanced error rates. The labels are stored only in that case."""
    return "test_labels" in results["data"]


def _build_trial_metric(results: Results) -> Metric:
    runs = results["runs"]
    magnitude = max((np.abs(run["scores"]).mean() for run in runs), default=0) or 1
    integer_digits = 1 + math.floor(math.log10(magnitude))
    distinct_scores = np.unique([run["scores"] for run in runs])
    is_binary = len(distinct_scores) == 2
    return Metric(
        name=results["data"]["metric"],
        get_scores=lambda run: np.array(run["scores"]),
        higher_is_better=results["settings"]["higher_is_better"],
        decimals=max(0, _SIGNIFICANT_DIGITS - integer_digits),
        is_error_rate=False,
        misclassification_score=float(np.ptp(distinct_scores)) if is_binary else 0,
    )


def _build_error_metric(results: Results, name: str, key: str) -> Metric:
    """Build the error rate of the runs, whose misclassified examples have the indices `run[key]`."""
    if has_imbalanced_classes(results):
        name = f"balanced {name}"
        weights_by_fold = _compute_class_balancing_weights(results)
    else:
        weights_by_fold = [np.ones(size) for size in get_fold_sizes(results)]

    def get_scores(run: RunRecord) -> np.ndarray:
        weights = weights_by_fold[run.get("fold", 0)]
        is_misclassified = np.bincount(np.array(run[key], dtype=int), minlength=len(weights))
        return 100 * weights * is_misclassified

    max_weight = max(weights.max() for weights in weights_by_fold)
    return Metric(name, get_scores, misclassification_score=100 * max_weight)


def _compute_class_balancing_weights(results: Results) -> list[np.ndarray]:
    """Return the weight of each test example, by fold.

    The classes have equal weight over all the seeds together, since a fold of whole groups may lack a class.
    """
    labels_by_fold = [np.array(labels) for labels in results["data"]["test_labels"]]
    labels_by_seed = {run["seed"]: labels_by_fold[run.get("fold", 0)] for run in results["runs"]}
    class_count = 1 + max(labels.max() for labels in labels_by_fold)
    fractions_by_seed = [np.bincount(labels, minlength=class_count) / len(labels) for labels in labels_by_seed.values()]
    fractions = np.mean(fractions_by_seed, axis=0)
    tested_class_count = np.count_nonzero(fractions)
    class_weights = np.divide(1, tested_class_count * fractions, out=np.zeros(class_count), where=fractions > 0)
    return [class_weights[labels] for labels in labels_by_fold]
