"""The `momentpool` command, and the argument checks of `compare`."""

import re
import subprocess
import sys
from pathlib import Path
from statistics import fmean, stdev

import pytest
from torch import nn

from momentpool import __version__
from momentpool.lab import LabError, compare
from momentpool.lab.errors import format_option_name
from momentpool.lab.training.trainer import Trainer

from .builtin_files import write_cifar
from .conftest import read_results


@pytest.mark.slow
def test_compare_without_arguments_trains_on_mnist_sample(run_cli):
    result = run_cli("compare")
    runs = read_results("runs/mnist-sample-1")["runs"]
    assert result.exit_code == 0
    assert [run["pool"] for run in runs] == ["max", "avg", "moment"] * 3
    for run in runs:
        assert run["test_error"] < 7
        assert run["test_error"] == run["curves"]["test_error"][run["epochs"] - 1]
        assert 0 < len(set(run["noisy_mistakes"]) ^ set(run["test_mistakes"])) < 100
    assert re.search(r"moment minus max: \S+ points, 95% confidence interval", result.stdout)
    assert "not enough to test" not in result.stdout


def test_version_option_prints_version(run_cli):
    assert run_cli("--version") == (0, f"{__version__}\n", "")


@pytest.mark.parametrize(("option", "expected_output"), [("--help", "compare"), ("--version", __version__)])
def test_option_imports_no_library_that_only_commands_need(option, expected_output):
    command = [sys.executable, "-X", "importtime", "-m", "momentpool.lab", option]
    process = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", check=True)
    imported_packages = {line.split("|")[-1].strip().partition(".")[0] for line in process.stderr.splitlines()}
    assert expected_output in process.stdout
    assert "typer" in imported_packages
    assert imported_packages.isdisjoint({"numba", "matplotlib", "jinja2", "pooch", "requests"})


def test_options_override_recipe(run_cli, mnist_directory):
    settings = {
        "net": "cifar10",
        "lrn": "within",
        "pixels": "centred",
        "epochs": 2,
        "batch_size": 150,
        "lr": 0.002,
        "stepsize": 1,
        "gamma": 0.5,
        "momentum": 0,
        "weight_decay": 0,
        "bias_lr_mult": 1,
        "last_decay_mult": 9,
    }
    options = [f"{format_option_name(name)}={value}" for name, value in settings.items()]
    run_cli("train", "mnist", "--data-dir", mnist_directory, "--pool=avg", "--seed=7", "--precision=float32", *options)
    [run] = read_results("runs/mnist-1")["runs"]
    assert run["pool"] == "avg"
    assert run["seed"] == 7
    assert run["precision"] == "float32"
    assert {name: run["recipe"][name] for name in settings} == settings
    assert run["curves"]["lr"] == [0.002, 0.001]


@pytest.mark.parametrize("class_count", [10, 100])
def test_cifar_uses_paper_architecture(run_cli, tmp_path, class_count):
    write_cifar(tmp_path / "data", class_count, binary=True)
    assert run_cli("train", f"cifar{class_count}", "--data-dir=data", "--epochs=1", "--out=out").exit_code == 0
    [run] = read_results("out")["runs"]
    assert run["pool"] == "moment"
    assert run["recipe"]["net"] == f"cifar{class_count}"


def test_several_seeds_report_mean_and_standard_deviation(run_cli, one_epoch_arguments):
    result = run_cli("compare", *one_epoch_arguments, "--pools", "avg, max", "--seeds", 2, "--seed", 5, "--out", "out")
    runs = read_results("out")["runs"]
    assert [(run["pool"], run["seed"]) for run in runs] == [("avg", 5), ("max", 5), ("avg", 6), ("max", 6)]
    errors = [run["test_error"] for run in runs if run["pool"] == "avg"]
    assert f"{fmean(errors):.2f} ± {stdev(errors):.2f}" in result.stdout


def test_diverged_run_stores_nothing(run_cli, one_epoch_arguments):
    result = run_cli("train", *one_epoch_arguments, "--pool=max", "--lr=1e6", "--epochs=50", "--out", "out")
    assert result.exit_code == 1
    assert result.stdout == ""
    assert "max, seed 0 diverged in epoch 1" in result.stderr
    assert not Path("out/results.json").exists()
    assert run_cli("train", *one_epoch_arguments, "--pool=max", "--out", "out").exit_code == 0  # with other settings


@pytest.fixture
def diverging_command(one_epoch_arguments, monkeypatch):
    """A comparison in which the average pooling run diverges."""
    train_epoch = Trainer.train_epoch

    def diverge_with_avg_pooling(trainer, on_step):
        if isinstance(trainer.model[1].pool, nn.AvgPool2d):
            trainer.model[0].bias.data.fill_(float("inf"))
        return train_epoch(trainer, on_step)

    monkeypatch.setattr(Trainer, "train_epoch", diverge_with_avg_pooling)
    return "compare", *one_epoch_arguments, "--pools=avg,max", "--seeds=1", "--out", "out"


def test_diverged_run_does_not_stop_other_runs(run_cli, diverging_command):
    assert run_cli(*diverging_command).exit_code == 1
    results = read_results("out")
    assert [run["pool"] for run in results["runs"]] == ["max"]
    assert results["diverged"] == [{"pool": "avg", "seed": 0, "epoch": 1}]
    assert "avg, seed 0 diverged" in Path("out/report.html").read_text(encoding="utf-8")


@pytest.mark.usefixtures("no_report")
def test_diverged_run_is_not_retried(run_cli, diverging_command, monkeypatch):
    run_cli(*diverging_command)
    monkeypatch.setattr(Trainer, "train_epoch", lambda *_: pytest.fail("a diverged run was trained again"))
    assert run_cli(*diverging_command).exit_code == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["imagenet"], "no dataset 'imagenet'"),
        (["--pools", "max,median"], "moment-bilinear, but got 'median'"),
        (["--pools", "max,max"], "got 'max' more than once"),
        (["--epochs", "0"], "--epochs must be from 1 to"),
        (["--lr", "nan"], "--lr must be from 0 to 1,000,000, but got nan"),
        (["--momentum", "9"], "--momentum must be from 0 to 1, but got 9.0"),
        (["--width", "8"], "--width has no effect with --net lenet"),
        (["--net", "modern", "--stepsize", "3"], "--stepsize has no effect with --schedule triangle"),
        (["--net", "modern", "--stages", "6"], "28x28 pixels are too small for --stages 6"),
        (["--crop", "28"], "--crop must be less than 28"),
        (["--validation", "5000"], "--validation 5000 leaves none"),
        (["--model", "nowhere:net"], "No module named 'nowhere'"),
        (["--model", "builtins:dict"], "--model builtins:dict"),
        (["--device", "abacus"], "Cannot use --device abacus"),
        (["--device", "cuda:99"], "Cannot use --device cuda:99"),
        (["--data-dir", "."], "does not use --data-dir"),
    ],
)
def test_invalid_option_prints_one_line_and_writes_nothing(run_cli, tmp_path, arguments, message):
    result = run_cli("compare", *arguments)
    assert result.exit_code == 1
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_train_on_custom_dataset_with_defaults(run_cli, image_directory):
    result = run_cli("train", image_directory, "--out=out")
    results = read_results("out")
    [run] = results["runs"]
    assert result.exit_code == 0
    assert run["recipe"]["net"] == "modern"
    assert run["recipe"]["flip"] is False
    assert run["test_error"] < 5
    assert results["data"]["class_names"] == ["=four", "sept é", "zero"]
    assert all(note in result.stderr for note in results["data"]["notes"])
    assert f"With moment pooling the test error is {run['test_error']:.2f}%" in result.stdout


def test_custom_dataset_defaults_to_five_seeds(run_cli, image_directory):
    run_cli("compare", image_directory, "--pools=max", "--epochs=1", "--image-size=8", "--out=out")
    assert [run["seed"] for run in read_results("out")["runs"]] == [0, 1, 2, 3, 4]


def test_validation_run_is_labeled(run_cli, one_epoch_arguments):
    result = run_cli("train", *one_epoch_arguments, "--pool=max", "--validation=30", "--out=out")
    data = read_results("out")["data"]
    assert data["scored_on"] == "validation"
    assert data["train_images"] == 170
    assert data["test_images"] == 30
    assert "validation error" in result.stdout
    assert "test error" not in result.stdout.lower()
    assert "mnist (validation)" in Path("out/report.html").read_text(encoding="utf-8")


def test_explain_writes_figure(run_cli):
    result = run_cli("explain", "--out=a&b [bold]é.png")
    assert result.exit_code == 0
    assert result.stdout == "Wrote a&b [bold]é.png\n"
    assert Path("a&b [bold]é.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"epoch": 3}, "no setting 'epoch'"),
        ({"epochs": 2.5}, "--epochs must be of type int"),
        ({"net": "resnet"}, "--net must be one of"),
        ({"seeds": 0}, "--seeds must be at least 1"),
        ({"pools": []}, "at least one pooling"),
        ({"precision": "half"}, "--precision must be one of"),
    ],
)
def test_compare_rejects_invalid_arguments(kwargs, message):
    with pytest.raises(LabError, match=message):
        compare(**kwargs)
