"""A common interface to the files of a directory and of a .zip archive, which is read without extraction."""

import os
import zipfile
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path, PurePosixPath
from typing import cast

from ...errors import LabError
from ...filesystem import is_regular_file
from ..images.image_files import InputFile, ZipMember
from ..limits import MAX_ZIP_BYTES, MAX_ZIP_COMPRESSION_RATIO, MAX_ZIPPED_FILE_BYTES, check_sample_count

EXTRACT_ADVICE = "Extract the archive and pass the directory."

_SYSTEM_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "icon\r", "__pycache__"}
# Bits of `ZipInfo.flag_bits`.
_ENCRYPTED_FLAG = 1
_UTF8_FLAG = 1 << 11

# The components of a path relative to the root. An empty directory is represented as a file with the name "".
PathParts = tuple[str, ...]


class FileTree:
    """The files below the directory `root`, without hidden and system files."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.undecodable_names: set[str] = set()  # non-UTF-8 path components of an archive, decoded as code page 437
        self._cache: dict[Hashable, object] = {}

    def list_paths(self, directory: PathParts = (), *, strict: bool = True) -> list[PathParts]:
        """Return the paths below `directory`, sorted by name. See `walk_files` for `strict`."""
        paths = []
        for parts in walk_files(self.root.joinpath(*directory), strict=strict, prefix=directory):
            paths.append(parts)
            check_sample_count(len(paths), self.root)
        return paths

    def list_directory(self, directory: PathParts) -> list[PathParts]:
        """Return the paths of the files directly in `directory`, sorted by name."""
        with os.scandir(self.root.joinpath(*directory)) as children:
            return sorted((*directory, child.name) for child in children if _is_visible(child.name) and child.is_file())

    def get_cached[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Call `compute` once per `key`, so that the steps of discovery share parsed tables and file indices."""
        if key not in self._cache:
            self._cache[key] = compute()
        return cast(T, self._cache[key])

    def get_file(self, parts: PathParts) -> InputFile:
        return self.root.joinpath(*parts)

    def find_file(self, directory: PathParts, path: str) -> InputFile | None:
        """Return the file at exactly `path`, relative to `directory`, or None if it does not exist."""
        file = self.root.joinpath(*directory, path)
        # An absolute path may be from another machine and pass through an inaccessible directory on this one.
        # `Path.is_file` returns False in that case, and `is_regular_file` raises.
        exists = file.is_file() if Path(path).is_absolute() else is_regular_file(file)
        return file if exists else None


class ZipTree(FileTree):
    """The files in the .zip archive `root`."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        try:
            self._archive = zipfile.ZipFile(root)
            members = self._archive.infolist()
        except UnicodeDecodeError:
            raise LabError(f"The file names in {root} are not valid UTF-8. {EXTRACT_ADVICE}") from None
        except (zipfile.BadZipFile, NotImplementedError) as error:
            raise LabError(f"Cannot read {root}: it is corrupt or is not a .zip archive ({error}).") from error
        _check_members(members, root)
        for member in members:
            self._decode_name(member)
        members_by_path = {_split_path(member.filename): member for member in members}
        self._members = {parts: member for parts, member in members_by_path.items() if all(map(_is_visible, parts))}

    def list_paths(self, directory: PathParts = (), *, strict: bool = True) -> list[PathParts]:
        return [parts for parts in self.get_cached("paths", self._list_members) if is_below(parts, directory)]

    def list_directory(self, directory: PathParts) -> list[PathParts]:
        return [parts for parts in self.list_paths(directory) if parts[:-1] == directory]

    def get_file(self, parts: PathParts) -> InputFile:
        return ZipMember(self._archive, self._members[parts])

    def find_file(self, directory: PathParts, path: str) -> InputFile | None:
        parts = (*directory, *_split_path(path))
        return self.get_file(parts) if parts[-1] and parts in self._members else None

    def _list_members(self) -> list[PathParts]:
        """Return the paths of the files and the empty directories."""
        nonempty_directories: set[PathParts] = set()
        for parts in self._members:
            depth = len(parts) if parts[-1] else len(parts) - 1  # a directory's own member ends in ""
            for length in range(depth):
                nonempty_directories.add(parts[:length])
        return sorted(parts for parts in self._members if parts[-1] or parts[:-1] not in nonempty_directories)

    def _decode_name(self, member: zipfile.ZipInfo) -> None:
        """Decode `member.filename` as UTF-8, which many tools write without setting the flag.

        A path component that is not valid UTF-8 stays in code page 437.
        """
        has_unicode_field = member.filename != zipfile.ZipInfo(member.orig_filename).filename
        if member.flag_bits & _UTF8_FLAG or has_unicode_field:
            return
        components = member.orig_filename.replace("\\", "/").split("/")
        for index, component in enumerate(components):
            try:
                components[index] = component.encode("cp437").decode()
            except UnicodeDecodeError:
                if not member.is_dir():  # Python writes a directory's member in code page 437, and its files in UTF-8
                    self.undecodable_names.add(component)
        member.filename = "/".join(components)


def is_below(parts: PathParts, directory: PathParts) -> bool:
    return parts[: len(directory)] == directory


def list_ancestors(directory: PathParts) -> list[PathParts]:
    """Return `directory`, then each of its parents up to the root."""
    return [directory[:depth] for depth in range(len(directory), -1, -1)]


def get_stem(parts: PathParts) -> str:
    return PurePosixPath(parts[-1]).stem


def format_path(parts: PathParts) -> str:
    return "/".join(parts)


def get_file_key(file: object) -> str:
    """Return a key that is equal for the relative and the absolute path of `file`."""
    return os.path.abspath(str(file))  # noqa: PTH100  (`Path.resolve` would access the disk for each file)


def walk_files(
    directory: Path, *, strict: bool = True, prefix: PathParts = (), ancestors: frozenset[Path] = frozenset()
) -> Iterator[PathParts]:
    """Yield the relative paths below `directory`, sorted by name, without hidden and system files.

    Args:
        directory: The directory to traverse. Symbolic links are followed.
        strict: If True, raise for broken links, link cycles and inaccessible directories. If False, skip them.
        prefix: The components to prepend to each path.
        ancestors: The resolved directories that are being traversed, for cycle detection.
    """
    resolved_directory = directory.resolve()
    if resolved_directory in ancestors:
        if strict:
            raise LabError(f"{directory} is a link to a directory that contains it. Remove the link.")
        return
    if not strict and not os.access(directory, os.R_OK | os.X_OK):
        return
    with os.scandir(directory) as children:
        visible_children = [child for child in children if _is_visible(child.name)]
    if not visible_children:
        yield (*prefix, "")
    for child in sorted(visible_children, key=lambda child: child.name):
        if child.is_dir():
            yield from walk_files(
                Path(child.path),
                strict=strict,
                prefix=(*prefix, child.name),
                ancestors=ancestors | {resolved_directory},
            )
        elif child.is_file():
            yield (*prefix, child.name)
        elif strict:
            raise LabError(f"{child.path} is a broken link or is not a regular file. Restore it or remove it.")


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "~$")) and name.lower() not in _SYSTEM_NAMES


def _split_path(path: str) -> PathParts:
    *directories, name = path.replace("\\", "/").split("/")
    return (*(directory for directory in directories if directory not in ("", ".")), name)


def _check_members(members: list[zipfile.ZipInfo], root: Path) -> None:
    """Check the limits from the central directory alone. `ZipMember` never reads past the size declared there."""
    check_sample_count(len(members), root)
    for member in members:
        if member.flag_bits & _ENCRYPTED_FLAG or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise LabError(f"{root} is encrypted or uses a compression method other than Deflate. {EXTRACT_ADVICE}")
        if member.file_size > MAX_ZIPPED_FILE_BYTES:
            raise LabError(
                f"{member.filename} in {root} has over {MAX_ZIPPED_FILE_BYTES:,} bytes, the limit for a file in a .zip."
            )
    ratio_limit = max(MAX_ZIP_COMPRESSION_RATIO * root.stat().st_size, MAX_ZIPPED_FILE_BYTES)
    max_byte_count = min(MAX_ZIP_BYTES, ratio_limit)
    if sum(member.file_size for member in members) > max_byte_count:
        raise LabError(
            f"The uncompressed size of {root} is over {max_byte_count:,} bytes, the limit for a .zip of its size."
        )
