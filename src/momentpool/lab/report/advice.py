"""The next steps that an experiment's results support."""

from collections import Counter
from itertools import product
from statistics import fmean

import numpy as np

from ..config.pooling import CONVERT_KEYWORDS, POOL_NAMES_WITH_STRENGTH, get_pool_name, parse_pooling_config
from ..config.recipes import Net
from ..formatting import format_truncated_list
from ..serialization.results import Results, get_fold_sizes, is_trial
from .metrics import RunRecord
from .statistics import (
    Difference,
    compute_differences,
    find_seed_error,
    get_alpha_per_comparison,
    group_runs_by_pool,
    has_single_test_group,
    select_baseline,
)
from .verdict_text import join_names

# A model underfits if its train error exceeds both this percentage and this fraction of its test error.
_UNDERFITTING_TRAIN_ERROR = 2.0
_UNDERFITTING_FRACTION = 0.5
_MIN_UNPREDICTED_IMAGES = 5  # test images of a never-predicted class, summed over runs, from which it is reported
_RECOMMENDED_SEED_COUNT = 5
# The search space for a sample size that halves the confidence interval.
_MAX_SEED_COUNT = 30
_MAX_SEED_FACTOR = 4  # applies if it allows more than _MAX_SEED_COUNT
_EXAMPLE_FACTORS = (1, 2, 4, 8, 16, 32)


def format_advice(results: Results) -> list[str]:
    """Return the advice as paragraphs. A paragraph that starts with a space is a line of code."""
    if not results["runs"]:
        return []
    paragraphs = []
    underfitting_advice = []
    if not is_trial(results):
        underfitting_advice = _format_underfitting_advice(results)
        paragraphs = _format_unpredicted_class_advice(results) + underfitting_advice
    if results["diverged"]:
        # The finished runs are a biased sample, so they support no recommendation.
        return [*paragraphs, _format_divergence_advice(results)]
    return paragraphs + _format_recommendation(results, is_underfitting=bool(underfitting_advice))


def _format_divergence_advice(results: Results) -> str:
    runs_by_pool = group_runs_by_pool(results)
    clauses = []
    for pool, diverged_count in Counter(run["pool"] for run in results["diverged"]).items():
        run_count = diverged_count + len(runs_by_pool.get(pool, []))
        clauses.append(f"{pool} pooling in {diverged_count} of {run_count}")
    remedy = "Find the cause" if is_trial(results) else "Lower the learning rate (--lr)"
    return f"Runs diverged: {'; '.join(clauses)}. {remedy}, and compare again before you choose a pooling."


def _format_recommendation(results: Results, *, is_underfitting: bool) -> list[str]:
    """Say which pooling to use, or what is needed before one can be chosen."""
    baseline = select_baseline(results)
    if len(group_runs_by_pool(results)) == 1:
        alternative = "moment" if baseline == "max" else "max"
        return [f"To learn whether the pooling matters, compare {baseline} pooling with {alternative} pooling."]
    if find_seed_error(results):
        return [
            "Let the seed vary the weights and the batches: remove torch.manual_seed from the function, since trial "
            "sets it before each call. For fixed data, use a separate torch.Generator."
        ]
    differences = compute_differences(results)
    if has_single_test_group(differences):
        return ["For a verdict, test on several groups."]
    tested = [difference for difference in differences if difference.has_interval]
    if not tested:
        return [f"For a verdict, run more seeds: {_format_seeds_option(results, _RECOMMENDED_SEED_COUNT)}."]

    improvements = [difference for difference in tested if difference.is_significant and difference.gain > 0]
    if improvements:
        return _format_adoption_advice(results, improvements)
    if is_underfitting:
        return ["Compare again once the model fits its training set, before you choose a pooling."]
    nonsignificant = [difference for difference in tested if not difference.is_significant]
    if not nonsignificant:
        return [f"Keep {baseline} pooling: it was significantly better than every other pooling that you tried."]
    best = max(nonsignificant, key=lambda difference: difference.gain)
    return [
        f"Keep {baseline} pooling, since no other pooling was significantly better.",
        _format_sample_size_advice(results, best),
    ]


def _format_adoption_advice(results: Results, improvements: list[Difference]) -> list[str]:
    """Recommend the best of the significant `improvements`, and say how to apply it."""
    name = max(improvements, key=lambda difference: difference.gain).pool
    config = parse_pooling_config(name)
    sentences = [f"Use {name} pooling."]
    if len(improvements) > 1:
        sentences.append(
            "It has the best mean, but the significantly better poolings were not tested against each other."
        )
    training_settings = [f"{key}={value}" for key, value in config.settings.items() if key not in ("strength", "ramp")]
    training_advice = [f"Train it with {', '.join(training_settings)}."] if training_settings else []

    if config.pool in POOL_NAMES_WITH_STRENGTH:
        sentences.append("In your own code, before training:")
        return [" ".join(sentences), *_format_conversion_code(results, name), *training_advice]
    if config.pool == "avg":
        sentences.append("Replace each nn.MaxPool with nn.AvgPool, with count_include_pad=False.")
    return [" ".join(sentences + training_advice)]


def _format_conversion_code(results: Results, name: str) -> list[str]:
    """Return the calls that give a model the pooling config `name`, with explanatory paragraphs between them."""
    config = parse_pooling_config(name)
    run = group_runs_by_pool(results)[name][0]
    trial_settings = {"strength": run.get("strength", 1)} | config.settings
    settings = run.get("recipe", trial_settings)
    strength = settings.get("strength", 1)
    ramp = settings.get("ramp", 0)

    arguments = ["model"]
    arguments += [f'{key}="{value}"' for key, value in CONVERT_KEYWORDS[config.pool].items()]
    arguments.append(f"strength={strength:g}")
    if any(record.get("swapped_calls") for record in results["runs"]):
        arguments.append("calls=True")
    paragraphs = [f"    model = momentpool.convert({', '.join(arguments)})"]
    if settings.get("model") and settings.get("swap_stride_1", True):
        paragraphs.append("These runs also replaced any max pooling layers with stride 1: list those in names.")
    if ramp:
        paragraphs.append("And before each step:")
        paragraphs.append(f"    momentpool.set_strength(model, {strength:g} * min(step / ({ramp:g} * steps), 1))")
    return paragraphs


def _format_sample_size_advice(results: Results, difference: Difference) -> str:
    """State the smallest significant difference, and the sample size that would halve it."""
    if not difference.margin:
        baseline = select_baseline(results)
        return f"{difference.pool} pooling had exactly the same scores as {baseline} pooling in every run."
    margin = difference.metric.format_named_difference(difference.margin)
    limit = f"These runs cannot detect a difference of less than about {margin}."
    sample_size = _find_sample_size_for_half_margin(results, difference)
    if sample_size is None:
        return limit

    seed_count, example_factor = sample_size
    requirements = []
    if seed_count > difference.seed_count:
        requirements.append(_format_seeds_option(results, seed_count))
    if example_factor > 1:
        example_count = example_factor * sum(get_fold_sizes(results))
        requirements.append(f"about {example_count:,} {_get_example_noun(results)}")
    half_margin = difference.metric.format_difference(difference.margin / 2)
    return f"{limit} To detect {half_margin}, you would need {' and '.join(requirements)}."


def _find_sample_size_for_half_margin(results: Results, difference: Difference) -> tuple[int, int] | None:
    """Return `(seed_count, example_factor)`, preferring more seeds to more examples, or None if none is enough."""
    alpha = get_alpha_per_comparison(results)
    fold_sizes = get_fold_sizes(results)
    has_per_example_scores = fold_sizes[0] > 1
    example_factors = _EXAMPLE_FACTORS if has_per_example_scores else (1,)
    max_seed_count = max(_MAX_SEED_COUNT, _MAX_SEED_FACTOR * difference.seed_count)
    for example_factor, seed_count in product(example_factors, range(difference.seed_count, max_seed_count + 1)):
        variance = difference.variance.extrapolate(
            seed_factor=seed_count / difference.seed_count, group_factor=example_factor, fold_count=len(fold_sizes)
        )
        if variance.compute_margin(alpha) <= difference.margin / 2:
            return seed_count, example_factor
    return None


def _get_example_noun(results: Results) -> str:
    if is_trial(results):
        return "test examples"
    if len(get_fold_sizes(results)) > 1:
        return "images"
    return f"{results['data']['scored_on']} images"


def _format_seeds_option(results: Results, seed_count: int) -> str:
    return f"seeds={seed_count}" if is_trial(results) else f"--seeds {seed_count}"


def _format_underfitting_advice(results: Results) -> list[str]:
    """Return one paragraph if the baseline underfits, and otherwise none."""
    runs_by_pool = group_runs_by_pool(results)
    baseline = select_baseline(results)
    runs = runs_by_pool[baseline]
    train_error = fmean(run["train_error"] for run in runs)
    test_error = fmean(run["test_error"] for run in runs)
    if train_error <= max(_UNDERFITTING_TRAIN_ERROR, _UNDERFITTING_FRACTION * test_error):
        return []
    recipe = runs[0]["recipe"]
    has_width_option = recipe["net"] == Net.MODERN and not recipe.get("model")
    options = "--epochs, --lr or --width" if has_width_option else "--epochs or --lr"
    has_regularizer = any(get_pool_name(name) in POOL_NAMES_WITH_STRENGTH for name in runs_by_pool)
    opening = "A regularizer helps a model that overfits, so first" if has_regularizer else "First"
    return [
        f"The model underfits: with {baseline} pooling its train error is {train_error:.1f}%. "
        f"{opening} try a larger {options}, and evaluate each setting with --validation."
    ]


def _format_unpredicted_class_advice(results: Results) -> list[str]:
    """Return one paragraph if a model never predicts some class, and otherwise none."""
    pools_by_classes: dict[str, list[str]] = {}
    for pool, runs in group_runs_by_pool(results).items():
        classes = _list_unpredicted_classes(runs, results["data"]["class_names"])
        if classes:
            pools_by_classes.setdefault(format_truncated_list(classes), []).append(pool)
    if not pools_by_classes:
        return []
    sentences = [
        f"With {join_names(pools)} pooling the model never predicts {classes}."
        for classes, pools in pools_by_classes.items()
    ]
    sentences.append("Train for longer, or add images of those classes.")
    return [" ".join(sentences)]


def _list_unpredicted_classes(runs: list[RunRecord], class_names: list[str]) -> list[str]:
    """Describe each class that is never predicted in most of `runs`, or in runs with enough of its test images."""
    counts = np.array([run["confusion"] for run in runs])  # (runs, true classes, predicted classes)
    image_counts = counts.sum(axis=2)
    is_tested = image_counts > 0
    is_unpredicted = counts.sum(axis=1) == 0
    is_missed = is_unpredicted & is_tested
    missed_run_counts = is_missed.sum(axis=0)
    has_enough_images = (image_counts * is_missed).sum(axis=0) >= _MIN_UNPREDICTED_IMAGES
    is_missed_in_most_runs = 2 * missed_run_counts > is_tested.sum(axis=0).clip(min=1)

    descriptions = []
    for label in np.flatnonzero(has_enough_images | is_missed_in_most_runs):
        description = repr(class_names[label])
        if not is_unpredicted[:, label].all():
            description += f" (in {missed_run_counts[label]} of {len(runs)} runs)"
        descriptions.append(description)
    return descriptions
