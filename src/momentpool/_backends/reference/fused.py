"""The fused functions of `Backend`, in standard torch operators. They run if a fused kernel fails to compile."""

import torch
from torch import Tensor

from ..._geometry import Geometry
from .. import table_layout
from ..fusion import FusedResult, NormGradInputs, NormParameters, get_gated_offset_dtype, get_table_dtype
from ..interface import MethodConfig, Strength
from .indexing import gather_elements
from .pooling import forward, index_backward


def compute_forward_table(input: Tensor, parameters: NormParameters, eps: float, geometry: Geometry) -> Tensor:
    if parameters.mean is None or parameters.variance is None:
        variance, mean = torch.var_mean(input.double(), _get_reduced_dims(input), correction=0)
    else:
        mean = parameters.mean.double()
        variance = parameters.variance.double()
    inverse_std = (variance + eps).rsqrt()
    scale = inverse_std if parameters.weight is None else inverse_std * parameters.weight
    shift = -mean * scale if parameters.bias is None else parameters.bias - mean * scale
    count = input.numel() // geometry.channel_count
    return _stack_table([mean, variance * count / (count - 1), inverse_std, scale, shift], input.dtype)


def fused_forward(
    input: Tensor,
    forward_table: Tensor | None,
    seed: Tensor | None,
    strength: Strength,
    geometry: Geometry,
    config: MethodConfig,
    return_offsets: bool,
) -> FusedResult:
    normalized = input
    if forward_table is not None:
        scale = get_table_row(forward_table, table_layout.SCALE_ROW, input)
        normalized = input * scale + get_table_row(forward_table, table_layout.SHIFT_ROW, input)
    return_indices = return_offsets
    result = forward(normalized.relu(), seed, strength, geometry, config, return_offsets, return_indices)
    output = result.output.to(input.dtype)
    if result.window_offsets is None or result.indices is None:
        return FusedResult(output, gated_offsets=None, selected_input=None)
    gated_offsets = result.window_offsets + (result.output <= 0) * geometry.tap_count
    selected_input = None if forward_table is None else geometry.to_dense_layout(gather_elements(input, result.indices))
    return FusedResult(output, gated_offsets.to(get_gated_offset_dtype(geometry)), selected_input)


def compute_backward_table(
    grad_output: Tensor, gated_offsets: Tensor, selected_input: Tensor, forward_table: Tensor, geometry: Geometry
) -> Tensor:
    grad = torch.where(gated_offsets < geometry.tap_count, grad_output, 0).double()
    centered_input = selected_input.double() - get_table_row(forward_table, table_layout.MEAN_ROW, grad)
    inverse_std = forward_table[table_layout.INVERSE_STD_ROW, : geometry.channel_count]
    scale = forward_table[table_layout.SCALE_ROW, : geometry.channel_count]
    grad_bias = grad.sum(_get_reduced_dims(grad))
    grad_weight = (grad * centered_input).sum(_get_reduced_dims(grad)) * inverse_std
    count = torch.Size(geometry.input_shape).numel() // geometry.channel_count
    rows = [grad_weight, grad_bias, scale * grad_bias / count, scale * inverse_std * grad_weight / count]
    return _stack_table(rows, grad_output.dtype)


def fused_backward(
    grad_output: Tensor, gated_offsets: Tensor, norm: NormGradInputs | None, geometry: Geometry
) -> Tensor:
    """Without `norm`, autograd can differentiate the result."""
    open_grad_output = torch.where(gated_offsets < geometry.tap_count, grad_output, 0)
    grad = index_backward(open_grad_output, gated_offsets % geometry.tap_count, geometry)
    if norm is None:
        return grad
    centered_input = norm.input - get_table_row(norm.forward_table, table_layout.MEAN_ROW, grad)
    grad_input = (
        grad * get_table_row(norm.forward_table, table_layout.SCALE_ROW, grad)
        - centered_input * get_table_row(norm.backward_table, table_layout.GRAD_VARIANCE_ROW, grad)
        - get_table_row(norm.backward_table, table_layout.GRAD_MEAN_ROW, grad)
    )
    return geometry.to_dense_layout(grad_input.to(grad_output.dtype))


def get_table_row(table: Tensor, row: int, like: Tensor) -> Tensor:
    """Return a row without its padding, shaped to broadcast along the channels of `like`."""
    return table[row, : like.shape[1]].view(-1, *[1] * (like.dim() - 2))


def _get_reduced_dims(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.dim())]


def _stack_table(rows: list[Tensor], input_dtype: torch.dtype) -> Tensor:
    channel_count = len(rows[0])
    channels = torch.arange(channel_count + table_layout.TABLE_PADDING, device=rows[0].device) % channel_count
    return torch.stack(rows)[:, channels].to(get_table_dtype(input_dtype)).contiguous()
