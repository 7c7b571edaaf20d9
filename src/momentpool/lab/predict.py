"""`momentpool predict`: classifies image files with a trained model."""

import csv
import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .console import escape_controls
from .data.discovery.file_tree import walk_files
from .data.discovery.name_patterns import is_image_name
from .data.images.loader import read_images
from .errors import LabError
from .models import TrainedModel

_MAX_CHUNK_BYTES = 200_000_000  # of decoded images in memory
_FORMULA_PREFIXES = ("=", "+", "-", "@")


class Prediction(NamedTuple):
    """The most probable class of one image.

    Attributes:
        image: The path of the image file.
        class_name: The name of the class.
        probability: The model's probability for that class, from 0 to 1.
    """

    image: Path
    class_name: str
    probability: float


def predict(model: TrainedModel, images: Sequence[str | Path]) -> list[Prediction]:
    """Classify image files, with the preprocessing that `model` was trained with.

    Args:
        model: A result of `load_model` or `Comparison.model`.
        images: Paths of image files, or of directories to search recursively.

    Returns:
        One prediction per image file, in the order of `images`.

    Raises:
        LabError: If a file cannot be read as an image, or a directory contains no images.

    Example:
        >>> for prediction in predict(load_model("runs/pets"), ["cat.jpg", "new_photos"]):  # doctest: +SKIP
        ...     print(prediction.image, prediction.class_name, prediction.probability)
    """
    files = [file for path in images for file in _list_image_files(Path(path))]
    chunk_size = _MAX_CHUNK_BYTES // math.prod(model.image_shape)
    predictions = []
    for start in range(0, len(files), chunk_size):
        chunk_files = files[start : start + chunk_size]
        pixels = read_images(chunk_files, model.image_shape, model.preparation)
        for file, probabilities in zip(chunk_files, model.probabilities(pixels), strict=True):
            class_name = model.class_names[probabilities.argmax()]
            predictions.append(Prediction(file, class_name, float(probabilities.max())))
    return predictions


def format_lines(predictions: list[Prediction]) -> str:
    """Format one prediction per line, for a terminal."""
    lines = (f"{image}: {class_name} ({probability:.1%})" for image, class_name, probability in predictions)
    return "".join(f"{escape_controls(line)}\n" for line in lines)


def format_csv(predictions: list[Prediction]) -> str:
    """Format the predictions as CSV, with a header row."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(["image", "class", "probability"])
    for image, class_name, probability in predictions:
        writer.writerow([_escape_csv_field(str(image)), _escape_csv_field(class_name), f"{probability:.4f}"])
    return buffer.getvalue()


def _escape_csv_field(text: str) -> str:
    """Escape formulas, which a spreadsheet would evaluate, and control characters, which a terminal would interpret."""
    escaped = escape_controls(text)
    return f"'{escaped}" if escaped.lstrip().startswith(_FORMULA_PREFIXES) else escaped


def _list_image_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = [path.joinpath(*parts) for parts in walk_files(path) if is_image_name(parts[-1])]
    if not files:
        raise LabError(f"There are no images in {path}.")
    return files
