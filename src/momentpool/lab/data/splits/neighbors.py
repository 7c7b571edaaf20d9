"""Approximate radius search in O(n log n): random projection trees, with exhaustive comparison in each leaf."""

from collections.abc import Iterator

import numpy as np

_TREE_COUNT = 8  # Two close points that one tree separates are unlikely to be separated by the others too.
_MAX_LEAF_SIZE = 128
_MAX_NEIGHBORS = 12  # Per point and leaf. This bounds the number of pairs in dense clusters.


def find_close_pairs(points: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Find nearly all pairs in which one point is within the radius of the other.

    Args:
        points: Array of shape (N, D).
        radii: Euclidean search radius of each point, of shape (N,).

    Returns:
        Unique pairs of indices, of shape (pair_count, 2), with the lower index first.
    """
    rng = np.random.RandomState(0)
    point_count = len(points)
    tree_count = _TREE_COUNT if point_count > _MAX_LEAF_SIZE else 1
    encoded_pairs = np.empty(0, dtype=np.int64)
    for _ in range(tree_count):
        leaves = _generate_leaves(np.arange(point_count), points, rng)
        pairs = np.concatenate([_find_pairs_in_leaf(leaf, points, radii) for leaf in leaves])
        encoded_pairs = np.union1d(encoded_pairs, pairs.min(axis=1) * point_count + pairs.max(axis=1))
    return np.column_stack(np.divmod(encoded_pairs, point_count))


def _generate_leaves(indices: np.ndarray, points: np.ndarray, rng: np.random.RandomState) -> Iterator[np.ndarray]:
    """Split `indices` recursively at the median along the line through two random points."""
    if len(indices) <= _MAX_LEAF_SIZE:
        yield indices
        return
    first_point, second_point = points[indices[rng.randint(len(indices), size=2)]]
    order = np.argsort(points[indices] @ (first_point - second_point), kind="stable")
    for half in np.array_split(indices[order], 2):
        yield from _generate_leaves(half, points, rng)


def _find_pairs_in_leaf(leaf: np.ndarray, points: np.ndarray, radii: np.ndarray) -> np.ndarray:
    centered = points[leaf] - points[leaf].mean(axis=0)
    squared_norms = (centered**2).sum(axis=1)
    squared_distances = squared_norms[:, None] + squared_norms - 2 * centered @ centered.T
    np.fill_diagonal(squared_distances, np.inf)
    is_close = squared_distances <= radii[leaf, None] ** 2
    if is_close.sum(axis=1).max() > _MAX_NEIGHBORS:
        last_rank = _MAX_NEIGHBORS - 1
        thresholds = np.partition(squared_distances, last_rank)[:, last_rank]
        is_close &= squared_distances <= thresholds[:, None]
    return leaf[np.argwhere(is_close)]
