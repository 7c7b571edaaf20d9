"""The pooling functions.

Positional arguments, output shapes and indices are those of `torch.nn.functional.max_pool*`. The keyword-only
arguments `mode`, `strength`, `seed` and `backend` are specific to momentpool.
"""

from torch import Tensor

from ._backends import MethodName
from ._dispatch import dispatch_pooling, mark_fx_leaf
from ._docstrings import document_function
from ._fused.batch_norm import BatchNormArguments
from ._fused.dispatch import dispatch_fused_pooling
from ._overloads import add_adaptive_overloads, add_sliding_overloads
from ._types import BackendName, IntOrSequence, MomentMode, OutputSize, PoolingOutput, Seed, StochasticMode
from ._validation import check_method, count_spatial_dims, make_adaptive_window, make_sliding_window

__all__ = [
    "adaptive_moment_pool1d",
    "adaptive_moment_pool2d",
    "adaptive_moment_pool3d",
    "batch_norm_relu_pool",
    "moment_pool1d",
    "moment_pool2d",
    "moment_pool3d",
    "relu_pool",
    "stochastic_pool1d",
    "stochastic_pool2d",
    "stochastic_pool3d",
]


@add_sliding_overloads
@document_function("moment", ndim=1)
@mark_fx_leaf
def moment_pool1d(
    input: Tensor,
    kernel_size: IntOrSequence,
    stride: IntOrSequence | None = None,
    padding: IntOrSequence = 0,
    dilation: IntOrSequence = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    mode: MomentMode = "sample",
    strength: float | Tensor = 1.0,
    seed: Seed = None,
    backend: BackendName | None = None,
) -> PoolingOutput:
    """Apply 1D moment pooling, a drop-in replacement for `F.max_pool1d`.

    Treats each window's positive values as masses, and samples one of the elements around their centroid. The nearer
    an element is to the centroid, the higher its probability.

    Example:
        >>> import torch
        >>> moment_pool1d(torch.tensor([[1.0, 0, 2, 5]]), 4, mode="expected")
        tensor([[3.1250]])
    """
    window = make_sliding_window(1, kernel_size, stride, padding, dilation, ceil_mode)
    return dispatch_pooling(input, window, "moment", mode, return_indices, strength, seed, backend)


@add_sliding_overloads
@document_function("moment", ndim=2)
@mark_fx_leaf
def moment_pool2d(
    input: Tensor,
    kernel_size: IntOrSequence,
    stride: IntOrSequence | None = None,
    padding: IntOrSequence = 0,
    dilation: IntOrSequence = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    mode: MomentMode = "sample",
    strength: float | Tensor = 1.0,
    seed: Seed = None,
    backend: BackendName | None = None,
) -> PoolingOutput:
    """Apply 2D moment pooling, a drop-in replacement for `F.max_pool2d`.

    Treats each window's positive values as masses, and samples one of the elements around their centroid. The nearer
    an element is to the centroid, the higher its probability.

    Example:
        >>> import torch
        >>> image = torch.tensor([[[1.0, 3], [0, 4]]])  # the centroid is at row 1/2, column 7/8
        >>> moment_pool2d(image, 2, mode="expected")
        tensor([[[3.1250]]])
        >>> moment_pool2d(image, 2, return_indices=True, mode="nearest")
        (tensor([[[3.]]]), tensor([[[1]]]))
    """
    window = make_sliding_window(2, kernel_size, stride, padding, dilation, ceil_mode)
    return dispatch_pooling(input, window, "moment", mode, return_indices, strength, seed, backend)


@add_sliding_overloads
@document_function("moment", ndim=3)
@mark_fx_leaf
def moment_pool3d(
    input: Tensor,
    kernel_size: IntOrSequence,
    stride: IntOrSequence | None = None,
    padding: IntOrSequence = 0,
    dilation: IntOrSequence = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    mode: MomentMode = "sample",
    strength: float | Tensor = 1.0,
    seed: Seed = None,
    backend: BackendName | None = None,
) -> PoolingOutput:
    """Apply 3D moment pooling, a drop-in replacement for `F.max_pool3d`.

    Treats each window's positive values as masses, and samples one of the elements around their centroid. The nearer
    an element is to the centroid, the higher its probability.

    Example:
        >>> import torch
        >>> moment_pool3d(torch.rand(2, 3, 4, 8, 8), (1, 2, 2)).shape
        torch.Size([2, 3, 4, 4, 4])
    """
    window = make_sliding_window(3, kernel_size, stride, padding, dilation, ceil_mode)
    return dispatch_pooling(input, window, "moment", mode, return_indices, strength, seed, backend)


@add_adaptive_overloads
@document_function("moment", ndim=1, adaptive=True)
@mark_fx_leaf
def adaptive_moment_pool1d(
    input: Tensor,
    output_size: OutputSize,
    return_indices: bool = False,
    *,
    mode: MomentMode = "sample",
    strength: float | Tensor = 1.0,
    seed: Seed = None,
    backend: BackendName | None = None,
) -> PoolingOutput:
    """Apply 1D adaptive moment pooling, a drop-in replacement for `F.adaptive_max_pool1d`.

    This is `moment_pool1d` with windows that are computed from `output_size`.

    Example:
        >>> import torch
        >>> adaptive_moment_pool1d(torch.tensor([[1.0, 0, 2, 5]]), 1, mode="expected")
        tensor([[3.1250]])
    """
    window = make_adaptive_window(1, output_size)
    return dispatch_pooling(input, window, "moment", mode, return_indices, strength, seed, backend)


@add_adaptive_overloads
@document_function("moment", ndim=2, adaptive=True)
@mark_fx_leaf
def adaptive_moment_pool2d(
    input: Tensor,
    output_size: OutputSize,
    return_indices: bool = False,
    *,
    mode: MomentMode = "sample",
    strength: float | Tensor = 1.0,
    seed: Seed = None,
    backend: BackendName | None = None,
) -> PoolingOutput:
    """Apply 2D adaptive moment pooling, a drop-in replacement for `F.adaptive_max_pool2d`.

    This is `moment_pool2d` with windows that are computed from `output_size`.

    Example:
        >>> import torch
        >>> adaptive_moment_pool2d(torch.rand(8, 3, 32, 9), (5, None)).shape
        torch.Size([8, 3, 5, 9])
    """
    window = make_adaptive_window(2, output_size)
    return dispatch_pooling(input, window, "moment", mode, return_indices, strength, seed, backend)


@add_adaptive_overloads
@document_function("moment", ndim=3, adaptive=True)
@mark_fx_leaf
def adaptive_moment_pool3d(
    input: Tensor,
    output_size: OutputSize,
    return_indices: bool = False,
    *,
    mode: MomentMode = "sample",
    strength: float | Tensor = 1.0,
    seed: Seed = None,
    backend: BackendName | None = None,
) -> PoolingOutput:
    """Apply 3D adaptive moment pooling, a drop-in replacement for `F.adaptive_max_pool3d`.

    This is `moment_pool3d` with windows that are computed from `output_size`.

    Example:
        >>> import torch
        >>> adaptive_moment_pool3d(torch.rand(2, 3, 4, 8, 8), (None, 4, 4)).shape
        torch.Size([2, 3, 4, 4, 4])
    """
    window = make_adaptive_window(3, output_size)
    return dispatch_pooling(input, window, "moment", mode, return_indices, strength, seed, backend)


@add_sliding_overloads
@document_function("stochastic", ndim=1)
@mark_fx_leaf
def stochastic_pool1d(
    input: Tensor,
    kernel_size: IntOrSequence,
    stride: IntOrSequence | None = None,
    padding: IntOrSequence = 0,
    dilation: IntOrSequence = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    mode: StochasticMode = "sample",
    strength: float | Tensor = 1.0,
    seed: Seed = None,
    backend: BackendName | None = None,
) -> PoolingOutput:
    """Apply 1D stochastic pooling, a drop-in replacement for `F.max_pool1d`.

    Treats each window's positive values as masses, and samples an element with probability `mass / sum(mass)`
    (Zeiler and Fergus, 2013).

    Example:
        >>> import torch
        >>> stochastic_pool1d(torch.tensor([[1.0, 3]]), 2, mode="expected")  # 1 * 1/4 + 3 * 3/4
        tensor([[2.5000]])
    """
    window = make_sliding_window(1, kernel_size, stride, padding, dilation, ceil_mode)
    return dispatch_pooling(input, window, "stochastic", mode, return_indices, strength, seed, backend)


@add_sliding_overloads
@document_function("stochastic", ndim=2)
@mark_fx_leaf
def stochastic_pool2d(
    input: Tensor,
    kernel_size: IntOrSequence,
    stride: IntOrSequence | None = None,
    padding: IntOrSequence = 0,
    dilation: IntOrSequence = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    mode: StochasticMode = "sample",
    strength: float | Tensor = 1.0,
    seed: Seed = None,
    backend: BackendName | None = None,
) -> PoolingOutput:
    """Apply 2D stochastic pooling, a drop-in replacement for `F.max_pool2d`.

    Treats each window's positive values as masses, and samples an element with probability `mass / sum(mass)`
    (Zeiler and Fergus, 2013).

    Example:
        >>> import torch
        >>> stochastic_pool2d(torch.tensor([[[1.0, 3], [0, 4]]]), 2, mode="expected")
        tensor([[[3.2500]]])
    """
    window = make_sliding_window(2, kernel_size, stride, padding, dilation, ceil_mode)
    return dispatch_pooling(input, window, "stochastic", mode, return_indices, strength, seed, backend)


@add_sliding_overloads
@document_function("stochastic", ndim=3)
@mark_fx_leaf
def stochastic_pool3d(
    input: Tensor,
    kernel_size: IntOrSequence,
    stride: IntOrSequence | None = None,
    padding: IntOrSequence = 0,
    dilation: IntOrSequence = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    mode: StochasticMode = "sample",
    strength: float | Tensor = 1.0,
    seed: Seed = None,
    backend: BackendName | None = None,
) -> PoolingOutput:
    """Apply 3D stochastic pooling, a drop-in replacement for `F.max_pool3d`.

    Treats each window's positive values as masses, and samples an element with probability `mass / sum(mass)`
    (Zeiler and Fergus, 2013).

    Example:
        >>> import torch
        >>> stochastic_pool3d(torch.rand(2, 3, 4, 8, 8), (1, 2, 2)).shape
        torch.Size([2, 3, 4, 4, 4])
    """
    window = make_sliding_window(3, kernel_size, stride, padding, dilation, ceil_mode)
    return dispatch_pooling(input, window, "stochastic", mode, return_indices, strength, seed, backend)


@mark_fx_leaf
def batch_norm_relu_pool(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    kernel_size: IntOrSequence,
    stride: IntOrSequence | None = None,
    padding: IntOrSequence = 0,
    dilation: IntOrSequence = 1,
    ceil_mode: bool = False,
    method: MethodName = "moment",
    mode: MomentMode = "sample",
    strength: float | Tensor = 1.0,
    seed: Seed = None,
    backend: BackendName | None = None,
) -> Tensor:
    """Apply `F.batch_norm`, ReLU and pooling as one operator, which never stores the normalized tensor.

    Args:
        input: A batch of shape (N, C, L), (N, C, H, W) or (N, C, D, H, W), which selects 1D, 2D or 3D pooling.
        running_mean: The running mean, of shape (C,). It is updated in place in training, where it may be None.
        running_var: The running variance, likewise.
        weight: The scale of shape (C,), or None for 1.
        bias: The shift of shape (C,), or None for 0.
        training: Whether to normalize by the batch's statistics instead of the running ones. It does not affect `mode`.
        momentum: The weight of this batch in the running statistics.
        eps: Added to the variance.
        kernel_size, stride, padding, dilation, ceil_mode: The windows, as in `moment_pool2d`.
        method: `"moment"` or `"stochastic"`.
        mode, strength, seed, backend: As in `moment_pool2d`. `strength=0` is max pooling.

    Returns:
        The pooled tensor, with the shape that `F.max_pool*` would return and the dtype of `input`.

    Raises:
        ValueError: If a pooling argument is invalid. Invalid batch norm arguments raise the errors of `F.batch_norm`.

    Example:
        >>> import torch
        >>> input = torch.randn(8, 16, 32, 32)
        >>> batch_norm_relu_pool(input, None, None, training=True, kernel_size=2, strength=0).shape
        torch.Size([8, 16, 16, 16])
    """
    check_method(method)
    window = make_sliding_window(count_spatial_dims(input), kernel_size, stride, padding, dilation, ceil_mode)
    norm = BatchNormArguments(running_mean, running_var, weight, bias, training, momentum, eps)
    return dispatch_fused_pooling(
        input, norm=norm, window=window, method=method, mode=mode, strength=strength, seed=seed, backend=backend
    )


@mark_fx_leaf
def relu_pool(
    input: Tensor,
    kernel_size: IntOrSequence,
    stride: IntOrSequence | None = None,
    padding: IntOrSequence = 0,
    dilation: IntOrSequence = 1,
    ceil_mode: bool = False,
    *,
    method: MethodName = "moment",
    mode: MomentMode = "sample",
    strength: float | Tensor = 1.0,
    seed: Seed = None,
    backend: BackendName | None = None,
) -> Tensor:
    """Apply ReLU and pooling as one operator. Except in `"expected"` mode, backward keeps one byte for each output.

    Args:
        input: A batch of shape (N, C, L), (N, C, H, W) or (N, C, D, H, W), which selects 1D, 2D or 3D pooling.
        kernel_size, stride, padding, dilation, ceil_mode: The windows, as in `moment_pool2d`.
        method: `"moment"` or `"stochastic"`.
        mode, strength, seed, backend: As in `moment_pool2d`. `strength=0` is max pooling.

    Returns:
        The pooled tensor, with the shape that `F.max_pool*` would return and the dtype of `input`.

    Raises:
        ValueError: If an argument is invalid.

    Example:
        >>> import torch
        >>> relu_pool(torch.tensor([[[-1.0, -2, 3, -4]]]), 2, strength=0)
        tensor([[[0., 3.]]])
    """
    check_method(method)
    window = make_sliding_window(count_spatial_dims(input), kernel_size, stride, padding, dilation, ceil_mode)
    return dispatch_fused_pooling(
        input, norm=None, window=window, method=method, mode=mode, strength=strength, seed=seed, backend=backend
    )
