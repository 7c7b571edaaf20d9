"""The study's Markdown tables and summary.md, for whichever stages are finished."""

from collections.abc import Iterable
from pathlib import Path

from momentpool.lab.report.intervals import ALPHA
from momentpool.lab.report.statistics import Difference
from momentpool.lab.report.summary_table import MISSING_VALUE
from momentpool.lab.reproduce.tables import format_markdown_table

from .chart import CHART_FILE, draw_gain_chart
from .comparisons import TaskComparison, compute_task_comparisons, list_compared_pools
from .plan import CANDIDATE_CONFIGS, TASKS, VARIANT_CONFIGS
from .selection import (
    ScoreTable,
    Selection,
    compute_mean_score,
    compute_stage_scores,
    compute_validation_gains,
    is_stage_finished,
    read_selection,
    select_hyperparameters,
)

SUMMARY_FILE = "summary.md"


def format_study_tables(study_directory: Path) -> dict[str, str]:
    """Return the non-empty tables, by the names that the markers in docs/accuracy.md use."""
    tables = {"map-tuning": _format_tuning_table(study_directory)}
    selection = read_selection(study_directory)
    if selection:
        gains = compute_validation_gains(study_directory)
        comparisons = compute_task_comparisons(study_directory)
        candidates = [pool for pool in CANDIDATE_CONFIGS if pool != "max"]
        tables["map-choice"] = _format_validation_table(gains, candidates, selection)
        tables["map-ideas"] = _format_variant_table(gains, selection)
        tables["map-test"] = _format_test_table(comparisons)
        tables["default-strength"] = _format_interval_table(comparisons, selection["moment"])
    return {name: table for name, table in tables.items() if table}


def _format_tuning_table(study_directory: Path) -> str:
    rows = []
    for task in TASKS:
        if not is_stage_finished(study_directory, task, "tune", task.tuning_configs):
            continue
        scores = compute_stage_scores(study_directory, task, "tune")
        values = [abs(compute_mean_score(scores, pool)) for pool in task.tuning_configs]  # errors are negated
        rows.append(
            [
                task.title,
                task.seed_counts["tune"],
                _join_numbers(task.grid.learning_rates, ", "),
                _join_numbers(task.grid.weight_decays, ", "),
                _join_numbers(select_hyperparameters(study_directory, task).values(), " and "),
                f"{min(values):.1f} to {max(values):.1f}",
            ]
        )
    headers = ["Task", "Seeds", "Learning rates", "Weight decays", "Selected", "Validation metric over the grid, %"]
    return format_markdown_table(headers, rows)


def _join_numbers(numbers: Iterable[float], separator: str) -> str:
    return separator.join(f"{number:g}" for number in numbers)


def _format_variant_table(gains: ScoreTable, selection: Selection) -> str:
    variant_gains = {title: scores for title, scores in gains.items() if scores.keys() >= set(VARIANT_CONFIGS)}
    if not variant_gains:
        return ""
    pools = list(dict.fromkeys([selection["moment"], "moment", *VARIANT_CONFIGS]))
    return _format_validation_table(variant_gains, pools, selection)


def _format_validation_table(gains: ScoreTable, pools: list[str], selection: Selection) -> str:
    """Format the validation gains of `pools`, with the selected configs in bold."""
    rows = []
    for pool in pools:
        label = _format_bold_if(f"`{pool}`", pool in selection.values())
        cells = [f"{scores[pool]:+z.1f}" for scores in gains.values()]
        rows.append([label, *cells, f"{compute_mean_score(gains, pool):+z.2f}"])
    return format_markdown_table(["Gain on validation data, points", *gains, "Mean"], rows)


def _format_test_table(comparisons: list[TaskComparison]) -> str:
    """Format each gain with the half-width of its confidence interval, in bold if it is significant."""
    pools = list_compared_pools(comparisons)
    rows = []
    for comparison in comparisons:
        cells = [_format_gain(comparison.differences.get(pool)) for pool in pools]
        rows.append([comparison.title, comparison.seed_count, f"{comparison.baseline_value:.1f}", *cells])
    return format_markdown_table(["Task", "Seeds", "`max`, %", *(f"`{pool}`" for pool in pools)], rows)


def _format_gain(difference: Difference | None) -> str:
    if difference is None:
        return MISSING_VALUE
    return _format_bold_if(f"{difference.gain:+z.1f} ± {difference.margin:.1f}", difference.is_significant)


def _format_interval_table(comparisons: list[TaskComparison], pool: str) -> str:
    """Format the gain of `pool` on each task, with and without the Bonferroni correction of its interval."""
    rows = []
    for comparison in comparisons:
        difference = comparison.differences.get(pool)
        if difference:
            adjusted = _format_interval(difference.gain, difference.margin)
            unadjusted = _format_interval(difference.gain, difference.variance.compute_margin(ALPHA))
            rows.append([comparison.title, difference.seed_count, f"{difference.gain:+z.2f}", adjusted, unadjusted])
    headers = ["Task", "Seeds", "Gain over `max`, points", "95% confidence interval, Bonferroni-adjusted", "Unadjusted"]
    return format_markdown_table(headers, rows)


def _format_interval(gain: float, margin: float) -> str:
    return _format_bold_if(f"{gain - margin:+z.2f} to {gain + margin:+z.2f}", abs(gain) > margin)


def _format_bold_if(text: str, condition: bool) -> str:
    return f"**{text}**" if condition else text


def write_summary(study_directory: Path) -> Path:
    """Redraw the chart, write summary.md, and return its path."""
    draw_gain_chart(study_directory)
    blocks = ["# Accuracy study", *format_study_tables(study_directory).values()]
    if (study_directory / CHART_FILE).exists():
        blocks.append(f"![Gains over max pooling]({CHART_FILE})")
    path = study_directory / SUMMARY_FILE
    path.write_text("\n\n".join(blocks) + "\n", encoding="utf-8")
    return path
