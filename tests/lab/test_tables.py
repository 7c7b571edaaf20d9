"""CSV tables as spreadsheets, pandas and competitions write them: encodings, columns, splits and groups."""

import shutil
from itertools import permutations
from pathlib import Path

import pytest

from momentpool.lab.data.loading import load_dataset
from momentpool.lab.errors import LabError

from .custom_files import (
    get_expected_contents,
    get_split_contents,
    get_split_indices,
    has_warning,
    write_class_directories,
    write_table,
)
from .layout_files import get_loaded_indices

CLASS_NAMES = ("cat", "dog")


def get_contents(dataset):
    return get_split_contents(dataset.train) | get_split_contents(dataset.test)


def get_test_indices(dataset):
    _, test_indices = get_split_indices(dataset)
    return test_indices


@pytest.mark.parametrize(
    ("encoding", "class_names"),
    [
        *(("cp1252", names) for names in [("chèvre", "héron"), ("niño", "pájaro"), ("blåbær", "rød"), ("5€", "Öl")]),
        ("cp1251", ("кошка", "собака")),
        ("cp1253", ("γάτα", "σκύλος")),
        ("cp1252", ("fenêtre", "porte")),
        ("cp1252", ("dañado", "sano")),
        ("cp1254", ("kuş", "köpek")),
        *(
            (encoding, names)
            for encoding in ("utf-8", "utf-8-sig", "utf-16")
            for names in [("cão", "maçã"), ("hyvä", "väärä"), ("кот", "пёс"), ("犬", "猫"), ("α", "β"), ("2×2", "3×3")]  # noqa: RUF001
        ),
    ],
)
def test_decodes_labels(encoding, class_names):
    table = write_table(
        f"{class_names[1]};Datei", lambda i: f"{class_names[i % 2]};images/{i:02}.png", encoding=encoding
    )
    assert load_dataset(table).class_names == class_names


@pytest.mark.parametrize(
    ("encoding", "class_names"),
    [("cp932", ("ア", "チ")), ("cp932", ("あ", "い")), ("gbk", ("啊", "盎")), ("cp1250", ("kůň", "žába"))],
)
def test_misdetected_encoding_is_reported_and_merges_no_classes(encoding, class_names):
    labels = (*class_names, "x")
    table = write_table("path;label", lambda i: f"{i:02}.png;{labels[i % 3]}", encoding=encoding)
    try:
        dataset = load_dataset(table)
    except LabError as error:
        message = str(error)
    else:
        # The decoded class names can sort in any order.
        label_sequences = ([order[i % 3] for i in range(20)] for order in permutations(range(3)))
        expected_alternatives = [get_expected_contents(range(20), sequence) for sequence in label_sequences]
        assert get_contents(dataset) in expected_alternatives
        message = " ".join(dataset.notes)
    assert "CSV UTF-8" in message


@pytest.mark.parametrize(
    ("header", "get_row"),
    [
        (",image_id,label", lambda i: f"{19 - i},{i:02},{CLASS_NAMES[i % 2]}"),
        ("Unnamed: 0,shot,kind", lambda i: f"{19 - i},{i},{CLASS_NAMES[i % 2]}"),
        ("id,mask_file,label", lambda i: f"{i},{19 - i:02}.png,{CLASS_NAMES[i % 2]}"),
        ("id,shot,label", lambda i: f"{i // 5},{i},{CLASS_NAMES[i % 2]}"),
        ("id,breed", lambda i: f"{i}.0,{CLASS_NAMES[i % 2]}"),
        ("id,name,label", lambda i: f"{19 - i},{i:02}.PNG,{CLASS_NAMES[i % 2]}"),
        ("path,label", lambda i: f"C:\\Users\\me\\images\\{i:02}.png,{CLASS_NAMES[i % 2]}"),
        ("path,label", lambda i: f"../input/pets/images/{i:02},{CLASS_NAMES[i % 2]}"),
        ("filename,cat,dog", lambda i: f"{i:02}.png,{1 - i % 2}.0,{i % 2}.0"),
        ("filename;age;cat;dog", lambda i: f"{i:02}.png;{i};{i % 2 == 0};{i % 2 == 1}"),
        ("", lambda i: f"{i:02},{CLASS_NAMES[i % 2]}"),
        ("", lambda i: f"images/{i:02}.png {CLASS_NAMES[i % 2]}"),
        ("Datei;Gewicht;Klasse", lambda i: f"{i:02}.png;{i},5;{CLASS_NAMES[i % 2]}"),
        ("Gewicht;Klasse;Datei", lambda i: f"{i},5;{CLASS_NAMES[i % 2]};{i:02}.png"),
        ("Image list\n\nBild;Tier", lambda i: f"{i:02}.png;{CLASS_NAMES[i % 2]}"),
        ("path,label", lambda i: f"{i:02}.png,{CLASS_NAMES[i % 2].upper() if i < 4 else CLASS_NAMES[i % 2]}"),
    ],
)
def test_table_variants_load_same_samples(header, get_row):
    dataset = load_dataset(write_table(header, get_row))
    assert dataset.class_names == CLASS_NAMES
    assert get_contents(dataset) == get_expected_contents(range(20), [0, 1] * 10)


@pytest.mark.parametrize(
    ("header", "train_value", "test_value"),
    [
        ("phase", "train", "test"),
        ("Usage", "Training", "PublicTest"),
        ("group", "train", "val"),
        ("is_valid", "False", "True"),
        ("is_training_image", "1", "0"),
        ("is_test", "FALSCH", "WAHR"),
        ("test", "no", "yes"),
        ("holdout", "", "x"),
        ("note", "", "test"),
    ],
)
def test_detects_split_column_by_values(header, train_value, test_value):
    def get_row(index):
        split_value = test_value if index < 6 else train_value
        return f"{index},{CLASS_NAMES[index % 2]},{split_value}"

    dataset = load_dataset(write_table(f"path,label,{header}", get_row))
    assert get_test_indices(dataset) == list(range(6))
    assert has_warning(dataset, f"from the column '{header}'")


def write_competition(test_table="id,label\n00,cat\n01,dog\n02,cat\n03,dog"):
    """Write the layout of a Kaggle competition, with `test_table` as the content of test.csv."""
    write_class_directories({"train_images": 10, "test_images": 4})
    rows = [f"{i:02},{CLASS_NAMES[i % 2]}\n" for i in range(10)]
    Path("photos/train.csv").write_text("id,label\n" + "".join(rows))
    Path("photos/sample_submission.csv").write_text("id,label\n00,cat\n")
    Path("photos/test.csv").write_text(test_table)


@pytest.mark.parametrize("is_zipped", [False, True])
def test_loads_table_per_split(is_zipped):
    write_competition()
    path = shutil.make_archive("archive", "zip", root_dir=".", base_dir="photos") if is_zipped else "photos"
    assert get_split_indices(load_dataset(path)) == [list(range(10)), [10, 11, 12, 13]]


def test_warns_about_unread_test_table():
    write_competition()
    assert has_warning(load_dataset("photos/train.csv"), "test.csv was not read")


@pytest.mark.parametrize("test_table", ["id\n00\n01", "id,label\n00,\n01,", "id,age,sex\n00,5,f\n01,7,m"])
def test_skips_unlabeled_test_table(test_table):
    write_competition(test_table)
    dataset = load_dataset("photos")
    assert get_loaded_indices(dataset) == list(range(10))
    assert has_warning(dataset, "Skipped test.csv")


def write_auxiliary_table(name, header, get_row, indices=range(3)):
    """Write a table with the row `get_row(label, index)` for each class and each of `indices`."""
    rows = [get_row(label, index) for label in CLASS_NAMES for index in indices]
    Path("photos", name).parent.mkdir(exist_ok=True)
    Path("photos", name).write_text("\n".join([header, *rows]))


@pytest.mark.parametrize(
    ("header", "get_row"),
    [
        ("file,label,split", lambda label, i: f"{label}/{i:02}.png,{label},{'train' if i else 'test'}"),
        ("file,split", lambda label, i: f"{Path('photos', label).absolute()}/{i:02}.png,{'train' if i else 'test'}"),
        ("file,label,split", lambda label, i: f"{i:02}.png,{label},{'train' if i else 'test'}"),
        ("file,is_test,width", lambda label, i: f"{label}/{i:02}.png,{i == 0},{i % 2}"),
    ],
)
def test_auxiliary_table_assigns_splits(header, get_row):
    write_class_directories({"cat": 3, "dog": 3})
    write_auxiliary_table("meta.csv", header, get_row)
    dataset = load_dataset("photos")
    assert dataset.class_names == CLASS_NAMES
    assert get_test_indices(dataset) == [0, 3]
    assert not has_warning(dataset, "Skipped")
    assert not has_warning(dataset, "Skipped")


@pytest.mark.parametrize("is_zipped", [False, True])
@pytest.mark.parametrize("line_suffix", ["", ".png", ".png 7"])
def test_split_lists_apply_to_class_directories(line_suffix, is_zipped):
    write_class_directories({"images/cat": 4, "images/dog": 4})
    for name, indices in [("meta/train.txt", [1, 2]), ("meta/test.txt", [0])]:
        write_auxiliary_table(name, "", lambda label, i: f"{label}/{i:02}{line_suffix}", indices)
    dataset = load_dataset(shutil.make_archive("archive", "zip", "photos") if is_zipped else "photos")
    assert dataset.class_names == CLASS_NAMES
    assert get_split_indices(dataset) == [[1, 2, 5, 6], [0, 4]]
    assert has_warning(dataset, "Skipped 2 images not listed in")


@pytest.mark.parametrize(
    ("name", "header", "get_row"),
    [
        ("train_test_split.txt", "", lambda label, i: f"{i + 500} {i % 2}"),
        ("meta.csv", "file,split", lambda label, i: f"{label}/{i:02}.png,{('test', 'train', 'tarin')[i]}"),
    ],
)
def test_rejects_invalid_auxiliary_split_table(name, header, get_row):
    write_class_directories({"cat": 3, "dog": 3})
    write_auxiliary_table(name, header, get_row)
    with pytest.raises(LabError, match=f"{name} appears to define the split"):
        load_dataset("photos")


@pytest.mark.parametrize("name", ["test.txt", "test_results.csv", "training_log.csv"])
def test_unrelated_table_preserves_fingerprint(name):
    write_class_directories({"cat": 3, "dog": 3})
    expected = load_dataset("photos").fingerprint
    write_auxiliary_table(name, "epoch,loss", lambda label, i: f"{i + 50},0.{i}")
    assert load_dataset("photos").fingerprint == expected


@pytest.mark.parametrize(("header", "group"), [("patient_id", None), ("farm", "farm")])
def test_auxiliary_table_assigns_groups(header, group):
    write_class_directories({"cat": 10, "dog": 10})
    write_auxiliary_table("meta.csv", f"file,{header}", lambda label, i: f"{label}/{i:02}.png,{i // 2}", range(12))
    dataset = load_dataset("photos", group=group)
    assert dataset.class_names == CLASS_NAMES
    group_counts = [len({index % 10 // 2 for index in indices}) for indices in get_split_indices(dataset)]
    assert group_counts == [4, 1]


def write_labels_across_directories(directories):
    """Write images in `directories`, and a table whose labels are independent of the directory."""
    write_class_directories(dict.fromkeys(directories, 6))
    rows = [f"{directory}/{i:02}.png,{CLASS_NAMES[i % 2]}\n" for directory in directories for i in range(6)]
    Path("photos/labels.csv").write_text("file,label\n" + "".join(rows))


def test_table_labels_override_numbered_directories():
    write_labels_across_directories(["batch1", "batch2"])
    dataset = load_dataset("photos")
    assert dataset.class_names == CLASS_NAMES
    assert not has_warning(dataset, "has other labels")


def test_named_directories_override_table_labels_with_warning():
    write_labels_across_directories(["day", "night"])
    dataset = load_dataset("photos")
    assert dataset.class_names == ("day", "night")
    assert has_warning(dataset, "has other labels")


def test_path_header_takes_precedence_over_numeric_column():
    dataset = load_dataset(write_table("image,left,label", lambda i: f"{i // 4},{i},{CLASS_NAMES[i // 4 % 2]}"))
    assert set(get_loaded_indices(dataset)) == set(range(5))


def test_column_determined_by_label_is_not_a_split():
    dataset = load_dataset(write_table("id,label,arm", lambda i: f"{i},{i % 2},{('control', 'test')[i % 2]}"))
    assert has_warning(dataset, "were held out")


@pytest.mark.parametrize("has_labels", [False, True])
def test_split_lists_apply_to_flat_directory(has_labels):
    table = write_table("id,label", lambda i: f"{i},{i % 2}")
    if has_labels:
        Path(table).unlink()
    for split, indices in [("test", range(6)), ("train", range(6, 20))]:
        lines = [f"{i:02}.png {i % 2}\n" if has_labels else f"{i:02}.png\n" for i in indices]
        Path(f"photos/{split}.txt").write_text("".join(lines))
    assert get_test_indices(load_dataset("photos")) == list(range(6))


def test_detects_split_in_paths():
    counts = {"train": 4, "test": 2}
    write_class_directories(counts)
    rows = [f"{split}/{i:02}.png,{CLASS_NAMES[i % 2]}\n" for split, count in counts.items() for i in range(count)]
    Path("photos/labels.csv").write_text("".join(rows))
    assert get_split_indices(load_dataset("photos/labels.csv")) == [[0, 1, 2, 3], [4, 5]]


def test_skips_rows_of_unlabeled_split():
    dataset = load_dataset(write_table("path,label,set", lambda i: f"{i},,test" if i < 10 else f"{i},{i % 2},train"))
    assert get_loaded_indices(dataset) == list(range(10, 20))
    assert has_warning(dataset, "Skipped 10 images of a split that has no labels")


@pytest.mark.parametrize(
    ("header", "get_row", "message"),
    [
        *(
            ("path,label", lambda i, marker=marker: f"{i},{marker if i == 7 else i % 2}", "line 9: 7 has no label")
            for marker in ("NA", "nan", "#N/A", "NULL", "?", "None", "")
        ),
        ("path,cat,dog", lambda i: f"{i},{i % 2},{int(i > 0 and i % 2 == 0)}", "line 2: 0 has no label"),
        ("path,cat,dog", lambda i: f"{i},{i % 2},1", r"multiple labels for an image: line 3 has cat\|dog"),
        (
            "path,label",
            lambda i: f"{i // 2},{CLASS_NAMES[i % 2]}",
            "multiple labels for an image: images/00.png is both",
        ),
        ("image,mask", lambda i: f"{i:02}.png,{19 - i:02}.png", "segmentation"),
        ("ImageId,ClassId,EncodedPixels", lambda i: f"{i},{i % 2},1 3 10 5", "segmentation"),
        (
            "path,label,phase",
            lambda i: f"{i},{i % 2},{'test' if i < 5 else 'fit'}",
            "line 7: the split must be train, val or test, but got 'fit'",
        ),
        ("path,patient_id,split", lambda i: f"{i},{i % 2},train", "Cannot determine which columns"),
        ("path,labels", lambda i: f"{i},{('rust', 'scab', 'rust scab')[i % 3]}", "multiple labels"),
        ("path,tags", lambda i: f"{i},{('cat;dog', 'cat;hen')[i % 2]}", "multiple labels"),
        ("path,label,label2", lambda i: f"{i},{i % 2},{i % 3 or ''}", "multiple labels"),
        (
            "path,label,mode",
            lambda i: f"{i},{i % 2},{'holdout' if i < 5 else 'fit'}",
            "the split must be train, val or test, but got 'fit'",
        ),
        (
            "path,label,train_test",
            lambda i: f"{i},{i % 2},{int(i < 5)}",
            "the split must be train, val or test, but got '1'",
        ),
        ("path,x,y", lambda i: f"{i},{i % 3},{i % 2}", "Cannot determine which columns"),
        ("path,subject,width", lambda i: f"{i},{CLASS_NAMES[i % 2]},{i % 3}", "Cannot determine which columns"),
        ("file,label", lambda i: f"{i}.wav,{i % 2}", "lists audio"),
        ("label,t0,t1,t2", lambda i: f"{i % 2},0.{i},0.5,-1.{i}", "signals or flattened pixels"),
        ("label,pixel0,pixel1,pixel2", lambda i: f"{i % 2},0,{i % 3},255", "signals or flattened pixels"),
        (
            "path,label,phase",
            lambda i: f"{i},{i % 2},{['tarin', 'test', 'train'][min(i, 2)]}",
            "line 2: the split must be",
        ),
    ],
)
def test_rejects_invalid_or_unsupported_table(header, get_row, message):
    with pytest.raises(LabError, match=message):
        load_dataset(write_table(header, get_row))
