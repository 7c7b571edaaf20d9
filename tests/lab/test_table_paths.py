"""Resolution of table cells to local files."""

import errno
import os
from pathlib import Path
from unittest.mock import Mock

import pytest

from momentpool.lab.data.discovery import file_index, path_resolver
from momentpool.lab.data.discovery.file_tree import FileTree
from momentpool.lab.data.discovery.path_resolver import PathResolver
from momentpool.lab.data.loading import load_dataset
from momentpool.lab.errors import LabError

from .custom_files import has_warning, make_photo, save_image, write_class_directories
from .layout_files import ALL_INDICES, assert_labels, get_class_name, write_file, write_images, write_lines


@pytest.mark.parametrize(
    ("cell_template", "path_template"),
    [
        ("/data/upload/3/0a1b2c3d-bird_{}.jpg", "images/bird_{}.jpg"),
        ("/data/upload/3/12345678-bird_{}.jpg", "images/bird_{}.jpg"),
        ("/data/upload/3/0a1b2c3d-bird_{}.jpg", "images/0a1b2c3d-bird_{}.jpg"),
        ("/data/upload/3/0a1b2c3d-bird_{}.jpg", "images/bird ({}).jpg"),
        ("http://labels.invalid:8080/data/upload/3/0a1b2c3d-{}.jpg", "images/{}.jpg"),
        ("0a1b2c3d-0a1b-4c3d-8e5f-0a1b2c3d4e5f-{}.jpg", "{}.jpg"),
        ("/data/local-files/?d=birds/images/bird%20{}.jpg", "images/bird {}.jpg"),
        ("https://bucket.invalid/v2/h%C3%A9ron{}.jpg?X-Amz-Signature=a/b&x=1", "images/héron{}.jpg"),
        ("s3://bucket/raw/p{}/image.jpg", "downloads/p{}/image.jpg"),
        ("file:///C:/Users/me/{}.jpg", "images/{}.jpg"),
    ],
)
def test_resolves_urls_and_uploads_to_local_files(cell_template, path_template):
    write_images(ALL_INDICES, path_template.format)

    def get_row(index):
        return f"{index},1,{get_class_name(index)},{26 - index},{cell_template.format(index)},{index / 7}"

    write_lines("project.csv", ALL_INDICES, get_row, header="annotation_id,annotator,choice,id,image,lead_time")
    assert_labels(load_dataset("root"))


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("https://host.invalid/a/9.png", "URLs are not downloaded"),
        ("https://host.invalid/b/1.png", "URLs are not downloaded"),
        ("https://host.invalid/c/0.png", "a/0.png matches both"),
        ("20200101-1.png", "there is no file"),
    ],
)
def test_rejects_url_or_upload_of_another_file(cell, message):
    write_images(range(3), lambda i: f"{'aab'[i]}/{i}.png")
    write_file("labels.csv", f"path,label\nhttps://host.invalid/a/0.png,x\n{cell},y".encode())
    with pytest.raises(LabError, match=message):
        load_dataset("root/labels.csv")


@pytest.mark.parametrize(
    ("cell", "message"), [("00", "00 matches multiple files: a/00.png, b/00.png"), ("b/02.png", "there is no file")]
)
def test_rejects_file_of_same_name_in_another_directory(cell, message):
    write_class_directories({"a": 3, "b": 2})
    Path("photos/labels.csv").write_text(f"path,label\na/01.png,y\n{cell},x")
    with pytest.raises(LabError, match=message):
        load_dataset("photos/labels.csv")


@pytest.fixture
def inaccessible_directory(monkeypatch):
    """A directory "images" whose files raise `PermissionError`. Files of the same names are in thumbnails/images."""
    for index in range(8):
        save_image(make_photo(index, (8, 8)), f"thumbnails/images/{index}.png")
    directory = Path.cwd() / "images"
    original_stat = os.stat

    def stat_with_denied_access(path, **options):  # file permissions have no effect on the root user
        if not isinstance(path, int) and directory in Path(path).absolute().parents:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return original_stat(path, **options)

    monkeypatch.setattr(os, "stat", stat_with_denied_access)
    return directory


def load_table_with_prefix(directory):
    """Load a table that lists the files 0.png to 7.png in `directory`."""
    rows = [f"{directory}/{index}.png,{index % 2}\n" for index in range(8)]
    Path("labels.csv").write_text("path,label\n" + "".join(rows))
    return load_dataset("labels.csv")


def test_inaccessible_relative_path_raises_permission_error(inaccessible_directory):
    with pytest.raises(LabError, match=r"Cannot read images.*Permission denied"):
        load_table_with_prefix(inaccessible_directory.name)


def test_inaccessible_absolute_path_resolves_by_suffix(inaccessible_directory):
    actual = load_table_with_prefix(inaccessible_directory / "thumbnails/images")  # as if from another machine
    expected = load_table_with_prefix("thumbnails/images")
    assert actual.fingerprint == expected.fingerprint


@pytest.mark.parametrize("path", ["long" * 100, "a/00.png/b", "null\0"])
def test_find_file_returns_none_for_invalid_path(path):
    write_class_directories({"a": 3, "b": 2})
    assert FileTree(Path("photos")).find_file(directory=(), path=path) is None


def test_reports_missing_files_within_limit():
    for index in range(1, 101):
        save_image(make_photo(index, (8, 8)), f"images/{index}.png")
    rows = [f"{index},{index % 2}\n" for index in range(101)]
    Path("labels.csv").write_text("id,label\n" + "".join(rows))
    assert has_warning(load_dataset("labels.csv"), "Skipped 1 row whose file is missing: 0 (line 2)")


def test_resolves_files_in_classes_with_mask_keyword():
    class_names = ("with_mask", "without_mask")
    write_images(ALL_INDICES, lambda i: f"faces/{class_names[i % 2]}/{i}.png")
    write_images([30], lambda _: "cover.png")
    resolver = PathResolver(FileTree(Path("root")), directory=("faces",))
    name, _ = resolver.resolve_cell("1.png")
    assert name == "without_mask/1.png"


@pytest.mark.parametrize("cell_template", ["p{}/image.png", "image.png"])
def test_resolving_equal_file_names_takes_linear_work(cell_template, monkeypatch):
    file_count = 200
    for index in range(file_count):
        write_file(f"images/p{index}/image.png", b"")
    normalize_spy = Mock(wraps=file_index._normalize_directories)
    mask_spy = Mock(wraps=path_resolver._has_mask_keyword_in_directories)
    monkeypatch.setattr(file_index, "_normalize_directories", normalize_spy)
    monkeypatch.setattr(path_resolver, "_has_mask_keyword_in_directories", mask_spy)
    resolver = PathResolver(FileTree(Path("root")), directory=())
    for index in range(file_count):
        name, _ = resolver.resolve_cell(cell_template.format(index), label=f"p{index}")
        assert name == f"images/p{index}/image.png"
    assert normalize_spy.call_count + mask_spy.call_count <= 3 * file_count
