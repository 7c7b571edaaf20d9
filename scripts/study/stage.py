"""The arguments with which the study runs one stage of one task."""

from pathlib import Path
from typing import NamedTuple


class StageConfig(NamedTuple):
    """The runs of one stage: each pooling config in `pools`, with each seed in `seeds`."""

    data_directory: Path
    output_directory: Path
    pools: list[str]
    seeds: range
    hyperparameters: dict[str, float]  # "lr" and "weight_decay", for the pooling configs that do not set them
    is_test: bool  # the other stages evaluate on validation data
