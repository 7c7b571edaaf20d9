"""Distinguishes segmentation masks from images. Names are not sufficient: "mask" and "no_mask" may be classes."""

from collections import defaultdict
from itertools import permutations

import numpy as np

from ...errors import LabError
from ..images.image_files import InputFile, UnreadableImageError
from ..images.loader import read_full_size_pixels
from .file_tree import FileTree, PathParts, get_stem
from .name_patterns import contains_mask_keyword, is_image_directory_name, strip_role_tokens

_SAMPLED_PAIR_COUNT = 6
# The number of distinct pixel values in a mask, with and without a mask keyword in its path.
_MAX_NAMED_MASK_LEVELS = 32
_MAX_UNNAMED_MASK_LEVELS = 4


def make_segmentation_error(source: object, evidence: str) -> LabError:
    return LabError(
        f"{source} is segmentation data: {evidence}. Only classification is supported, with one class for each image."
    )


def find_masks(paths: list[PathParts], tree: FileTree) -> dict[PathParts, PathParts]:
    """Map each mask in `paths` to its image. Their paths differ only by a keyword such as "mask" or "label"."""
    if not any(map(_count_mask_components, paths)):
        return _find_masks_by_content(paths, tree)

    paths_by_key = defaultdict(list)
    for parts in paths:
        paths_by_key[strip_role_tokens("/".join((*parts[:-1], get_stem(parts))))].append(parts)
    images_by_mask = {}
    for related_paths in paths_by_key.values():
        image = min(related_paths, key=_count_mask_components)
        image_keyword_count = _count_mask_components(image)
        for parts in related_paths:
            if _count_mask_components(parts) > image_keyword_count:
                images_by_mask[parts] = image

    # Directories such as "image" and "label" are conclusive without reading any pixels.
    is_conclusive = all(
        len(image) > 1 and is_image_directory_name(image[-2]) and image[:-1] != mask[:-1]
        for mask, image in images_by_mask.items()
    )
    if images_by_mask and (is_conclusive or _has_mask_content(images_by_mask, tree, has_mask_keyword=True)):
        return images_by_mask
    return _find_masks_by_content(paths, tree)


def _find_masks_by_content(paths: list[PathParts], tree: FileTree) -> dict[PathParts, PathParts]:
    """Map masks to images if exactly two directories have the same file names, and one has the pixels of masks."""
    files_by_directory: dict[PathParts, dict[tuple[str, ...], PathParts]] = defaultdict(dict)
    for parts in paths:
        files_by_directory[parts[:-1]][strip_role_tokens(get_stem(parts))] = parts
    if len(files_by_directory) != 2:
        return {}
    for mask_directory, image_directory in permutations(files_by_directory):
        masks = files_by_directory[mask_directory]
        images = files_by_directory[image_directory]
        if masks.keys() != images.keys():
            return {}
        images_by_mask = {mask: images[key] for key, mask in masks.items()}
        has_mask_keyword = bool(mask_directory) and contains_mask_keyword(mask_directory[-1])
        if _has_mask_content(images_by_mask, tree, has_mask_keyword=has_mask_keyword):
            return images_by_mask
    return {}


def _has_mask_content(images_by_mask: dict[PathParts, PathParts], tree: FileTree, *, has_mask_keyword: bool) -> bool:
    """True if most of a sample of the pairs have the pixels of a mask and its image."""
    step = 1 + len(images_by_mask) // _SAMPLED_PAIR_COUNT
    sampled_pairs = list(images_by_mask.items())[::step]
    match_count = sum(
        _is_mask_of_image(tree.get_file(mask), tree.get_file(image), has_mask_keyword=has_mask_keyword)
        for mask, image in sampled_pairs
    )
    return match_count > len(sampled_pairs) / 2


def _is_mask_of_image(mask_file: InputFile, image_file: InputFile, *, has_mask_keyword: bool) -> bool:
    """Compare pixel values. The test is stricter without a keyword, since a class of sketches is nearly binary too."""
    try:
        mask = read_full_size_pixels(mask_file)
        image = read_full_size_pixels(image_file)
    except UnreadableImageError:
        return False
    if mask.shape[:2] != image.shape[:2]:
        return False
    mask_level_count = len(np.unique(mask))
    has_continuous_image = len(np.unique(image)) > _MAX_NAMED_MASK_LEVELS
    if not has_mask_keyword:
        return has_continuous_image and 1 < mask_level_count <= _MAX_UNNAMED_MASK_LEVELS
    if has_continuous_image and mask_level_count <= _MAX_NAMED_MASK_LEVELS:
        return True
    return _is_nearly_binary(mask) and not _is_nearly_binary(image)


def _is_nearly_binary(pixels: np.ndarray) -> bool:
    """True for black and white pixels, with a tolerance for JPEG ringing."""
    return bool(np.mean((pixels < 16) | (pixels >= 240)) > 0.9)


def _count_mask_components(parts: PathParts) -> int:
    return sum(map(contains_mask_keyword, parts))
