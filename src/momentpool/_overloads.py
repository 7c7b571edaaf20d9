"""The overloads of the pooling functions on `return_indices`, declared once for each kind of window.

The decorators return their argument unchanged. A type checker verifies the function against the general signature,
infers `Mode` from its `mode` annotation, and gives callers the overloads.
"""

from typing import Literal, Protocol, cast, overload

from torch import Tensor

from ._types import BackendName, IntOrSequence, OutputSize, PoolingOutput, Seed


class _GeneralSlidingFunction[Mode](Protocol):
    """The signature that a function with sliding windows implements."""

    def __call__(
        self,
        input: Tensor,
        kernel_size: IntOrSequence,
        stride: IntOrSequence | None = ...,
        padding: IntOrSequence = ...,
        dilation: IntOrSequence = ...,
        ceil_mode: bool = ...,
        return_indices: bool = ...,
        *,
        mode: Mode = ...,
        strength: float | Tensor = ...,
        seed: Seed = ...,
        backend: BackendName | None = ...,
    ) -> PoolingOutput: ...


class SlidingPoolFunction[Mode](Protocol):
    """The type of `moment_pool*` and `stochastic_pool*`."""

    @overload
    def __call__(
        self,
        input: Tensor,
        kernel_size: IntOrSequence,
        stride: IntOrSequence | None = ...,
        padding: IntOrSequence = ...,
        dilation: IntOrSequence = ...,
        ceil_mode: bool = ...,
        return_indices: Literal[False] = ...,
        *,
        mode: Mode = ...,
        strength: float | Tensor = ...,
        seed: Seed = ...,
        backend: BackendName | None = ...,
    ) -> Tensor: ...

    @overload
    def __call__(
        self,
        input: Tensor,
        kernel_size: IntOrSequence,
        stride: IntOrSequence | None = ...,
        padding: IntOrSequence = ...,
        dilation: IntOrSequence = ...,
        ceil_mode: bool = ...,
        *,
        return_indices: Literal[True],
        mode: Mode = ...,
        strength: float | Tensor = ...,
        seed: Seed = ...,
        backend: BackendName | None = ...,
    ) -> tuple[Tensor, Tensor]: ...

    @overload
    def __call__(
        self,
        input: Tensor,
        kernel_size: IntOrSequence,
        stride: IntOrSequence | None,
        padding: IntOrSequence,
        dilation: IntOrSequence,
        ceil_mode: bool,
        return_indices: Literal[True],
        *,
        mode: Mode = ...,
        strength: float | Tensor = ...,
        seed: Seed = ...,
        backend: BackendName | None = ...,
    ) -> tuple[Tensor, Tensor]: ...

    @overload
    def __call__(
        self,
        input: Tensor,
        kernel_size: IntOrSequence,
        stride: IntOrSequence | None = ...,
        padding: IntOrSequence = ...,
        dilation: IntOrSequence = ...,
        ceil_mode: bool = ...,
        return_indices: bool = ...,
        *,
        mode: Mode = ...,
        strength: float | Tensor = ...,
        seed: Seed = ...,
        backend: BackendName | None = ...,
    ) -> PoolingOutput: ...


class _GeneralAdaptiveFunction[Mode](Protocol):
    """The signature that a function with adaptive windows implements."""

    def __call__(
        self,
        input: Tensor,
        output_size: OutputSize,
        return_indices: bool = ...,
        *,
        mode: Mode = ...,
        strength: float | Tensor = ...,
        seed: Seed = ...,
        backend: BackendName | None = ...,
    ) -> PoolingOutput: ...


class AdaptivePoolFunction[Mode](Protocol):
    """The type of `adaptive_moment_pool*`."""

    @overload
    def __call__(
        self,
        input: Tensor,
        output_size: OutputSize,
        return_indices: Literal[False] = ...,
        *,
        mode: Mode = ...,
        strength: float | Tensor = ...,
        seed: Seed = ...,
        backend: BackendName | None = ...,
    ) -> Tensor: ...

    @overload
    def __call__(
        self,
        input: Tensor,
        output_size: OutputSize,
        return_indices: Literal[True],
        *,
        mode: Mode = ...,
        strength: float | Tensor = ...,
        seed: Seed = ...,
        backend: BackendName | None = ...,
    ) -> tuple[Tensor, Tensor]: ...

    @overload
    def __call__(
        self,
        input: Tensor,
        output_size: OutputSize,
        return_indices: bool = ...,
        *,
        mode: Mode = ...,
        strength: float | Tensor = ...,
        seed: Seed = ...,
        backend: BackendName | None = ...,
    ) -> PoolingOutput: ...


def add_sliding_overloads[Mode](function: _GeneralSlidingFunction[Mode]) -> SlidingPoolFunction[Mode]:
    return cast("SlidingPoolFunction[Mode]", function)


def add_adaptive_overloads[Mode](function: _GeneralAdaptiveFunction[Mode]) -> AdaptivePoolFunction[Mode]:
    return cast("AdaptivePoolFunction[Mode]", function)
