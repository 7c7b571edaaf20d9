"""Whole-model pickles that earlier versions wrote load and give their recorded outputs."""

import io
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from momentpool.lab import _pickle_migration
from momentpool.lab.predict import predict

ARCHIVE = Path(__file__).parents[1] / "released" / "lab-pickles.zip"
COMMITS = ["0dc4e73", "dfe8a86", "9db3281", "f52ae41"]


def load_cases(file_name):
    """Return a dict of cases, each with a model, an input and the recorded outputs."""
    with zipfile.ZipFile(ARCHIVE) as archive:
        return torch.load(io.BytesIO(archive.read(file_name)), weights_only=False)


@pytest.mark.parametrize(
    "file_name",
    [*(f"{commit}-modules.pt" for commit in COMMITS), pytest.param("f52ae41-timm.pt", marks=pytest.mark.slow)],
)
@torch.no_grad()
def test_pickled_modules_give_recorded_outputs(file_name):
    actual = {}
    expected = {}
    for name, case in load_cases(file_name).items():
        eval_output = case["model"].eval()(case["input"])
        torch.manual_seed(1)
        train_output = case["model"].train()(case["input"])
        actual[name] = [eval_output, train_output, torch.rand(1)]
        expected[name] = [case["eval"], case["train"], case["next_random"]]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("commit", COMMITS)
def test_pickled_trained_models_give_recorded_probabilities(commit):
    for case in load_cases(f"{commit}-trained.pt").values():
        actual = torch.from_numpy(case["model"].probabilities(case["input"].numpy()))
        torch.testing.assert_close(actual, case["probabilities"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("commit", COMMITS)
def test_pickled_trained_models_preprocess_files(commit, released_directory):
    for case in load_cases(f"{commit}-trained.pt").values():
        (actual,) = predict(case["model"], [released_directory / "new" / "8-bit.png"])
        expected_class, expected_probability = case["prediction"]
        assert actual.class_name == expected_class
        assert actual.probability == pytest.approx(expected_probability, abs=1e-4)


def test_migrated_modules_can_be_pickled_again():
    torch.save(load_cases("f52ae41-modules.pt"), "saved.pt")
    for case in torch.load("saved.pt", weights_only=False).values():
        torch.testing.assert_close(case["model"].eval()(case["input"]), case["eval"], rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_unpickling_needs_no_earlier_import():
    with zipfile.ZipFile(ARCHIVE) as archive:
        path = archive.extract("f52ae41-modules.pt")
    script = "import sys, torch; torch.load(sys.argv[1], weights_only=False)"
    subprocess.run([sys.executable, "-c", script, path], check=True)


def test_every_stored_name_resolves():
    for stored_module, names in _pickle_migration._CURRENT_NAMES.items():
        for name in names:
            assert callable(getattr(sys.modules[f"momentpool.lab.{stored_module}"], name))


def test_placeholders_provide_only_pickled_names():
    with pytest.raises(ImportError, match="build_net"):
        from momentpool.lab.nets.building import build_net  # noqa: F401


def test_placeholders_shadow_no_source_file():
    package_directory = Path(_pickle_migration.__file__).parent
    for stored_module in _pickle_migration._CURRENT_NAMES:
        path = package_directory.joinpath(*stored_module.split("."))
        has_source = path.with_suffix(".py").exists() or (path / "__init__.py").exists()
        assert has_source == (stored_module in _pickle_migration._EXISTING_MODULES)
