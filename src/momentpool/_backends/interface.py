"""The protocol that the back ends implement, and the types and constants that they share."""

import contextlib
from collections.abc import Iterator
from numbers import Real
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._errors import PoolingError
from .._geometry import Geometry
from .fusion import FusedResult, NormGradInputs, NormParameters

FLOAT_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)

# A window whose mass is above MASS_LIMIT or below 1 / MASS_LIMIT is rescaled by that factor. A power of two is exact.
MASS_LIMIT = 2.0**64
# A window that contains this value or less is max pooled, because models mask padding with -1e4, -1e9 or -inf.
MASK_THRESHOLD = -8192.0

Strength = float | Tensor  # a tensor is a scalar on the input's device


class MethodConfig(NamedTuple):
    """A key of `POOLING_METHODS`, and one of that method's modes."""

    method: str
    mode: str


class PoolingResult(NamedTuple):
    """The result of a forward pass. All tensors have the output's shape, and those not requested are None."""

    output: Tensor
    window_offsets: Tensor | None  # the row-major index of each selected element within its window
    indices: Tensor | None  # the index of the same element within its input plane, as in max pooling


class Backend(Protocol):
    """The functions of a back-end module. Tensors have shape (N, C, *spatial) and arbitrary strides."""

    def forward(
        self,
        input: Tensor,
        seed: Tensor | None,
        strength: Strength,
        geometry: Geometry,
        config: MethodConfig,
        return_offsets: bool,
        return_indices: bool,
        /,
    ) -> PoolingResult:
        """Pool `input`. `seed` is an int64 scalar in `"sample"` mode, and None in the other modes."""

    def index_backward(self, grad_output: Tensor, window_offsets: Tensor, geometry: Geometry, /) -> Tensor:
        """Return `grad_input`, where each selected element gets the sum of its outputs' gradients."""

    def expected_backward(
        self, grad_output: Tensor, input: Tensor, strength: Strength, geometry: Geometry, config: MethodConfig, /
    ) -> Tensor:
        """Return `grad_input` in `"expected"` mode, including the derivative through the probabilities."""

    def compute_forward_table(
        self, input: Tensor, parameters: NormParameters, eps: float, geometry: Geometry, /
    ) -> Tensor:
        """Return batch norm's forward table (see `table_layout`) for a dense `input`."""

    def fused_forward(
        self,
        input: Tensor,
        forward_table: Tensor | None,
        seed: Tensor | None,
        strength: Strength,
        geometry: Geometry,
        config: MethodConfig,
        return_offsets: bool,
        /,
    ) -> FusedResult:
        """Pool `relu(input * scale + shift)`, or `relu(input)` if `forward_table` is None."""

    def compute_backward_table(
        self,
        grad_output: Tensor,
        gated_offsets: Tensor,
        selected_input: Tensor,
        forward_table: Tensor,
        geometry: Geometry,
        /,
    ) -> Tensor:
        """Return batch norm's backward table, from dense tensors of the output's shape."""

    def fused_backward(
        self, grad_output: Tensor, gated_offsets: Tensor, norm: NormGradInputs | None, geometry: Geometry, /
    ) -> Tensor:
        """Return `grad_input` through the pooling, the ReLU and, if `norm` is given, batch norm. Tensors are dense."""

    def supports_method(self, method: str, /) -> bool:
        """Return whether `forward` and `expected_backward` implement `method`. Kernels are optional."""

    def get_unsupported_reason(self, device: torch.device, dtype: torch.dtype, /) -> str | None:
        """Return why the back end cannot run on `device` with `dtype`, or None if it can."""


def validate_strength(strength: object, *modes: str) -> float:
    """Return `strength` as a float, after checking that it is valid in all of `modes`."""
    if not isinstance(strength, float) and (isinstance(strength, bool) or not isinstance(strength, Real)):
        raise TypeError(f"strength must be a number from 0 to 1, but got strength={strength!r}")
    value = float(strength)
    if not 0 <= value <= 1:
        raise PoolingError(f"strength must be from 0 to 1, but got strength={strength!r}")
    if "nearest" in modes and 0 < value < 1:  # this mode has no random number to compare with the strength
        raise PoolingError(
            f'strength must be 0 or 1 when mode or eval_mode is "nearest", but got strength={strength!r}'
        )
    return value


class CompileError(RuntimeError):
    """A kernel cannot be compiled in this environment."""


@contextlib.contextmanager
def translate_compile_errors() -> Iterator[None]:
    """Re-raise any exception as CompileError, which triggers the fallback, except for out-of-memory errors."""
    try:
        yield
    except Exception as error:  # compilers raise many exception types
        # Running out of memory is transient, and the reference needs more. Triton reports it as a plain RuntimeError.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "out of memory" in str(error):
            raise
        raise CompileError(f"a kernel failed to compile ({type(error).__name__}: {error})") from error
