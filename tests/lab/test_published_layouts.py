"""The layouts of published datasets, with the additional files that their archives contain."""

import shutil
from pathlib import Path

import pytest

from momentpool.lab.data.loading import load_dataset
from momentpool.lab.errors import LabError

from .custom_files import has_warning
from .layout_files import (
    ALL_INDICES,
    TEST_INDICES,
    TRAIN_INDICES,
    assert_labels,
    assert_splits,
    write_file,
    write_images,
    write_lines,
)

CUB_CLASSES = ("001.Albatross", "002.Auklet", "003.Bobolink")
WNIDS = ("n01443537", "n01629819", "n01641577")
GTSRB_HEADER = "Filename;Width;Height;Roi.X1;Roi.Y1;Roi.X2;Roi.Y2"


@pytest.fixture(params=["directory", "zip"])
def load_root(request):
    """A function that loads the directory "root", directly or as a .zip archive."""

    def load_dataset_from_root():
        if request.param == "zip":
            return load_dataset(shutil.make_archive("root", "zip", root_dir=".", base_dir="root"))
        return load_dataset("root")

    return load_dataset_from_root


def write_cub(get_path):
    write_images(ALL_INDICES, lambda i: f"CUB/images/{get_path(i)}")
    write_lines("CUB/images.txt", ALL_INDICES, lambda i: f"{i + 1} {get_path(i)}")
    write_lines("CUB/image_class_labels.txt", reversed(ALL_INDICES), lambda i: f"{i + 1} {i % 3 + 1}")
    write_lines("CUB/train_test_split.txt", reversed(ALL_INDICES), lambda i: f"{i + 1} {int(i in TRAIN_INDICES)}")
    write_lines("CUB/classes.txt", range(3), lambda i: f"{i + 1} {CUB_CLASSES[i]}")
    write_lines("CUB/bounding_boxes.txt", ALL_INDICES, lambda i: f"{i + 1} {i}.0 2.0 {i % 5}.0 9.0")
    write_lines("CUB/parts/parts.txt", range(2), lambda i: f"{i + 1} {('back', 'left eye')[i]}")
    write_lines("CUB/parts/part_locs.txt", range(54), lambda i: f"{i // 2 + 1} {i % 2 + 1} 0.0 3.0 1")
    write_lines("CUB/attributes/image_attribute_labels.txt", range(54), lambda i: f"{i // 2 + 1} {i % 2 + 1} 0 3 2.7")
    write_lines("attributes.txt", range(2), lambda i: f"{i + 1} has_bill_shape::{i}")
    write_file("CUB/README", b"The Caltech-UCSD Birds-200-2011 Dataset")


@pytest.mark.parametrize(
    "get_path",
    [lambda i: f"{CUB_CLASSES[i % 3]}/Bird_{i:04}.jpg", lambda i: f"Bird_{i:04}.jpg", lambda i: f"{27 - i}.jpg"],
    ids=["class_directories", "flat", "names_that_equal_other_ids"],
)
def test_loads_cub_200(get_path, load_root):
    write_cub(get_path)
    assert_splits(load_root(), CUB_CLASSES)


def write_tiny_imagenet():
    write_images(TRAIN_INDICES, lambda i: f"train/{WNIDS[i % 3]}/images/{WNIDS[i % 3]}_{i}.JPEG")
    for label, wnid in enumerate(WNIDS):
        indices = TRAIN_INDICES[label::3]
        write_lines(f"train/{wnid}/{wnid}_boxes.txt", indices, lambda i: f"{WNIDS[i % 3]}_{i}.JPEG\t{i % 2}\t{i}\t9\t9")
    write_images(TEST_INDICES, lambda i: f"val/images/val_{i}.JPEG")
    write_lines("val/val_annotations.txt", TEST_INDICES, lambda i: f"val_{i}.JPEG\t{WNIDS[i % 3]}\t0\t{i}\t44\t62")
    write_images(range(30, 39), lambda i: f"test/images/test_{i}.JPEG")
    write_lines("wnids.txt", range(3), lambda i: WNIDS[i])
    write_lines("words.txt", range(3), lambda i: f"{WNIDS[i]}\tgoldfish, Carassius {i}")


def test_loads_tiny_imagenet(load_root):
    write_tiny_imagenet()
    assert_splits(load_root(), WNIDS)


def test_tiny_imagenet_reports_only_unlabeled_images():
    write_tiny_imagenet()
    dataset = load_dataset("root")
    assert has_warning(dataset, "Skipped 9 images in test")
    assert not has_warning(dataset, "val/images")


@pytest.mark.parametrize(
    ("train_directory", "test_directory", "table_path"),
    [
        ("GTSRB/Final_Training/Images", "GTSRB/Final_Test/Images", "GT-final_test.csv"),
        ("GTSRB/Training", "GTSRB/Final_Test/Images", "GTSRB/Final_Test/Images/GT-final_test.csv"),
        ("Training_Images/GTSRB/Final_Training/Images", "Test_Images/GTSRB/Images", "Test_GT/GT-final_test.csv"),
    ],
)
def test_loads_gtsrb(train_directory, test_directory, table_path, load_root):
    def get_training_name(index):
        return f"00000_{index // 3:05}.ppm"

    def get_training_row(index):
        return f"{get_training_name(index)};16;16;1;1;9;9;{index % 3}"

    write_images(TRAIN_INDICES, lambda i: f"{train_directory}/{i % 3:05}/{get_training_name(i)}")
    for label in range(3):
        path = f"{train_directory}/{label:05}/GT-{label:05}.csv"
        write_lines(path, TRAIN_INDICES[label::3], get_training_row, f"{GTSRB_HEADER};ClassId")
    write_images(TEST_INDICES, lambda i: f"{test_directory}/{i:05}.ppm")
    write_lines(
        f"{test_directory}/GT-final_test.test.csv",
        TEST_INDICES,
        lambda i: f"{i:05}.ppm;9;9;{i % 2};1;9;9",
        GTSRB_HEADER,
    )
    write_lines(table_path, TEST_INDICES, lambda i: f"{i:05}.ppm;9;9;{i % 2};1;9;9;{i % 3}", f"{GTSRB_HEADER};ClassId")
    assert_splits(load_root(), ("00000", "00001", "00002"))


def test_loads_kaggle_gtsrb(load_root):
    def get_path(index):
        return f"Train/{index % 3}/{index:05}.png" if index in TRAIN_INDICES else f"Test/{index:05}.png"

    write_images(ALL_INDICES, get_path)
    write_images(range(30, 33), lambda i: f"Meta/{i % 3}.png")
    write_lines("Meta.csv", range(3), lambda i: f"Meta/{i}.png,{i},1,0,C{i}", "Path,ClassId,ShapeId,ColorId,SignId")
    for name, indices in [("Train.csv", TRAIN_INDICES), ("Test.csv", TEST_INDICES)]:
        write_lines(name, indices, lambda i: f"16,16,1,{i % 3},{get_path(i)}", "Width,Height,Roi.X1,ClassId,Path")
    assert_splits(load_root(), class_names="012")


def write_oxford_pets():
    def get_stem(index):
        return f"{('Bengal', 'Birman', 'great_dane')[index % 3]}_{index}"

    def get_row(index):
        label = index % 3
        species_id = label // 2 + 1
        breed_id = label % 2 + 1
        return f"{get_stem(index)} {label + 1} {species_id} {breed_id}"

    write_images(ALL_INDICES, lambda i: f"images/{get_stem(i)}.jpg")
    write_images(range(27, 54), lambda i: f"annotations/trimaps/{get_stem(i - 27)}.png")
    write_file("images/Bengal_0.mat", b"MATLAB")
    write_file("annotations/xmls/Bengal_0.xml", b"<annotation/>")
    comments = "#Image CLASS-ID SPECIES BREED ID\n#ID: 1:37 Class ids\n#SPECIES: 1:Cat 2:Dog\n#All images are pets"
    write_lines("annotations/list.txt", ALL_INDICES, get_row, comments)
    write_lines("annotations/trainval.txt", TRAIN_INDICES, get_row)
    write_lines("annotations/test.txt", TEST_INDICES, get_row)


def test_loads_oxford_pets(load_root):
    write_oxford_pets()
    assert_splits(load_root(), class_names="123")


def test_loads_oxford_pets_from_list_file():
    write_oxford_pets()
    assert_labels(load_dataset("root/annotations/list.txt"), class_names="123")


def test_loads_oxford_pets_from_annotations_directory(monkeypatch):
    write_oxford_pets()
    monkeypatch.chdir("root/annotations")
    assert_labels(load_dataset("list.txt"), class_names="123")


def test_trimap_does_not_replace_missing_image():
    write_oxford_pets()
    Path("root/images/Bengal_0.jpg").unlink()
    with pytest.raises(LabError, match=r"there is no file .*Bengal_0"):
        load_dataset("root")
