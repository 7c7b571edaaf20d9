"""The summary table, the verdict and the advice, for the terminal and for Python callers."""

import textwrap
from dataclasses import dataclass
from pathlib import Path

from rich import box
from rich.measure import Measurement
from rich.segment import Segments
from rich.table import Table

from ..console import stdout_console
from ..serialization.results import REPORT_FILE, Results, get_results_path
from .advice import format_advice
from .intervals import CONFIDENCE_LEVEL
from .metrics import Metric, get_noise_metric, get_primary_metric
from .statistics import compute_differences, select_baseline
from .summary_table import EPOCH_TIME_HEADER, GAP_HEADER, POOLING_HEADER, format_summary_columns, format_table_notes
from .verdict_text import format_confidence_interval, format_verdict

_UNLIMITED_WIDTH = 1000
_MIN_HEADER_WIDTH = 8


@dataclass(frozen=True, repr=False)
class ExperimentResult:
    """The result of an experiment: the base class of `Comparison` and `Trial`.

    Args:
        folder: The output directory, which contains results.json and report.html.
        results: The contents of results.json.

    Example:
        >>> outcome = Outcome(Path("out"), {"runs": [], "diverged": []})
        >>> outcome.verdict
        'No run finished, so there is nothing to compare.'
    """

    folder: Path
    results: Results

    @property
    def verdict(self) -> str:
        """One sentence that says which poolings differ significantly from the baseline."""
        return format_verdict(self.results)

    @property
    def advice(self) -> str:
        """The recommended next steps, one paragraph a line. An indented line is code."""
        return "\n".join(format_advice(self.results))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} in {self.folder}: {self.verdict}>"


def print_summary(results: Results, output_directory: Path) -> None:
    """Print the table, the confidence intervals, the verdict and the advice, or nothing if no run finished."""
    if not results["runs"]:
        return
    _print_table(format_summary_columns(results))
    lines = format_table_notes(results)
    lines += _format_difference_lines(results, get_primary_metric(results))
    noise_metric = get_noise_metric(results)
    if noise_metric:
        lines += _format_difference_lines(results, noise_metric, qualifier=", with noise")
    stdout_console.print(*lines, sep="\n")
    stdout_console.print(f"\nReport:  {output_directory / REPORT_FILE}\nResults: {get_results_path(output_directory)}")
    stdout_console.print("", format_verdict(results), "", *format_advice(results), sep="\n")


def _format_difference_lines(results: Results, metric: Metric, qualifier: str = "") -> list[str]:
    baseline = select_baseline(results)
    return [
        f"{difference.pool} minus {baseline}{qualifier}: {metric.format_difference(difference.mean, signed=True)}, "
        f"{CONFIDENCE_LEVEL:.0%} confidence interval {format_confidence_interval(difference)}"
        for difference in compute_differences(results, metric)
        if difference.has_interval
    ]


def _print_table(columns: dict[str, list[str]]) -> None:
    # At an unlimited width the terminal may wrap a line, but Rich never truncates a name or a value.
    options = stdout_console.options.update_width(_UNLIMITED_WIDTH)
    table = _build_table(columns)
    if stdout_console.is_terminal and Measurement.get(stdout_console, options, table).maximum > stdout_console.width:
        table = _build_table(_compact_columns(columns))
    stdout_console.print(Segments(stdout_console.render(table, options)))


def _compact_columns(columns: dict[str, list[str]]) -> dict[str, list[str]]:
    """Drop the gap and time columns, and put each setting of a pooling config on its own line."""
    compact = {header: cells for header, cells in columns.items() if header not in (GAP_HEADER, EPOCH_TIME_HEADER)}
    compact[POOLING_HEADER] = [name.replace(":", ":\n ") for name in columns[POOLING_HEADER]]
    return compact


def _build_table(columns: dict[str, list[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True)
    for header, cells in columns.items():
        width = max(_MIN_HEADER_WIDTH, *map(len, cells))
        wrapped_header = textwrap.fill(header, width, break_long_words=False)
        table.add_column(wrapped_header, justify="left" if header == POOLING_HEADER else "right")
    for row in zip(*columns.values(), strict=True):
        table.add_row(*row)
    return table
