"""An option that is omitted takes the value that the output directory stores."""

import json
from pathlib import Path

import pytest

from momentpool.lab import LabError, compare
from momentpool.lab.config.defaults import add_stored_overrides, choose_recipe
from momentpool.lab.config.recipes import MNIST_SAMPLE
from momentpool.lab.experiment.resume import select_default_pools
from momentpool.lab.serialization.results import Job

from .conftest import read_reproducible_outputs, read_results

pytestmark = pytest.mark.usefixtures("no_report")

TINY_OPTIONS = {"epochs": 1, "width": 4, "convs": 1}


@pytest.mark.parametrize(
    ("pools", "settings"),
    [
        ("max", {"net": "modern", "width": 4, "convs": 1, "flip": True, "lr": 0.03}),
        ("max", {"schedule": "triangle", "warmup": 0.5, "precision": "bfloat16"}),
        ("max:optimizer=sgd", {"optimizer": "adamw"}),  # the config keeps SGD's default learning rate
    ],
)
def test_omitted_options_take_stored_values(mnist_directory, pools, settings):
    compare("mnist", pools, seeds=2, data_dir=mnist_directory, out="expected", epochs=1, **settings)
    compare("mnist", pools, seeds=1, data_dir=mnist_directory, out="actual", epochs=1, **settings)
    compare("mnist", pools, seeds=2, data_dir=mnist_directory, out="actual")
    assert read_reproducible_outputs("actual") == read_reproducible_outputs("expected")


def test_given_option_may_depend_on_stored_one(mnist_directory):
    compare("mnist", "max", seeds=1, data_dir=mnist_directory, out="out", net="modern", **TINY_OPTIONS)
    assert len(compare("mnist", "max", seeds=2, data_dir=mnist_directory, out="out", width=4).results["runs"]) == 2


def test_stored_strength_replaces_default(image_directory):
    compare(image_directory, "max", seeds=1, out="out", strength=1, **TINY_OPTIONS)
    results = compare(image_directory, "moment", seeds=1, out="out").results
    assert results["runs"][1]["recipe"]["strength"] == 1
    assert "--strength 1" in results["command"]


@pytest.mark.parametrize("validation", [0, 60])
@pytest.mark.parametrize("folds", [False, True])
def test_omitted_folds_takes_stored_value(image_directory, folds, validation):
    options = {"validation": validation, "image_size": 8, "out": "out"}
    compare(image_directory, "max", seeds=1, folds=folds, **options, **TINY_OPTIONS)
    results = compare(image_directory, "max", seeds=2, **options).results
    assert len(results["runs"]) == 2
    assert ("--no-folds" not in results["command"]) == folds


def test_conflicting_folds_is_rejected(image_directory):
    compare(image_directory, "max", seeds=1, folds=False, out="out", **TINY_OPTIONS)
    with pytest.raises(LabError, match="--no-folds"):
        compare(image_directory, "max", seeds=1, folds=True, out="out")


@pytest.mark.usefixtures("custom_models")
def test_stored_model_is_not_imported(mnist_directory):
    compare("mnist", "max", seeds=1, data_dir=mnist_directory, epochs=1, model="custom_models:Net", out="out")
    with pytest.raises(LabError, match="--model custom_models:Net, but got unset"):
        compare("mnist", "max", seeds=1, data_dir=mnist_directory, out="out")


def test_stored_recipe_replaces_changed_default(mnist_sample):
    assert choose_recipe(mnist_sample, MNIST_SAMPLE, {}) != MNIST_SAMPLE
    overrides = add_stored_overrides(mnist_sample, MNIST_SAMPLE, overrides={}, stored_values=vars(MNIST_SAMPLE))
    assert overrides == {"epochs": 12}
    assert choose_recipe(mnist_sample, MNIST_SAMPLE, overrides) == MNIST_SAMPLE


@pytest.fixture
def directory_without_dropout(run_cli, one_epoch_arguments):
    """Makes `out` look as if it predates the `dropout` setting."""
    run_cli("compare", *one_epoch_arguments, "--seeds=1", "--pools=max", "--out=out")
    results = read_results("out")
    assert results["settings"].pop("dropout") == 0
    Path("out/results.json").write_text(json.dumps(results))


@pytest.mark.usefixtures("directory_without_dropout")
def test_missing_setting_resumes_with_default(run_cli, one_epoch_arguments):
    assert run_cli("compare", *one_epoch_arguments, "--seeds=1", "--pools=max,avg", "--out=out").exit_code == 0
    assert [run["pool"] for run in read_results("out")["runs"]] == ["max", "avg"]


@pytest.mark.usefixtures("directory_without_dropout")
def test_missing_setting_rejects_other_value(run_cli, one_epoch_arguments):
    result = run_cli("compare", *one_epoch_arguments, "--seeds=1", "--dropout=0.5", "--out=out")
    assert "--dropout 0.0, but got 0.5" in result.stderr


@pytest.mark.parametrize(
    ("stored_pools", "expected"),
    [
        ([], ["max", "avg", "moment"]),
        (["max"], ["max", "avg", "moment"]),
        (["max", "moment:strength=0.25"], ["max", "moment:strength=0.25"]),
    ],
)
def test_default_pools_follow_checkpoints(stored_pools, expected):
    Path("out/checkpoints").mkdir(parents=True)
    for pool in stored_pools:
        Path("out/checkpoints", Job(pool, 0).file_name).touch()
    assert select_default_pools(Path("out"), ["max", "avg", "moment"]) == expected


@pytest.mark.parametrize(
    ("command", "pool_option"),
    [(["train"], "--pool=avg"), (["compare", "--seeds=1"], "--pools=max,moment:strength=0.25")],
)
def test_omitted_pools_take_stored_value(run_cli, one_epoch_arguments, command, pool_option):
    run_cli(*command, *one_epoch_arguments, pool_option, "--out=out")
    expected = read_results("out")
    assert run_cli(*command, *one_epoch_arguments, "--out=out").exit_code == 0
    assert read_results("out") == expected
