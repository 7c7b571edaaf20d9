"""Construction of groupings: arrays that map each image to the index of the first image in its group."""

import hashlib
from collections.abc import Hashable, Iterable

import numpy as np


def find_first_occurrences(keys: Iterable[Hashable]) -> np.ndarray:
    """Return, for each key, the index of the first equal key."""
    first_indices: dict[Hashable, int] = {}
    return np.array([first_indices.setdefault(key, index) for index, key in enumerate(keys)], dtype=int)


def group_exact_duplicates(images: np.ndarray) -> np.ndarray:
    """Group the images that have identical pixels."""
    return find_first_occurrences(hashlib.sha256(image.tobytes()).digest() for image in images)


def find_connected_components(node_count: int, edges: np.ndarray) -> np.ndarray:
    """Group the nodes of an undirected graph by connected component. `edges` has shape (edge_count, 2)."""
    from scipy.sparse import coo_array  # type: ignore[import-untyped]
    from scipy.sparse.csgraph import connected_components  # type: ignore[import-untyped]

    rows, columns = edges.T.astype(np.int32)
    adjacency = coo_array((np.ones(len(edges), dtype=bool), (rows, columns)), shape=(node_count, node_count))
    _, components = connected_components(adjacency, directed=False)
    return find_first_occurrences(components.tolist())


def merge_groups(*groupings: np.ndarray) -> np.ndarray:
    """Return the grouping that joins two images if any of `groupings` does, transitively."""
    image_count = len(groupings[0])
    edges = [np.column_stack([np.arange(image_count), groups]) for groups in groupings]
    return find_connected_components(image_count, np.concatenate(edges))
