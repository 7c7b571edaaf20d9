"""Builds results with given misclassifications, for the tests of the statistics, the advice and the report."""

from dataclasses import asdict

import numpy as np

from momentpool.lab.config.recipes import MNIST_SAMPLE


def make_results(misclassified, images=1000, class_names=("a", "b")):
    """Return the results of runs on `images` test images.

    `misclassified` maps each pooling to a list with one entry per seed: the misclassified images' indices, or None
    if the run diverged.
    """
    data = {
        "name": "pets",
        "credit": "",
        "classes": len(class_names),
        "class_names": list(class_names),
        "notes": [],
        "train_images": 4 * images,
        "test_images": images,
        "scored_on": "test",
    }
    results = {"command": "momentpool compare pets", "data": data, "runs": [], "diverged": []}
    for pool, indices_by_seed in misclassified.items():
        for seed, indices in enumerate(indices_by_seed):
            if indices is None:
                results["diverged"].append({"pool": pool, "seed": seed, "epoch": 1})
            else:
                results["runs"].append(_make_run(pool, seed, list(indices), images, len(class_names)))
    return results


def _make_run(pool, seed, misclassified_indices, image_count, class_count):
    """Return a run record in which every image has class 0, and every misclassification predicts class 1."""
    error_count = len(misclassified_indices)
    error = 100 * error_count / image_count
    confusion = np.zeros((class_count, class_count), dtype=int)
    confusion[0, 0] = image_count - error_count
    confusion[0, 1] = error_count
    return {
        "pool": pool,
        "seed": seed,
        "epochs": 3,
        "train_error": error / 4,
        "test_error": error,
        "test_mistakes": misclassified_indices,
        "confusion": confusion.tolist(),
        "curves": {"test_error": [50, 0, error], "running_train_error": [60, 9, 1], "train_seconds": [9, 1.5, 1]},
        "recipe": asdict(MNIST_SAMPLE),
        "precision": "float32",
        "hardware": {"device": "cpu", "name": "Z80", "threads": 2},
        "versions": {"torch": "2"},
    }


def simulate_results(rng, pools, *, seed_count, image_count, seed_std, image_std, moment_gain=0.0):
    """Simulate poolings with equal expected error, except that `moment_gain` lowers moment pooling's latent variable.

    `seed_std` and `image_std` are the standard deviations of each pooling's own seed and image effects.
    """
    difficulty = rng.normal(size=image_count)
    misclassified = {}
    for pool in pools:
        gain = moment_gain if pool == "moment" else 0
        image_effects = difficulty + image_std * rng.normal(size=image_count) - gain
        seed_effects = seed_std * rng.normal(size=(seed_count, 1))
        latent = image_effects + seed_effects + 0.3 * rng.normal(size=(seed_count, image_count))
        misclassified[pool] = [np.flatnonzero(row > 1.3) for row in latent]
    return make_results(misclassified, image_count)
