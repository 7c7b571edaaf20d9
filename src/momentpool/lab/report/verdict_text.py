"""The verdict and the outcomes of single runs, as text for the terminal and the report. See docs/experiments.md."""

from collections.abc import Sequence
from statistics import fmean

from ..serialization.results import Results, is_trial
from .metrics import RunRecord, get_primary_metric
from .statistics import (
    Difference,
    compute_differences,
    find_seed_error,
    group_runs_by_pool,
    has_single_test_group,
    select_baseline,
)


def format_verdict(results: Results) -> str:
    """Return one sentence that says which poolings differ significantly from the baseline."""
    if not results["runs"]:
        return "No run finished, so there is nothing to compare."
    clauses = [_format_comparisons(results)]
    diverged_pools = list(dict.fromkeys(run["pool"] for run in results["diverged"]))
    if diverged_pools:
        clauses.append(f"runs of {join_names(diverged_pools)} diverged and are excluded")
    leakage = results["data"].get("leak")
    if leakage:
        clauses.append(f"but {leakage}, so the errors are likely to be underestimated")
    return "; ".join(clauses) + "."


def _format_comparisons(results: Results) -> str:
    baseline = select_baseline(results)
    runs_by_pool = group_runs_by_pool(results)
    if len(runs_by_pool) == 1:
        metric = get_primary_metric(results)
        value = metric.format_value(fmean(map(metric.compute_value, runs_by_pool[baseline])))
        unit = "%" if metric.is_error_rate else ""
        return (
            f"With {baseline} pooling the {metric.name} is {value}{unit}, "
            "and there is no other pooling to compare it with"
        )
    seed_error = find_seed_error(results)
    if seed_error:
        return f"There is no verdict: {seed_error}"
    differences = compute_differences(results)
    if has_single_test_group(differences):
        return "There is no verdict: all the test examples belong to one group"

    tested = {difference.pool: difference for difference in differences if difference.seed_count > 1}
    significant = [difference for difference in tested.values() if difference.is_significant]
    significant.sort(key=lambda difference: -difference.gain)
    clauses = [_format_significant_difference(difference, baseline) for difference in significant]
    nonsignificant_pools = [pool for pool, difference in tested.items() if not difference.is_significant]
    if nonsignificant_pools:
        verb = "shows" if len(nonsignificant_pools) == 1 else "show"
        names = join_names(nonsignificant_pools)
        clauses.append(f"{names} pooling {verb} no significant difference from {baseline} pooling")
    untested_pools = [pool for pool in runs_by_pool if pool != baseline and pool not in tested]
    if untested_pools:
        names = join_names(untested_pools, conjunction="or")
        clauses.append(f"one seed is not enough to test whether {names} pooling differs from {baseline} pooling")
    sentence = "; ".join(clauses)
    # A config such as moment:strength=0.5 is an identifier, which must not be capitalized.
    starts_with_config = ":" in sentence.split()[0]
    return sentence if starts_with_config else sentence[0].upper() + sentence[1:]


def _format_significant_difference(difference: Difference, baseline: str) -> str:
    direction = "better" if difference.gain > 0 else "worse"
    amount = difference.metric.format_named_difference(abs(difference.mean))
    return f"{difference.pool} pooling is significantly {direction} than {baseline} pooling by {amount}"


def format_confidence_interval(difference: Difference) -> str:
    """Format the bounds of the confidence interval: "-0.28 to +0.28"."""
    low = difference.metric.format_value(difference.mean - difference.margin, signed=True)
    high = difference.metric.format_value(difference.mean + difference.margin, signed=True)
    return f"{low} to {high}"


def format_run_outcome(results: Results, run: RunRecord, diverged: bool) -> str:
    """Return a phrase for the progress log, such as "finished with 1.25% test error"."""
    if diverged:
        subject = "the loss is" if "epoch" in run else "the scores are"
        return f"{_format_divergence(run)} ({subject} not finite)"
    if not is_trial(results):
        return f"finished with {run['test_error']:.2f}% {results['data']['scored_on']} error"
    metric = get_primary_metric(results)
    return f"finished with {metric.name} {metric.format_value(metric.compute_value(run))}"


def format_divergence_notes(results: Results) -> list[str]:
    """Return one sentence for each diverged run."""
    return [
        f"{run['pool']}, seed {run['seed']} {_format_divergence(run)} and has no result." for run in results["diverged"]
    ]


def _format_divergence(run: RunRecord) -> str:
    return f"diverged in epoch {run['epoch']}" if "epoch" in run else "diverged"


def join_names(names: Sequence[str], conjunction: str = "and") -> str:
    """Join one or more `names` as "a, b and c"."""
    if len(names) == 1:
        return names[0]
    return f"{', '.join(names[:-1])} {conjunction} {names[-1]}"
