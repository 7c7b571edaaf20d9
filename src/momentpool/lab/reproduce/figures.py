"""Draws the paper's figures 1, 3, 4, 5 and 6 from the reproduced runs."""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..data.dataset import Dataset
from ..filesystem import write_atomically
from ..report.chart_style import GRID_COLOR, get_pool_style
from ..report.metrics import RunRecord
from ..report.statistics import group_runs_by_pool
from ..serialization.results import Results
from .experiments import PaperErrors, get_paper_errors
from .robustness import FILTER_JOB, read_probes

CAPTIONS = {
    1: "the first layer's filters, trained on CIFAR-10 with moment pooling",
    3: "samples of each dataset",
    4: "moment pooling on CIFAR-10, at two stepsizes",
    5: "the poolings on CIFAR-10",
    6: "the poolings on CIFAR-100",
}
_GRID_COLUMN_COUNT = 16


class _Series(NamedTuple):
    """The runs whose mean is one line of a learning curve figure."""

    label: str
    color: str
    runs: list[RunRecord]
    paper_errors: PaperErrors


def list_figure_paths(output_directory: Path, number: int) -> list[Path]:
    """Return the existing files of the paper's figure `number`."""
    return sorted(output_directory.glob(f"figure{number}*.png"))


def draw_dataset_samples(output_directory: Path, dataset_name: str, dataset: Dataset) -> None:
    """Draw figure 3. Each dataset has its own file, since the experiments can be run one at a time."""
    figure = Figure(figsize=(8, 0.85), layout="constrained")
    axes = figure.subplots()
    _draw_image_grid(axes, dataset.train.images[:_GRID_COLUMN_COUNT])
    axes.set_title(dataset.name, fontsize=9, loc="left")
    save_figure(figure, output_directory / f"figure3-{dataset_name}.png")


def draw_result_figures(output_directory: Path, results_by_name: dict[str, Results]) -> None:
    """Draw those of figures 1, 4, 5 and 6 whose experiments have results."""
    _draw_filters(output_directory / "cifar10", output_directory / "figure1.png")
    _draw_stepsize_curves(results_by_name, output_directory / "figure4.png")
    for name, file_name in [("cifar10", "figure5.png"), ("cifar100", "figure6.png")]:
        if name in results_by_name:
            results = results_by_name[name]
            all_series = [
                _Series(pool, get_pool_style(pool).color, runs, get_paper_errors(name, pool))
                for pool, runs in group_runs_by_pool(results).items()
            ]
            _draw_learning_curves(all_series, results["data"]["name"], output_directory / file_name)


def _draw_filters(experiment_directory: Path, path: Path) -> None:
    probe = read_probes(experiment_directory).get(FILTER_JOB)
    if probe is None or "filters" not in probe:
        return
    filters = np.array(probe["filters"]["values"], dtype=np.uint8).reshape(probe["filters"]["shape"])
    figure = Figure(figsize=(8, 2.1), layout="constrained")
    _draw_image_grid(figure.subplots(), filters)
    save_figure(figure, path)


def _draw_stepsize_curves(results_by_name: dict[str, Results], path: Path) -> None:
    # Both lines are moment pooling, so the short schedule uses another method's color.
    colors = {"cifar10-short": get_pool_style("stochastic").color, "cifar10": get_pool_style("moment").color}
    series_by_label = {}  # --quick gives both experiments the same stepsize, which is drawn once
    for name, color in colors.items():
        results = results_by_name.get(name)
        runs = group_runs_by_pool(results).get("moment") if results else None
        if results and runs:
            label = f"stepsize {results['settings']['stepsize']}"
            series_by_label[label] = _Series(label, color, runs, get_paper_errors(name, "moment"))
    if series_by_label:
        _draw_learning_curves(list(series_by_label.values()), "cifar10, moment pooling", path)


def _draw_learning_curves(all_series: list[_Series], subtitle: str, path: Path) -> None:
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    train_axes, test_axes = figure.subplots(nrows=1, ncols=2)
    _draw_panel(train_axes, all_series, key="running_train_error", title=f"Running train error ({subtitle})")
    _draw_panel(test_axes, all_series, key="test_error", title=f"Test error ({subtitle})")
    test_axes.plot([], "o", color="gray", fillstyle="none", label="the paper's result")
    figure.legend(*test_axes.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    save_figure(figure, path)


def _draw_panel(axes: Axes, all_series: list[_Series], key: str, title: str) -> None:
    """Plot the mean of `run["curves"][key]` for each series, with the paper's error at the last epoch."""
    y_limits = []
    for series in all_series:
        errors = np.mean([run["curves"][key] for run in series.runs], axis=0)
        epoch_count = len(errors)
        axes.plot(np.arange(1, epoch_count + 1), errors, color=series.color, label=series.label, linewidth=1.2)
        y_limits.append(errors[epoch_count // 25])  # the errors of earlier epochs would compress the rest
        paper_error = series.paper_errors.test if key == "test_error" else series.paper_errors.train
        if paper_error is not None:
            axes.plot(epoch_count, paper_error, "o", color=series.color, fillstyle="none", clip_on=False)
    axes.set_title(title, fontsize=9)
    axes.set(xlabel="Epoch", ylabel="Error, %")
    axes.set_ylim(top=1.05 * max(y_limits))
    axes.grid(color=GRID_COLOR)


def _draw_image_grid(axes: Axes, images: np.ndarray) -> None:
    """Tile uint8 `images` of shape (count, height, width, channels), separated by white lines."""
    empty_tile_count = -len(images) % _GRID_COLUMN_COUNT
    tiles = np.pad(images, [(0, empty_tile_count), (0, 1), (0, 1), (0, 0)], constant_values=255)
    _, height, width, channels = tiles.shape
    tile_rows = tiles.reshape(-1, _GRID_COLUMN_COUNT, height, width, channels)
    grid = tile_rows.swapaxes(1, 2).reshape(-1, _GRID_COLUMN_COUNT * width, channels)
    axes.imshow(grid, cmap="gray", vmin=0, vmax=255, interpolation="nearest")
    axes.set_axis_off()


def save_figure(figure: Figure, path: Path) -> None:
    """Write `figure` to `path` atomically, as a PNG file."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=120)
    write_atomically(path, buffer.getvalue())
