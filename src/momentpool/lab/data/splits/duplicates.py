"""Detection of near duplicates: the same image after re-encoding or resizing.

Compression adds high-frequency noise, and resizing blurs. Two images are therefore near duplicates if their smoothed
thumbnails agree at every pixel, up to a blur. Images that are only similar agree on average but differ locally.
"""

from typing import NamedTuple

import numpy as np

from .leakage_groups import find_connected_components, group_exact_duplicates
from .neighbors import find_close_pairs

_THUMBNAIL_SIZE = 16
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], dtype=np.float32)
_TOLERANCE = 0.05  # Relative to the thumbnail's contrast.
_STRICT_TOLERANCE = _TOLERANCE / 4
_MIN_CONTRAST = 20  # In uint8 levels. Quantization error does not decrease with the contrast.
_CHROMA_TOLERANCE_FACTOR = 4  # JPEG preserves chroma much less accurately than luma.
_MAX_BLUR = 0.6  # In multiples of the thumbnail's Laplacian.
_MAX_GROUP_SIZE = 200
_MAX_CLASS_MAJORITY_GROUP_SIZE = 6  # For a group that contains more than half of a class.
_ELEMENTS_PER_CHUNK = 200_000


class Duplicates(NamedTuple):
    """The result of `find_duplicates`.

    Attributes:
        groups: Grouping of the exact and near duplicates, of shape (N,).
        similar_indices: Indices of the images in clusters that are too large to be duplicates of one image.
    """

    groups: np.ndarray
    similar_indices: np.ndarray


def find_duplicates(images: np.ndarray, labels: np.ndarray) -> Duplicates:
    """Group the exact and near duplicates among square uint8 `images` of shape (N, size, size, C)."""
    unique_indices, inverse_indices = np.unique(group_exact_duplicates(images), return_inverse=True)
    unique_count = len(unique_indices)
    luma, chroma = _compute_thumbnails(images, unique_indices)
    contrasts = np.ptp(luma, axis=(1, 2)).clip(min=_MIN_CONTRAST)
    points = luma[:, ::2, ::2].reshape(unique_count, -1)
    pairs = find_close_pairs(points, radii=_TOLERANCE * contrasts * points.shape[1] ** 0.5)
    chunks = np.array_split(pairs, 1 + len(pairs) * _THUMBNAIL_SIZE**2 // _ELEMENTS_PER_CHUNK)
    distances = np.concatenate(
        [_compute_pair_distances(luma[chunk], chroma[chunk]) / contrasts[chunk].max(axis=1) for chunk in chunks]
    )

    is_edge = distances <= _TOLERANCE
    groups = find_connected_components(unique_count, pairs[is_edge])
    # Distinct but similar images, such as parts photographed in one fixture, form oversized groups. Keep only the much
    # closer pairs of such a group, and no pairs if it is still oversized.
    is_similar = np.zeros(unique_count, dtype=bool)
    for tolerance in (_STRICT_TOLERANCE, -np.inf):
        is_oversized = _is_in_oversized_group(groups, labels[unique_indices])
        is_edge &= ~is_oversized[pairs[:, 0]] | (distances <= tolerance)
        is_similar |= is_oversized
        groups = find_connected_components(unique_count, pairs[is_edge])
    return Duplicates(groups=unique_indices[groups][inverse_indices], similar_indices=unique_indices[is_similar])


def _compute_thumbnails(images: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Downsample `images[indices]` with a Gaussian filter.

    Returns:
        The luma, of shape (N, 16, 16), and each channel minus the luma, of shape (N, C, 8, 8).
    """
    _, image_size, _, channel_count = images.shape
    pixel_centers = (np.arange(image_size) + 0.5) * _THUMBNAIL_SIZE / image_size
    thumbnail_centers = np.arange(_THUMBNAIL_SIZE) + 0.5
    offsets = pixel_centers - thumbnail_centers[:, None]
    weights = np.exp(-(offsets**2) / 2, dtype=np.float32)
    weights /= weights.sum(axis=1, keepdims=True)

    luma = np.empty((len(indices), _THUMBNAIL_SIZE, _THUMBNAIL_SIZE), dtype=np.float32)
    chroma = np.empty((len(indices), channel_count, _THUMBNAIL_SIZE // 2, _THUMBNAIL_SIZE // 2), dtype=np.float16)
    chunk_size = 1 + _ELEMENTS_PER_CHUNK // images[0].size
    for start in range(0, len(indices), chunk_size):
        chunk = slice(start, start + chunk_size)
        channels_first = images[indices[chunk]].transpose(0, 3, 1, 2).astype(np.float32, order="C")
        thumbnails = weights @ channels_first @ weights.T
        luma[chunk] = thumbnails[:, 0] if channel_count == 1 else np.einsum("ncyx,c->nyx", thumbnails, _LUMA_WEIGHTS)
        chroma[chunk] = (thumbnails - luma[chunk, None])[..., ::2, ::2]
    return luma, chroma


def _compute_pair_distances(luma: np.ndarray, chroma: np.ndarray) -> np.ndarray:
    """Return the max difference that a blur does not explain, for thumbnails of shape (pair_count, 2, ...)."""
    mean_luma = luma.mean(axis=1)
    padded = np.pad(mean_luma, ((0, 0), (1, 1), (1, 1)), mode="edge")
    neighbor_sum = padded[:, :-2, 1:-1] + padded[:, 2:, 1:-1] + padded[:, 1:-1, :-2] + padded[:, 1:-1, 2:]
    laplacian = neighbor_sum - 4 * mean_luma

    # To first order, a blur adds a multiple of the Laplacian. Fit that multiple by least squares and remove it.
    difference = luma[:, 0] - luma[:, 1]
    blur = (difference * laplacian).sum(axis=(1, 2)) / ((laplacian**2).sum(axis=(1, 2)) + 1e-6)
    difference -= blur.clip(-_MAX_BLUR, _MAX_BLUR)[:, None, None] * laplacian

    luma_distances = np.abs(difference).max(axis=(1, 2))
    chroma_distances = np.abs(chroma[:, 0].astype(np.float32) - chroma[:, 1]).max(axis=(1, 2, 3))
    return np.maximum(luma_distances, chroma_distances / _CHROMA_TOLERANCE_FACTOR)


def _is_in_oversized_group(groups: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return a mask of the images whose group is too large to consist of duplicates."""
    (pair_groups, pair_labels), pair_counts = np.unique(np.stack([groups, labels]), axis=1, return_counts=True)
    class_sizes = np.bincount(labels)
    majority_groups = pair_groups[pair_counts > class_sizes[pair_labels] / 2]
    max_sizes = np.where(np.isin(groups, majority_groups), _MAX_CLASS_MAJORITY_GROUP_SIZE, _MAX_GROUP_SIZE)
    group_sizes = np.bincount(groups)
    return group_sizes[groups] > max_sizes
