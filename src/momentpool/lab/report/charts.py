"""The report's charts, as SVG data URIs. The only user-supplied text in them is validated pooling config names."""

import base64
import io

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..config.pooling import get_pool_name
from ..serialization.results import Results
from .chart_style import GRID_COLOR, ZERO_LINE_COLOR, get_pool_style
from .metrics import RunRecord
from .statistics import Difference, group_runs_by_pool

_LINE_STYLES = ("-", "--", ":", "-.")
_CURVE_KEYS = ("test_error", "running_train_error")
_WIDTH_INCHES = 4.6
_MAX_SHORT_LABEL_LENGTH = 11  # for three legend entries to fit in a row


def render_error_charts(results: Results) -> dict[str, str]:
    """Plot error by epoch, as in the paper's figure 5, and return a chart for each key of a run's "curves".

    The charts share their y-axis limits, so that the generalization gap is visible.
    """
    runs_by_pool = group_runs_by_pool(results)
    max_error = 0.0
    for runs in runs_by_pool.values():
        # The errors of the first quarter of training would compress the rest of the curve.
        first_epoch = (runs[0]["epochs"] + 2) // 4
        for key in _CURVE_KEYS:
            mean_errors = np.mean([run["curves"][key] for run in runs], axis=0)
            max_error = max(max_error, mean_errors[first_epoch:].max())
    y_limit = min(1.5 * max_error, 100) or 1
    return {key: _render_error_chart(runs_by_pool, key, y_limit) for key in _CURVE_KEYS}


def _render_error_chart(runs_by_pool: dict[str, list[RunRecord]], key: str, y_limit: float) -> str:
    figure, axes = _create_figure(height=3.2 + 0.15 * len(runs_by_pool))
    for pool, runs in runs_by_pool.items():
        style = get_pool_style(pool)
        errors = np.array([run["curves"][key] for run in runs])
        epochs = np.arange(1, errors.shape[1] + 1)
        mean = errors.mean(axis=0)
        if len(runs) > 1:
            std = errors.std(axis=0, ddof=1)
            axes.fill_between(epochs, mean - std, mean + std, color=style.color, alpha=0.18, linewidth=0)
        axes.plot(
            epochs,
            mean,
            color=style.color,
            marker=style.marker,
            linestyle=_select_line_style(pool, list(runs_by_pool)),
            markersize=4,
            markevery=max(1, len(epochs) // 10),
            label=pool,
        )
    axes.set(xlabel="Epoch", ylabel="Error, %", ylim=(-0.02 * y_limit, y_limit))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    has_short_labels = max(map(len, runs_by_pool)) <= _MAX_SHORT_LABEL_LENGTH
    figure.legend(frameon=False, loc="outside lower center", ncols=3 if has_short_labels else 1)
    return _encode_svg(figure)


def _select_line_style(pool: str, pools: list[str]) -> str:
    """Distinguish `pool` from the other configs of its method in `pools`, which have the same color."""
    same_method = [other for other in pools if get_pool_name(other) == get_pool_name(pool)]
    return _LINE_STYLES[same_method.index(pool) % len(_LINE_STYLES)]


def render_difference_chart(differences: list[Difference], baseline: str) -> str:
    """Plot each difference from `baseline` with its confidence interval, which must be finite."""
    labels = [difference.pool.replace(":", "\n") for difference in differences]
    row_height = 0.35 + 0.15 * max(label.count("\n") for label in labels)
    figure, axes = _create_figure(height=0.9 + len(labels) * row_height)
    axes.axvline(0, color=ZERO_LINE_COLOR, linewidth=1)
    for row, difference in enumerate(differences):
        style = get_pool_style(difference.pool)
        axes.errorbar(difference.mean, row, xerr=difference.margin, capsize=4, color=style.color, marker=style.marker)
    x_limit = 1.1 * max(abs(difference.mean) + difference.margin for difference in differences) or 1
    axes.set_yticks(range(len(differences)), labels)
    axes.set(xlim=(-x_limit, x_limit), ylim=(len(differences) - 0.5, -0.5))
    # The name of a baseline with settings is too long for the axis label.
    suffix = f" than {baseline}" if baseline == get_pool_name(baseline) else ""
    if differences[0].metric.higher_is_better:
        axes.set_xlabel(f"← worse{suffix}     better{suffix} →")
    else:
        axes.set_xlabel(f"← better{suffix}     worse{suffix} →")
    axes.xaxis.set_major_locator(MaxNLocator(nbins=5, symmetric=True))
    return _encode_svg(figure)


def _create_figure(height: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(_WIDTH_INCHES, height), layout="constrained")
    axes = figure.subplots()
    axes.grid(color=GRID_COLOR)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _encode_svg(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return encode_data_uri("image/svg+xml", buffer.getvalue())


def encode_data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
