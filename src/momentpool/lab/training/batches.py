"""A dataset that is stored on the device as uint8 and served in normalized batches."""

import numpy as np
import torch
from torch import Tensor

from ..config.recipes import Pixels
from ..data.dataset import Dataset, Split
from ..errors import LabError
from ..nets.normalizer import Normalizer, fit_normalizer
from ..validation import get_evaluation_split_name


class DeviceSplit:
    """uint8 `images` of shape (N, H, W, C) and int64 `labels` of shape (N,), on one device."""

    def __init__(self, images: Tensor, labels: Tensor, normalizer: Normalizer) -> None:
        self.images = images
        self.labels = labels
        self.normalizer = normalizer

    def __len__(self) -> int:
        return len(self.labels)

    def get_batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the normalized images at `indices`, of shape (len(indices), C, H, W), and their labels."""
        return self.normalizer(self._select_images(indices)), self.labels.index_select(0, indices)

    def _select_images(self, indices: Tensor) -> Tensor:
        return self.images.index_select(0, indices)


class AugmentedSplit(DeviceSplit):
    """Shifts each image by up to `crop` pixels, and mirrors half of them if `flip`.

    The augmentations are sampled once per epoch and stored on the device, so that a CUDA graph can read them.
    """

    def __init__(self, split: DeviceSplit, flip: bool, crop: int) -> None:
        super().__init__(split.images, split.labels, split.normalizer)
        _, height, width, _ = self.images.shape
        if crop >= min(height, width):
            raise LabError(
                f"--crop must be less than {min(height, width)} for images of {width}x{height} pixels, but got {crop}."
            )
        row_offsets = _compute_source_indices(height, crop) * width
        column_offsets = _compute_source_indices(width, crop)
        if flip:
            column_offsets = torch.cat([column_offsets, column_offsets.flip(1)])
        self._row_offsets = row_offsets.to(self.images.device)
        self._column_offsets = column_offsets.to(self.images.device)
        # For each image, an index into each of those two tables.
        self._row_variants = torch.zeros_like(self.labels)
        self._column_variants = torch.zeros_like(self.labels)

    def sample_augmentations(self, generator: torch.Generator) -> None:
        """Sample a new shift and flip for every image."""
        self._row_variants.copy_(torch.randint(len(self._row_offsets), (len(self),), generator=generator))
        self._column_variants.copy_(torch.randint(len(self._column_offsets), (len(self),), generator=generator))

    def _select_images(self, indices: Tensor) -> Tensor:
        images = super()._select_images(indices)
        row_offsets = self._row_offsets.index_select(0, self._row_variants.index_select(0, indices))
        column_offsets = self._column_offsets.index_select(0, self._column_variants.index_select(0, indices))
        pixel_indices = (row_offsets[:, :, None] + column_offsets[:, None]).flatten(1)
        gather_indices = pixel_indices[..., None].expand(-1, -1, images.shape[3])
        return images.flatten(1, 2).gather(1, gather_indices).view_as(images)


def _compute_source_indices(size: int, max_shift: int) -> Tensor:
    """Return each pixel's source index for every shift, with reflect padding, of shape (2 * max_shift + 1, size)."""
    padded_indices = torch.from_numpy(np.pad(np.arange(size), max_shift, mode="reflect")).long()
    return padded_indices.unfold(0, size, step=1).contiguous()


class DeviceData:
    """Both splits of `dataset` on `device`, with a normalizer fitted to the training split."""

    def __init__(self, dataset: Dataset, pixels: Pixels, device: torch.device, timm_name: str = "") -> None:
        self.normalizer = fit_normalizer(dataset.train.images, pixels, timm_name).to(device)
        self.train = self._copy_split(dataset.train, device)
        self.test = self._copy_split(dataset.test, device)
        self.image_shape = dataset.train.images.shape[1:]
        self.preprocessing = dataset.preprocessing
        self.class_count = dataset.class_count
        self.class_names = dataset.class_names
        self.evaluation_split_name = get_evaluation_split_name(dataset)

    def _copy_split(self, split: Split, device: torch.device) -> DeviceSplit:
        images = torch.from_numpy(split.images).contiguous().to(device)
        labels = torch.from_numpy(split.labels).long().to(device)
        return DeviceSplit(images, labels, self.normalizer)
