"""Loading, predicting with and exporting the models of finished runs."""

import csv
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from momentpool import MomentPool2d, convert
from momentpool.lab import LabError, compare
from momentpool.lab.data.loading import load_dataset
from momentpool.lab.models import load_model
from momentpool.lab.serialization.archives import read_archive

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(scope="module")
def comparison_cache():
    return {}


@pytest.fixture
def comparison(comparison_cache, tmp_path_factory, image_directory, capsys):
    """Two seeds of max and moment pooling. They are trained once, and copied to "out" for each test."""
    if not comparison_cache:
        directory = tmp_path_factory.mktemp("comparison") / "out"
        options = {"seeds": 2, "epochs": 2, "width": 4, "precision": "float32"}
        comparison_cache["comparison"] = compare(image_directory, "max,moment", out=directory, **options)
        capsys.readouterr()
    original = comparison_cache["comparison"]
    return replace(original, folder=Path(shutil.copytree(original.folder, "out")))


def test_saved_models_reproduce_recorded_errors(comparison, image_directory):
    dataset = load_dataset(str(image_directory))
    for run in comparison.results["runs"]:
        test_split = dataset.for_seed(run["seed"]).test
        predictions = comparison.model(run["pool"], run["seed"]).probabilities(test_split.images).argmax(axis=1)
        confusion = [np.bincount(predictions[test_split.labels == label], minlength=3).tolist() for label in range(3)]
        assert np.flatnonzero(predictions != test_split.labels).tolist() == run["test_mistakes"]
        assert confusion == run["confusion"]
        assert run["test_error"] == run["curves"]["test_error"][-1] > 0


@pytest.mark.usefixtures("comparison")
def test_load_model_selection_ignores_test_error():
    results_path = Path("out/results.json")
    results = json.loads(results_path.read_text())
    for run in results["runs"]:
        run["test_error"] = 99 if (run["pool"], run["seed"]) == ("moment", 0) else 0
    results_path.write_text(json.dumps(results))
    assert load_model("out").job == ("moment", 0)


@pytest.mark.usefixtures("comparison")
def test_load_model_selects_seed():
    assert load_model("out", seed=1).job == ("moment", 1)


@pytest.mark.usefixtures("comparison")
def test_load_model_accepts_model_file():
    assert load_model("out/models/max-seed1.safetensors").job == ("max", 1)


@pytest.fixture
def csv_rows(run_cli, comparison, image_directory):
    """The rows that `momentpool predict --csv` writes for all training and test images."""
    run_cli("predict", "out", image_directory, "--csv=table.csv")
    rows = list(csv.DictReader(Path("table.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert len(rows) == 300
    return rows


def unescape_class_name(row):
    return row["class"].lstrip("'")


def test_predict_csv_escapes_formulas(csv_rows):
    assert {row["class"] for row in csv_rows} <= {"'=four", "sept é", "zero"}


def test_predict_matches_recorded_errors(comparison, csv_rows):
    run = comparison.results["runs"][1]
    expected = round((240 * run["train_error"] + 60 * run["test_error"]) / 100)
    actual = sum(Path(row["image"]).parent.name != unescape_class_name(row) for row in csv_rows)
    assert actual == expected


def test_predict_stdout_matches_csv(run_cli, image_directory, csv_rows):
    status, stdout, _ = run_cli("predict", "out", image_directory)
    assert status == 0
    for line, row in zip(stdout.splitlines(), csv_rows, strict=True):
        assert line.startswith(f"{row['image']}: {unescape_class_name(row)} (")


@pytest.mark.usefixtures("comparison")
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict out broken.png", "broken.png: it is corrupt"),
        ("predict out empty", "no images in empty"),
        ("predict empty broken.png", "empty contains no finished run"),
        ("predict broken.png broken.png", "not a momentpool model file"),
        ("predict out broken.png --pool avg", "no such run. It has: max, seed 0; moment, seed 0"),
        ("predict out broken.png --csv out/results.json", "already exists"),
        ("predict out broken.png --model os:getcwd", "Omit --model"),
        ("export out/models/max-seed0.safetensors a.onnx --seed 1", "is the model of max, seed 0"),
        ("export out model.pt", "must end in .onnx"),
    ],
)
def test_cli_rejects_invalid_input(run_cli, command, message):
    Path("broken.png").write_text("not an image")
    Path("empty").mkdir()
    status, stdout, stderr = run_cli(*command.split())
    assert status == 1
    assert stdout == ""
    assert message in stderr


@pytest.fixture
def custom_comparison(mnist_directory, custom_models):
    """A run of a user-defined model, whose module is then no longer imported."""
    result = compare(
        "mnist", "moment", seeds=1, data_dir=mnist_directory, epochs=1, model="custom_models:Net", out="out"
    )
    del sys.modules["custom_models"]
    return result


@pytest.mark.usefixtures("custom_comparison")
def test_load_model_does_not_import_stored_model_name():
    with pytest.raises(LabError, match="name it again with --model"):
        load_model("out")
    assert "custom_models" not in sys.modules


@pytest.mark.usefixtures("custom_comparison")
def test_load_model_rejects_mismatched_model():
    with pytest.raises(LabError, match="do not fit custom_models:build_with_larger_kernel"):
        load_model("out", model="custom_models:build_with_larger_kernel")


def test_comparison_loads_its_custom_model(custom_comparison):
    assert type(custom_comparison.model().net.pool) is MomentPool2d


@pytest.mark.usefixtures("custom_models")
@pytest.mark.parametrize("pool", ["max", "moment"])
def test_weights_load_into_user_class(run_cli, image_directory, pool):
    trained_model = compare(image_directory, pool, seeds=1, epochs=1, model="custom_models:Net", out="out").model()
    status, _, _ = run_cli("export", "out", "weights.safetensors", "--model", "custom_models:Net")
    assert status == 0
    with safe_open("weights.safetensors", "pt") as file:
        mean = torch.tensor(json.loads(file.metadata()["mean"]))
        scale = torch.tensor(json.loads(file.metadata()["scale"]))
    images = load_dataset(str(image_directory)).test.images
    batch = ((torch.tensor(images) - mean) * scale).permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format)
    expected = trained_model.probabilities(images)

    user_class = type(trained_model.net)
    stored_state = read_archive(Path(f"out/models/{pool}-seed0.safetensors"), "model").get_group("net")
    for state_dict in (trained_model.net.state_dict(), load_file("weights.safetensors"), stored_state):
        model = convert(user_class(num_classes=3, in_channels=images.shape[3]), method=pool).eval()
        model.load_state_dict(state_dict)
        np.testing.assert_allclose(model(batch).softmax(dim=1).detach(), expected, atol=1e-6)


@pytest.fixture
def stored_errors(comparison):
    return {(run["pool"], run["seed"]): f"{run['test_error']:.2f}%" for run in comparison.results["runs"]}


@pytest.mark.parametrize("command", ["predict", "export"])
def test_cli_prints_stored_errors(run_cli, stored_errors, image_directory, command):
    arguments = {
        "predict": ["out", image_directory],
        "export": ["out/models/moment-seed0.safetensors", "a.safetensors"],
    }
    _, _, stderr = run_cli(command, *arguments[command])
    assert stderr.startswith(f"Using the model of moment, seed 0, whose test error was {stored_errors['moment', 0]}.")
    assert stderr.endswith(
        f"  max: seed 0 {stored_errors['max', 0]}, seed 1 {stored_errors['max', 1]}\n"
        f"  moment: seed 1 {stored_errors['moment', 1]}\n"
    )


def test_predict_prints_only_own_error_of_copied_model(run_cli, stored_errors, image_directory):
    path = shutil.copy("out/models/moment-seed0.safetensors", ".")
    _, _, stderr = run_cli("predict", path, image_directory)
    assert stderr == f"Using the model of moment, seed 0, whose test error was {stored_errors['moment', 0]}.\n"


@pytest.mark.slow
@pytest.mark.usefixtures("custom_models")
@pytest.mark.parametrize(
    "options", [{"width": 4, "stages": 2}, {"net": "cifar10"}, {"model": "custom_models:Net"}], ids=str
)
def test_onnx_export_matches_trained_model(run_cli, image_directory, options):
    model = compare(image_directory, "moment", seeds=1, epochs=1, out="out", **options).model()
    status, _, _ = run_cli("export", "out", "model.onnx", "--model", model.recipe.model)
    assert status == 0
    session = onnxruntime.InferenceSession("model.onnx")
    images = load_dataset(str(image_directory)).test.images
    for batch in (images, images[:1]):
        (actual,) = session.run(["probabilities"], {"images": batch})
        np.testing.assert_allclose(actual, model.probabilities(batch), atol=1e-5)

    metadata = session.get_modelmeta().custom_metadata_map
    assert metadata["format_version"] == "1"
    assert metadata["preparation"] == str(model.preparation)
    assert json.loads(metadata["class_names"]) == ["=four", "sept é", "zero"]
    assert json.loads(metadata["pixel_scales"]) == {"8-bit": [0, 255]}
    assert b'File "' not in Path("model.onnx").read_bytes()  # no stack traces
