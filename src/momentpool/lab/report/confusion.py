"""Confusion matrices for the report. Class names appear only as HTML text, never in an image."""

import io
from typing import NamedTuple

import numpy as np
from matplotlib.image import imsave

from ..serialization.results import Results
from .charts import encode_data_uri
from .statistics import group_runs_by_pool

_MAX_TABLE_CLASS_COUNT = 20
_TOP_ERROR_COUNT = 5


class Misclassification(NamedTuple):
    """An off-diagonal entry of a confusion matrix."""

    true_class: str
    predicted_class: str
    image_count: int


class ConfusionMatrix(NamedTuple):
    """One pooling's confusion matrix, summed over seeds."""

    counts: np.ndarray  # (true classes, predicted classes)
    intensities: np.ndarray  # the shading of each entry, from 0 to 1
    top_errors: list[Misclassification]
    heatmap: str | None  # a data URI, which replaces the table above _MAX_TABLE_CLASS_COUNT classes


def build_confusion_matrices(results: Results) -> dict[str, ConfusionMatrix]:
    """Return the confusion matrix of each pooling."""
    matrices = {}
    for pool, runs in group_runs_by_pool(results).items():
        counts = np.sum([run["confusion"] for run in runs], axis=0)
        row_fractions = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
        intensities = np.sqrt(row_fractions)  # the square root keeps rare errors visible
        top_errors = _list_top_errors(counts, results["data"]["class_names"])
        heatmap = _render_heatmap(intensities) if len(counts) > _MAX_TABLE_CLASS_COUNT else None
        matrices[pool] = ConfusionMatrix(counts, intensities, top_errors, heatmap)
    return matrices


def _list_top_errors(counts: np.ndarray, class_names: list[str]) -> list[Misclassification]:
    errors = counts - np.diag(counts.diagonal())
    flat_indices = np.argsort(-errors, axis=None, kind="stable")[:_TOP_ERROR_COUNT]
    rows, columns = np.unravel_index(flat_indices, counts.shape)
    return [
        Misclassification(class_names[row], class_names[column], int(errors[row, column]))
        for row, column in zip(rows, columns, strict=True)
        if errors[row, column]
    ]


def _render_heatmap(intensities: np.ndarray) -> str:
    buffer = io.BytesIO()
    imsave(buffer, intensities, vmin=0, vmax=1, cmap="Blues", format="png")
    return encode_data_uri("image/png", buffer.getvalue())
