"""Resolves a table cell to an image file. The cell may be a URL, or may omit the directory or the extension."""

import posixpath
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property

from ...formatting import format_truncated_list
from ..images.image_files import InputFile
from .file_index import FileIndex
from .file_tree import FileTree, PathParts, format_path, list_ancestors
from .labels import canonicalize_label
from .name_patterns import contains_mask_keyword, is_image_name, is_mask_directory_name, parse_split
from .urls import get_url_path, list_upload_names

_MatchesByLabel = dict[str | None, list[PathParts]]  # by canonical label; None stands for any other label


class NoMatchingFileError(ValueError):
    """No file matches the cell."""


class PathResolver:
    """Resolves the cells of the tables in `directory` to files of `tree`."""

    def __init__(self, tree: FileTree, directory: PathParts) -> None:
        self._tree = tree
        self._directory = directory
        self._match_cache: dict[tuple[str, str], _MatchesByLabel] = {}
        self._url_paths: dict[PathParts, str] = {}  # the first URL path that resolved to each file

    def has_match(self, cell: str) -> bool:
        """True if at least one file matches `cell`."""
        if not cell:
            return False
        return bool(self._tree.find_file(self._directory, _to_posix_path(cell)) or self._list_candidates(cell))

    def resolve_cell(self, cell: str, *, label: str = "", split: str = "") -> tuple[str, InputFile]:
        """Return the path relative to the table's directory, and the file.

        The row's `label` and `split` select among files with the same name.

        Raises:
            NoMatchingFileError: If no file matches `cell`.
            ValueError: If `cell` is ambiguous.
        """
        path = _to_posix_path(cell)
        file = self._tree.find_file(self._directory, path)
        if file is not None:
            return path.removeprefix("./"), file
        matches = self._select_matches(cell, label, split)
        if not matches and get_url_path(cell):
            raise NoMatchingFileError(f"no file in {self._tree.root} matches {cell}, and URLs are not downloaded")
        if not matches:
            raise NoMatchingFileError(f"there is no file {self._tree.root.joinpath(*self._directory, path)}")
        if len(matches) > 1:
            raise ValueError(f"{cell} matches multiple files: {format_truncated_list(list(map(format_path, matches)))}")
        [parts] = matches
        self._check_unique_url(cell, parts)
        return "/".join(parts), self._tree.get_file(self._to_root_relative(parts))

    def _to_root_relative(self, parts: PathParts) -> PathParts:
        """Convert a path relative to the table's directory into one relative to the root."""
        level_count = parts.count("..")
        return self._directory[: len(self._directory) - level_count] + parts[level_count:]

    def _check_unique_url(self, cell: str, parts: PathParts) -> None:
        """Raise if another URL resolved to `parts`.

        The URLs .../a/1.jpg and .../b/1.jpg are different images, even if only one 1.jpg was downloaded.
        """
        url_path = get_url_path(cell)
        if not url_path or list_upload_names(url_path):
            return
        first_url_path = self._url_paths.setdefault(parts, url_path)
        if first_url_path != url_path:
            raise ValueError(f"{format_path(parts)} matches both {first_url_path} and {url_path}")

    def _select_matches(self, cell: str, label: str, split: str) -> list[PathParts]:
        """Return the best candidates, memoized so that many rows with one file name do not take quadratic time."""
        if (cell, split) not in self._match_cache:
            candidates = self._list_candidates(cell)
            if len(candidates) < 2:
                return candidates
            self._match_cache[cell, split] = _group_by_label(candidates, cell, split)
        matches_by_label = self._match_cache[cell, split]
        return matches_by_label.get(canonicalize_label(label), matches_by_label[None])

    def _list_candidates(self, cell: str) -> list[PathParts]:
        """Match `cell` as a local path, or else as an upload or a URL, whose directories are the server's."""
        matches = self._file_index.match_path(_to_posix_path(cell))
        if matches:
            return matches
        url_path = get_url_path(cell)
        path = _to_posix_path(url_path or cell)
        upload_names = list_upload_names(path)
        if upload_names:
            return next(filter(None, map(self._file_index.match_upload, upload_names)), [])
        if not url_path:
            return []
        directory, name = posixpath.split(path)
        parent_name = posixpath.basename(directory)
        short_path = f"{parent_name}/{name}" if self._file_index.has_directory(parent_name) else name
        return self._file_index.match_path(path) or self._file_index.match_path(short_path)

    @cached_property
    def _file_index(self) -> FileIndex:
        """The images below the table's directory or, if it has only masks, below the nearest parent with others."""
        local_images = self._list_images(self._directory)
        if not all(map(_is_in_mask_directory, local_images)):
            return FileIndex(local_images)
        for level_count, parent in enumerate(list_ancestors(self._directory)[1:], start=1):
            prefix = ("..",) * level_count
            images = [prefix + parts for parts in self._list_images(parent) if not _is_in_mask_directory(parts)]
            if images:
                return FileIndex(images)
        return FileIndex(local_images)

    def _list_images(self, directory: PathParts) -> list[PathParts]:
        """Return the paths of the images below `directory`, relative to it."""
        paths = self._tree.list_paths(directory, strict=False)
        return [parts[len(directory) :] for parts in paths if is_image_name(parts[-1])]


def get_path_resolver(tree: FileTree, directory: PathParts) -> PathResolver:
    """Return the resolver that all tables in `directory` share."""
    return tree.get_cached((PathResolver, directory), lambda: PathResolver(tree, directory))


def _group_by_label(candidates: list[PathParts], cell: str, split: str) -> _MatchesByLabel:
    """Return the best `candidates` for each label that is the name of one of their directories."""
    candidates = _prefer_paths(candidates, lambda parts: not _has_mask_keyword_in_directories(parts))
    if split:
        candidates = _prefer_paths(candidates, lambda parts: split in map(parse_split, parts[:-1]))
    matches_by_label: _MatchesByLabel = defaultdict(list, {None: candidates})
    for parts in candidates:
        for key in set(map(canonicalize_label, parts[:-1])):
            matches_by_label[key].append(parts)
    name = _to_posix_path(cell).rpartition("/")[2]

    def has_exact_name(parts: PathParts) -> bool:
        return name in (parts[-1], parts[-1].rpartition(".")[0])

    return {key: _prefer_paths(paths, has_exact_name) for key, paths in matches_by_label.items()}


def _prefer_paths(paths: list[PathParts], is_preferred: Callable[[PathParts], bool]) -> list[PathParts]:
    """Return the preferred `paths`, or all of them if none is preferred."""
    return list(filter(is_preferred, paths)) or paths


def _is_in_mask_directory(parts: PathParts) -> bool:
    return any(map(is_mask_directory_name, parts[:-1]))


def _has_mask_keyword_in_directories(parts: PathParts) -> bool:
    return any(map(contains_mask_keyword, parts[:-1]))


def _to_posix_path(cell: str) -> str:
    return cell.replace("\\", "/")
