"""The next steps that the summary and the report recommend."""

import io
import re
from contextlib import redirect_stdout

import numpy as np
import pytest
from torch import nn

import momentpool
from momentpool.lab import compare
from momentpool.lab.report.advice import format_advice
from momentpool.lab.report.statistics import compute_differences

from .synthetic_results import make_results, simulate_results

# For each of three seeds, the indices of the misclassified images, of 1,000.
LOW_ERRORS = [range(10)] * 3
HIGH_ERRORS = [range(90)] * 3


@pytest.fixture
def stochastic_advice():
    """The advice when stochastic pooling with a strength, a ramp and dropout is significantly better."""
    name = "stochastic:strength=0.5:ramp=0.25:dropout=0.1"
    results = make_results({"max": HIGH_ERRORS, "avg": HIGH_ERRORS, name: LOW_ERRORS})
    for run in results["runs"]:
        if run["pool"] == name:
            run["recipe"] |= {"strength": 0.5, "ramp": 0.25}
    return format_advice(results)


def test_advice_code_builds_best_pooling(stochastic_advice):
    code = "\n".join(paragraph.strip() for paragraph in stochastic_advice if paragraph.startswith(" "))
    namespace = {"momentpool": momentpool, "model": nn.MaxPool2d(2), "step": 10, "steps": 100}
    exec(code, namespace)
    assert type(namespace["model"]) is momentpool.StochasticPool2d
    assert namespace["model"].strength == pytest.approx(0.2)


def test_advice_ends_with_training_settings(stochastic_advice):
    assert stochastic_advice[-1] == "Train it with dropout=0.1."


@pytest.mark.parametrize(
    ("misclassified", "expected"),
    [
        ({"max": LOW_ERRORS, "moment": HIGH_ERRORS}, "Keep max pooling: it was significantly better"),
        (
            {"max": HIGH_ERRORS, "max:dropout=0.3": LOW_ERRORS},
            "Use max:dropout=0.3 pooling. Train it with dropout=0.3.",
        ),
        ({"max": HIGH_ERRORS, "avg": LOW_ERRORS}, "Replace each nn.MaxPool with nn.AvgPool"),
        ({"max": HIGH_ERRORS[:1], "moment": LOW_ERRORS[:1]}, "run more seeds: --seeds 5"),
        (
            {"moment:dropout=0.3": LOW_ERRORS, "max:dropout=0.3": LOW_ERRORS[:2], "avg": HIGH_ERRORS},
            "Keep max:dropout=0.3 pooling",
        ),
        (
            {"max": HIGH_ERRORS, "moment": [*LOW_ERRORS[:2], None]},
            "Runs diverged: moment pooling in 1 of 3. Lower the learning rate (--lr)",
        ),
        ({"moment": LOW_ERRORS}, "compare moment pooling with max pooling"),
    ],
)
def test_advice_first_paragraph(misclassified, expected):
    assert expected in format_advice(make_results(misclassified))[0]


def test_underfitting_advice_replaces_recommendation():
    results = make_results({"max": HIGH_ERRORS, "moment": HIGH_ERRORS})
    for run in results["runs"]:
        run["train_error"] = 8
    advice = format_advice(results)
    assert advice[0].startswith("The model underfits: with max pooling its train error is 8.0%")
    assert "Keep max" not in " ".join(advice)


@pytest.mark.parametrize(("seed_std", "image_std", "needs_more_images"), [(0.1, 0, False), (0, 0.6, True)])
def test_advised_sample_size_halves_margin(seed_std, image_std, needs_more_images):
    rng = np.random.default_rng(0)

    def simulate(seed_count=8, image_count=1000):
        return simulate_results(
            rng,
            ("max", "moment"),
            seed_count=seed_count,
            image_count=image_count,
            seed_std=seed_std,
            image_std=image_std,
        )

    margin_ratios = []
    for _ in range(9):
        results = simulate()
        advice = format_advice(results)[-1]
        if "cannot detect" not in advice:
            continue
        seed_match = re.search(r"--seeds (\d+)", advice)
        image_match = re.search(r"about ([\d,]+) test images", advice)
        assert image_match or not needs_more_images
        advised_size = {}
        if seed_match:
            advised_size["seed_count"] = int(seed_match[1])
        if image_match:
            advised_size["image_count"] = int(image_match[1].replace(",", ""))
        [original] = compute_differences(results)
        [enlarged] = compute_differences(simulate(**advised_size))
        margin_ratios.append(enlarged.margin / original.margin)
    assert 0.35 < np.median(margin_ratios) < 0.65


@pytest.fixture(scope="module")
def imbalanced_comparison(tmp_path_factory):
    """The result and the standard output of `compare` on random images, 5% of which have class 1."""
    directory = tmp_path_factory.mktemp("imbalanced")
    data_path = directory / "imbalanced.npz"
    images = np.random.default_rng(0).integers(256, size=(500, 8, 8), dtype=np.uint8)
    np.savez(data_path, x=images, y=np.repeat([0, 1], [475, 25]))
    options = {"epochs": 2, "width": 2, "convs": 1, "stages": 2, "image_size": 8}
    with redirect_stdout(io.StringIO()) as stdout:
        comparison = compare(data_path, "max,moment", seeds=2, out=directory / "out", **options)
    return comparison, stdout.getvalue()


def test_summary_shows_balanced_error(imbalanced_comparison):
    _, output = imbalanced_comparison
    assert re.search(r"max +2 +5.00 ± 0.00 +5.00 ± 0.00 +50.00 ± 0.00", output)
    assert "majority class gives 5.00% error, and 50.00% balanced error" in output


def test_advice_names_unpredicted_class(imbalanced_comparison):
    comparison, _ = imbalanced_comparison
    assert "With max and moment pooling the model never predicts '1'." in comparison.advice


def test_summary_ends_with_advice(imbalanced_comparison):
    comparison, output = imbalanced_comparison
    assert output.rstrip().endswith(comparison.advice)


def test_report_includes_advice(imbalanced_comparison):
    comparison, _ = imbalanced_comparison
    assert "never predicts" in (comparison.folder / "report.html").read_text(encoding="utf-8")
