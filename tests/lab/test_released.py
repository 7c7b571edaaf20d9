"""The directories and models in tests/released open, resume and reproduce their stored numbers."""

import importlib
import json
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from momentpool.lab import compare, trial
from momentpool.lab.data.loading import load_dataset
from momentpool.lab.models import load_model
from momentpool.lab.predict import predict
from momentpool.lab.report import statistics
from momentpool.lab.training.trainer import Trainer

from .conftest import read_results


@pytest.fixture
def version_1(released_directory, monkeypatch):
    """Changes to the directory with the files of version-1.zip, and returns their expected values."""
    monkeypatch.chdir(released_directory)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return json.loads(Path("expected.json").read_text())


@pytest.fixture
def later_versions(version_1):
    """Adds the files of later-versions.zip, and returns their expected values."""
    shutil.unpack_archive(Path(__file__).parents[1] / "released" / "later-versions.zip")
    return json.loads(Path("later.json").read_text())


@pytest.fixture
def converted(converted_models_directory, monkeypatch):
    """Changes to the directory with the files of converted-models.zip, and returns their expected values."""
    monkeypatch.chdir(converted_models_directory)
    return json.loads(Path("converted.json").read_text())


@pytest.mark.parametrize("directory", ["finished", "half-finished", "folded", "compared"])
@pytest.mark.usefixtures("later_versions", "converted_models_directory", "no_report")
def test_stored_command_retrains_nothing(run_cli, monkeypatch, directory):
    monkeypatch.setattr(Trainer, "train_epoch", lambda *_: pytest.fail("a finished run was trained again"))
    expected = read_results(directory)
    result = run_cli(*shlex.split(expected["command"])[1:], "--out", directory)
    assert result.exit_code == 0, result.stderr
    assert read_results(directory)["runs"] == expected["runs"]


def test_finished_directory_gets_report(version_1):
    expected = read_results("finished")
    Path("finished/report.html").unlink()
    comparison = compare("photos", out="finished", **version_1["settings"])
    assert read_results("finished") == expected
    assert comparison.verdict == "Moment pooling shows no significant difference from max pooling."
    assert comparison.verdict in Path("finished/report.html").read_text(encoding="utf-8")


@pytest.mark.usefixtures("version_1")
def test_added_seed_keeps_stored_split():
    results = compare("photos", "max,moment", seeds=3, out="finished").results
    assert [run["fold"] for run in results["runs"] if run["seed"] == 2] == [0, 0]
    assert "--no-folds" in results["command"]


def test_half_finished_directory_matches_finished(version_1, capsys):
    compare("photos", out="half-finished", **version_1["settings"])
    assert "moment, seed 0: resuming after epoch 2" in capsys.readouterr().err
    for actual, expected in zip(read_results("half-finished")["runs"], read_results("finished")["runs"], strict=True):
        assert actual["confusion"] == expected["confusion"]
        # The tolerance allows for the rounding of another processor.
        assert actual["curves"]["test_loss"] == pytest.approx(expected["curves"]["test_loss"], rel=1e-3)
    for path in Path("finished/models").iterdir():
        actual = load_file(f"half-finished/models/{path.name}")
        expected = load_file(path)
        torch.testing.assert_close({name: actual[name] for name in expected}, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("architecture", ["lenet", "cifar10", "cifar100", "modern", "own"])
def test_version_1_model_outputs(version_1, architecture):
    model_name = "released_net:small" if architecture == "own" else ""
    model = load_model(f"models/{architecture}.safetensors", model=model_name)
    probabilities = model.probabilities(load_dataset("photos").test.images)
    np.testing.assert_allclose(probabilities, version_1["probabilities"][architecture], atol=1e-4)
    predictions = {
        prediction.image.name: [prediction.class_name, pytest.approx(prediction.probability, abs=1e-4)]
        for prediction in predict(model, ["new"])
    }
    assert predictions == version_1["predictions"][architecture]


def test_later_version_model_outputs(later_versions):
    images = load_dataset("photos").test.images
    for name, expected in later_versions["probabilities"].items():
        model = load_model(f"{name}.safetensors", model="released_net:small")
        np.testing.assert_allclose(model.probabilities(images), expected, atol=1e-4)


def test_version_2_comparison_resumes(later_versions):
    expected = read_results("folded")
    comparison = compare("photos", out="folded", **later_versions["settings"])
    assert comparison.results == expected
    assert comparison.verdict == later_versions["verdicts"][0].replace("no clear", "no significant")


def test_version_2_trial_resumes(later_versions):
    expected = read_results("trial")
    results = trial(pytest.fail, seeds=2, higher_is_better=True, out="trial", version="1").results
    assert results == expected
    # Only the mean is compared, because the stored verdict used a narrower confidence interval.
    [difference] = statistics.compute_differences(results)
    assert f"by {-difference.mean:.4f} in score" in later_versions["verdicts"][1]


@pytest.mark.parametrize("pool", ["avg", "moment"])
def test_model_keeps_stride_1_pool(converted, pool):
    model = load_model("compared", pool, model="converted_net:build_modules")
    probabilities = model.probabilities(load_dataset("photos").test.images)
    np.testing.assert_allclose(probabilities, converted["probabilities"][pool], atol=1e-4)


def test_comparison_resumes_with_stored_conversion(converted):
    runs = compare("photos", seeds=2, out="compared", **converted["settings"]).results["runs"]
    np.testing.assert_allclose([run["curves"]["test_loss"] for run in runs], converted["test_losses"], rtol=1e-4)


def test_trial_resumes_with_stored_conversion(converted):
    run_trial = importlib.import_module("converted_net").run_trial
    runs = trial(run_trial, seeds=2, higher_is_better=True, out="trial", version="1").results["runs"]
    np.testing.assert_allclose([run["score"] for run in runs], converted["trial_scores"], atol=1e-5)
