"""The ways to write ReLU as a function call, each as a stage that takes only the input."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._module_internals import is_plain_module_call


class ReluFunction(NamedTuple):
    function: Callable[[Tensor], Tensor]
    is_inplace: bool


def _call_functional_inplace(input: Tensor) -> Tensor:
    return F.relu(input, inplace=True)


def _call_method(input: Tensor) -> Tensor:
    return input.relu()


def _call_inplace_method(input: Tensor) -> Tensor:
    return input.relu_()


# The keys are not identifiers, so they cannot be mistaken for attribute names in a stage's path.
RELU_FUNCTIONS = {
    "F.relu(x)": ReluFunction(F.relu, is_inplace=False),
    "F.relu(x, inplace=True)": ReluFunction(_call_functional_inplace, is_inplace=True),
    "torch.relu(x)": ReluFunction(torch.relu, is_inplace=False),
    "torch.relu_(x)": ReluFunction(torch.relu_, is_inplace=True),
    "x.relu()": ReluFunction(_call_method, is_inplace=False),
    "x.relu_()": ReluFunction(_call_inplace_method, is_inplace=True),
}


def get_relu_inplace_flag(stage: object) -> bool | None:
    """Return whether `stage` is an in-place ReLU, or None if it is not a ReLU whose call can be skipped."""
    if isinstance(stage, nn.Module):
        is_relu = isinstance(stage, nn.ReLU) and is_plain_module_call(stage, nn.ReLU)
        return bool(stage.inplace) if is_relu else None
    for relu in RELU_FUNCTIONS.values():
        if stage is relu.function:
            return relu.is_inplace
    return None
