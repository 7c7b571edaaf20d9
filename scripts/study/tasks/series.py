"""Time series classification on the UCR archive. A run trains a model on each dataset, whose error is one score."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..stage import StageConfig
from ..training import LabeledSplit, TrainFunction, build_conv_block, compute_example_errors, run_trial

VALIDATION_DATASETS = """
Adiac ArrowHead CBF Car ChlorineConcentration CinCECGTorso Computers CricketX CricketY DistalPhalanxTW ECG200 ECG5000
ECGFiveDays EOGHorizontalSignal
""".split()  # noqa: SIM905
TEST_DATASETS = """
ACSF1 AllGestureWiimoteX AllGestureWiimoteY AllGestureWiimoteZ BME Beef BeetleFly BirdChicken Chinatown Coffee CricketZ
Crop DiatomSizeReduction DistalPhalanxOutlineAgeGroup DistalPhalanxOutlineCorrect DodgerLoopDay DodgerLoopGame
DodgerLoopWeekend EOGVerticalSignal Earthquakes ElectricDevices EthanolLevel FaceAll FaceFour FacesUCR FiftyWords Fish
FordA FordB FreezerRegularTrain FreezerSmallTrain Fungi GestureMidAirD1 GestureMidAirD2 GestureMidAirD3 GesturePebbleZ1
GesturePebbleZ2
""".split()  # noqa: SIM905

SERIES_LENGTH = 128
CHANNELS = (16, 32, 64)
KERNEL_SIZES = (7, 5, 3)
STEP_COUNT = 500
BATCH_SIZE = 16


def run_series(config: StageConfig, *, global_average_pooling: bool = False) -> None:
    """Run one stage. With `global_average_pooling`, the linear head gets each channel's mean over time."""
    names = TEST_DATASETS if config.is_test else VALIDATION_DATASETS
    datasets = [read_dataset(config.data_directory / "ucr", name) for name in names]

    def train_and_score(train: TrainFunction) -> list[Tensor]:
        errors = []
        for train_split, test_split in datasets:
            model = _train_classifier(train, train_split, global_average_pooling=global_average_pooling)
            errors.append(compute_example_errors(model, test_split).mean())
        return errors

    run_trial(config, train_and_score, metric="percent error", higher_is_better=False)


def read_dataset(directory: Path, name: str) -> tuple[LabeledSplit, LabeledSplit]:
    """Return the training and test splits, with inputs of shape (N, 1, SERIES_LENGTH) and labels from 0."""
    train_rows = _read_rows(directory, f"{name}_TRAIN.tsv")
    test_rows = _read_rows(directory, f"{name}_TEST.tsv")
    classes = np.unique([*train_rows[:, 0], *test_rows[:, 0]])

    def build_split(rows: np.ndarray) -> LabeledSplit:
        inputs = torch.stack([_resample_series(row[1:]) for row in rows])
        labels = torch.from_numpy(classes.searchsorted(rows[:, 0]))
        return inputs, labels

    return build_split(train_rows), build_split(test_rows)


def _read_rows(directory: Path, file_name: str) -> np.ndarray:
    """Read `file_name` at any depth below `directory`. Each row is a class followed by the series."""
    return np.loadtxt(min(directory.rglob(file_name), default=directory / file_name))


def _resample_series(values: np.ndarray) -> Tensor:
    """Resize and standardize `values`. NaN marks missing values, which are interpolated, and trailing padding."""
    valid_indices = np.flatnonzero(~np.isnan(values))
    length = valid_indices[-1] + 1
    series = torch.from_numpy(np.interp(np.arange(length), valid_indices, values[valid_indices])).float()
    mode = "area" if length > SERIES_LENGTH else "linear"
    resized = F.interpolate(series.view(1, 1, -1), size=SERIES_LENGTH, mode=mode).squeeze(0)
    return F.layer_norm(resized, (SERIES_LENGTH,))


def _build_model(class_count: int, *, global_average_pooling: bool) -> nn.Module:
    layers: list[nn.Module] = []
    in_channels = 1
    for out_channels, kernel_size in zip(CHANNELS, KERNEL_SIZES, strict=True):
        layers += [*build_conv_block(in_channels, out_channels, ndim=1, kernel_size=kernel_size), nn.MaxPool1d(2)]
        in_channels = out_channels
    output_length = SERIES_LENGTH // 2 ** len(CHANNELS)
    if global_average_pooling:
        layers.append(nn.AdaptiveAvgPool1d(1))
        output_length = 1
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(CHANNELS[-1] * output_length, class_count))


def _train_classifier(train: TrainFunction, train_split: LabeledSplit, *, global_average_pooling: bool) -> nn.Module:
    inputs, labels = train_split

    def compute_loss(model: nn.Module) -> Tensor:
        indices = torch.randperm(len(labels))[:BATCH_SIZE]
        return F.cross_entropy(model(inputs[indices]), labels[indices])

    model = _build_model(class_count=int(labels.max()) + 1, global_average_pooling=global_average_pooling)
    return train(model, compute_loss, STEP_COUNT)
