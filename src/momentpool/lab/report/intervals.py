"""The confidence interval of a mean difference, with seeds and test examples as crossed random effects.

The variance is the sum of a by-seed and a by-example term, as in Clark's min F' (1973). Each term has its own Student's
t quantile, as in Banerjee (1960), which keeps the coverage with few seeds. See docs/experiments.md.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

ALPHA = 0.05  # the family-wise false positive rate of one experiment's comparisons
CONFIDENCE_LEVEL = 1 - ALPHA


class FoldDifferences(NamedTuple):
    """The paired score differences on one cross-validation fold."""

    scores: np.ndarray  # (seeds, examples): a pooling's scores minus the baseline's
    groups: np.ndarray  # (examples,): the index of each example's group, from 0 without gaps


class VarianceComponents(NamedTuple):
    """Two estimates of a mean difference's variance: with replicates as the sampling unit, and with groups.

    A replicate is a seed, or in cross-validation a fold with all its seeds.
    """

    by_replicate: float
    replicate_count: float
    by_group: float
    group_count: float  # Kish's effective sample size; infinite if a run has one score for the whole test set
    residual: float  # the variance that both estimates include; used only by `extrapolate`

    def compute_margin(self, alpha: float) -> float:
        """Return the half-width of the two-sided `1 - alpha` confidence interval, or infinity if there is none."""
        from scipy.special import stdtrit  # type: ignore[import-untyped]  # scipy.stats takes far longer to import

        if min(self.replicate_count, self.group_count) <= 1:
            return math.inf
        replicate_quantile = stdtrit(self.replicate_count - 1, 1 - alpha / 2)
        group_quantile = stdtrit(self.group_count - 1, 1 - alpha / 2)
        return math.sqrt(self.by_replicate * replicate_quantile**2 + self.by_group * group_quantile**2)

    def extrapolate(self, seed_factor: float, group_factor: float, fold_count: int) -> "VarianceComponents":
        """Return the expected components with `seed_factor` times the seeds and `group_factor` times the examples."""
        residual = self.residual / seed_factor / group_factor
        max_replicate_count = fold_count if fold_count > 1 else math.inf
        return VarianceComponents(
            by_replicate=(self.by_replicate - self.residual) / seed_factor + residual,
            replicate_count=min(self.replicate_count * seed_factor, max_replicate_count),
            by_group=(self.by_group - self.residual) / group_factor + residual,
            group_count=self.group_count * group_factor,
            residual=residual,
        )


def estimate_variance(folds: Sequence[FoldDifferences], misclassification_score: float) -> VarianceComponents:
    """Estimate the variance of the mean difference over `folds`.

    `misclassification_score` is the score of one misclassified example, or 0 for continuous scores.
    """
    seed_means = np.concatenate([fold.scores.mean(axis=1) for fold in folds])
    seed_count = len(seed_means)
    mean = seed_means.mean()
    fold_indices = np.repeat(np.arange(len(folds)), [len(fold.scores) for fold in folds])
    replicate_indices = fold_indices if len(folds) > 1 else np.arange(seed_count)
    replicate_weights = np.bincount(replicate_indices) / seed_count
    replicate_contributions = np.bincount(replicate_indices, weights=seed_means - mean) / seed_count
    by_replicate = _compute_jackknife_variance(replicate_contributions, replicate_weights)
    replicate_count = len(replicate_weights)
    example_count = sum(fold.scores.shape[1] for fold in folds)
    if example_count == 1:
        return VarianceComponents(by_replicate, replicate_count, by_group=0, group_count=math.inf, residual=0)

    weights_by_fold = []  # (groups,): each group's weight in the mean
    contributions_by_fold = []  # (seeds, groups): each group's contribution to the mean's error
    for scores, groups in folds:
        divisor = seed_count * len(groups)
        weights_by_fold.append(np.bincount(groups) * len(scores) / divisor)
        group_sums = [np.bincount(groups, weights=deviations) for deviations in scores - mean]
        contributions_by_fold.append(np.array(group_sums) / divisor)
    group_weights = np.concatenate(weights_by_fold)
    group_contributions = np.concatenate([contributions.sum(axis=0) for contributions in contributions_by_fold])
    by_group = _compute_jackknife_variance(group_contributions, group_weights)
    sum_of_squares = float(sum((contributions**2).sum() for contributions in contributions_by_fold))
    residual = min(by_replicate, by_group, sum_of_squares)
    # Bonett and Price (2012): add one discordant pair in each direction, so that few misclassifications do not give a
    # narrow interval.
    by_group += 2 * (misclassification_score / example_count) ** 2
    group_count = 1 / float((group_weights**2).sum())
    return VarianceComponents(by_replicate, replicate_count, by_group, group_count, residual)


def _compute_jackknife_variance(contributions: np.ndarray, weights: np.ndarray) -> float:
    """Return the delete-one jackknife variance of a weighted mean. With equal `weights`, it is the usual `s² / n`."""
    unit_count = len(weights)
    if unit_count == 1:
        return math.inf
    return float(((contributions / (1 - weights)) ** 2).sum()) * (unit_count - 1) / unit_count
