"""Fixtures and helpers that the tests of `momentpool.lab` share."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from PIL import Image

from momentpool.lab.cli import main
from momentpool.lab.data.builtin import BUILTIN_DATASETS, MNIST_SAMPLE_NAME
from momentpool.lab.data.loading import load_dataset

from .builtin_files import write_idx

CUSTOM_MODELS_SOURCE = """
from torch import nn

class Net(nn.Module):
    def __init__(self, num_classes, in_channels, kernel_size=2):
        super().__init__()
        self.conv = nn.Conv2d(in_channels, 4, 3)
        self.pool = nn.MaxPool2d(kernel_size)
        self.head = nn.LazyLinear(num_classes)
        self.unused = nn.Linear(2, 2)
        self.conv.bias.requires_grad_(False)

    def forward(self, x):
        return self.head(self.pool(self.conv(x).relu()).view(x.size(0), -1))

def build_with_larger_kernel(num_classes: OnlyForTypeCheckers):
    return Net(num_classes, 1, kernel_size=4)

def build_with_two_classes():
    return Net(2, 1)

def build_for_rgb(num_classes):
    return Net(num_classes, 3)

def build_without_pooling(num_classes):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(num_classes))
"""


class CliResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


def read_results(directory):
    return json.loads(Path(directory, "results.json").read_text())


def read_reproducible_outputs(directory):
    """Return what a repeated experiment must reproduce: its runs without their durations, and its model files."""
    runs = read_results(directory)["runs"]
    for run in runs:
        run["curves"]["train_seconds"] = None
    model_hashes = {path.name: hash(path.read_bytes()) for path in Path(directory, "models").iterdir()}
    return runs, model_hashes


def write_small_mnist(directory, dataset):
    """Write the first 200 training and 100 test images of `dataset` as IDX files, and return `directory`."""
    train = dataset.train
    test = dataset.test
    arrays = (train.images[:200, ..., 0], train.labels[:200], test.images[:100, ..., 0], test.labels[:100])
    return write_idx(directory, arrays)


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    """Keeps every test away from the download mirrors, the user's cache and the checkout."""
    for name, source in BUILTIN_DATASETS.items():
        monkeypatch.setitem(BUILTIN_DATASETS, name, replace(source, mirrors=()))
    monkeypatch.setenv("MOMENTPOOL_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))  # runs are then reproducible on busy cores
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def mnist_sample():
    """The bundled MNIST sample."""
    return load_dataset(MNIST_SAMPLE_NAME)


@pytest.fixture
def mnist_directory(tmp_path, mnist_sample):
    """A directory with 200 training and 100 test images in MNIST's IDX format."""
    return write_small_mnist(tmp_path / "digits", mnist_sample)


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """A function that runs the CLI in this process, and returns a `CliResult`."""

    def run_cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["momentpool", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        captured = capsys.readouterr()
        return CliResult(exit_info.value.code, captured.out, captured.err)

    return run_cli


@pytest.fixture
def one_epoch_arguments(mnist_directory):
    """CLI arguments for one epoch on a small dataset."""
    return "mnist", "--data-dir", mnist_directory, "--epochs", 1, "--precision", "float32"


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory, mnist_sample):
    """A custom dataset: three class directories with 100 PNG files each."""
    root = tmp_path_factory.mktemp("photos")
    for digit, class_name in {0: "zero", 4: "=four", 7: "sept é"}.items():
        (root / class_name).mkdir()
        for index in np.flatnonzero(mnist_sample.train.labels == digit)[:100]:
            Image.fromarray(mnist_sample.train.images[index, ..., 0]).save(root / class_name / f"{index}.png")
    return root


@pytest.fixture
def no_report(monkeypatch):
    """Replaces the HTML report by the run count, because its charts take longer than the tests' training."""
    monkeypatch.setattr("momentpool.lab.report.html.render_report", lambda results, _: f"{len(results['runs'])} runs")


@pytest.fixture
def custom_models(tmp_path, monkeypatch):
    """A user's module in the working directory. Its model has lazy, unused and frozen parameters, and calls `view`."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    path = tmp_path / "custom_models.py"
    path.write_text(CUSTOM_MODELS_SOURCE)
    yield path
    sys.modules.pop("custom_models", None)


@pytest.fixture
def use_kernels_for_small_inputs():
    """Keeps the default size thresholds, so that a test's own process rounds as its subprocesses do."""
