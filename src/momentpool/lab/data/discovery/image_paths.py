"""Image paths during directory parsing, which consumes their directory names as wrappers, splits and groups."""

from typing import NamedTuple

from .file_tree import PathParts
from .labels import canonicalize_label


class ImagePath(NamedTuple):
    """A partially parsed path of an image."""

    parts: PathParts
    directories: PathParts  # the directory names that have no role yet; the first one finally becomes the class
    split: str = ""
    group: str = ""


def list_top_directories(images: list[ImagePath]) -> list[str]:
    """Return the distinct outermost unparsed directory names, sorted."""
    return sorted({image.directories[0] for image in images if image.directories})


def strip_top_directory(images: list[ImagePath]) -> list[ImagePath]:
    return [image._replace(directories=image.directories[1:]) for image in images]


def strip_wrapper_directories(images: list[ImagePath], class_keys: frozenset[str] = frozenset()) -> list[ImagePath]:
    """Strip each top directory that has no sibling and contains directories, unless it is among `class_keys`."""
    while True:
        top_names = list_top_directories(images)
        if len(top_names) != 1 or canonicalize_label(top_names[0]) in class_keys:
            return images
        if not any(len(image.directories) > 1 for image in images):
            return images
        images = strip_top_directory(images)
