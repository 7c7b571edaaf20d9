"""Compares a default back end with the reference on a small input, before its first use on a device and dtype."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from .._geometry import Window, compute_geometry
from . import reference
from .interface import Backend, CompileError, MethodConfig

_WINDOW = Window(kernel_size=(2,), stride=(2,), padding=(0,), dilation=(1,))
GEOMETRY = compute_geometry(_WINDOW, shape=(1, 1, 64), channels_last=False)
_CONFIG = MethodConfig("moment", "sample")
_SEED = 2016
_STRENGTH = 0.75


def run_self_test(backend: Backend, device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why `backend` failed, or None if its forward and backward passes equal the reference's."""
    # Small integers sum exactly in any order, so rounding cannot change a selected index.
    input = (torch.arange(64, device="cpu") * 7 % 11 - 2).view(GEOMETRY.input_shape).to(dtype)
    with _allow_synchronization(device):
        try:
            actual = _run_forward_and_backward(backend, input.to(device))
        except CompileError as error:
            return str(error)
    expected = _run_forward_and_backward(reference, input)
    if all(map(torch.equal, actual, expected)):
        return None
    return f"its self-test result differs from the reference for {dtype} on {device}"


def _run_forward_and_backward(backend: Backend, input: Tensor) -> list[Tensor]:
    """Return the output, the window offsets and `grad_input`, on the CPU."""
    seed = torch.full((), _SEED, device=input.device)
    return_offsets = True
    return_indices = False
    result = backend.forward(input, seed, _STRENGTH, GEOMETRY, _CONFIG, return_offsets, return_indices)
    assert result.window_offsets is not None
    grad_input = backend.index_backward(result.output, result.window_offsets, GEOMETRY)
    return [result.output.cpu(), result.window_offsets.cpu(), grad_input.cpu()]


@contextlib.contextmanager
def _allow_synchronization(device: torch.device) -> Iterator[None]:
    """Suspend `torch.cuda.set_sync_debug_mode`, which would report the self-test's copies to the host."""
    debug_mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    with contextlib.ExitStack() as stack:
        if debug_mode:
            stack.callback(torch.cuda.set_sync_debug_mode, debug_mode)
            torch.cuda.set_sync_debug_mode("default")
        yield
