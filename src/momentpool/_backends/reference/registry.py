"""The registry of pooling methods. `convert`, state dicts, the CLI and the tests all read it.

A method needs only its reference implementation. CONTRIBUTING.md explains how to add one, and how to give it kernels.
"""

from typing import Literal, NamedTuple

from ..._types import MomentMode
from .method import ReferenceMethod
from .moment import MomentMethod
from .stochastic import StochasticMethod


class PoolingMethod(NamedTuple):
    reference_class: type[ReferenceMethod]
    state_dict_code: int  # stored in users' files, so it must be unique and can never change
    modes: tuple[MomentMode, ...] = ("sample", "expected")


MethodName = Literal["moment", "stochastic"]  # the keys below, for type checkers

POOLING_METHODS: dict[str, PoolingMethod] = {
    "moment": PoolingMethod(MomentMethod, state_dict_code=1, modes=("sample", "expected", "nearest")),
    "stochastic": PoolingMethod(StochasticMethod, state_dict_code=2),
}
