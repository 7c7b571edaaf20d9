"""Loading of custom datasets from class directories, CSV files and .npz files."""

import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from momentpool.lab.data import custom, limits
from momentpool.lab.data.discovery import npz
from momentpool.lab.data.images.loader import read_images
from momentpool.lab.data.loading import load_dataset
from momentpool.lab.errors import LabError

from .custom_files import (
    LABELS,
    PIXELS,
    get_expected_contents,
    get_split_contents,
    has_warning,
    write_class_directories,
)


@pytest.fixture
def imbalanced_dataset():
    write_class_directories({"cat": 30, "dog": 10, "emu": 2})
    return load_dataset("photos")


def test_names_come_from_directories(imbalanced_dataset):
    assert imbalanced_dataset.name == "photos"
    assert imbalanced_dataset.class_names == ("cat", "dog", "emu")


def test_generated_split_is_stratified(imbalanced_dataset):
    assert np.bincount(imbalanced_dataset.test.labels).tolist() == [6, 2, 1]
    assert len(imbalanced_dataset.train) == 33
    assert has_warning(imbalanced_dataset, "9 images (20% of each class) were held out")


def test_generated_split_keeps_every_image(imbalanced_dataset):
    actual = get_split_contents(imbalanced_dataset.train) | get_split_contents(imbalanced_dataset.test)
    assert actual == get_expected_contents(range(42), [0] * 30 + [1] * 10 + [2] * 2)


def test_generated_split_is_deterministic(imbalanced_dataset):
    shutil.move("photos", "moved")
    np.random.seed(1)
    assert load_dataset("moved").fingerprint == imbalanced_dataset.fingerprint


def test_generated_split_keeps_duplicates_together():
    for paths in write_class_directories({"cat": 15, "dog": 15}).values():
        for path in paths:
            Image.open(path).convert("RGB").save(path.with_suffix(".BMP"))
    shutil.copy("photos/cat/00.png", "photos/dog/stray.png")
    dataset = load_dataset("photos")
    assert len(dataset.train) + len(dataset.test) == 61
    train_images = {image.tobytes() for image in dataset.train.images}
    assert train_images.isdisjoint(image.tobytes() for image in dataset.test.images)
    assert has_warning(dataset, "31 repeated images")
    assert has_warning(dataset, "1 image with a duplicate in another class, such as dog/stray.png and cat/00.BMP")


def test_provided_split_warns_about_leakage():
    write_class_directories({"train/a": 3, "train/b": 3, "test/a": 1, "test/b": 1})
    shutil.copy("photos/train/b/02.png", "photos/test/b/copy.png")
    assert has_warning(load_dataset("photos"), "1 of the 3 test images, such as test/b/copy.png and train/b/02.png")


@pytest.mark.parametrize(
    ("directories", "note"),
    [
        (["Train/a", "Train/b", "TEST/a", "TEST/b"], "read as 16x16, in grayscale"),
        (["a/train", "b/train", "a/Test", "b/Test"], "read as 16x16, in grayscale"),
        (["training/a", "training/b", "Validation/a", "Validation/b"], "val split (4 images) is used for testing"),
        (["train/a", "train/b", "test/a", "test/b", "val/a"], "Skipped the val split (2 images)"),
    ],
)
def test_provided_split_is_preserved(directories, note):
    write_class_directories(dict.fromkeys(directories, 2))
    dataset = load_dataset("photos")
    assert get_split_contents(dataset.train) == get_expected_contents(range(4), [0, 0, 1, 1])
    assert get_split_contents(dataset.test) == get_expected_contents(range(4, 8), [0, 0, 1, 1])
    assert has_warning(dataset, note)


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["car", "train"], ("car", "train")),
        (["10", "9"], ("9", "10")),
        (["train/caf\u00e9", "train/猫", "test/cafe\u0301"], ("caf\u00e9", "猫")),
    ],
)
def test_class_names(directories, expected):
    write_class_directories(dict.fromkeys(directories, 3))
    assert load_dataset("photos").class_names == expected


def test_unrelated_files_are_skipped():
    write_class_directories({"a": 5, "b": 5})
    expected = load_dataset("photos")
    system_files = ["a/Thumbs.db", "a/._00.png", ".DS_Store", ".cache/1.png", "__MACOSX/a/1.png"]
    for name in [*system_files, "b/x.txt", "cover.png"]:
        path = Path("photos", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    actual = load_dataset("photos")
    assert actual.fingerprint == expected.fingerprint
    # System files are skipped without a warning.
    assert set(actual.notes) - set(expected.notes) == {
        "Skipped 1 image outside the class directories: cover.png.",
        "Skipped 1 file without an image extension: b/x.txt.",
    }


@pytest.mark.parametrize("warning", ["no test images of", "5 images from subdirectories", "blank image: cat/dark.png"])
def test_anomaly_warnings(warning):
    write_class_directories({"cat": 5, "emu": 1, "dog/2020": 5})
    Image.fromarray(PIXELS[0] // 32).save("photos/cat/dark.png")
    assert has_warning(load_dataset("photos"), warning)


@pytest.fixture
def mixed_size_paths():
    """The paths of four RGB training images of different sizes, in a dataset with a grayscale test image."""
    paths = write_class_directories({"train/a": 2, "train/b": 2, "test/a": 1})
    train_paths = paths["train/a"] + paths["train/b"]
    for path, size in zip(train_paths, [(90, 200), (20, 9), (300, 70), (80, 80)], strict=True):
        Image.fromarray(np.dstack(PIXELS[:3])).resize(size).save(path)
    return train_paths


def test_default_shape_for_mixed_images(mixed_size_paths):
    assert load_dataset("photos").test.images.shape == (1, 64, 64, 3)


def test_training_and_inference_preprocessing_match(mixed_size_paths):
    dataset = load_dataset("photos", image_size=24)
    np.testing.assert_equal(read_images(mixed_size_paths, (24, 24, 3), dataset.preprocessing), dataset.train.images)


@pytest.mark.parametrize(
    "modify_dataset",
    [
        pytest.param(lambda: Image.fromarray(PIXELS[9]).save("photos/test/a/00.png"), id="pixels"),
        pytest.param(lambda: shutil.move("photos/train/a/01.png", "photos/train/b/0.png"), id="labels"),
        pytest.param(lambda: shutil.move("photos/train/b", "photos/train/c"), id="class names"),
    ],
)
def test_fingerprint_depends_on_content(modify_dataset):
    write_class_directories({"train/a": 2, "train/b": 2, "test/a": 1})
    original_fingerprint = load_dataset("photos").fingerprint
    modify_dataset()
    assert load_dataset("photos").fingerprint != original_fingerprint


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({"cat": 4}, "only one class, 'cat'"),
        ({"": 4}, "no subdirectories with images"),
        ({"cat": 4, "dog": 4, "emu": 0}, "emu is empty"),
        ({"cat": 1, "dog": 1}, "too few distinct images of 'cat', 'dog'"),
        ({"train/a": 2, "train/b": 2, "train/c": 0, "test/c": 1}, "no training images of 'c'"),
        ({"val/a": 2, "val/b": 2, "test/a": 2}, "no training images"),
        ({"train": 4, "test": 2}, "train have no class"),
        ({"train_images": 4, "test_images": 2}, "train_images have no class"),
        ({"train/a": 2, "train/b": 2, "x/a": 2, "y/a": 2}, r"next to other directories of images \(x, y\)"),
        ({"monday/a": 2, "monday/b": 2, "friday/a": 2, "friday/b": 2}, r"contain the same subdirectories \(a, b\)"),
        (
            {"x/train/a": 2, "x/train/b": 2, "x/test/a": 1, "y/train/a": 2, "y/train/b": 2},
            "contain the same subdirectories",
        ),
        ({"a/train": 2, "a/test": 2, "b": 2}, "b has no split directories"),
        ({"rust": 2, "scab": 2, "rust+scab": 2}, "multiple labels for an image"),
    ],
)
def test_rejects_invalid_directory_layout(counts, message):
    write_class_directories(counts)
    with pytest.raises(LabError, match=message):
        load_dataset("photos")


@pytest.mark.parametrize(
    ("target", "message"), [("..", "link to a directory that contains it"), ("gone", "broken link")]
)
def test_rejects_invalid_symlink(target, message):
    write_class_directories({"a": 2, "b": 2})
    Path("photos/a/link").symlink_to(target)
    with pytest.raises(LabError, match=f"link is a {message}"):
        load_dataset("photos")


@pytest.mark.parametrize(
    ("module", "limit", "value", "message"),
    [
        (limits, "MAX_IMAGES", 8, "over 8 entries"),
        (custom, "MAX_CLASSES", 2, "has 3 classes"),
        (custom, "MAX_PIXEL_BYTES", 9 * 3 * 10 * 10, "Use --image-size 10 or less"),
    ],
)
def test_limits_are_checked_before_decoding(monkeypatch, module, limit, value, message):
    write_class_directories({"a": 3, "b": 3, "c": 3})
    Path("photos/a/00.png").write_text("broken")
    monkeypatch.setattr(module, limit, value)
    with pytest.raises(LabError, match=message):
        load_dataset("photos")


def test_load_dataset_peak_memory():
    np.savez("big.npz", x=np.random.default_rng(0).integers(256, size=(400, 4, 4, 3)), y=np.arange(400) % 2)
    tracemalloc.start()
    dataset = load_dataset("big.npz", image_size=128)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 1.4 * (dataset.train.images.nbytes + dataset.test.images.nbytes)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mnist-sample", {"image_size": 32}, "--image-size applies only to custom datasets"),
        ("photos", {"data_dir": Path()}, "--data-dir applies only to built-in datasets"),
        ("photos", {"image_size": 0}, "--image-size must be from 8 to 512"),
        ("photos/a/00.png", {}, "must be a directory of class directories"),
        ("fotos", {}, "no such directory or file"),
        ("~$lock.csv", {}, "no such directory or file"),
    ],
)
def test_load_dataset_rejects_invalid_arguments(name, options, message):
    write_class_directories({"a": 2, "b": 2})
    with pytest.raises(LabError, match=message):
        load_dataset(name, **options)


@pytest.mark.parametrize(
    ("header", "row_template", "options"),
    [
        ("path,label\n", "{path},{label}\n", {}),
        ("", "{path},{label}\n", {}),
        ("Art;Bild\n", "{label};{path}\n", {}),
        ("File Name;Class\n", "{windows};{label}\n", {"encoding": "utf-8-sig", "newline": "\r\n"}),
        ("My pets,,\n\n,Path,Label\n", '7, "{path}", {label}\u00a0\0\n,,\n', {}),
        ("sep=\t\nlabel\timage\tnote\n", "{label}\t{absolute}\ta, b; c\n", {"newline": "\r"}),
    ],
)
def test_csv_matches_class_directories(header, row_template, options):
    rows = []
    for label, paths in write_class_directories({"chat": 5, "éléphant": 5}).items():
        for path in paths:
            row = row_template.format(
                path=f"{label}/{path.name}", windows=f"{label}\\{path.name}", absolute=path.resolve(), label=label
            )
            rows.append(row)
    write_options = {"encoding": "utf-8", **options}
    Path("photos/list.CSV").write_text(header + "".join(reversed(rows)), **write_options)
    assert load_dataset("photos/list.CSV").fingerprint == load_dataset("photos").fingerprint


def test_csv_split_column():
    write_class_directories({"all": 3}, root=".")
    Path("list.csv").write_text(
        'path,label,split,by\nall/00.png,"a, b",Test\nall/01.png,=c,train\nall/02.png,"a, b",train'
    )
    dataset = load_dataset("list.csv")
    assert dataset.class_names == ("=c", "a, b")
    assert has_warning(dataset, "Skipped 1 column: 'by'")
    assert get_split_contents(dataset.train) == get_expected_contents([1, 2], [0, 1])
    assert get_split_contents(dataset.test) == get_expected_contents([0], [1])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"path,label\na/00.png,x\na/gone.png,y", r"line 3: there is no file a.gone\.png"),
        (b"path,label\na/00.png", r"line 2: a/00\.png has no label"),
        (b"path,label\na/00.png,big,cat", "line 2: a row must have at most 2 cells"),
        (b"path,label,split\na/00.png,x,spare", "line 2: the split must be train, val or test, but got 'spare'"),
        (b'path,label\na/00.png,"x\na/01.png,y', "quotation mark"),
        (b"path,label,Label\na/00.png,x,y", "more than one column with the header 'label'"),
        (b"\xef\xbb\xbfpath,label\na/00.png,caf\x81", "CSV UTF-8"),
        (b"a/00.png,x,y", "Cannot determine which columns"),
        (b"path,split\na/00.png,train", "Cannot determine which columns"),
        (b"path,label", "no training images"),
    ],
)
def test_rejects_invalid_csv(content, message):
    write_class_directories({"a": 2}, root=".")
    Path("list.csv").write_bytes(content)
    with pytest.raises(LabError, match=message):
        load_dataset("list.csv")


@pytest.mark.parametrize(
    "names",
    [
        "x_train y_train x_test y_test",
        "trainX trainY testX testY",
        "xtrain ytrain xtest ytest",
        "arr_0 arr_1 arr_2 arr_3",
        "train_images train_labels Test_Images test_labels",
    ],
)
@pytest.mark.parametrize(
    ("images", "labels"),
    [
        (PIXELS, LABELS),
        (PIXELS[..., None] / 255, LABELS[:, None]),
        (PIXELS[:, None].astype(np.float32), np.eye(2)[LABELS]),
        (np.stack([PIXELS] * 3, axis=1).astype(np.int64), LABELS.astype(float)),
        (PIXELS.astype(np.uint16) * 257, np.array([b"0", b"1"])[LABELS]),
    ],
)
def test_npz_layouts(names, images, labels):
    split_arrays = [images[:50], labels[:50], images[50:], labels[50:]]
    np.savez("set.npz", **dict(zip(names.split(), split_arrays, strict=True)))
    dataset = load_dataset("set.npz")
    assert (dataset.name, dataset.class_names) == ("set", ("0", "1"))
    np.testing.assert_equal([dataset.train.images[..., 0], dataset.test.images[..., 0]], [PIXELS[:50], PIXELS[50:]])
    np.testing.assert_equal([dataset.train.labels, dataset.test.labels], [LABELS[:50], LABELS[50:]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"pictures": PIXELS}, "must be x_train .* but got pictures"),
        ({"x": PIXELS}, "must be x_train .* but got x"),
        ({"x": PIXELS, "y": LABELS, "y_test": LABELS}, "contains y_test but no images"),
        ({"x": PIXELS, "y": LABELS, "test_idx": np.arange(9)}, "how test_idx defines the test split"),
        ({"x": np.ones((60, 9, 9, 2)), "y": LABELS}, "other numbers of channels"),
        ({"x": PIXELS, "y": LABELS[1:]}, r"y must have one label per image, but got shape \(59,\) for 60 images"),
        ({"x": PIXELS, "y": np.ones((60, 14))}, "exactly one class"),
        ({"x": PIXELS, "y": LABELS / 2}, "must be integers or strings, but got 0.5"),
        ({"x": PIXELS, "y": LABELS.astype(object)}, "Object arrays cannot be loaded"),
        ({"x": PIXELS.reshape(60, -1), "y": LABELS}, r"shape \(60, 256\)"),
        ({"x": PIXELS.reshape(60, 128, 2), "y": LABELS}, "signals or flattened pixels"),
        ({"x": np.ones((60, 9, 128)), "y": LABELS}, "signals or flattened pixels"),
        ({"x": np.ones((60, 9, 9, 9)), "y": LABELS}, "Volumes"),
        ({"x": PIXELS, "y": PIXELS > 127}, "segmentation"),
        ({"images": PIXELS, "masks": PIXELS > 127}, "segmentation"),
        ({"x": PIXELS, "y": np.where(np.arange(60) == 7, np.nan, LABELS)}, r"no label in y\[7\]"),
        ({"x": PIXELS * np.nan, "y": LABELS}, r"x\[0\]: none of its values is a finite number"),
        ({"x": PIXELS / 1, "y": LABELS, "x_test": PIXELS / 255, "y_test": LABELS}, "differ in intensity range"),
    ],
)
def test_rejects_invalid_npz(content, message):
    np.savez("set.npz", **content)
    with pytest.raises(LabError, match=message):
        load_dataset("set.npz")


@pytest.mark.parametrize(
    ("key", "train_value", "test_value"), [("is_test", False, True), ("usage", "Training", "PublicTest")]
)
def test_npz_split_array(key, train_value, test_value):
    np.savez("set.npz", x=PIXELS, y=LABELS, **{key: [test_value] * 6 + [train_value] * 54})
    assert get_split_contents(load_dataset("set.npz").test) == get_expected_contents(range(6), LABELS[:6])


def test_npz_rejects_oversized_arrays(monkeypatch):
    np.savez_compressed("set.npz", x=np.zeros((60, 99, 99), dtype=np.uint8), y=LABELS)
    monkeypatch.setattr(npz, "MAX_PIXEL_BYTES", 500_000)
    with pytest.raises(LabError, match="over 500,000 bytes"):
        load_dataset("set.npz")


def test_npz_rejects_truncated_file():
    path = Path("set.npz")
    np.savez_compressed(path, x=np.zeros((60, 99, 99), dtype=np.uint8), y=LABELS)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(LabError, match=r"Cannot read set\.npz"):
        load_dataset("set.npz")
