"""Type aliases for the arguments and results of the public functions."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor

MomentMode = Literal["sample", "expected", "nearest"]
StochasticMode = Literal["sample", "expected"]
BackendName = Literal["reference", "numba", "triton"]

IntOrSequence = int | Sequence[int]  # one value for all spatial dimensions, or one for each
OutputSize = int | Sequence[int | None] | None  # None keeps the input's size
Seed = int | Tensor | None

PoolingOutput = Tensor | tuple[Tensor, Tensor]  # `output`, or `(output, indices)` with return_indices=True
