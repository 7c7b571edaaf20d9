"""The colors and markers that identify a pooling method in every chart."""

import zlib
from typing import NamedTuple

from ..config.pooling import get_pool_name

GRID_COLOR = "#e6e6e6"
ZERO_LINE_COLOR = "#1c1c1c"


class PoolStyle(NamedTuple):
    """A Matplotlib color and marker. Both differ between methods, for color-blind readers and grayscale print."""

    color: str
    marker: str


# The Okabe-Ito palette.
_STYLES = {
    "max": PoolStyle("#0072b2", "s"),
    "avg": PoolStyle("#009e73", "^"),
    "moment": PoolStyle("#d55e00", "o"),
    "stochastic": PoolStyle("#cc79a7", "D"),
    "moment-nearest": PoolStyle("#e69f00", "v"),
    "moment-bilinear": PoolStyle("#56b4e9", "P"),
}
# For any other method, from Paul Tol's muted palette. The lengths are coprime, so that one hash selects among all the
# combinations of a color and a marker.
_FALLBACK_COLORS = ("#332288", "#882255", "#999933", "#aa4499", "#117733", "#cc6677", "#44aa99")
_FALLBACK_MARKERS = ("X", "*", "<", ">", "p", "h")


def get_pool_style(name: str) -> PoolStyle:
    """Return the style of the pooling config `name`, which depends only on its method."""
    method = get_pool_name(name)
    if method in _STYLES:
        return _STYLES[method]
    index = zlib.crc32(method.encode())  # unlike hash(), it is the same in every process
    return PoolStyle(
        color=_FALLBACK_COLORS[index % len(_FALLBACK_COLORS)],
        marker=_FALLBACK_MARKERS[index % len(_FALLBACK_MARKERS)],
    )
