"""Model and checkpoint files: safetensors with a JSON header. Unlike a pickle, reading one cannot run code."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from ..filesystem import write_atomically
from .read_errors import check_format_version, translate_read_errors

_LATEST_VERSIONS = {"checkpoint": 2, "model": 4}  # by format name; every earlier version is readable too
_METADATA_KEY = "momentpool"


class Archive(NamedTuple):
    """The contents of a safetensors file: tensors named `GROUP.NAME`, and a JSON header."""

    tensors: dict[str, Tensor]
    header: dict[str, Any]

    @classmethod
    def from_groups(cls, header: dict[str, Any], **groups: Mapping[str, Tensor] | Mapping[int, Tensor]) -> "Archive":
        """Return an archive with a contiguous CPU copy of each tensor in `groups`."""
        tensors = {
            f"{group_name}.{name}": tensor.detach().to("cpu", copy=True).contiguous()
            for group_name, group in groups.items()
            for name, tensor in group.items()
        }
        return cls(tensors, header)

    def get_group(self, group_name: str) -> dict[str, Tensor]:
        """Return the tensors of one group, without its prefix in their names."""
        prefix = f"{group_name}."
        return {name.removeprefix(prefix): tensor for name, tensor in self.tensors.items() if name.startswith(prefix)}


def write_archive(path: Path, format_name: str, archive: Archive) -> None:
    """Write `archive` atomically, in the latest version of the "model" or "checkpoint" format."""
    header = {"format": format_name, "format_version": _LATEST_VERSIONS[format_name], **archive.header}
    content = safetensors.torch.save(archive.tensors, metadata={_METADATA_KEY: json.dumps(header)})
    write_atomically(path, content)


def read_archive(path: Path, format_name: str) -> Archive:
    """Read a file of any version of the "model" or "checkpoint" format."""
    with (
        translate_read_errors(path, format_name, safetensors.SafetensorError),
        safetensors.safe_open(path, framework="pt") as file,
    ):
        header = json.loads(file.metadata()[_METADATA_KEY])
        if header["format"] != format_name:
            raise ValueError(f"its format is {header['format']!r}")
        check_format_version(path, header["format_version"], _LATEST_VERSIONS[format_name])
        # Cloned, because Windows cannot replace a file that is memory-mapped.
        tensors = {name: torch.clone(file.get_tensor(name)) for name in list(file.keys())}
        return _migrate_tensor_names(Archive(tensors, header))


def _migrate_tensor_names(archive: Archive) -> Archive:
    """Before model format 3, a custom model was stored as item 1 of an `nn.Sequential`. Remove that prefix."""
    header = archive.header
    if header["format"] != "model" or header["format_version"] >= 3 or not header["recipe"]["model"]:
        return archive
    tensors = {re.sub(r"^net\.1\.", "net.", name): tensor for name, tensor in archive.tensors.items()}
    return Archive(tensors, header)
