"""`momentpool explain`: the paper's figure 2 for one window of a real image, and that image under each pooling."""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Rectangle

from .data.builtin import MNIST_SAMPLE_NAME
from .data.images.loader import read_image_size, read_images
from .data.images.preprocess import Preprocessing
from .data.loading import load_dataset
from .errors import LabError
from .filesystem import write_new_file
from .nets.pooling import build_pool

_MAX_IMAGE_SIZE = 96  # in a larger image, a window is too small to see
_KERNEL_SIZE = 4
_SUFFICIENT_PROBABILITY = 0.05
_POOL_CAPTIONS = {
    "max": "the maximum",
    "avg": "the mean",
    "stochastic": "sampled by value",
    "moment": "sampled near the centroid",
    "moment-bilinear": "the mean of those samples",
}
_ORANGE = "#d55e00"
_BLUE = "#0072b2"


class ExampleWindow(NamedTuple):
    """One pooling window of an image, with the sampling distribution of moment pooling."""

    top: int
    left: int
    values: np.ndarray
    centroid: np.ndarray  # (row, column) within the window
    probabilities: np.ndarray  # of selecting each element


def explain(image: Path | None, out: Path, *, seed: int = 0) -> Path:
    """Draw a figure that illustrates moment pooling.

    Args:
        image: An image file, or None for a bundled MNIST digit.
        out: The file to create. Its suffix selects PNG, SVG or PDF.
        seed: The seed of the sampling poolings.

    Returns:
        `out`.

    Raises:
        LabError: If `image` is unreadable, or `out` exists or has another suffix.

    Example:
        >>> explain(Path("cat.jpg"), Path("explained.png"))  # doctest: +SKIP
    """
    file_format = out.suffix.lower().removeprefix(".")
    if file_format not in ("png", "svg", "pdf"):
        raise LabError(f"Cannot write {out}: its name must end in .png, .svg or .pdf.")
    write_new_file(out, lambda: _render_figure(image, file_format, seed))
    return out


def select_example_window(pixels: np.ndarray) -> ExampleWindow:
    """Return the window of a grayscale image in which sampling matters most."""
    height, width = pixels.shape
    windows = (
        _analyze_window(pixels, top, left)
        for top in range(0, height - _KERNEL_SIZE + 1, _KERNEL_SIZE)
        for left in range(0, width - _KERNEL_SIZE + 1, _KERNEL_SIZE)
    )
    return max(windows, key=_score_window)


def _analyze_window(pixels: np.ndarray, top: int, left: int) -> ExampleWindow:
    values = pixels[top : top + _KERNEL_SIZE, left : left + _KERNEL_SIZE].astype(float)
    mass = values if values.any() else np.ones_like(values)
    coordinates = np.indices(values.shape)
    centroid = (coordinates * mass).sum(axis=(1, 2)) / mass.sum()
    axis_weights = (1 - abs(coordinates - centroid[:, None, None])).clip(min=0)
    return ExampleWindow(top, left, values, centroid, probabilities=axis_weights.prod(axis=0))


def _score_window(window: ExampleWindow) -> float:
    """Score highest where the centroid's four neighbors differ in value, and none has a negligible probability."""
    neighbor_indices = np.argsort(window.probabilities, axis=None)[-4:]
    min_probability = window.probabilities.flat[neighbor_indices].min()
    return window.values.flat[neighbor_indices].std() * min(min_probability, _SUFFICIENT_PROBABILITY)


def _load_grayscale_pixels(image: Path | None) -> np.ndarray:
    """Return a uint8 array of shape (H, W), resized to between `_KERNEL_SIZE` and `_MAX_IMAGE_SIZE`."""
    if image is None:
        return load_dataset(MNIST_SAMPLE_NAME).train.images[0, ..., 0]
    original_size = read_image_size(image) or (_KERNEL_SIZE, _KERNEL_SIZE)
    scale = min(1, _MAX_IMAGE_SIZE / max(original_size))
    height, width = (max(_KERNEL_SIZE, round(size * scale)) for size in original_size)
    return read_images([image], (height, width, 1), Preprocessing())[0, ..., 0]


def _render_figure(image: Path | None, file_format: str, seed: int) -> bytes:
    pixels = _load_grayscale_pixels(image)
    window = select_example_window(pixels)

    figure = Figure(figsize=(11, 8), dpi=120, layout="constrained")
    top_figure, bottom_figure = figure.subfigures(nrows=2, squeeze=False, height_ratios=(1.75, 1)).flat
    image_axes, window_axes = top_figure.subplots(nrows=1, ncols=2)
    subject = "Your image in grayscale" if image else "An MNIST digit"
    _draw_image(image_axes, pixels, title=f"{subject}, with one window marked")
    image_axes.add_patch(_create_outline(window.top, window.left, size=_KERNEL_SIZE))
    _draw_window(window_axes, window)
    _draw_pooled_images(bottom_figure, pixels, seed)

    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_format, bbox_inches="tight", pad_inches=0.2)
    return buffer.getvalue()


def _draw_window(axes: Axes, window: ExampleWindow) -> None:
    """Draw the window enlarged, with its values, its centroid and the nonzero probabilities."""
    row, column = window.centroid
    title = f"The window's centroid (\N{MULTIPLICATION SIGN}) is at row {row:.2f}, column {column:.2f}"
    _draw_image(axes, window.values, title)
    label_box = {"boxstyle": "round", "color": _ORANGE}
    for (y, x), value in np.ndenumerate(window.values):
        axes.text(x, y - 0.3, f"{value:.0f}", color="white" if value < 128 else "black", ha="center", va="center")
        probability = window.probabilities[y, x]
        if probability:
            axes.add_patch(_create_outline(y, x, size=1))
            label = f"{probability:.1%}"
            axes.text(x, y + 0.3, label, color="white", weight="bold", ha="center", va="center", bbox=label_box)
    axes.plot(column, row, "X", color=_BLUE, markeredgecolor="white", markersize=13, zorder=4)
    axes.set_xticks(range(_KERNEL_SIZE))
    axes.set_yticks(range(_KERNEL_SIZE))
    expected_value = (window.probabilities * window.values).sum()
    axes.set_xlabel(
        "Moment pooling samples a neighbor of the centroid, with these probabilities.\n"
        f"Its mean is {expected_value:.0f}; "
        f"max pooling gives {window.values.max():.0f}, and average pooling {window.values.mean():.0f}."
    )


def _draw_pooled_images(figure: SubFigure, pixels: np.ndarray, seed: int) -> None:
    figure.suptitle(f"The image under each pooling, with {_KERNEL_SIZE}x{_KERNEL_SIZE} windows")
    batch = torch.tensor(pixels, dtype=torch.float32)[None, None]
    all_axes = figure.subplots(nrows=1, ncols=len(_POOL_CAPTIONS))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        for axes, (pool_name, caption) in zip(all_axes, _POOL_CAPTIONS.items(), strict=True):
            pool = build_pool(pool_name, kernel_size=_KERNEL_SIZE, stride=_KERNEL_SIZE)
            _draw_image(axes, pool(batch)[0, 0].numpy(), title=pool_name)
            axes.set_xlabel(caption)


def _draw_image(axes: Axes, pixels: np.ndarray, title: str) -> None:
    axes.imshow(pixels, cmap="gray", vmin=0, vmax=255, interpolation="nearest")
    axes.set_title(title, fontsize=11)
    axes.set(xticks=[], yticks=[])


def _create_outline(top: int, left: int, size: int) -> Rectangle:
    return Rectangle((left - 0.5, top - 0.5), size, size, fill=False, edgecolor=_ORANGE, linewidth=2)
