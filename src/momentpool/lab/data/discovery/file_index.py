"""Looks up image files by the last components of their path, in a time independent of the number of files."""

from collections import defaultdict
from functools import cached_property, lru_cache

from .file_tree import PathParts
from .labels import canonicalize_label
from .name_patterns import normalize_text
from .urls import sanitize_upload_name


class FileIndex:
    """A case-insensitive index of `paths` by file name, with and without the extension."""

    def __init__(self, paths: list[PathParts]) -> None:
        self._paths = paths
        self._paths_by_name: dict[str, list[PathParts]] = defaultdict(list)
        self._directory_indices: dict[str, _DirectoryIndex] = {}  # built on the first lookup of each name
        for parts in paths:
            name = _normalize_component(parts[-1])
            stem = name.rpartition(".")[0]
            unpadded_stem = canonicalize_label(stem) if stem.isdigit() else stem  # spreadsheets drop leading zeros
            for key in {name, stem, unpadded_stem}:
                self._paths_by_name[key].append(parts)

    def match_path(self, path: str) -> list[PathParts]:
        """Return the files whose path ends with `path`, or the reverse: a path from another machine is longer."""
        *components, name = normalize_text(path).casefold().split("/")
        key = name if name in self._paths_by_name else canonicalize_label(name)
        paths = self._paths_by_name.get(key, [])
        directories = tuple(component for component in components if component not in ("", ".", ".."))
        if not directories or not paths:
            return paths
        if len(paths) == 1:
            return _DirectoryIndex(paths).match_directories(directories)
        if key not in self._directory_indices:
            self._directory_indices[key] = _DirectoryIndex(paths)
        return self._directory_indices[key].match_directories(directories)

    def match_upload(self, name: str) -> list[PathParts]:
        """Return the files that an annotation tool stores as `name` when they are uploaded."""
        return self._paths_by_upload_name.get(sanitize_upload_name(_normalize_component(name)), [])

    def has_directory(self, name: str) -> bool:
        return _normalize_component(name) in self._directory_names

    @cached_property
    def _paths_by_upload_name(self) -> dict[str, list[PathParts]]:
        paths_by_name = defaultdict(list)
        for parts in self._paths:
            paths_by_name[sanitize_upload_name(_normalize_component(parts[-1]))].append(parts)
        return paths_by_name

    @cached_property
    def _directory_names(self) -> set[str]:
        return {name for parts in self._paths for name in _normalize_directories(parts[:-1])}


class _DirectoryIndex:
    """An index of files with the same name, by their parent path and by every suffix of that path."""

    def __init__(self, paths: list[PathParts]) -> None:
        self._paths_by_parent: dict[PathParts, list[PathParts]] = defaultdict(list)
        self._paths_by_suffix: dict[PathParts, list[PathParts]] = defaultdict(list)
        for parts in paths:
            directories = _normalize_directories(parts[:-1])
            self._paths_by_parent[directories].append(parts)
            for start in range(len(directories)):
                self._paths_by_suffix[directories[start:]].append(parts)

    def match_directories(self, directories: PathParts) -> list[PathParts]:
        """Return the files whose parent path ends with `directories`, or is a suffix of `directories`."""
        suffixes = (directories[start + 1 :] for start in range(len(directories)))
        shorter_paths = [parts for suffix in suffixes for parts in self._paths_by_parent.get(suffix, [])]
        return self._paths_by_suffix.get(directories, []) + shorter_paths


def _normalize_component(name: str) -> str:
    return normalize_text(name).casefold()


@lru_cache(maxsize=4096)
def _normalize_directories(directories: PathParts) -> PathParts:
    return tuple(_normalize_component(name) for name in directories if name != "..")
