"""The study's forest plot of the gains over tuned max pooling."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from momentpool.lab.report.chart_style import GRID_COLOR, ZERO_LINE_COLOR, get_pool_style
from momentpool.lab.reproduce.figures import save_figure

from .comparisons import TaskComparison, compute_task_comparisons, list_compared_pools

CHART_FILE = "map.png"


def draw_gain_chart(study_directory: Path) -> None:
    """Draw a panel for each pooling config and a row for each task, or nothing if there are no test results."""
    comparisons = compute_task_comparisons(study_directory)
    pools = list_compared_pools(comparisons)
    if not pools:
        return
    figure = Figure(figsize=(2 + 1.6 * len(pools), 1.65 + 0.36 * len(comparisons)), layout="constrained")
    [panels] = figure.subplots(nrows=1, ncols=len(pools), sharex=True, sharey=True, squeeze=False)
    for pool, axes in zip(pools, panels, strict=True):
        _draw_panel(axes, pool, comparisons)
    figure.supxlabel(
        "Gain over tuned max pooling in points (right is better), with Bonferroni-adjusted 95% confidence intervals.\n"
        "A filled marker is a significant difference.",
        fontsize=10,
    )
    save_figure(figure, study_directory / CHART_FILE)


def _draw_panel(axes: Axes, pool: str, comparisons: list[TaskComparison]) -> None:
    color = get_pool_style(pool).color
    axes.axvline(0, color=ZERO_LINE_COLOR, linewidth=1)
    for row, comparison in enumerate(comparisons):
        difference = comparison.differences.get(pool)
        if difference:
            face_color = color if difference.is_significant else "white"
            axes.errorbar(
                difference.gain, row, xerr=difference.margin, fmt="o", color=color, markerfacecolor=face_color
            )
    axes.set_title(pool.replace(":", "\n"), fontsize=10)
    axes.set_yticks(range(len(comparisons)), [comparison.title for comparison in comparisons])
    axes.set_ylim(len(comparisons) - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(nbins=4, steps=[1, 2, 5, 10]))
    axes.grid(color=GRID_COLOR)
    axes.set_axisbelow(True)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
