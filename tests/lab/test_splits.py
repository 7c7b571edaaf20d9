"""Generated splits keep near duplicates and groups together."""

import base64
import io
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from momentpool.lab import compare
from momentpool.lab.data.loading import load_dataset
from momentpool.lab.data.splits.duplicates import find_duplicates
from momentpool.lab.errors import LabError
from momentpool.lab.validation import hold_out

from .conftest import read_results
from .custom_files import (
    LABELS,
    PIXELS,
    get_split_indices,
    has_warning,
    make_photo,
    save_image,
    write_class_directories,
    write_table,
)

FAST_OPTIONS = {"pools": "max", "seeds": 1, "epochs": 1, "width": 4, "out": "out"}
HTML_CLASS_COUNTS = {"train/<b>cat": 3, "train/dog": 2, "test/dog": 1}  # One class name needs HTML escaping.


def identify_photos(split, photo_count):
    """Return the `make_photo` seeds of the images in `split`, by nearest L1 distance."""
    photos = np.stack([make_photo(seed).resize((32, 32)) for seed in range(photo_count)]).astype(int)
    return {int(np.abs(photos - image).sum(axis=(1, 2, 3)).argmin()) for image in split.images}


def get_split_groups(dataset, group_size):
    """Return the groups in the training and test splits, if each `group_size` consecutive `PIXELS` form a group."""
    return [{index // group_size for index in indices} for indices in get_split_indices(dataset)]


def test_splits_keep_near_duplicates_together():
    for seed in range(40):
        stem = f"photos/{seed % 2}/{seed}"
        photo = make_photo(seed)
        save_image(photo, f"{stem}.png")
        save_image(photo, f"{stem}.jpg", quality=50)
        save_image(photo.resize((24, 20)), f"{stem}-small.jpg")
        save_image(photo.resize((100, 83)), f"{stem}-large.webp")
    dataset = load_dataset("photos", image_size=32)
    for splits, expected_test_count in [(dataset, 32), (hold_out(dataset, 20), 20)]:
        assert len(splits.test) == expected_test_count
        assert identify_photos(splits.train, 40).isdisjoint(identify_photos(splits.test, 40))
    assert has_warning(dataset, "120 repeated images")


def test_find_duplicates_separates_distinct_digits(mnist_sample):
    groups = find_duplicates(mnist_sample.train.images, mnist_sample.train.labels).groups
    np.testing.assert_equal(groups, np.arange(len(mnist_sample.train)))


def test_find_duplicates_separates_recolored_images():
    gray = np.asarray(make_photo(0).convert("L").resize((32, 32))).astype(int) // 2 + 60
    images = np.stack([np.dstack([gray + 2 * tint, gray - tint, gray]) for tint in (-25, 0, 25)]).astype(np.uint8)
    assert find_duplicates(images, np.arange(3)).groups.tolist() == [0, 1, 2]


def test_find_duplicates_does_not_chain_similar_images():
    """Each class is one pattern with independent noise per image."""
    patterns = np.stack([make_photo(seed).resize((32, 32)) for seed in range(2)])
    noise = np.random.default_rng(0).normal(scale=8, size=(60, 32, 32, 3))
    images = (patterns[LABELS] + noise).clip(0, 255).astype(np.uint8)
    images[2] = images[0]
    duplicates = find_duplicates(images, LABELS)
    assert duplicates.groups.tolist() == [0, 1, 0, *range(3, 60)]
    assert len(duplicates.similar_indices) == 59


def test_ungrouped_splits_match_version_1():
    write_class_directories({"a": 15, "b": 15})
    dataset = load_dataset("photos")
    _, test_indices = get_split_indices(dataset)
    _, validation_indices = get_split_indices(hold_out(dataset, 6, folds=False))
    assert test_indices == [0, 5, 14, 17, 26, 27]
    assert validation_indices == [2, 12, 13, 18, 24, 28]


@pytest.mark.parametrize(
    ("column", "group"),
    [
        ("patient_id", None),
        ("Subject", None),
        ("id_patient", None),
        ("anon_patient_id", None),
        ("Group No.", None),
        ("farm", "Farm"),
    ],
)
def test_splits_keep_groups_together(column, group):
    table = write_table(f"id,label,{column}", lambda index: f"{index},{index % 2},P{index // 3}", count=60)
    dataset = load_dataset(table, group=group)
    for splits in (dataset, hold_out(dataset, 12)):
        train_groups, test_groups = get_split_groups(splits, group_size=3)
        assert train_groups.isdisjoint(test_groups)
        assert len(splits.test) == 12
        assert set(splits.test.labels) == {0, 1}
    assert not dataset.leakage_clause


@pytest.mark.parametrize(
    ("column", "get_value", "group"),
    [
        ("patient_age", lambda index: index // 3, None),
        ("age_group", lambda index: index // 3, None),
        ("group", lambda index: ("control", "treated")[index % 2], None),
        ("patient_id", lambda index: index // 3, "none"),
        ("patient_id", lambda index: index, None),
    ],
)
def test_non_group_column_does_not_affect_split(column, get_value, group):
    table = write_table(f"id,label,{column}", lambda index: f"{index},{index % 2},{get_value(index)}")
    actual = load_dataset(table, group=group)
    Path("photos/plain.csv").write_text("id,label\n" + "".join(f"{index},{index % 2}\n" for index in range(20)))
    assert actual.fingerprint == load_dataset("photos/plain.csv").fingerprint


@pytest.mark.parametrize("layout", ["patient_{:02}/{}", "{1}/Subject {0}", "1025{}/{}"])
def test_patient_directories_define_groups(layout):
    write_class_directories({layout.format(patient, label): 3 for patient in range(10) for label in "ab"})
    dataset = load_dataset("photos")
    train_groups, test_groups = get_split_groups(dataset, group_size=6)
    assert dataset.class_names == ("a", "b")
    assert (len(train_groups), len(test_groups)) == (8, 2)


def test_npz_array_defines_groups():
    np.savez("set.npz", x=PIXELS, y=LABELS, patient_ids=np.arange(60) // 6)
    train_groups, test_groups = get_split_groups(load_dataset("set.npz"), group_size=6)
    assert (len(train_groups), len(test_groups)) == (8, 2)


@pytest.mark.parametrize(
    ("name_or_path", "group", "message"),
    [
        ("photos/labels.csv", None, "too few groups of '0', '1'.*--group none"),
        (
            "photos/labels.csv",
            "farm",
            "--group must name a column of .*, but got 'farm'. The table has 'id', 'label', 'patient'",
        ),
        ("directories", "farm", "has no table"),
        ("mnist-sample", "farm", "--group applies only to custom datasets"),
    ],
)
def test_rejects_unusable_groups(name_or_path, group, message):
    write_table("id,label,patient", lambda index: f"{index},{index % 2},P{index % 2}")
    write_class_directories({"a": 2, "b": 2}, root="directories")
    with pytest.raises(LabError, match=message):
        load_dataset(name_or_path, group=group)


@pytest.fixture
def split_table():
    """A table with 5 test images, one of which has the same farm as a training image."""

    def format_row(index):
        split = "test" if index < 5 else "train"
        return f"{index},{index % 2},{split},{index // 2}"

    return write_table("id,label,split,farm", format_row)


@pytest.fixture
def split_table_with_duplicate(split_table):
    """`split_table`, with its first test image replaced by a resized training image."""
    Image.fromarray(PIXELS[10]).resize((32, 32)).save("photos/images/00.png")
    return split_table


def test_verdict_reports_group_leakage(no_report, split_table):
    assert "your training split" not in compare(split_table, **FAST_OPTIONS).verdict
    comparison = compare(split_table, group="farm", **FAST_OPTIONS)  # Resumes the same runs.
    assert "your training split has a patient or group of 1 of the 5 test images" in comparison.verdict
    assert read_results("out") == comparison.results
    assert "--group farm" in comparison.results["command"]


def test_verdict_reports_duplicate_leakage(no_report, split_table_with_duplicate):
    verdict = compare(split_table_with_duplicate, **FAST_OPTIONS).verdict
    assert "a duplicate or near duplicate of 1 of the 5" in verdict


def test_validation_verdict_ignores_test_leakage(no_report, split_table_with_duplicate):
    assert "your training split" not in compare(split_table_with_duplicate, validation=4, **FAST_OPTIONS).verdict


def test_console_lists_classes_before_training(no_report, capsys):
    write_class_directories(HTML_CLASS_COUNTS)
    compare("photos", **FAST_OPTIONS)
    before_training, _, _ = capsys.readouterr().err.partition("epoch 1/1")
    assert re.search(r"3 +0  <b>cat\n +2 +1  dog\nThe split is yours: .* the directory train", before_training)


def test_report_shows_class_examples():
    write_class_directories(HTML_CLASS_COUNTS)
    compare("photos", **FAST_OPTIONS)
    html = Path("out/report.html").read_text(encoding="utf-8")
    assert "<b>&lt;b&gt;cat</b>" in html
    encoded_images = re.findall(r'base64,([^"]+)" alt="A training image', html)
    actual = [np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded)))) for encoded in encoded_images]
    np.testing.assert_equal(actual, list(PIXELS[:5]))
