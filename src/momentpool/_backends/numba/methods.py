"""The pooling methods that have CPU kernels."""

from .moment import MomentReduction
from .stochastic import StochasticReduction
from .window_reduction import WindowReduction

REDUCTIONS: dict[str, type[WindowReduction]] = {"moment": MomentReduction, "stochastic": StochasticReduction}
