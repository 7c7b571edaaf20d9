"""Reading JSON Lines, Excel workbooks and Parquet files, and the limits on every table format."""

import json
import shutil
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from momentpool.lab.data import limits
from momentpool.lab.data.discovery import table as table_module
from momentpool.lab.data.loading import load_dataset
from momentpool.lab.errors import LabError

from .layout_files import (
    ALL_INDICES,
    CLASS_NAMES,
    TEST_INDICES,
    TRAIN_INDICES,
    assert_labels,
    assert_splits,
    encode_image,
    get_class_name,
    write_file,
    write_images,
    write_lines,
)

NON_CSV_SUFFIXES = ["jsonl", "xlsx", "parquet"]
SUFFIXES = ["csv", *NON_CSV_SUFFIXES]
SPLITS = {"train": TRAIN_INDICES, "test": TEST_INDICES}
FEATURES = {"image": {"_type": "Image"}, "label": {"names": CLASS_NAMES, "_type": "ClassLabel"}}


def write_workbook(path, sheets):
    workbook = openpyxl.Workbook()  # its first sheet stays empty
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    write_file(path, b"")
    workbook.save(Path("root", path))


def write_parquet(path, records, features=None, schema=None):
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if features else None
    write_file(path, b"")
    table = pyarrow.Table.from_pylist(records, schema=schema).replace_schema_metadata(metadata)
    pyarrow.parquet.write_table(table, Path("root", path), row_group_size=4)


def write_records(path, records):
    if path.endswith("csv"):
        write_lines(path, records, lambda record: ",".join(map(str, record.values())), ",".join(records[0]))
    elif path.endswith("jsonl"):
        write_lines(path, records, json.dumps)
    elif path.endswith("xlsx"):
        write_workbook(path, {"Labels": [list(records[0]), *(list(record.values()) for record in records)]})
    else:
        write_parquet(path, records)


def make_records(indices, get_path="{}.png".format):
    return [{"file_name": get_path(index), "label": get_class_name(index)} for index in indices]


def make_image_records(indices):
    return [{"image": {"bytes": encode_image(index), "path": "a.png"}, "label": index % 3} for index in indices]


def make_rows(indices):
    return [["id", "label"], *([index, get_class_name(index)] for index in indices)]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("directories", [("images_1", "images_2"), ("00", "01"), ("a", "b")])
def test_metadata_overrides_shard_directories(directories, suffix):
    def get_path(index):
        return f"{directories[index % 2]}/{index}.png"

    write_images(ALL_INDICES, get_path)
    write_records(f"metadata.{suffix}", make_records(ALL_INDICES, get_path))
    assert_labels(load_dataset("root"))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_loads_metadata_per_split(suffix):
    for split, indices in SPLITS.items():
        write_images(indices, f"data/{split}/{{}}.png".format)
        write_records(f"data/{split}/metadata.{suffix}", make_records(indices))
    assert_splits(load_dataset(shutil.make_archive("root", "zip", "root")))


def test_any_label_header_overrides_named_shards():
    write_images(ALL_INDICES, lambda i: f"shard_{i % 2}/{i}.png")
    write_records("metadata.jsonl", [{"file_name": f"{i}.png", "bird": get_class_name(i)} for i in ALL_INDICES])
    assert_labels(load_dataset("root"))


def test_loads_metadata_per_shard():
    for split, indices in SPLITS.items():
        for shard in range(2):
            write_images(indices[shard::2], f"{split}/shard_{shard}/{{}}.png".format)
            write_records(f"{split}/shard_{shard}/metadata.jsonl", make_records(indices[shard::2]))
    assert_splits(load_dataset("root"))


@pytest.mark.parametrize("suffix", NON_CSV_SUFFIXES)
@pytest.mark.parametrize("directory", ["{}", "{} images"])
def test_ignores_unrelated_table(directory, suffix):
    write_images(ALL_INDICES, lambda i: f"{directory.format(get_class_name(i))}/{i}.png")
    write_records(f"log.{suffix}", [{"epoch": 100 + index, "loss": index / 7} for index in range(5)])
    assert_labels(load_dataset("root"), [directory.format(name) for name in CLASS_NAMES])


@pytest.mark.parametrize("suffix", NON_CSV_SUFFIXES)
def test_csv_takes_precedence(suffix):
    write_images(ALL_INDICES, "{}.png".format)
    write_records("labels.csv", make_records(ALL_INDICES))
    write_records(f"draft.{suffix}", make_records(TEST_INDICES))
    assert_labels(load_dataset("root"))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_enforces_row_limit(suffix, monkeypatch):
    write_records(f"labels.{suffix}", make_records(ALL_INDICES))
    monkeypatch.setattr(limits, "MAX_IMAGES", 20)
    with pytest.raises(LabError, match="has over 20 entries"):
        load_dataset(f"root/labels.{suffix}")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_enforces_size_limit(suffix, monkeypatch):
    write_records(f"labels.{suffix}", make_records(ALL_INDICES))
    monkeypatch.setattr(limits, "MAX_TABLE_BYTES", 100)
    with pytest.raises(LabError, match="the limit for a table"):
        load_dataset(f"root/labels.{suffix}")


@pytest.mark.parametrize("suffix", NON_CSV_SUFFIXES)
def test_enforces_cell_limit(suffix, monkeypatch):
    write_records(f"labels.{suffix}", make_records(ALL_INDICES))
    monkeypatch.setattr(limits, "MAX_TABLE_CELLS", 50)
    with pytest.raises(LabError, match="has over 50 cells"):
        load_dataset(f"root/labels.{suffix}")


def test_parsing_stops_at_row_limit(monkeypatch):
    write_lines("labels.csv", range(100), lambda i: f"{i}.png,x" if i < 99 else '99.png,"unclosed')
    monkeypatch.setattr(limits, "MAX_IMAGES", 20)
    monkeypatch.setattr(table_module, "MAX_IMAGES", 20)
    with pytest.raises(LabError, match="has over 20 entries"):
        load_dataset("root/labels.csv")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metadata.jsonl", b'{"file_name": "0.png"}\n{"file', "line 2: it is not valid JSON"),
        ("metadata.jsonl", b"[1, 2]", "expected a JSON object"),
        ("metadata.jsonl", b"", "has no rows"),
        ("labels.xlsx", b"<html>", "not a workbook"),
        ("labels.parquet", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("labels.csv", b"\xef\xbb\xbfpath,label\n0.png,caf\x81", "CSV UTF-8"),
    ],
)
def test_rejects_corrupt_table_for_shard_directories(name, content, message):
    write_images(ALL_INDICES, lambda i: f"shard_{i % 2}/{i}.png")
    write_file(name, content)
    with pytest.raises(LabError, match=message):
        load_dataset("root")


def test_json_accepts_list_of_one_label():
    write_images(ALL_INDICES, "{}.png".format)
    write_records("labels.jsonl", [{"id": index, "labels": [get_class_name(index)]} for index in ALL_INDICES])
    assert_labels(load_dataset("root"))


def test_json_rejects_list_of_multiple_labels():
    write_images(ALL_INDICES, "{}.png".format)
    write_records("labels.jsonl", [{"id": index, "labels": CLASS_NAMES[index % 3 :]} for index in ALL_INDICES])
    with pytest.raises(LabError, match="multiple labels"):
        load_dataset("root")


def test_workbook_skips_title_rows_and_unrelated_sheets():
    write_images(ALL_INDICES, "{:03}.png".format)
    rows = [["Bird survey"], [], *([None, *row] for row in make_rows(ALL_INDICES))]
    write_workbook("labels.xlsx", {"Notes": [["Author", "Date"], ["me", "today"]], "Labels": rows})
    assert_labels(load_dataset("root/labels.xlsx"))


def test_workbook_loads_sheet_per_split():
    write_images(ALL_INDICES, "{}.png".format)
    write_workbook("labels.xlsx", {split: make_rows(indices) for split, indices in SPLITS.items()})
    assert_splits(load_dataset("root"))


def test_workbook_rejects_ambiguous_sheets():
    write_workbook("labels.xlsx", {"Monday": make_rows(TRAIN_INDICES), "Friday": make_rows(TEST_INDICES)})
    with pytest.raises(LabError, match="multiple sheets: 'Monday', 'Friday'"):
        load_dataset("root/labels.xlsx")


@pytest.mark.parametrize("is_zipped", [False, True])
@pytest.mark.parametrize("name", ["data/{}-0000{}-of-00002.parquet", "default/{}/000{}.parquet"])
def test_parquet_loads_shards_per_split(name, is_zipped):
    for split, indices in SPLITS.items():
        for shard in range(2):
            write_parquet(name.format(split, shard), make_image_records(indices[shard::2]), FEATURES)
    write_file("README.md", b"# Birds")
    assert_splits(load_dataset(shutil.make_archive("root", "zip", "root") if is_zipped else "root"))


def test_parquet_loads_shards_without_split():
    for shard in range(2):
        write_parquet(f"part-{shard}.parquet", make_image_records(ALL_INDICES[shard::2]), FEATURES)
    assert_labels(load_dataset("root"))


def test_parquet_skips_unlabeled_test_split():
    write_parquet("data/train-0.parquet", make_image_records(TRAIN_INDICES), FEATURES)
    write_parquet("data/validation-0.parquet", make_image_records(TEST_INDICES), FEATURES)
    write_parquet("data/test-0.parquet", [row | {"label": -1} for row in make_image_records(range(30, 35))], FEATURES)
    assert_splits(load_dataset("root"))


def test_parquet_overrides_figure_directories():
    write_parquet("data/train-0.parquet", make_image_records(ALL_INDICES), FEATURES)
    write_images([30, 31], lambda i: f"{('assets', 'figures')[i % 2]}/{i}.png")
    assert_labels(load_dataset("root"))


def test_parquet_loads_binary_column():
    write_parquet(
        "birds.parquet", [{"png": encode_image(index), "kind": get_class_name(index)} for index in ALL_INDICES]
    )
    assert_labels(load_dataset("root/birds.parquet"))


def test_parquet_detects_class_label_feature():
    records = [{"image": row["image"], "width": 16, "bird": row["label"]} for row in make_image_records(ALL_INDICES)]
    write_parquet("birds.parquet", records, {"bird": FEATURES["label"]})
    assert_labels(load_dataset("root"))


def test_parquet_loads_images_stored_as_paths():
    write_images(ALL_INDICES, "images/{}.png".format)
    records = [{"image": {"bytes": None, "path": f"images/{index}.png"}, "label": index % 3} for index in ALL_INDICES]
    image_type = pyarrow.struct({"bytes": pyarrow.binary(), "path": pyarrow.string()})
    write_parquet("birds.parquet", records, FEATURES, pyarrow.schema({"image": image_type, "label": pyarrow.int64()}))
    assert_labels(load_dataset("root"))


@pytest.mark.parametrize(
    ("get_overrides", "features", "message"),
    [
        (lambda row: {"label": row["image"]}, {}, "is segmentation data"),
        (lambda row: {"depth": row["image"]}, FEATURES, "must have one image column"),
        (lambda row: {"label": 3}, FEATURES, "names only 3 classes"),
        (lambda row: {}, {"image": {"_type": "Audio"}}, "must contain images, but got Audio"),
        (lambda row: {"image": {"bytes": b"x"}}, FEATURES, r"birds\.parquet\[000000\]: it is corrupt"),
    ],
)
def test_parquet_rejects_invalid_columns(get_overrides, features, message):
    write_parquet("birds.parquet", [row | get_overrides(row) for row in make_image_records(ALL_INDICES)], features)
    with pytest.raises(LabError, match=message):
        load_dataset("root")
