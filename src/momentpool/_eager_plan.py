"""The fast path of an eager call. A cached plan holds all that depends only on the arguments and the input's layout."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from . import _backends
from ._autograd import EagerPoolFunction
from ._backends.interface import MethodConfig, validate_strength
from ._call_config import CallConfig
from ._execution import get_kernel_geometry
from ._geometry import Geometry, Window, is_channels_last
from ._max_pool import bind_torch_max_pool, is_torch_kernel_faster, may_return_contiguous
from ._memory_checks import compute_extent
from ._seed import resolve_seed
from ._torch_compat import is_directly_accessible
from ._types import PoolingOutput
from ._validation import check_mode


@dataclass(frozen=True, slots=True)
class _EagerPlan:
    call: CallConfig
    geometry: Geometry
    input_extent: int
    torch_max_pool: Callable[[Tensor], PoolingOutput] | None  # for strength 0, if it is faster than the kernel


def try_eager_fast_path(
    input: Tensor, window: Window, method: str, mode: str, return_indices: bool, strength: float
) -> PoolingOutput | None:
    """Pool a plain batch with the default back end and a new seed. Return None if the call needs the general path."""
    if not is_directly_accessible(input):
        return None
    device = input.device
    needs_grad = input.requires_grad and torch.is_grad_enabled()
    plan = get_plan(window, method, mode, return_indices, input.shape, input.stride(), input.dtype, device, needs_grad)
    if plan is None or (input.storage_offset() + plan.input_extent) * input.itemsize > input.untyped_storage().nbytes():
        return None
    if strength == 0 and plan.torch_max_pool is not None:
        return plan.torch_max_pool(input)

    strength = validate_strength(strength, mode)
    seed = resolve_seed(None, mode, strength, device)
    if needs_grad:
        output, indices = EagerPoolFunction.apply(input, seed, strength, plan.call, return_indices)
        return (output, indices) if return_indices else output
    return_offsets = False
    output, _, indices = _backends.run_with_fallback(
        plan.call.backend,
        method,
        lambda backend: backend.forward,
        input,
        seed,
        strength,
        plan.geometry,
        plan.call.method_config,
        return_offsets,
        return_indices,
    )
    return output if indices is None else (output, indices)


@functools.lru_cache(maxsize=1024)
def get_plan(
    window: Window,
    method: str,
    mode: str,
    return_indices: bool,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    needs_grad: bool,
) -> _EagerPlan | None:
    check_mode(method, mode)
    if len(shape) != window.ndim + 2 or not _backends.can_run_kernels(device, dtype):
        return None
    channels_last = is_channels_last(shape, strides)
    geometry = get_kernel_geometry(window, shape, channels_last)
    changes_layout = channels_last and may_return_contiguous(window)
    if changes_layout or math.prod(geometry.output_shape) == 0:
        return None
    prefers_torch = is_torch_kernel_faster(geometry, device, dtype, needs_grad=needs_grad)
    return _EagerPlan(
        call=CallConfig(window, channels_last, MethodConfig(method, mode), backend=None),
        geometry=geometry,
        input_extent=compute_extent(shape, strides),
        torch_max_pool=bind_torch_max_pool(window, shape, return_indices=return_indices) if prefers_torch else None,
    )
