"""The confidence intervals, the verdict and the metrics."""

import numpy as np
import pytest
from scipy.stats import ttest_1samp, ttest_rel

from momentpool.lab.report.intervals import FoldDifferences, estimate_variance
from momentpool.lab.report.statistics import compute_differences
from momentpool.lab.report.verdict_text import format_verdict

from .synthetic_results import make_results, simulate_results

# The indices of the misclassified images, of 1,000.
LOW_ERROR = range(10)
MEDIUM_ERROR = range(50)
HIGH_ERROR = range(90)


def estimate_one_fold_variance(scores, groups):
    return estimate_variance([FoldDifferences(scores, groups)], misclassification_score=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed_count", "image_count", "seed_std", "image_std"),
    [(2, 300, 0.3, 0), (3, 300, 0.3, 0), (5, 1000, 0.2, 0), (20, 200, 0, 0.5), (3, 60, 0.1, 0.3)],
)
def test_false_positive_rate_of_errors(seed_count, image_count, seed_std, image_std):
    rng = np.random.default_rng(0)
    pools = ("max", "avg", "moment", "stochastic")
    verdicts = []
    for _ in range(400):
        results = simulate_results(
            rng, pools, seed_count=seed_count, image_count=image_count, seed_std=seed_std, image_std=image_std
        )
        verdicts.append(format_verdict(results))
    assert np.mean(["better" in verdict or "worse" in verdict for verdict in verdicts]) <= 0.055


@pytest.mark.parametrize("seed_count", [2, 3, 20])
@pytest.mark.parametrize(
    "group_sizes", [[1] * 50, [50] * 20, [400, 200, 100, 100] + [12] * 16], ids=["singleton", "equal", "unequal"]
)
def test_false_positive_rate_of_continuous_scores(seed_count, group_sizes):
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(len(group_sizes)), group_sizes)
    false_positive_count = 0
    for _ in range(1000):
        scores = rng.normal(size=(seed_count, 1)) + rng.normal(size=len(group_sizes))[groups]
        scores += rng.normal(size=scores.shape)
        if abs(scores.mean()) > estimate_one_fold_variance(scores, groups).compute_margin(alpha=0.05):
            false_positive_count += 1
    assert false_positive_count <= 55


def test_verdict_detects_true_difference():
    rng = np.random.default_rng(0)
    verdicts = []
    for _ in range(50):
        results = simulate_results(
            rng, ("max", "moment"), seed_count=5, image_count=2000, seed_std=0.03, image_std=0.2, moment_gain=0.2
        )
        verdicts.append(format_verdict(results))
    assert np.mean([verdict.startswith("Moment pooling is significantly better") for verdict in verdicts]) > 0.9


def test_margin_combines_by_seed_and_by_example_t_intervals():
    scores = np.random.default_rng(0).normal(size=(3, 40))
    margins = [np.ptp(ttest_1samp(scores.mean(axis), popmean=0).confidence_interval()) / 2 for axis in (0, 1)]
    actual = estimate_one_fold_variance(scores, groups=np.arange(40)).compute_margin(alpha=0.05)
    assert actual == pytest.approx(np.hypot(*margins))


def test_variance_ignores_duplicates_within_group():
    scores = np.random.default_rng(0).normal(size=(3, 10))
    expected = estimate_one_fold_variance(scores, groups=np.arange(10))
    actual = estimate_one_fold_variance(scores.repeat(7, axis=1), groups=np.arange(70) // 7)
    assert actual == pytest.approx(expected)


def test_margin_ignores_identical_seeds_within_fold():
    scores_by_fold = np.random.default_rng(0).normal(size=(5, 1, 20))

    def compute_margin(repeat_count):
        folds = [FoldDifferences(scores.repeat(repeat_count, axis=0), np.arange(20)) for scores in scores_by_fold]
        return estimate_variance(folds, misclassification_score=0).compute_margin(alpha=0.05)

    assert compute_margin(repeat_count=3) == pytest.approx(compute_margin(repeat_count=1))


def test_interval_matches_paired_t_interval_on_large_test_set():
    rng = np.random.default_rng(0)
    results = simulate_results(rng, ("max", "moment"), seed_count=4, image_count=200_000, seed_std=0.2, image_std=0)
    errors = [[run["test_error"] for run in results["runs"] if run["pool"] == pool] for pool in ("moment", "max")]
    expected = tuple(ttest_rel(*errors).confidence_interval())
    [difference] = compute_differences(results)
    actual = (difference.mean - difference.margin, difference.mean + difference.margin)
    assert actual == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(("discordant_count", "expected"), [(0, False), (5, False), (6, True)])
def test_significance_with_many_seeds_matches_exact_sign_test(discordant_count, expected):
    results = make_results({"max": [range(discordant_count)] * 100, "moment": [[]] * 100})
    [difference] = compute_differences(results)
    assert difference.is_significant == expected
    assert difference.mean == pytest.approx(-discordant_count / 10)
    assert difference.margin > 0.25


def test_bonferroni_correction_widens_intervals():
    misclassified = {"max": [range(6)] * 3, "moment": [[]] * 3}
    assert "significantly better" in format_verdict(make_results(misclassified))
    misclassified["avg"] = [range(6)] * 3
    assert "significantly better" not in format_verdict(make_results(misclassified))


@pytest.mark.parametrize(
    ("misclassified", "expected"),
    [
        pytest.param(
            {"avg": [HIGH_ERROR] * 2, "max": [MEDIUM_ERROR] * 2, "moment": [LOW_ERROR] * 2},
            "Moment pooling is significantly better than max pooling by 4.00 points of test error; "
            "avg pooling is significantly worse than max pooling by 4.00 points of test error.",
            id="significant",
        ),
        pytest.param(
            {"max": [MEDIUM_ERROR] * 3, "avg": [MEDIUM_ERROR] * 3, "moment": [LOW_ERROR, MEDIUM_ERROR, HIGH_ERROR]},
            "Avg and moment pooling show no significant difference from max pooling.",
            id="nonsignificant",
        ),
        pytest.param(
            {"max": [HIGH_ERROR], "avg": [LOW_ERROR], "moment": [LOW_ERROR]},
            "One seed is not enough to test whether avg or moment pooling differs from max pooling.",
            id="one_seed",
        ),
        pytest.param(
            {"avg": [LOW_ERROR] * 2, "moment": [LOW_ERROR] * 2},
            "Moment pooling shows no significant difference from avg pooling.",
            id="no_max_pooling",
        ),
        pytest.param(
            {"max": [HIGH_ERROR, MEDIUM_ERROR, MEDIUM_ERROR], "moment": [None, LOW_ERROR, LOW_ERROR]},
            "Moment pooling is significantly better than max pooling by 4.00 points of test error; "
            "runs of moment diverged and are excluded.",
            id="diverged_run",
        ),
        pytest.param(
            {"moment": [LOW_ERROR, MEDIUM_ERROR]},
            "With moment pooling the test error is 3.00%, and there is no other pooling to compare it with.",
            id="one_pooling",
        ),
        pytest.param({"max": [None]}, "No run finished, so there is nothing to compare.", id="no_finished_run"),
    ],
)
def test_format_verdict(misclassified, expected):
    assert format_verdict(make_results(misclassified)) == expected


def test_balanced_error_can_reverse_verdict():
    results = make_results({"max": [range(900, 1000)] * 3, "moment": [range(180)] * 3})
    expected = "Moment pooling is significantly worse than max pooling by 8.00 points of test error"
    assert expected in format_verdict(results)
    results["data"]["test_labels"] = [[0] * 900 + [1] * 100]
    assert "significantly better than max pooling by 40.00 points of balanced test error" in format_verdict(results)


def test_balanced_error_with_folds_that_lack_minority_class():
    # Every image of class 1 is misclassified, and folds 1 and 2 have none.
    results = make_results({"max": [range(90, 100), [], [], range(95, 100)]}, images=100)
    results["data"]["folds"] = [100] * 4
    results["data"]["test_labels"] = [[0] * (100 - count) + [1] * count for count in (10, 0, 0, 5)]
    for run in results["runs"]:
        run["fold"] = run["seed"]
    assert "the balanced test error is 50.00%" in format_verdict(results)


def test_balanced_margin_exceeds_weight_of_one_minority_image():
    results = make_results({"max": [range(100)] * 5, "moment": [[]] * 5})
    results["data"]["test_labels"] = [[0] * 997 + [1] * 3]
    minority_image_points = 50 / 3
    [difference] = compute_differences(results)
    assert difference.margin > minority_image_points
    assert 5 < difference.gain < minority_image_points
