"""Determines which directories are splits. Names are not sufficient: "train" and "test tube" may be classes."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

from ...errors import LabError
from ...formatting import format_truncated_list
from .image_paths import ImagePath, list_top_directories, strip_top_directory, strip_wrapper_directories
from .labels import canonicalize_label
from .name_patterns import TEST, TRAIN, is_generic_name, is_serial_name, parse_split, strip_split_tokens


class SplitAssignment(NamedTuple):
    """Images whose split directories have been parsed, with the corresponding fields of `SampleIndex`."""

    images: list[ImagePath]
    split_origins: dict[str, str]
    skipped_images: dict[str, list[str]]


def assign_splits(images: list[ImagePath], root: Path) -> SplitAssignment:
    """Parse the layouts train/cat/1.jpg, cat/train/1.jpg and train_cat/1.jpg. Other layouts are left unchanged."""
    images_by_directory = defaultdict(list)
    root_images = []
    for image in images:
        if image.directories:
            images_by_directory[image.directories[0]].append(image)
        else:
            root_images.append(image)
    splits_by_directory = {name: parse_split(name) for name in images_by_directory}
    split_names = [name for name, split in splits_by_directory.items() if split]
    other_names = [name for name, split in splits_by_directory.items() if not split]
    if other_names:
        assignment = _parse_splits_below_classes(images, root)
        if assignment is not None:
            return assignment
    if not split_names:
        return _make_empty_assignment(images)

    class_keys_by_directory = {
        name: set(map(canonicalize_label, list_top_directories(_descend_into_directory(directory_images))))
        for name, directory_images in images_by_directory.items()
    }
    multiclass_names = [name for name in split_names if len(class_keys_by_directory[name]) > 1]
    # Paired names are cat and dog next to cat_test and dog_test.
    paired_names = set(map(strip_split_tokens, other_names)) & set(map(strip_split_tokens, split_names))
    if not multiclass_names and (len(paired_names) > 1 or not other_names):
        return _parse_splits_in_class_names(images)

    has_splits_above_classes = (
        not other_names
        or any(map(is_generic_name, multiclass_names))
        or _has_train_and_evaluation([splits_by_directory[name] for name in multiclass_names])
        or _has_shared_classes(split_names, class_keys_by_directory)
    )
    if not has_splits_above_classes:
        return _make_empty_assignment(images)
    splits_by_directory = _infer_missing_split(splits_by_directory, class_keys_by_directory, root)
    assignment = _parse_splits_above_classes(images_by_directory, splits_by_directory)
    return assignment._replace(images=assignment.images + root_images)


def _make_empty_assignment(images: list[ImagePath]) -> SplitAssignment:
    return SplitAssignment(images, split_origins={}, skipped_images={})


def _descend_into_directory(images: list[ImagePath], class_keys: frozenset[str] = frozenset()) -> list[ImagePath]:
    """Strip the top directory of `images`, and then any wrapper directories."""
    return strip_wrapper_directories(strip_top_directory(images), class_keys)


def _has_train_and_evaluation(splits: list[str]) -> bool:
    return TRAIN in splits and any(split != TRAIN for split in splits)


def _has_shared_classes(split_names: list[str], class_keys_by_directory: dict[str, set[str]]) -> bool:
    """True if a directory of `split_names` has at least two plausible class names in common with another directory."""
    for split_name in split_names:
        for other_name, other_keys in class_keys_by_directory.items():
            if other_name == split_name:
                continue
            shared_keys = class_keys_by_directory[split_name] & other_keys
            if sum(not is_serial_name(key) for key in shared_keys) > 1:
                return True
    return False


def _infer_missing_split(
    splits_by_directory: dict[str, str], class_keys_by_directory: dict[str, set[str]], root: Path
) -> dict[str, str]:
    """Assign the missing split to the one directory that has no split name but shares classes with a split."""
    split_names = [name for name, split in splits_by_directory.items() if split]
    class_keys = {key for name in split_names for key in class_keys_by_directory[name]}
    labeled_splits = [splits_by_directory[name] for name in split_names if class_keys_by_directory[name]]
    other_names = [
        name
        for name, split in splits_by_directory.items()
        if not split and (class_keys_by_directory[name] & class_keys or not is_generic_name(name))
    ]
    if _has_train_and_evaluation(labeled_splits) or not other_names:
        return splits_by_directory

    matching_names = [name for name in other_names if class_keys_by_directory[name] & class_keys]
    if len(matching_names) != 1:
        raise LabError(
            f"{root} has split directories ({format_truncated_list(split_names)}) next to other directories of images "
            f"({format_truncated_list(other_names)}). Move the others away or, if all are classes, rename those that "
            "look like splits."
        )
    missing_split = TEST if TRAIN in labeled_splits else TRAIN
    return splits_by_directory | {matching_names[0]: missing_split}


def _parse_splits_above_classes(
    images_by_directory: dict[str, list[ImagePath]], splits_by_directory: dict[str, str]
) -> SplitAssignment:
    """Parse the layout train/cat/1.jpg."""
    class_keys = frozenset(
        canonicalize_label(class_name)
        for name, images in images_by_directory.items()
        if splits_by_directory[name] == TRAIN
        for class_name in list_top_directories(_descend_into_directory(images))
    )
    assigned_images = []
    directories_by_split = defaultdict(list)
    skipped_images = {}
    for name, images in images_by_directory.items():
        split = splits_by_directory[name]
        inner_images = _descend_into_directory(images, class_keys)
        has_classes = any(_is_class_name(inner_name, class_keys) for inner_name in list_top_directories(inner_images))
        if split and has_classes:
            assigned_images += [image._replace(split=split) for image in inner_images]
            directories_by_split[split].append(name)
        else:
            reason = "has no class directories" if split else "is not one of the splits"
            skipped_images[f"in {name}, which {reason}"] = ["/".join(image.parts) for image in images]
    split_origins = {
        split: f"the directory {format_truncated_list(names)}" for split, names in directories_by_split.items()
    }
    return SplitAssignment(assigned_images, split_origins, skipped_images)


def _is_class_name(name: str, class_keys: frozenset[str]) -> bool:
    return canonicalize_label(name) in class_keys or name.isdigit() or not is_generic_name(name)


def _parse_splits_below_classes(images: list[ImagePath], root: Path) -> SplitAssignment | None:
    """Parse the layout cat/train/1.jpg. Return None for any other layout."""
    assigned_images = []
    unassigned_images = []
    directories_by_split = defaultdict(set)
    for image in images:
        for depth, name in enumerate(image.directories[1:], start=1):
            split = parse_split(name)
            if split:
                directories = image.directories[:depth] + image.directories[depth + 1 :]
                assigned_images.append(image._replace(directories=directories, split=split))
                directories_by_split[split].add(name)
                break
        else:
            unassigned_images.append(image)
    if not assigned_images:
        return None

    class_split_pairs = {(image.directories[0], image.split) for image in assigned_images}
    split_counts = Counter(class_name for class_name, _ in class_split_pairs)
    unassigned_names = list_top_directories(unassigned_images)
    if max(split_counts.values()) < 2 and unassigned_names:
        return None
    classes_without_splits = [name for name in unassigned_names if name not in split_counts]
    if classes_without_splits:
        if any(map(parse_split, list_top_directories(images))):
            return None
        raise LabError(
            f"In {root}, {format_truncated_list(classes_without_splits)} has no split directories, "
            f"although {assigned_images[0].directories[0]} has."
        )
    split_origins = {
        split: f"each class's directory {format_truncated_list(sorted(names))}"
        for split, names in directories_by_split.items()
    }
    skipped_images = {"outside the split directories": ["/".join(image.parts) for image in unassigned_images]}
    return SplitAssignment(assigned_images, split_origins, skipped_images)


def _parse_splits_in_class_names(images: list[ImagePath]) -> SplitAssignment:
    """Parse the layout train_cats/1.jpg. A generic name, such as test_images, gives a split but no class."""
    top_names = list_top_directories(images)
    has_distinct_classes = len(set(map(strip_split_tokens, top_names))) == len(top_names)
    if has_distinct_classes and not all(map(is_generic_name, top_names)):
        return _make_empty_assignment(images)  # "toy train" and "test tube" are classes

    default_split = TEST if TRAIN in map(parse_split, top_names) else TRAIN
    splits_by_directory = {name: parse_split(name) or default_split for name in top_names}
    assigned_images = []
    for image in images:
        name = image.directories[0] if image.directories else ""
        directories = image.directories[1:]
        if not is_generic_name(name):
            directories = (strip_split_tokens(name), *directories)
        assigned_images.append(image._replace(directories=directories, split=splits_by_directory.get(name, "")))

    directories_by_split = defaultdict(list)
    for name, split in splits_by_directory.items():
        directories_by_split[split].append(name)
    split_origins = {
        split: f"the directories {format_truncated_list(names)}" for split, names in directories_by_split.items()
    }
    return SplitAssignment(assigned_images, split_origins, skipped_images={})
