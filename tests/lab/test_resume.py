"""Interrupting, resuming and extending an output directory, and the directories that are rejected."""

import errno
import json
import os
import shlex
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from momentpool.lab import LabError, compare
from momentpool.lab.experiment import coordinator
from momentpool.lab.experiment.command_line import build_reproduction_command
from momentpool.lab.serialization.results import Job
from momentpool.lab.training.trainer import Trainer

from .conftest import read_reproducible_outputs, read_results

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def command(one_epoch_arguments, monkeypatch):
    """Two runs of three epochs that use every random generator, with a checkpoint after each epoch."""
    monkeypatch.setattr(coordinator, "MIN_CHECKPOINT_INTERVAL", 0)
    monkeypatch.setattr(coordinator, "MIN_TRAIN_TO_SAVE_RATIO", 0)
    recipe_options = ["--net=modern", "--width=4", "--convs=1", "--dropout=0.1", "--flip", "--epochs=3"]
    return ["compare", *one_epoch_arguments, *recipe_options, "--pools=max,moment", "--seeds=1"]


@pytest.fixture
def trained_epochs(monkeypatch):
    """A list that gets the index of each epoch that is trained."""
    epoch_indices = []
    train_epoch = Trainer.train_epoch

    def record_epoch(trainer, on_step):
        epoch_indices.append(len(trainer.history))
        return train_epoch(trainer, on_step)

    monkeypatch.setattr(Trainer, "train_epoch", record_epoch)
    return epoch_indices


def raise_on_call(monkeypatch, target, name, call_number, error):
    """Make the function `name` of `target` raise `error` on one call, counted from 1."""
    original = getattr(target, name)
    call_numbers = count(1)

    def raise_or_call(*arguments):
        if next(call_numbers) == call_number:
            raise error
        return original(*arguments)

    monkeypatch.setattr(target, name, raise_or_call)


def read_all_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_interrupt_loses_only_current_epoch(run_cli, command, trained_epochs, monkeypatch, optimizer):
    command = [*command, "--optimizer", optimizer]
    run_cli(*command, "--out=expected")
    raise_on_call(monkeypatch, Trainer, "train_epoch", call_number=6, error=KeyboardInterrupt)
    result = run_cli(*command, "--out=out")
    assert result.exit_code != 0
    assert "run the same command with --out out" in result.stderr
    assert Path("out/report.html").read_text() == "1 runs"

    trained_epochs.clear()
    assert "moment, seed 0: resuming after epoch 2" in run_cli(*command, "--out=out").stderr
    assert trained_epochs == [2]
    assert read_reproducible_outputs("out") == read_reproducible_outputs("expected")
    assert not Path("out/checkpoints").exists()


@pytest.mark.slow
def test_resume_after_full_disk_at_each_write(run_cli, command, monkeypatch):
    run_cli(*command, "--out=expected")
    for write_number in range(1, 10):  # two checkpoints, a model and the results for each run, and then the report
        directory = Path(f"out-{write_number}")
        raise_on_call(monkeypatch, os, "fsync", write_number, OSError(errno.ENOSPC, "No space left on device"))
        result = run_cli(*command, "--out", directory)
        assert result.exit_code == 1
        assert "No space left on device" in result.stderr
        assert not list(directory.rglob("*.partial"))
        assert run_cli(*command, "--out", directory).exit_code == 0
        assert read_reproducible_outputs(directory) == read_reproducible_outputs("expected")
        assert (directory / "report.html").read_text() == "2 runs"


@pytest.mark.slow
def test_resume_after_kill_during_write(run_cli, command):
    script = f"""
import itertools, os, torch
from momentpool.lab import cli
from momentpool.lab.experiment import coordinator

torch.set_num_threads({torch.get_num_threads()})
coordinator.MIN_CHECKPOINT_INTERVAL = 0
coordinator.MIN_TRAIN_TO_SAVE_RATIO = 0
write_numbers = itertools.count(1)

def exit_during_sixth_write(descriptor):
    if next(write_numbers) == 6:
        os.ftruncate(descriptor, 99)
        os._exit(9)

os.fsync = exit_during_sixth_write
cli.main()
"""
    assert subprocess.run([sys.executable, "-c", script, *map(str, command), "--out=out"]).returncode == 9
    assert "moment, seed 0: resuming after epoch 1" in run_cli(*command, "--out=out").stderr
    run_cli(*command, "--out=expected")
    assert read_reproducible_outputs("out") == read_reproducible_outputs("expected")
    assert not list(Path("out").rglob("*.partial"))


@pytest.fixture
def extended_comparison(mnist_directory, trained_epochs):
    """One run, to which a second call adds a seed and a pooling."""
    options = {"seed": 3, "data_dir": mnist_directory, "epochs": 1, "flip": True, "validation": 50, "out": "out"}
    compare("mnist", "max", seeds=1, **options)
    return compare("mnist", ["max", "moment"], seeds=2, **options)


def test_extending_trains_only_missing_runs(extended_comparison, trained_epochs):
    assert len(trained_epochs) == 4
    assert json.loads(json.dumps(extended_comparison.results)) == read_results("out")


def test_command_reproduces_extended_directory(extended_comparison, run_cli):
    run_cli(*shlex.split(extended_comparison.results["command"])[1:])
    assert read_reproducible_outputs("runs/mnist-validation-1") == read_reproducible_outputs("out")


@pytest.mark.parametrize(
    ("ddp_world_size", "jobs", "expected"),
    [
        (1, [Job("max", 0), Job("avg", 0)], "momentpool compare 'a b' --pools max,avg --seeds 1 --no-flip"),
        (2, [Job("max", 0)], "torchrun --nproc-per-node 2 -m momentpool.lab train 'a b' --pool max --no-flip"),
        (
            1,
            [Job("max", 0), Job("max", 1), Job("max", 5)],
            "momentpool compare 'a b' --pools max --seeds 2 --no-flip --out repeat; "
            "momentpool train 'a b' --pool max --seed 5 --no-flip --out repeat",
        ),
    ],
)
def test_build_reproduction_command(ddp_world_size, jobs, expected):
    assert build_reproduction_command("a b", {"flip": False, "lr": None}, ddp_world_size, jobs) == expected


@pytest.mark.parametrize("stored_file", ["results", "checkpoint", "model"])
def test_conflicting_settings_are_rejected(run_cli, command, monkeypatch, stored_file):
    if stored_file == "checkpoint":
        raise_on_call(monkeypatch, Trainer, "train_epoch", call_number=2, error=KeyboardInterrupt)
    run_cli(*command, "--pools=max", "--out=out")
    Path("out/.lock").unlink(missing_ok=True)
    if stored_file == "model":
        Path("out/results.json").unlink()
        Path("out/report.html").unlink()
    expected_files = read_all_files("out")
    messages = {
        "--lr=0.5": "--lr 0.1, but got 0.5",
        "--precision=bfloat16": "--precision float32, but got bfloat16",
        "--validation=9": "other data",
    }
    for option, message in messages.items():
        result = run_cli(*command, option, "--out=out")
        assert result.exit_code == 1
        assert message in result.stderr
        assert read_all_files("out") == expected_files


@pytest.mark.usefixtures("custom_models")
def test_changed_model_layers_are_rejected(mnist_directory, monkeypatch):
    options = {"data_dir": mnist_directory, "epochs": 1, "model": "custom_models:Net", "out": "out"}
    compare("mnist", "max", **options)
    monkeypatch.setattr(sys.modules["custom_models"].Net.__init__, "__defaults__", (3,))
    with pytest.raises(LabError, match="a --model with other layers"):
        compare("mnist", "max,avg", **options)


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("report.html", "unrelated", "belongs to another experiment"),
        ("results.json", "[1, 2]", "is not a momentpool results file"),
        ("results.json", '{"format_version": 99}', "has format version 99"),
        ("checkpoints/max-seed0.safetensors", "truncated", "max-seed0.safetensors is corrupt"),
    ],
)
def test_unrecognized_file_is_rejected(run_cli, one_epoch_arguments, file_name, content, message):
    path = Path("out", file_name)
    path.parent.mkdir(parents=True)
    path.write_text(content)
    result = run_cli("train", *one_epoch_arguments, "--out=out")
    assert result.exit_code == 1
    assert message in result.stderr
    assert read_all_files("out") == {path: content.encode()}


def test_locked_directory_is_rejected(run_cli, one_epoch_arguments):
    Path("out").mkdir()
    with FileLock("out/.lock"):
        result = run_cli("train", *one_epoch_arguments, "--out", "out")
    assert result.exit_code == 1
    assert "Another process is writing to out" in result.stderr
