"""Cross-validation folds and the validation reserve."""

import shlex

import numpy as np
import pytest
import torch
from PIL import Image

from momentpool.lab import LabError, compare
from momentpool.lab.data.loading import load_dataset
from momentpool.lab.data.splits.folds import assign_remaining_folds, select_groups, select_test_images
from momentpool.lab.data.splits.leakage_groups import find_first_occurrences
from momentpool.lab.data.splits.validation_reserve import reserve_for_validation
from momentpool.lab.validation import hold_out

from .conftest import read_reproducible_outputs

pytestmark = pytest.mark.usefixtures("no_report")
FAST_OPTIONS = {"epochs": 1, "width": 4, "image_size": 8, "stages": 2, "precision": "float32"}
UNTESTED = -1


def assign_all_folds(labels, groups, select_first_fold):
    """Return the fold that tests on each image, from 0, or `UNTESTED`."""
    is_test = select_first_fold(labels, groups)
    train_folds = assign_remaining_folds(labels, groups, is_test)
    folds = np.zeros(len(labels), dtype=int)
    folds[~is_test] = np.where(train_folds > 0, train_folds, UNTESTED)
    return folds


def make_random_groups(rng, image_count, max_group_count):
    group_count = rng.integers(3, max_group_count)
    return find_first_occurrences(rng.integers(group_count, size=image_count).tolist())


def get_image_bytes(split):
    return [image.tobytes() for image in split.images]


@pytest.fixture(scope="module", params=range(30))
def random_folds(request):
    """Random labels and leakage groups, and their folds. Class 3 has a single image."""
    rng = np.random.default_rng(request.param)
    labels = np.append(rng.integers(3, size=rng.integers(6, 200)), [0, 1, 2, 3])
    groups = make_random_groups(rng, len(labels), max_group_count=150)
    return labels, groups, assign_all_folds(labels, groups, select_groups)


def test_folds_keep_groups_together(random_folds):
    _, groups, folds = random_folds
    assert (folds == folds[groups]).all()


def test_fold_numbers_are_consecutive(random_folds):
    _, _, folds = random_folds
    assert set(folds) - {UNTESTED, 0} == set(range(1, folds.max() + 1))


def test_every_fold_trains_on_every_class(random_folds):
    labels, _, folds = random_folds
    for fold in range(folds.max() + 1):
        assert set(labels[folds != fold]) == {0, 1, 2, 3}


def test_untested_groups_contain_an_entire_class(random_folds):
    labels, groups, folds = random_folds
    for group in np.unique(groups[folds == UNTESTED]):
        assert set(labels[groups != group]) != {0, 1, 2, 3}


def test_folds_are_stratified():
    labels = np.repeat([0, 1, 2], [503, 26, 7])
    folds = assign_all_folds(labels, np.arange(len(labels)), select_test_images)
    for label in range(3):
        assert np.ptp(np.bincount(folds[labels == label])) <= 1


def test_for_seed_returns_disjoint_folds(image_directory):
    dataset = load_dataset(str(image_directory), image_size=8)
    assert dataset.for_seed(5) is dataset
    test_images = []
    for seed in range(5):
        fold = dataset.for_seed(seed)
        assert set(get_image_bytes(fold.train)).isdisjoint(get_image_bytes(fold.test))
        assert len(fold.train) + len(fold.test) == 300
        test_images += get_image_bytes(fold.test)
    reserved_count = 48
    assert len(set(test_images)) == len(test_images) == 300 - reserved_count


def test_compare_tests_each_seed_on_its_fold(image_directory):
    comparison = compare(image_directory, "max", **FAST_OPTIONS)
    dataset = load_dataset(str(image_directory), image_size=8)
    runs = comparison.results["runs"]
    assert [run["fold"] for run in runs] == [0, 1, 2, 3, 4]
    for seed, run in enumerate(runs):
        test = dataset.for_seed(seed).test
        predictions = comparison.model("max", seed).probabilities(test.images).argmax(axis=1)
        assert run["test_mistakes"] == np.flatnonzero(predictions != test.labels).tolist()


@pytest.fixture(scope="module")
def no_folds_comparison(tmp_path_factory, image_directory):
    """Two seeds with `folds=False`. The function-scoped `isolated_environment` and `no_report` do not cover this."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
        monkeypatch.setattr("momentpool.lab.report.html.render_report", lambda *args, **kwargs: "")
        output_directory = tmp_path_factory.mktemp("no_folds") / "out"
        return compare(image_directory, "max", seeds=2, folds=False, out=output_directory, **FAST_OPTIONS)


def test_no_folds_uses_first_fold_for_every_seed(no_folds_comparison, image_directory):
    no_folds_runs = no_folds_comparison.results["runs"]
    default_runs = compare(image_directory, "max", seeds=2, out="out", **FAST_OPTIONS).results["runs"]
    assert [run["fold"] for run in no_folds_runs] == [0, 0]
    assert no_folds_runs[0]["curves"]["test_loss"] == default_runs[0]["curves"]["test_loss"]
    assert no_folds_runs[1]["curves"]["test_loss"] != default_runs[1]["curves"]["test_loss"]


def test_no_folds_command_reproduces_results(no_folds_comparison, run_cli):
    _, *arguments = shlex.split(no_folds_comparison.results["command"])
    run_cli(*arguments, "--out=repeated")
    assert read_reproducible_outputs("repeated") == read_reproducible_outputs(no_folds_comparison.folder)


def test_no_folds_directory_rejects_resuming_with_folds(no_folds_comparison, image_directory):
    with pytest.raises(LabError, match="--no-folds"):
        compare(image_directory, "max", seeds=3, folds=True, out=no_folds_comparison.folder, **FAST_OPTIONS)


@pytest.mark.parametrize(("count", "expected"), [(20, 20), (48, 48), (100, 48)])
def test_validation_split_is_disjoint_from_folds(image_directory, count, expected):
    dataset = load_dataset(str(image_directory), image_size=8)
    validation = hold_out(dataset, count).test
    test_images = {image for seed in range(5) for image in get_image_bytes(dataset.for_seed(seed).test)}
    assert len(validation) == expected
    assert test_images.isdisjoint(get_image_bytes(validation))
    assert np.ptp(np.bincount(validation.labels)) <= 1


@pytest.mark.parametrize("seed", range(30))
def test_reserve_for_validation_preserves_groups_and_folds(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=rng.integers(6, 200))
    groups = make_random_groups(rng, len(labels), max_group_count=60)
    original_folds = assign_remaining_folds(labels, groups, is_test=np.zeros(len(labels), dtype=bool))
    folds = reserve_for_validation(labels, groups, original_folds)
    assert (folds == folds[groups]).all()
    assert set(folds) - {0} == set(original_folds) - {0}
    assert ((folds == original_folds) | (folds == 0)).all()


def test_validation_directory_without_a_reserve_resumes(image_directory):
    expected = compare(image_directory, "max", seeds=1, validation=60, folds=False, out="out", **FAST_OPTIONS).results[
        "data"
    ]
    assert (
        compare(image_directory, "max", seeds=2, validation=60, out="out", **FAST_OPTIONS).results["data"] == expected
    )


@pytest.mark.parametrize("validation", [0, 20])
def test_results_record_the_test_groups(tmp_path, validation):
    images = np.random.default_rng(0).integers(256, size=(200, 8, 8), dtype=np.uint8)
    for index, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    rows = [f"{index}.png,{index % 2},p{index // 4}" for index in range(200)]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,patient", *rows]))
    results = compare(tmp_path / "labels.csv", "max", seeds=1, validation=validation, **FAST_OPTIONS).results
    actual_group_sizes = [np.bincount(groups).tolist() for groups in results["data"]["test_groups"]]
    expected_group_sizes = [[4] * (fold_size // 4) for fold_size in results["data"]["folds"]]
    assert actual_group_sizes == expected_group_sizes


@pytest.mark.parametrize("patient_count", [12, 15, 30])
def test_hold_out_covers_every_class_with_few_groups(patient_count):
    patients = np.arange(20 * patient_count) // 20
    images = np.random.default_rng(0).integers(256, size=(len(patients), 8, 8), dtype=np.uint8)
    np.savez("patients.npz", x=images, y=patients % 3, patient=patients)
    assert set(hold_out(load_dataset("patients.npz", image_size=8), 10).test.labels) == {0, 1, 2}
