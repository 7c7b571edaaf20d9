"""Measure the statistical power and the false positive rate of the verdict, in simulations and on real runs."""

import argparse
import contextlib
import itertools
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from timing import print_header, print_row
from verdict_simulation import (
    FITTED_NOISE,
    FOLD_COUNT,
    IMAGE_COUNT,
    Masks,
    NoiseModel,
    cross_validate_classifiers,
    resample_real_runs,
    simulate_classification,
    simulate_patients,
    simulate_scores,
)

from momentpool.lab import compare
from momentpool.lab.data.loading import load_dataset
from momentpool.lab.report.statistics import Difference, compute_differences, group_runs_by_pool
from momentpool.lab.serialization.results import Results, read_results

REAL_RUNS_DIRECTORY = Path(__file__).resolve().parents[1] / "results" / "itself"
TARGET_POWER = 0.8
# Nine bisections of this range give a resolution of 0.1.
MAX_GAIN = 51.2
GAIN_TOLERANCE = 0.11

Simulation = Callable[..., Results]  # takes a random generator, and for a power estimate also `gain`


def get_masks_by_fold(results: Results, pool: str) -> list[Masks]:
    runs = group_runs_by_pool(results)[pool]
    return [
        [np.isin(np.arange(size), run["test_mistakes"]) for run in runs if run["fold"] == fold]
        for fold, size in enumerate(results["data"]["folds"])
    ]


def has_significant_difference(differences: list[Difference]) -> bool:
    return any(difference.is_significant for difference in differences)


def is_last_pool_significantly_better(differences: list[Difference]) -> bool:
    return differences[-1].is_significant and differences[-1].gain > 0


def estimate_probability(simulate: Simulation, event: Callable[[list[Difference]], bool], repeats: int) -> float:
    """Return the fraction of `repeats` simulated experiments for whose differences `event` is true."""
    rng = np.random.default_rng(0)
    return sum(event(compute_differences(simulate(rng))) for _ in range(repeats)) / repeats


def format_false_positive_rate(simulate: Simulation, repeats: int) -> str:
    return f"{estimate_probability(simulate, has_significant_difference, repeats):.1%}"


def find_min_detectable_gain(simulate: Simulation, repeats: int) -> float:
    """Return the gain at which the power reaches `TARGET_POWER`, or `MAX_GAIN` if it does not."""
    low = 0.0
    high = MAX_GAIN
    while high - low > GAIN_TOLERANCE:
        gain = (low + high) / 2
        power = estimate_probability(partial(simulate, gain=gain), is_last_pool_significantly_better, repeats)
        if power >= TARGET_POWER:
            high = gain
        else:
            low = gain
    return high


def train_real_runs(data_dir: str | None) -> None:
    """Train the missing runs of `REAL_RUNS_DIRECTORY`: 30 seeds of two poolings on a subset of CIFAR-10."""
    split = load_dataset("cifar10", data_dir).train
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        path = "cifar10-part.npz"
        np.savez(path, x=split.images[:IMAGE_COUNT], y=split.labels[:IMAGE_COUNT])
        compare(
            path,
            "max,moment",
            seeds=30,
            image_size=16,
            width=16,
            epochs=6,
            precision="float32",
            out=REAL_RUNS_DIRECTORY,
        )


def print_calibration_row(name: str, results: Results, first_pool: str, second_pool: str) -> None:
    """Print the statistics to which the noise model is fitted."""
    # Each array has shape (runs, images), for one fold of one pooling.
    first_arrays = [np.array(masks, dtype=float) for masks in get_masks_by_fold(results, first_pool)]
    second_arrays = [np.array(masks, dtype=float) for masks in get_masks_by_fold(results, second_pool)]
    arrays = first_arrays + second_arrays
    error = np.mean([array.mean() for array in arrays])
    seed_std = np.mean([array.mean(axis=1).var(ddof=1) for array in arrays]) ** 0.5
    seed_disagreement = np.mean(
        [(first != second).mean() for array in arrays for first, second in itertools.combinations(array, 2)]
    )
    pool_disagreement = np.mean(
        [(first[:, None] != second).mean() for first, second in zip(first_arrays, second_arrays, strict=True)]
    )
    print_row(name, *(f"{100 * value:.1f}" for value in (error, seed_std, seed_disagreement, pool_disagreement)))


def print_calibration_table(real_results: Results) -> None:
    print_header(
        "%", "Error", "Standard deviation over seeds", "Disagreement between seeds", "Disagreement between poolings"
    )
    print_calibration_row("real runs", real_results, "max", "moment")
    for name, noise in {"simulated, fitted": FITTED_NOISE, "simulated, noisier": NoiseModel()}.items():
        results = simulate_classification(np.random.default_rng(0), noise, seed_count=200, fold_count=FOLD_COUNT)
        print_calibration_row(name, results, "max", "avg")


def print_power_row(name: str, run_count: int, simulate: Simulation, repeats: int) -> None:
    gain = find_min_detectable_gain(simulate, repeats // 10)
    gain_text = f"{gain:.1f}" if gain < MAX_GAIN else "over 50"
    print_row(name, run_count, gain_text, format_false_positive_rate(simulate, repeats))


def print_power_table(repeats: int) -> None:
    print_header(
        "Simulated design", "Runs", f"Gain detected with {TARGET_POWER:.0%} power, points", "False positive rate"
    )
    default_noise = NoiseModel()
    unequal_noise = NoiseModel(seed_stds=(1.0, 1.0, 5.0))
    high_noise = NoiseModel(seed_stds=(3.0, 3.0))
    for name, noise, seed_count, fold_count in [
        ("five folds, fitted to the real runs", FITTED_NOISE, 5, 5),
        ("five folds", default_noise, 5, 5),
        ("five folds, two seeds each", default_noise, 10, 5),
        ("five folds, two poolings", NoiseModel(seed_stds=(1.0, 1.0)), 5, 5),
        ("five folds, one pooling with 5x the standard deviation", unequal_noise, 5, 5),
        ("one split, five seeds", default_noise, 5, 1),
        ("one split, three seeds", default_noise, 3, 1),
        ("one split, three seeds, one pooling with 5x the standard deviation", unequal_noise, 3, 1),
        ("one split, two seeds, two poolings with 3x the standard deviation", high_noise, 2, 1),
        ("one split, three seeds, two poolings with 3x the standard deviation", high_noise, 3, 1),
        ("one split, twenty seeds", default_noise, 20, 1),
    ]:
        simulate = partial(simulate_classification, noise=noise, seed_count=seed_count, fold_count=fold_count)
        print_power_row(name, seed_count * len(noise.seed_stds), simulate, repeats)

    long_tailed_sizes = (400, 200, 100, 100) + (12,) * 16
    bimodal_sizes = (100,) * 5 + (10,) * 15
    for name, simulate, seed_counts in [
        ("continuous scores, 50 examples", simulate_scores, (2, 3, 5)),
        ("20 patients of 50 images", simulate_patients, (3, 5, 20)),
        ("20 patients of 12 to 400 images", partial(simulate_patients, group_sizes=long_tailed_sizes), (5,)),
        ("5 patients of 100 images and 15 of 10", partial(simulate_patients, group_sizes=bimodal_sizes), (5,)),
    ]:
        for seed_count in seed_counts:
            label = f"{name}, {seed_count} seeds"
            print_power_row(label, 2 * seed_count, partial(simulate, seed_count=seed_count), repeats)


def print_null_hypothesis_table(real_results: Results, repeats: int) -> None:
    print_header("Equally accurate models, on five folds unless stated", "False positive rate")
    for prototype, seed_count in itertools.product(["neighbor", "mean"], [5, 15]):
        simulate = partial(cross_validate_classifiers, prototype=prototype, seed_count=seed_count)
        print_row(f"nearest {prototype}, {seed_count} seeds", format_false_positive_rate(simulate, repeats))
    designs = {
        "3 poolings": {"pool_count": 3, "fold_count": 5, "seed_count": 5},
        "2 poolings": {"pool_count": 2, "fold_count": 5, "seed_count": 5},
        "2 poolings, one split, three seeds": {"pool_count": 2, "fold_count": 1, "seed_count": 3},
    }
    for pool in ("max", "moment"):
        masks_by_fold = get_masks_by_fold(real_results, pool)
        for name, design in designs.items():
            simulate = partial(resample_real_runs, masks_by_fold=masks_by_fold, **design)
            print_row(f"real runs of {pool}, resampled as {name}", format_false_positive_rate(simulate, repeats))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", action="store_true", help="only train the runs that results/itself lacks")
    parser.add_argument("--data-dir", help="the directory that contains CIFAR-10, for --train")
    parser.add_argument("--repeats", type=int, default=10_000, help="experiments for each false positive rate")
    options = parser.parse_args()
    if options.train:
        train_real_runs(options.data_dir)
        return
    real_results = read_results(REAL_RUNS_DIRECTORY)
    print_calibration_table(real_results)
    print_power_table(options.repeats)
    print_null_hypothesis_table(real_results, options.repeats)


if __name__ == "__main__":
    main()
