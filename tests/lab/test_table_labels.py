"""Labels from tables: for one split, through a join by id, and from columns without a header."""

import pytest

from momentpool.lab.data.loading import load_dataset
from momentpool.lab.errors import LabError

from .custom_files import has_warning
from .layout_files import (
    ALL_INDICES,
    CLASS_NAMES,
    TEST_INDICES,
    TRAIN_INDICES,
    assert_labels,
    assert_splits,
    get_class_name,
    write_images,
    write_lines,
)


def get_row(index):
    return f"{index}.png,{get_class_name(index)}"


def get_split(index):
    return "train" if index in TRAIN_INDICES else "test"


def write_flat_test_split(train_directory="Train", test_directory="Test"):
    write_images(TRAIN_INDICES, lambda i: f"{train_directory}/{get_class_name(i)}/{i}.png")
    write_images(TEST_INDICES, lambda i: f"{test_directory}/{i}.png")


@pytest.mark.parametrize(
    ("train_directory", "test_directory", "table_path"),
    [
        ("Train", "Test", "Test/labels.csv"),
        ("Train", "Test", "test.csv"),
        ("Train", "Test", "solution.csv"),
        ("Train", "Test", "annotations/test_labels.txt"),
        ("Train", "Test/images", "Test/labels.tsv"),
        ("train", "valid", "valid/_annotations.csv"),
        (".", "test", "test/labels.csv"),
        (".", "Final_Test/Images", "GT-final_test.csv"),
        (".", "val", "val/labels.csv"),
    ],
)
def test_table_labels_test_split(train_directory, test_directory, table_path):
    write_flat_test_split(train_directory, test_directory)
    write_lines(table_path, TEST_INDICES, get_row, "file,label")
    assert_splits(load_dataset("root"))


def test_table_labels_training_split():
    write_images(TRAIN_INDICES, lambda i: f"train/{i}.png")
    write_images(TEST_INDICES, lambda i: f"test/{get_class_name(i)}/{i}.png")
    write_lines("train.csv", TRAIN_INDICES, get_row)
    assert_splits(load_dataset("root"))


@pytest.mark.parametrize(
    ("train_table", "test_table"), [("train.csv", "test/labels.csv"), ("train/labels.txt", "test.csv")]
)
def test_combines_tables_at_different_depths(train_table, test_table):
    write_images(ALL_INDICES, lambda i: f"{get_split(i)}/{i}.png")
    write_lines(train_table, TRAIN_INDICES, get_row)
    write_lines(test_table, TEST_INDICES, get_row)
    assert_splits(load_dataset("root"))


def test_one_table_labels_both_splits():
    write_flat_test_split()
    write_lines("labels.csv", ALL_INDICES, get_row, "file,label")
    assert_splits(load_dataset("root"))


@pytest.mark.parametrize("table_path", ["labels.csv", "test.csv"])
def test_resolves_file_names_shared_by_splits(table_path):
    write_images(TRAIN_INDICES, lambda i: f"train/{get_class_name(i)}/{i}.png")
    write_images(TEST_INDICES, lambda i: f"test/{i - 18}.png")
    write_lines(table_path, TEST_INDICES, lambda i: get_row(i - 18))
    assert_splits(load_dataset("root"))


def test_training_table_does_not_label_test_images():
    write_images(TRAIN_INDICES, lambda i: f"train/{get_class_name(i)}/{i}.png")
    write_images(TEST_INDICES, lambda i: f"test/{i - 18}.png")
    write_lines("labels.csv", TRAIN_INDICES, get_row)
    assert_labels(load_dataset("root"), indices=TRAIN_INDICES)


@pytest.mark.parametrize(
    ("table_path", "header", "get_line"),
    [
        ("sample_submission.csv", "file,label", get_row),
        ("test_predictions.csv", "file,label", get_row),
        ("output.csv", "file,predicted", get_row),
        ("output.csv", "file,pred_class", get_row),
        ("Test/labels.csv", "file,label", lambda i: f"{i}.png,finch"),
        ("Test/labels.csv", "file,label", lambda i: f"{i}.png,?"),
        ("Test/sizes.csv", "file,width", lambda i: f"{i}.png,{i % 2}"),
        ("Test/boxes.txt", "", lambda i: f"{i}.png {i} {i % 4} 9 9"),
    ],
)
def test_ignores_table_without_ground_truth(table_path, header, get_line):
    write_flat_test_split()
    write_lines(table_path, TEST_INDICES, get_line, header)
    assert_labels(load_dataset("root"), indices=TRAIN_INDICES)


@pytest.mark.parametrize(
    ("name", "header", "get_line"),
    [
        ("classes.txt", "", get_class_name),
        ("classes.txt", "", lambda i: f"{i} {get_class_name(i)}"),
        ("label_map.csv", "name,id", lambda i: f"{get_class_name(i)},{i}"),
    ],
)
def test_class_table_maps_ids_to_directories(name, header, get_line):
    write_flat_test_split()
    write_lines("test.csv", TEST_INDICES, lambda i: f"{i}.png,{i % 3}")
    write_lines(name, range(3), get_line, header)
    assert_splits(load_dataset("root"))


@pytest.mark.parametrize(
    ("get_line", "message"),
    [
        (lambda i: f"{i}.png,{i % 3}", "must be the classes of the other images"),
        (lambda i: get_row(i) if i > 18 else "18.png,", "line 2: 18.png has no label"),
        (lambda i: get_row(i + 3), "there is no file"),
        (lambda i: get_row(i) if i > 18 else "18.png,owl", "no training images of 'owl'"),
    ],
)
def test_rejects_invalid_test_labels(get_line, message):
    write_flat_test_split()
    write_lines("Test/labels.csv", TEST_INDICES, get_line, "file,label")
    with pytest.raises(LabError, match=message):
        load_dataset("root")


def test_rejects_corrupt_test_table():
    write_flat_test_split()
    write_lines("Test/metadata.jsonl", TEST_INDICES, lambda i: f'{{"file_name": "{i}.png",')
    with pytest.raises(LabError, match="not valid JSON"):
        load_dataset("root")


def test_prefers_column_of_known_classes():
    write_flat_test_split()
    write_lines("test.csv", TEST_INDICES, lambda i: f"{get_row(i)},{i % 3}", "file,bird,label")
    assert_splits(load_dataset("root"))


def test_wrapper_directory_is_not_a_split():
    write_images(ALL_INDICES, "test_project/{}.png".format)
    write_lines("test_project/labels.csv", TRAIN_INDICES, get_row)
    write_lines("test_project/old/discarded.csv", TEST_INDICES, get_row)
    assert_labels(load_dataset("root"), indices=TRAIN_INDICES)


def test_rejects_test_table_without_training_labels():
    write_images(ALL_INDICES, lambda i: f"{get_split(i)}/{i}.png")
    write_lines("test.csv", TEST_INDICES, get_row)
    with pytest.raises(LabError, match="have no class"):
        load_dataset("root")


def test_rejects_conflicting_test_tables():
    write_flat_test_split()
    write_lines("test.csv", TEST_INDICES, get_row)
    write_lines("Test/labels.csv", TEST_INDICES, lambda i: f"{i}.png,{get_class_name(i + 1)}")
    with pytest.raises(LabError, match="has different labels in"):
        load_dataset("root")


def test_reports_unlisted_test_images():
    write_flat_test_split()
    write_lines("test.csv", TEST_INDICES[1:], get_row)
    assert has_warning(load_dataset("root"), "Skipped 1 image that no table labels: Test/18.png")


def write_id_tables():
    write_images(ALL_INDICES, lambda i: f"images/bird_{i}.png")
    write_lines("images.csv", ALL_INDICES, lambda i: f"{i + 1},bird_{i}.png", "id,file_name")
    write_lines("labels.csv", reversed(ALL_INDICES), lambda i: f"{i % 3 + 1},{i + 1}", "class_id,image_id")
    write_lines("classes.csv", range(3), lambda i: f"{i + 1},{CLASS_NAMES[i]}", "id,label")


def test_joins_tables_by_header():
    write_id_tables()
    write_lines("splits.csv", ALL_INDICES, lambda i: f"{i + 1},{get_split(i)}", "image_id,split")
    assert_splits(load_dataset("root"))


def test_joins_split_lists_by_id():
    write_id_tables()
    write_lines("splits/train.txt", TRAIN_INDICES, lambda i: i + 1)
    write_lines("splits/test.txt", TEST_INDICES, lambda i: i + 1)
    assert_splits(load_dataset("root"))


@pytest.mark.parametrize(("header", "group"), [("patient_id", None), ("farm", "farm")])
def test_joins_group_table_by_id(header, group):
    write_id_tables()
    write_lines("sources.csv", ALL_INDICES, lambda i: f"{i + 1},{i // 3}", f"image_id,{header}")
    assert load_dataset("root", group=group).has_groups


def test_joins_tables_across_formats():
    write_images(ALL_INDICES, "bird_{}.png".format)
    write_lines("images.csv", ALL_INDICES, lambda i: f"{i},bird_{i}.png", "key,path")
    write_lines("labels.jsonl", ALL_INDICES, lambda i: f'{{"key": {i}, "label": "{get_class_name(i)}"}}')
    assert_labels(load_dataset("root"))


def test_parses_split_flags_without_header():
    write_images(ALL_INDICES, lambda i: f"{get_class_name(i)}/{i}.png")
    write_lines("train_test_split.txt", ALL_INDICES, lambda i: f"{get_class_name(i)}/{i}.png {int(i in TRAIN_INDICES)}")
    assert_splits(load_dataset("root"))


def test_rejects_ambiguous_split_flags():
    write_id_tables()
    write_lines("train_test_split.txt", ALL_INDICES, lambda i: f"{i + 1} {int(i in TEST_INDICES)}")
    with pytest.raises(LabError, match="the split must be train, val or test, but got '0'"):
        load_dataset("root")


def test_rejects_id_without_path():
    write_id_tables()
    write_lines("images.csv", ALL_INDICES[1:], lambda i: f"{i + 1},bird_{i}.png", "id,file_name")
    with pytest.raises(LabError, match="line 28: the path is empty"):
        load_dataset("root")


@pytest.mark.parametrize(
    ("get_line", "expected_classes"),
    [
        (lambda i: f"{i}.png {i % 3} {i % 3 // 2}", "012"),
        (lambda i: f"{i}.png {i % 3 * 4} {i % 3 // 2}", "048"),
        (lambda i: f"{i}.png {i % 3} {i % 7} {i} 0.{i}", "012"),
        (lambda i: f"{i}.png,{i % 2},{get_class_name(i)}", CLASS_NAMES),
        (lambda i: f"{i}.png,{i % 3 // 2},{get_class_name(i)}", CLASS_NAMES),
        (lambda i: f"{i}\t{i}.png\t{i % 5}\t{get_class_name(i)}", CLASS_NAMES),
    ],
)
def test_infers_label_column_without_header(get_line, expected_classes):
    write_images(ALL_INDICES, lambda i: f"{i}.png")
    write_lines("labels.txt", ALL_INDICES, get_line)
    assert_labels(load_dataset("root/labels.txt"), expected_classes)


@pytest.mark.parametrize("get_line", [lambda i: f"{i}.png {i % 3} {i % 2}", lambda i: f"{i}.png {i % 7} {i} {i % 3}"])
def test_rejects_ambiguous_label_column(get_line):
    write_images(ALL_INDICES, lambda i: f"{i}.png")
    write_lines("labels.txt", ALL_INDICES, get_line)
    with pytest.raises(LabError, match="Cannot determine which columns"):
        load_dataset("root/labels.txt")


def test_inferred_column_does_not_override_directories():
    write_images(ALL_INDICES, lambda i: f"{get_class_name(i)}/{i}.png")
    for name, indices in [("train.txt", TRAIN_INDICES), ("test.txt", TEST_INDICES)]:
        write_lines(name, indices, lambda i: f"{get_class_name(i)}/{i}.png {i % 2} {i}")
    assert_splits(load_dataset("root"))
