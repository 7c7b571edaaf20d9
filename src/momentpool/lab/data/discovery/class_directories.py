"""Indexes a layout with one directory per class. Splits may be above or below the classes, inside any wrappers."""

import re
from collections import Counter, defaultdict
from pathlib import Path

from ...errors import LabError
from ...formatting import format_count, format_skipped_warnings, format_truncated_list
from .file_tree import FileTree, PathParts, format_path
from .image_paths import ImagePath, list_top_directories, strip_wrapper_directories
from .labels import canonicalize_label
from .masks import find_masks, make_segmentation_error
from .name_patterns import (
    TEST,
    contains_mask_keyword,
    is_data_directory_name,
    is_group_directory_name,
    is_image_directory_name,
    is_image_name,
    is_serial_name,
    is_unlabeled_directory_name,
    normalize_name,
    normalize_text,
    parse_split,
)
from .samples import Sample, SampleIndex
from .split_directories import assign_splits

_MIN_NUMBERED_GROUP_COUNT = 5
_MAX_CLASS_COUNT_WITH_MASKS = 10


def index_class_directories(tree: FileTree, paths: list[PathParts]) -> SampleIndex:
    """Return the images among `paths`, labeled by directory. Raise `LabError` if the directories are not classes."""
    image_paths = [parts for parts in paths if is_image_name(parts[-1])]
    images_by_mask = find_masks(image_paths, tree)
    images = [ImagePath(parts, parts[:-1]) for parts in image_paths if parts not in images_by_mask]
    images = _select_data_directory(strip_wrapper_directories(images))
    images, split_origins, skipped_images = assign_splits(images, tree.root)
    images = _assign_groups(_clear_unlabeled_directories(images), tree.root)
    _check_classes(images, images_by_mask, tree.root)
    labeled_images = [image for image in images if image.directories]
    empty_directories = [parts[:-1] for parts in paths if not parts[-1]]
    _check_empty_directories(empty_directories, labeled_images, tree.root)

    unlabeled_names = [format_path(image.parts) for image in images if not image.directories]
    skipped_images["outside the class directories"] = unlabeled_names
    warnings = format_skipped_warnings(list(map(format_path, images_by_mask)), "mask", "of images that have a class")
    nested_names = [format_path(image.parts) for image in labeled_images if len(image.directories) > 1]
    if nested_names:
        warnings.append(
            f"Included {format_count(len(nested_names), 'image')} from subdirectories of the class directories: "
            f"{format_truncated_list(nested_names)}."
        )

    samples = []
    for image in labeled_images:
        label = normalize_text(image.directories[0])
        samples.append(Sample(format_path(image.parts), tree.get_file(image.parts), label, image.split, image.group))
    first_group = next((image.group for image in labeled_images if image.group), "")
    grouped_by = f"directories such as {first_group}" if first_group else ""
    return SampleIndex(samples, warnings, split_origins, grouped_by=grouped_by, skipped_images=skipped_images)


def _select_data_directory(images: list[ImagePath]) -> list[ImagePath]:
    """Descend into a directory such as "data" that contains the classes, skipping flat siblings like "figures"."""
    nested_directories = {image.directories[:2] for image in images if len(image.directories) > 1}
    parent_names = {parent_name for parent_name, _ in nested_directories}
    if len(parent_names) != 1 or len(nested_directories) < 2:
        return images
    [parent_name] = parent_names
    top_names = list_top_directories(images)
    if not is_data_directory_name(parent_name) or any(map(parse_split, top_names)):
        return images
    return strip_wrapper_directories(_clear_directories(images, set(top_names) - parent_names))


def _clear_unlabeled_directories(images: list[ImagePath]) -> list[ImagePath]:
    """Treat a directory such as "test" as unlabeled next to several classes, but as a class next to "control" alone."""
    top_names = list_top_directories(images)
    unlabeled_names = set(filter(is_unlabeled_directory_name, top_names))
    if len(top_names) - len(unlabeled_names) < 2 or any(image.split == TEST for image in images):
        return images
    return _clear_directories(images, unlabeled_names)


def _clear_directories(images: list[ImagePath], top_names: set[str]) -> list[ImagePath]:
    """Remove the unparsed directories, and so the class, from the images in the top directories `top_names`."""
    return [
        image._replace(directories=()) if image.directories and image.directories[0] in top_names else image
        for image in images
    ]


def _assign_groups(images: list[ImagePath], root: Path) -> list[ImagePath]:
    """Parse group directories, such as patients, above or below the classes.

    Top directories that contain the same class names are not classes. They must be recognizable as groups.
    """
    top_names = list_top_directories(images)
    nested_directories = {image.directories[:2] for image in images if len(image.directories) > 1}
    inner_names = {inner_name for _, inner_name in nested_directories}
    shared_names = _find_shared_class_names(nested_directories, len(top_names))
    has_group_names = (
        all(map(is_group_directory_name, top_names))
        and len(inner_names) > 1
        and not any(map(is_serial_name, inner_names))
    )
    has_numeric_ids = len(top_names) >= _MIN_NUMBERED_GROUP_COUNT and all(
        re.fullmatch(r"\d{4,}", name) for name in top_names
    )
    if has_group_names or (shared_names and has_numeric_ids):
        return [
            image._replace(directories=image.directories[1:], group=image.directories[0])
            if image.directories
            else image
            for image in images
        ]
    if shared_names:
        raise LabError(
            f"In {root}, the directories {format_truncated_list(top_names)} contain the same subdirectories "
            f"({format_truncated_list(shared_names)}), so the classes are ambiguous. If the outer directories are "
            "splits, name them train and test. Otherwise pass one of them as the dataset, or list the images and "
            "their labels in a CSV file."
        )
    return [image._replace(group=next(filter(is_group_directory_name, image.directories[1:]), "")) for image in images]


def _find_shared_class_names(nested_directories: set[PathParts], top_directory_count: int) -> list[str]:
    """Return the subdirectory names that most top directories contain, if there are several.

    Serial names, such as years, are not plausible classes and are ignored.
    """
    parents_by_key = defaultdict(set)
    for parent_name, inner_name in nested_directories:
        if not is_serial_name(inner_name):
            parents_by_key[canonicalize_label(inner_name)].add(parent_name)
    min_parent_count = max(2, top_directory_count // 2 + 1)
    shared_names = sorted(key for key, parents in parents_by_key.items() if len(parents) >= min_parent_count)
    return shared_names if len(shared_names) > 1 else []


def _check_classes(images: list[ImagePath], images_by_mask: dict[PathParts, PathParts], root: Path) -> None:
    """Raise if the top directories of `images` are fewer than two, or indicate segmentation data."""
    class_names = list_top_directories(images)
    if images_by_mask:
        # In a dataset with masks, many or numbered directories are patients or scenes, and not classes.
        has_plausible_count = 1 < len(class_names) <= _MAX_CLASS_COUNT_WITH_MASKS
        if not has_plausible_count or any(re.search(r"\d", name) for name in class_names):
            mask, image = next(iter(images_by_mask.items()))
            raise make_segmentation_error(root, f"{format_path(mask)} is the mask of {format_path(image)}")
    if len(class_names) < 2:
        raise LabError(
            f"{_describe_missing_classes(images, root)} "
            "Put each class in its own directory, or list the images and their labels in a CSV file."
        )
    # These names indicate segmentation even though `find_masks` could not pair the files.
    if any(map(is_image_directory_name, class_names)) and any(map(contains_mask_keyword, class_names)):
        raise make_segmentation_error(root, f"its directories are {format_truncated_list(class_names)}")


def _describe_missing_classes(images: list[ImagePath], root: Path) -> str:
    image_counts = Counter(image.parts[:-1] for image in images if len(image.parts) > 1)
    if not image_counts:
        return f"{root} has no subdirectories with images."
    [(directory, _)] = image_counts.most_common(1)
    if parse_split(directory[-1]):
        return f"The images in {root.joinpath(*directory)} have no class."
    return f"{root} must have at least two classes, but has only one class, {directory[-1]!r}."


def _check_empty_directories(empty_directories: list[PathParts], labeled_images: list[ImagePath], root: Path) -> None:
    """Raise for an empty sibling of the class directories, since a class that was never copied would go unnoticed."""
    if not empty_directories:
        return
    class_names = set(map(normalize_name, list_top_directories(labeled_images)))
    class_parents = set()
    for image in labeled_images:
        class_name = image.directories[0]
        if class_name in image.parts:
            class_parents.add(image.parts[: image.parts.index(class_name)])
    for directory in empty_directories:
        if not directory or directory[:-1] not in class_parents:
            continue
        if normalize_name(directory[-1]) not in class_names and not parse_split(directory[-1]):
            raise LabError(f"The class directory {root.joinpath(*directory)} is empty. Add images to it, or remove it.")
