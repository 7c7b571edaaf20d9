"""Moment pooling for PyTorch: a drop-in for max pooling that samples an element near each window's centroid."""

from . import functional
from .convert import convert, load_converted_state_dict, set_strength
from .fusion import FusedSequential, describe_fusion
from .modules import (
    AdaptiveMomentPool1d,
    AdaptiveMomentPool2d,
    AdaptiveMomentPool3d,
    MomentPool1d,
    MomentPool2d,
    MomentPool3d,
    StochasticPool1d,
    StochasticPool2d,
    StochasticPool3d,
)

__version__ = "0.2.0"

__all__ = [
    "AdaptiveMomentPool1d",
    "AdaptiveMomentPool2d",
    "AdaptiveMomentPool3d",
    "FusedSequential",
    "MomentPool1d",
    "MomentPool2d",
    "MomentPool3d",
    "StochasticPool1d",
    "StochasticPool2d",
    "StochasticPool3d",
    "convert",
    "describe_fusion",
    "functional",
    "load_converted_state_dict",
    "set_strength",
]
