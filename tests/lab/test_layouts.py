"""Discovery of images, classes and splits in directories and .zip archives."""

import shutil
import struct
import warnings
import zipfile
import zlib
from pathlib import Path

import pytest

from momentpool.lab.data.discovery import file_tree
from momentpool.lab.data.loading import load_dataset
from momentpool.lab.errors import LabError
from momentpool.lab.models import load_model

from .custom_files import get_split_indices, has_warning, make_photo, save_image, write_class_directories
from .layout_files import get_loaded_indices


def make_zip(directory="photos"):
    return Path(shutil.make_archive("archive", "zip", directory))


@pytest.mark.parametrize(
    ("train_template", "test_template"),
    [
        ("training_set/{}", "test_set/{}"),
        ("TrainData/{}", "testset/{}"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}"),
        ("archive/v2/1 Training/{}", "archive/v2/2 Hold-out/{}"),
        ("Entraînement/{}", "Validation/{}"),
        ("train/images/{}", "dev/images/{}"),
        ("train/{}", "external/{}"),
        ("main/{}", "test/{}"),
        ("{}/training_set", "{}/test_set"),
        ("train data/{}/2020/train", "train data/{}/2020/val"),
        ("train_{}", "test_{}"),
        ("{}", "{}_test"),
    ],
)
@pytest.mark.parametrize("is_zipped", [False, True])
def test_detects_split_directories(train_template, test_template, is_zipped):
    class_names = ("cat", "dog")
    train_counts = {train_template.format(name): 3 for name in class_names}
    test_counts = {test_template.format(name): 1 for name in class_names}
    write_class_directories(train_counts | test_counts)
    dataset = load_dataset(make_zip() if is_zipped else "photos")
    assert dataset.class_names == class_names
    assert get_split_indices(dataset) == [[0, 1, 2, 3, 4, 5], [6, 7]]
    assert has_warning(dataset, "The split is yours")


def test_detects_split_in_file_names():
    for paths in write_class_directories({"cat": 3, "dog": 3}).values():
        for path, split in zip(paths, ["train", "train", "test"], strict=True):
            path.rename(path.with_name(f"{split}_{path.name}"))
    assert get_split_indices(load_dataset("photos")) == [[0, 1, 3, 4], [2, 5]]


@pytest.mark.parametrize(
    ("directories", "expected_classes"),
    [
        (["toy train", "test tube"], ("test tube", "toy train")),
        (["pregnancy_test", "covid_test"], ("covid_test", "pregnancy_test")),
        (["train", "bus"], ("bus", "train")),
        (["test", "control"], ("control", "test")),
        (["toy", "toy train", "car"], ("car", "toy", "toy train")),
        (["valid", "invalid"], ("invalid", "valid")),
        (["train_station/2020", "train_station/2021", "beach/2020", "beach/2021"], ("beach", "train_station")),
        (["cat/batch1", "cat/batch2", "dog/batch1", "dog/batch2"], ("cat", "dog")),
        (["vehicle/train", "vehicle/car", "animal/cat"], ("animal", "vehicle")),
        (["subject1/day1", "subject1/day2", "subject2/day1"], ("subject1", "subject2")),
        (["cat/images", "dog/images"], ("cat", "dog")),
        (["mask", "no_mask"], ("mask", "no_mask")),
        (["with_mask", "without_mask"], ("with_mask", "without_mask")),
        (["train/car", "train/train", "test/car", "test/train"], ("car", "train")),
        (["train/0", "train/1", "test/1"], ("0", "1")),
        (["train/Big_Cat", "train/dog", "test/big cat"], ("Big_Cat", "dog")),
    ],
)
def test_class_names_may_contain_split_or_mask_keywords(directories, expected_classes):
    write_class_directories(dict.fromkeys(directories, 4))
    dataset = load_dataset("photos")
    assert dataset.class_names == expected_classes
    assert len(dataset.train) + len(dataset.test) == 4 * len(directories)


@pytest.mark.parametrize(
    "directory", ["test", "test1", "test/test", "test/unknown", "test/images", "unlabelled", "pred"]
)
def test_skips_unlabeled_sibling_of_training_split(directory):
    write_class_directories({"train/cat": 5, "train/dog": 5, directory: 2})
    dataset = load_dataset("photos")
    assert len(dataset.train) == 8
    assert get_loaded_indices(dataset) == list(range(10))
    assert has_warning(dataset, f"{directory}/00.png")
    assert has_warning(dataset, "held out from the directory train")


@pytest.mark.parametrize(("wrapper", "directory"), [("", "test"), ("", "Unlabeled"), ("data/", "figures")])
def test_skips_non_class_directory(wrapper, directory):
    write_class_directories({f"{wrapper}cat": 5, f"{wrapper}dog": 5, directory: 2})
    dataset = load_dataset("photos")
    assert dataset.class_names == ("cat", "dog")
    assert get_loaded_indices(dataset) == list(range(10))
    assert has_warning(dataset, f"{directory}/00.png")


@pytest.mark.parametrize(
    "class_names", [("001.Albatross", "002.Auklet"), ("n01440764", "n01443537"), ("type1", "type2")]
)
def test_rejects_directories_with_same_numbered_classes(class_names):
    write_class_directories({f"{parent}/{name}": 2 for parent in "AB" for name in class_names})
    with pytest.raises(LabError, match="contain the same subdirectories"):
        load_dataset("photos")


@pytest.mark.parametrize("is_zipped", [False, True])
def test_wrapper_directories_preserve_fingerprint(is_zipped):
    write_class_directories({"chèvre": 5, "héron": 5})
    expected = load_dataset("photos").fingerprint
    shutil.copytree("photos", "outer/download/photos")
    Path("outer/README.txt").touch()
    save_image(make_photo(0), "outer/download/cover.jpg")
    path = "outer"
    if is_zipped:
        path = make_zip("outer")
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr("__MACOSX/download/._00.png", "")
    assert load_dataset(path).fingerprint == expected


def write_zip_with_raw_class_name(encoded_name):
    """Write an archive that stores a class name as the bytes `encoded_name`, without the UTF-8 flag."""
    placeholder = "q" * len(encoded_name)
    write_class_directories({placeholder: 5, "heron": 5})
    path = make_zip()
    path.write_bytes(path.read_bytes().replace(f"{placeholder}/".encode(), encoded_name + b"/"))
    return path


def test_zip_decodes_unflagged_utf8_names():
    path = write_zip_with_raw_class_name("熊猫".encode())
    assert list(load_dataset(path).class_names) == ["heron", "熊猫"]


def test_zip_rejects_non_utf8_class_names():
    path = write_zip_with_raw_class_name("熊猫".encode("gbk"))
    with pytest.raises(LabError, match="not valid UTF-8"):
        load_dataset(path)


@pytest.mark.parametrize("name", ["stray_X.txt", "cat/stray_X.png", "stray_X/a.txt"])
def test_zip_accepts_other_non_utf8_names(name):
    write_class_directories({"cat": 5, "héron": 5})
    Path("photos", name).parent.mkdir(exist_ok=True)
    shutil.copy("photos/cat/00.png", Path("photos", name))
    path = make_zip()
    path.write_bytes(path.read_bytes().replace(b"stray_X", b"stray_\x82"))
    assert load_dataset(path).fingerprint == load_dataset("photos").fingerprint


def test_zip_uses_unicode_path_fields():
    write_class_directories({"熊猫": 5, "小狗": 5})
    with zipfile.ZipFile("archive.zip", "w") as archive:
        for file in Path("photos").glob("*/*"):
            member = zipfile.ZipInfo(f"??/{file.name}")
            unicode_name = file.relative_to("photos").as_posix().encode()
            checksum = zlib.crc32(member.filename.encode())
            member.extra = struct.pack("<2sHBL", b"up", 5 + len(unicode_name), 1, checksum) + unicode_name
            with warnings.catch_warnings(action="ignore"):  # zipfile warns about the duplicate names
                archive.writestr(member, file.read_bytes())
    assert load_dataset("archive.zip").fingerprint == load_dataset("photos").fingerprint


@pytest.mark.parametrize("load", [load_dataset, load_model])
def test_unreadable_path_is_not_reported_as_missing(load):
    Path("loop").symlink_to("loop")  # file permissions have no effect on the root user
    with pytest.raises(OSError, match="symbolic links"):
        load("loop")


def write_zip_of_zeros(member_sizes):
    path = Path("zeros.zip")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for index, size in enumerate(member_sizes):
            archive.writestr(f"{index}/a.png", bytes(size))
    return path


@pytest.mark.parametrize(
    ("member_sizes", "message"),
    [([1_000_001], "the limit for a file in a .zip"), ([900_000] * 5, "for a .zip of its size")],
)
def test_zip_enforces_uncompressed_size_limits(member_sizes, message, monkeypatch):
    monkeypatch.setattr(file_tree, "MAX_ZIPPED_FILE_BYTES", 1_000_000)
    path = write_zip_of_zeros(member_sizes)
    with pytest.raises(LabError, match=message):
        load_dataset(path)


def test_rejects_truncated_zip():
    path = write_zip_of_zeros([100] * 5)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(LabError, match="it is corrupt"):
        load_dataset(path)


def write_images_with_masks(image_template, mask_template, indices=range(6)):
    for index in indices:
        image = make_photo(index)
        mask = image.convert("L").point(lambda value: 255 if value > 127 else 0)
        save_image(image, Path("photos", image_template.format(index)))
        save_image(mask, Path("photos", mask_template.format(index)))


@pytest.mark.parametrize(
    ("image_template", "mask_template"),
    [
        ("image/{}.png", "label/{}.png"),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png"),
        ("train/images/{}.jpg", "train/masks/{}_mask.jpg"),
        ("train/{}.jpg", "train_masks/{}_mask.gif"),
        ("scans/img_{}.png", "ground truth/gt_{}.png"),
        ("images/a{}.png", "masks/b{}.png"),
        ("xray/{}.png", "lungs/{}.png"),
        ("all/{}.png", "all/{}_mask.png"),
        ("case{0}/images/{0}.png", "case{0}/masks/{0}.png"),
    ],
)
def test_rejects_segmentation_data(image_template, mask_template):
    write_images_with_masks(image_template, mask_template)
    with pytest.raises(LabError, match="is segmentation data"):
        load_dataset("photos")


@pytest.mark.parametrize(
    ("image_template", "mask_template"), [("{}.png", "{}_mask.png"), ("images/{}.png", "masks/{}.png")]
)
def test_skips_masks_in_class_directories(image_template, mask_template):
    write_images_with_masks(f"benign/{image_template}", f"benign/{mask_template}", range(5))
    write_images_with_masks(f"malignant/{image_template}", f"malignant/{mask_template}", range(5, 10))
    dataset = load_dataset("photos")
    assert dataset.class_names == ("benign", "malignant")
    assert len(dataset.train) == 8
    assert len(dataset.test) == 2
    assert has_warning(dataset, "Skipped 10 masks")


def test_rejects_audio_data():
    for name in ("yes/1.wav", "no/1.wav"):
        Path("clips", name).parent.mkdir(parents=True)
        Path("clips", name).touch()
    with pytest.raises(LabError, match="contains audio"):
        load_dataset("clips")


def write_small_photos(count):
    for index in range(count):
        save_image(make_photo(index, (8, 8)), f"photos/{index % 2}/{index}.png")


def test_skips_unreadable_files_within_limit():
    write_small_photos(200)
    expected = load_dataset("photos").fingerprint
    corrupt_files = [Path("photos/0/1.png"), Path("photos/1/2.png")]
    for file in corrupt_files:
        file.write_text("<html>")
    dataset = load_dataset("photos")
    assert dataset.fingerprint == expected
    for file in corrupt_files:
        assert has_warning(dataset, str(file))


def test_rejects_unreadable_files_over_limit():
    write_small_photos(200)
    Path("photos/0/1.png").write_text("<html>")
    Path("photos/1/2.png").write_text("<html>")
    Path("photos/1/4.png").touch()
    with pytest.raises(LabError, match="Cannot read 3 images"):
        load_dataset("photos")
