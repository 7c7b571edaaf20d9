"""Markdown tables of the results in an output directory, beside the paper's errors."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean

from ..report.metrics import get_primary_metric
from ..report.statistics import Difference, compute_differences, group_runs_by_pool, select_baseline
from ..report.summary_table import MISSING_VALUE, format_mean_and_std
from ..report.timing import compute_median_seconds, format_timing_notes
from ..report.verdict_text import format_confidence_interval, format_verdict, join_names
from ..serialization.results import Job, Results, read_results_if_present
from .experiments import EXPERIMENTS_BY_NAME, PAPER_ERRORS, get_paper_errors
from .robustness import NOISE_STDS, SHIFT_PIXELS, Probe, read_probes


def read_experiment_results(output_directory: Path) -> dict[str, Results]:
    """Return the results by experiment name, omitting the experiments that have none."""
    stored = {name: read_results_if_present(output_directory / name) for name in EXPERIMENTS_BY_NAME}
    return {name: results for name, results in stored.items() if results}


def format_all_tables(output_directory: Path) -> dict[str, str]:
    """Return the non-empty tables by name: "headline", "choices", "robustness", "evaluation" and each experiment."""
    main_results = {}
    tuning_results = {}
    for name, results in read_experiment_results(output_directory).items():
        if EXPERIMENTS_BY_NAME[name].is_tuning:
            tuning_results[name] = results
        else:
            main_results[name] = results
    tables = {
        "headline": _format_overview_table(main_results),
        "choices": _format_tuning_table(output_directory, tuning_results),
        **{name: _format_experiment_table(name, results) for name, results in main_results.items()},
        "robustness": _format_robustness_table(output_directory),
        "evaluation": _format_evaluation_table(output_directory, list(main_results)),
    }
    return {name: table for name, table in tables.items() if table}


def format_markdown_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a Markdown table, or an empty string if there are no `rows`."""
    body = [_format_markdown_row(row) for row in rows]
    if not body:
        return ""
    separator = "|---" * len(headers) + "|"
    return "\n".join([_format_markdown_row(headers), separator, *body])


def _format_markdown_row(cells: Sequence[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def _format_error(error: float | None) -> str:
    return MISSING_VALUE if error is None else f"{error:.2f}"


def _format_overview_table(results_by_name: dict[str, Results]) -> str:
    pools = ("avg", "max", "moment", "stochastic")
    rows = []
    for name, results in results_by_name.items():
        runs_by_pool = group_runs_by_pool(results)
        seed_counts = sorted({len(runs) for runs in runs_by_pool.values()})
        row = [EXPERIMENTS_BY_NAME[name].title, results["settings"]["epochs"], "-".join(map(str, seed_counts))]
        for pool in pools:
            runs = runs_by_pool.get(pool)
            cell = _format_error(fmean(run["test_error"] for run in runs) if runs else None)
            paper_error = get_paper_errors(name, pool).test
            row.append(cell if paper_error is None else f"{cell} ({paper_error:.2f})")
        rows.append(row)
    return format_markdown_table(["Test error, % (the paper's)", "Epochs", "Seeds", *pools], rows)


def _format_experiment_table(name: str, results: Results) -> str:
    """Return a row for each pooling, followed by a paragraph with the verdict and the hardware."""
    metric = get_primary_metric(results)
    differences = {difference.pool: difference for difference in compute_differences(results)}
    epoch_seconds = compute_median_seconds(results)
    epoch_count = results["settings"]["epochs"]

    headers = ["Pooling", "Seeds", "Train error, %", "Test error, %"]
    headers.append(f"Difference from {select_baseline(results)} (95% confidence interval)")
    if name in PAPER_ERRORS:
        headers += ["Paper's train error", "Paper's test error"]
    headers.append("Training, s")

    rows = []
    for pool, runs in group_runs_by_pool(results).items():
        row = [
            pool,
            len(runs),
            format_mean_and_std([run["train_error"] for run in runs], metric),
            format_mean_and_std([run["test_error"] for run in runs], metric),
            _format_difference(differences.get(pool)),
        ]
        if name in PAPER_ERRORS:
            paper_errors = get_paper_errors(name, pool)
            row += [_format_error(paper_errors.train), _format_error(paper_errors.test)]
        row.append(f"{epoch_seconds[pool] * epoch_count:.1f}" if pool in epoch_seconds else MISSING_VALUE)
        rows.append(row)
    sentences = [format_verdict(results), _format_hardware_note(results), *format_timing_notes(results)]
    return f"{format_markdown_table(headers, rows)}\n\n{' '.join(sentences)}"


def _format_difference(difference: Difference | None) -> str:
    if difference is None:
        return MISSING_VALUE
    mean = f"{difference.mean:+.2f}"
    return f"{mean} ({format_confidence_interval(difference)})" if difference.has_interval else mean


def _format_hardware_note(results: Results) -> str:
    """Name every processor and torch version that trained a run, or the part of one before it was resumed."""
    descriptions = []
    for run in results["runs"]:
        for segment in [*run.get("earlier_hardware", []), run]:
            descriptions.append(f"{segment['hardware']['name']} (torch {segment['versions']['torch']})")
    return f"Run on {join_names(list(dict.fromkeys(descriptions)))}."


def _format_probe_errors(probes: dict[Job, Probe], pool: str, conditions: Sequence[str]) -> list[str]:
    """Format the mean error of the models of `pool` under each of `conditions`."""
    errors_by_seed = [probe["errors"] for job, probe in probes.items() if job.pool == pool]
    cells = []
    for condition in conditions:
        is_measured = bool(errors_by_seed) and condition in errors_by_seed[0]
        cells.append(_format_error(fmean(errors[condition] for errors in errors_by_seed) if is_measured else None))
    return cells


def _format_tuning_table(output_directory: Path, results_by_name: dict[str, Results]) -> str:
    rows = []
    for name, results in results_by_name.items():
        errors = {run["pool"]: run["test_error"] for run in results["runs"]}
        row = [EXPERIMENTS_BY_NAME[name].title, _format_error(errors.get("max")), _format_error(errors.get("moment"))]
        row += _format_probe_errors(read_probes(output_directory / name), "moment", ["nearest", "sample"])
        rows.append(row)
    headers = ["Validation error, %", "max", "moment", 'with `eval_mode="nearest"`', 'with `eval_mode="sample"`']
    return format_markdown_table(headers, rows)


def _format_robustness_table(output_directory: Path) -> str:
    conditions = ["plain"]
    conditions += [f"noise {std}" for std in NOISE_STDS]
    conditions += [f"shift {pixels}" for pixels in SHIFT_PIXELS]
    rows = []
    for name in ("cifar10-short", "cifar10"):
        probes = read_probes(output_directory / name)
        for pool, model_count in Counter(job.pool for job in probes).items():
            label = f"{EXPERIMENTS_BY_NAME[name].title}, {pool}"
            rows.append([label, model_count, *_format_probe_errors(probes, pool, conditions)])
    return format_markdown_table(["Test error, %", "Models", *conditions], rows)


def _format_evaluation_table(output_directory: Path, experiment_names: list[str]) -> str:
    rows = []
    for name in experiment_names:
        probes = read_probes(output_directory / name)
        if probes:
            row = [EXPERIMENTS_BY_NAME[name].title, len({job.seed for job in probes})]
            row += _format_probe_errors(probes, "moment", ["expected", "nearest", "sample", "before ReLU"])
            row += _format_probe_errors(probes, "max", ["plain", "converted"])
            rows.append(row)
    moment_headers = ['Moment model: `"expected"`', '`"nearest"`', '`"sample"`', "pooling before ReLU"]
    return format_markdown_table(["Test error, %", "Seeds", *moment_headers, "Max model", "after `convert`"], rows)
