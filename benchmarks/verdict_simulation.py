"""Simulated and resampled experiments for verdicts.py, in the format of results.json."""

from typing import Literal, NamedTuple

import numpy as np
from scipy.special import ndtri

from momentpool.lab.serialization.results import Results

POOLS = ("max", "avg", "moment")
FOLD_COUNT = 5
IMAGE_COUNT = 4300
ERROR_RATE = 0.4

Masks = list[np.ndarray]  # for each run, which of its fold's test images it misclassifies


class NoiseModel(NamedTuple):
    """A latent variable model: a run misclassifies an image if a sum of normal terms is below the run's threshold.

    The terms have a total variance of 1. What the two fractions leave is the image's difficulty, which all runs share.
    """

    seed_stds: tuple[float, ...] = (1.0, 1.0, 1.0)  # of a run's error in points, for each pooling
    run_by_image_fraction: float = 0.23
    pool_by_image_fraction: float = 0.04


# Fitted to the real runs in results/itself. The defaults are noisier.
FITTED_NOISE = NoiseModel(seed_stds=(0.3, 0.3, 0.3), run_by_image_fraction=0.15, pool_by_image_fraction=0.005)


def build_results(masks_by_pool: dict[str, Masks], fold_count: int) -> Results:
    """Build the results of an experiment in which seed `s` is tested on fold `s % fold_count`."""
    first_masks = next(iter(masks_by_pool.values()))
    fold_sizes = [len(mask) for mask in first_masks[:fold_count]]
    runs = [
        {"pool": pool, "seed": seed, "fold": seed % fold_count, "test_mistakes": np.flatnonzero(mask)}
        for pool, masks in masks_by_pool.items()
        for seed, mask in enumerate(masks)
    ]
    return {"data": {"scored_on": "test", "folds": fold_sizes}, "runs": runs}


def simulate_classification(
    rng: np.random.Generator, noise: NoiseModel, seed_count: int, fold_count: int, gain: float = 0
) -> Results:
    """Simulate a pooling for each of `noise.seed_stds`. The last one's error is lower by `gain` points."""
    full_size = IMAGE_COUNT // FOLD_COUNT
    shape = (fold_count, full_size)
    difficulty_fraction = 1 - noise.run_by_image_fraction - noise.pool_by_image_fraction
    difficulty = rng.normal(0, difficulty_fraction**0.5, shape)
    pools = POOLS[: len(noise.seed_stds)]
    masks_by_pool = {}
    for pool, seed_std in zip(pools, noise.seed_stds, strict=True):
        pool_effects = difficulty + rng.normal(0, noise.pool_by_image_fraction**0.5, shape)
        pool_gain = gain if pool == pools[-1] else 0
        error_rates = ERROR_RATE + rng.normal(-pool_gain, seed_std, seed_count) / 100
        masks_by_pool[pool] = []
        for seed, error_rate in enumerate(error_rates):
            fold = seed % fold_count
            latent = pool_effects[fold] + rng.normal(0, noise.run_by_image_fraction**0.5, full_size)
            # `compare` reserves a fifth of every fold but the first for validation.
            fold_size = full_size if fold == 0 else full_size * 4 // 5
            masks_by_pool[pool].append(latent[:fold_size] < ndtri(max(error_rate, 0)))
    return build_results(masks_by_pool, fold_count)


def simulate_scores(rng: np.random.Generator, seed_count: int, gain: float = 0, example_count: int = 50) -> Results:
    """Simulate a trial of two poolings, whose seed, example and residual effects have a standard deviation of 1."""
    runs = []
    for pool, pool_gain in {"max": 0, "moment": gain}.items():
        example_effects = rng.normal(size=example_count) - pool_gain
        for seed in range(seed_count):
            scores = rng.normal() + example_effects + rng.normal(size=example_count)
            runs.append({"pool": pool, "seed": seed, "scores": scores})
    return {"data": {"metric": "loss"}, "settings": {"higher_is_better": False}, "runs": runs}


def simulate_patients(
    rng: np.random.Generator, seed_count: int, gain: float = 0, group_sizes: tuple[int, ...] = (50,) * 20
) -> Results:
    """Simulate one test split of patients. A third of the variance is the pooling-by-patient interaction."""
    groups = np.repeat(np.arange(len(group_sizes)), group_sizes)
    difficulty = rng.normal(0, 0.6, len(groups))
    masks_by_pool = {}
    for pool, pool_gain in {"max": 0, "moment": gain}.items():
        pool_effects = difficulty + rng.normal(0, 0.58, len(group_sizes))[groups]
        threshold = ndtri(max(ERROR_RATE - pool_gain / 100, 0))
        masks_by_pool[pool] = [pool_effects + rng.normal(0, 0.55, len(groups)) < threshold for _ in range(seed_count)]
    results = build_results(masks_by_pool, fold_count=1)
    results["data"]["test_groups"] = [groups]
    return results


def cross_validate_classifiers(
    rng: np.random.Generator, prototype: Literal["neighbor", "mean"], seed_count: int, example_count: int = 300
) -> Results:
    """Cross-validate nearest-neighbor or nearest-mean classifiers, whose folds have overlapping training sets.

    Each classifier gets independent features, so they are equally accurate only in expectation over datasets.
    """
    indices = np.arange(example_count)
    labels = indices // FOLD_COUNT % 2
    masks_by_pool = {}
    for pool in POOLS:
        features = rng.normal(size=(example_count, 10)) + 0.25 * labels[:, None]
        masks_by_pool[pool] = []
        for seed in range(seed_count):
            is_test = indices % FOLD_COUNT == seed % FOLD_COUNT
            prototypes = features[~is_test]
            prototype_labels = labels[~is_test]
            if prototype == "mean":
                prototypes = np.array([prototypes[prototype_labels == label].mean(axis=0) for label in (0, 1)])
                prototype_labels = np.arange(2)
            # The squared distance, without the test example's own norm, which does not affect the minimum.
            distances = (prototypes**2).sum(axis=1) - 2 * features[is_test] @ prototypes.T
            masks_by_pool[pool].append(prototype_labels[distances.argmin(axis=1)] != labels[is_test])
    return build_results(masks_by_pool, FOLD_COUNT)


def resample_real_runs(
    rng: np.random.Generator, masks_by_fold: list[Masks], pool_count: int, fold_count: int, seed_count: int
) -> Results:
    """Assign one pooling's real runs at random to `pool_count` poolings, for which the null hypothesis then holds."""
    folds = rng.permutation(FOLD_COUNT)[:fold_count]
    shuffled_masks = [iter(rng.permutation(masks_by_fold[fold])) for fold in folds]
    masks_by_pool = {
        pool: [next(shuffled_masks[seed % fold_count]) for seed in range(seed_count)] for pool in POOLS[:pool_count]
    }
    return build_results(masks_by_pool, fold_count)
