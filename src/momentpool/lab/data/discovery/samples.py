"""The result of discovery for every input format: images, each with a label and an optional split and group."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..images.decode import ImageSource
from .name_patterns import TEST, VAL


class Sample(NamedTuple):
    """One labeled image, not yet decoded."""

    name: str  # identifies the sample in messages
    source: ImageSource
    label: str
    split: str = ""  # empty if the data assigns no split
    group: str = ""  # empty if the data assigns no group


@dataclass
class SampleIndex:
    """The samples of a dataset, with warnings and descriptions of where the splits and groups came from."""

    samples: list[Sample]
    warnings: list[str] = field(default_factory=list)
    split_origins: dict[str, str] = field(default_factory=dict)  # by split, such as "the directory training_set"
    grouped_by: str = ""  # such as "the column 'patient_id'"
    label_header: str = ""  # after `normalize_name`
    skipped_images: dict[str, list[str]] = field(default_factory=dict)  # image names, by the reason for skipping them

    @property
    def has_evaluation_split(self) -> bool:
        """True if an origin is recorded for the val or the test split."""
        return VAL in self.split_origins or TEST in self.split_origins
