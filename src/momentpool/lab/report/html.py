"""Renders report.html, a self-contained file with no scripts and no network requests."""

import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from ..config.defaults import get_unused_settings
from ..config.pooling import POOL_NAMES_WITH_STRENGTH, get_pool_name
from ..config.recipes import Recipe
from ..data.summary import ClassSummary
from ..errors import format_option_name
from ..serialization.results import Results, is_trial
from .advice import format_advice
from .chart_style import get_pool_style
from .charts import encode_data_uri, render_difference_chart, render_error_charts
from .confusion import build_confusion_matrices
from .intervals import CONFIDENCE_LEVEL
from .metrics import Metric, get_noise_metric, get_primary_metric
from .statistics import compute_differences, group_runs_by_pool, select_baseline
from .summary_table import format_summary_columns, format_table_notes
from .timing import compute_median_seconds
from .verdict_text import format_confidence_interval, format_divergence_notes, format_verdict


class _DifferenceSection(NamedTuple):
    """The table and the chart of the differences from the baseline in one metric."""

    metric: Metric
    rows: list[tuple[str, int, str, str]]  # pooling, seed count, mean difference and confidence interval
    chart: str  # a data URI


def render_report(results: Results, classes: Sequence[ClassSummary] = ()) -> str:
    """Return the HTML for `results`, which must have a finished run. `classes` supplies the example images."""
    loader = PackageLoader(__package__, "templates")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    columns = format_summary_columns(results)
    context = {
        "results": results,
        "first_run": results["runs"][0],
        "verdict": format_verdict(results),
        "advice": format_advice(results),
        "warnings": format_divergence_notes(results),
        "summary_headers": list(columns),
        "summary_rows": list(zip(*columns.values(), strict=True)),
        "summary_notes": format_table_notes(results),
        "baseline": select_baseline(results),
        "confidence_level": f"{CONFIDENCE_LEVEL:.0%}",
        "difference_sections": _build_difference_sections(results),
        "median_seconds": compute_median_seconds(results),
        "get_pool_style": get_pool_style,
    }
    if is_trial(results):
        return environment.get_template("trial.html.jinja").render(context, metric=get_primary_metric(results))
    return environment.get_template("compare.html.jinja").render(
        context,
        split=results["data"]["scored_on"],
        error_charts=render_error_charts(results),
        classes=classes,
        encode_png=_encode_png,
        confusion_matrices=build_confusion_matrices(results),
        settings=_collect_effective_settings(results),
    )


def _build_difference_sections(results: Results) -> list[_DifferenceSection]:
    sections = []
    for metric in (get_primary_metric(results), get_noise_metric(results)):
        if metric is None:
            continue
        differences = [difference for difference in compute_differences(results, metric) if difference.has_interval]
        if not differences:
            continue
        rows = []
        for difference in differences:
            mean = metric.format_value(difference.mean, signed=True)
            rows.append((difference.pool, difference.seed_count, mean, format_confidence_interval(difference)))
        chart = render_difference_chart(differences, select_baseline(results))
        sections.append(_DifferenceSection(metric, rows, chart))
    return sections


def _encode_png(image: np.ndarray) -> str:
    """Return a data URI for a uint8 `image` of shape (height, width, channels)."""
    is_grayscale = image.shape[2] == 1
    buffer = io.BytesIO()
    Image.fromarray(image[..., 0] if is_grayscale else image).save(buffer, format="PNG")
    return encode_data_uri("image/png", buffer.getvalue())


def _collect_effective_settings(results: Results) -> dict[str, object]:
    """Return the settings that affected the runs, by CLI option. One that varies is listed for each pooling."""
    recipes = {pool: runs[0]["recipe"] for pool, runs in group_runs_by_pool(results).items()}
    first_recipe = next(iter(recipes.values()))
    unused_names = get_unused_settings(Recipe(**first_recipe))
    settings: dict[str, object] = {}
    for name in first_recipe:
        values_by_pool = {
            pool: recipe.get(name, getattr(Recipe, name))
            for pool, recipe in recipes.items()
            if get_pool_name(pool) in POOL_NAMES_WITH_STRENGTH or name not in ("strength", "ramp")
        }
        distinct_values = set(values_by_pool.values())
        option = format_option_name(name)
        if len(distinct_values) > 1:
            settings[option] = "; ".join(f"{value} for {pool}" for pool, value in values_by_pool.items())
        elif distinct_values - {""} and name not in unused_names:
            settings[option] = distinct_values.pop()
    return settings
