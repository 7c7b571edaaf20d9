"""The image classification tasks, which `compare` runs without a custom training loop."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from momentpool.lab import compare
from momentpool.lab.data.loading import load_dataset

from ..stage import StageConfig

CIFAR_SPLIT_SIZE = 2500  # images in each of the training, validation and test splits
TRASHNET_VALIDATION_SIZE = 400
SMALL_MODEL_OPTIONS = {"width": 16, "stages": 4, "convs": 1, "flip": True}


def run_small_cifar(config: StageConfig) -> None:
    dataset = load_dataset("cifar10", config.data_directory)
    if config.is_test:
        path = config.data_directory / "small-cifar.npz"
        train_size = CIFAR_SPLIT_SIZE
    else:
        path = config.data_directory / "small-cifar-val.npz"
        train_size = 2 * CIFAR_SPLIT_SIZE  # `compare` holds out half of these for validation
    np.savez(
        path,
        x_train=dataset.train.images[:train_size],
        y_train=dataset.train.labels[:train_size],
        x_test=dataset.test.images[:CIFAR_SPLIT_SIZE],
        y_test=dataset.test.labels[:CIFAR_SPLIT_SIZE],
    )
    _run_comparison(config, path, CIFAR_SPLIT_SIZE, SMALL_MODEL_OPTIONS | {"epochs": 50})


def run_trashnet(config: StageConfig) -> None:
    options = SMALL_MODEL_OPTIONS | {"image_size": 48, "batch_size": 32, "epochs": 25}
    _run_comparison(config, config.data_directory / "trashnet", TRASHNET_VALIDATION_SIZE, options)


def run_trashnet_fine_tuning(config: StageConfig) -> None:
    options = {
        "model": "timm:resnet18",
        "pretrained": True,
        "resize": "stretch",
        "flip": True,
        "image_size": 96,
        "epochs": 3,
    }
    _run_comparison(config, config.data_directory / "trashnet", TRASHNET_VALIDATION_SIZE, options)


def _run_comparison(config: StageConfig, data_path: Path, validation_size: int, options: Mapping[str, object]) -> None:
    keywords: dict[str, Any] = {**options, **config.hyperparameters}
    compare(
        data_path,
        config.pools,
        len(config.seeds),
        seed=config.seeds[0],
        validation=0 if config.is_test else validation_size,
        folds=False,  # the other cross-validation folds would test on images that were used for model selection
        precision="float32",  # so that any hardware can add runs to the output directory
        out=config.output_directory,
        strength=1,  # for the pooling configs that do not set it
        **keywords,
    )
