"""The CPU kernels load full vectors, but must not access memory outside their tensors."""

import ctypes
import math
import mmap
import sys

import pytest
import torch
from cases import DTYPES, VALID_CASES, make_random_case, select_method_mode

from momentpool._backends import numba as numba_backend
from momentpool._backends.numba.launcher import Launcher
from momentpool._simd import compiler
from momentpool.lab.nets.fft_functional import fft_conv2d
from momentpool.lab.nets.lrn import AcrossChannelLrn, WithinChannelLrn

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses mprotect")

PROT_NONE = 0
GUARD_SIDES = ["before", "after"]
CASES = VALID_CASES + [make_random_case(seed) for seed in range(12)]


def copy_next_to_guard_page(tensor, guard_side):
    """Return a copy of `tensor`, with a page directly before or after it whose access crashes the process."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    usable_bytes = math.ceil(extent * tensor.itemsize / mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, usable_bytes + 2 * mmap.PAGESIZE), dtype=tensor.dtype)
    for page_offset in (0, mmap.PAGESIZE + usable_bytes):
        address = ctypes.c_void_p(memory.untyped_storage().data_ptr() + page_offset)
        assert ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, PROT_NONE) == 0
    start = mmap.PAGESIZE // tensor.itemsize
    if guard_side == "after":
        start += usable_bytes // tensor.itemsize - extent
    memory[start : start + extent] = tensor.detach().as_strided((extent,), (1,))
    return memory.as_strided(tensor.shape, tensor.stride(), start)


@pytest.mark.parametrize("guard_side", GUARD_SIDES)
@pytest.mark.parametrize(("case_index", "case"), list(enumerate(CASES)), ids=str)
@pytest.mark.slow
def test_pooling_kernels_stay_in_bounds(monkeypatch, case_index, case, guard_side):
    input = case.make_input(DTYPES[case_index % 4]).requires_grad_()
    method, mode = select_method_mode(numba_backend, case, case_index)
    original_allocate = Launcher.allocate_result
    original_launch = Launcher.launch
    result_addresses = set()

    def run_forward_backward():
        pool = case.get_function(method)
        output, indices = pool(input, **case.window_kwargs, return_indices=True, mode=mode, seed=1, backend="numba")
        return output, indices, *torch.autograd.grad(output, input, output.detach())

    def allocate_guarded(launcher, *args):
        result = copy_next_to_guard_page(original_allocate(launcher, *args), guard_side)
        result_addresses.add(result.data_ptr())
        return result

    def guard_argument(tensor):
        if tensor is None or tensor.data_ptr() in result_addresses:
            return tensor
        return copy_next_to_guard_page(tensor, guard_side)

    def launch_guarded(launcher, *tensors, **kwargs):
        original_launch(launcher, *map(guard_argument, tensors), **kwargs)

    expected = run_forward_backward()
    monkeypatch.setattr(Launcher, "allocate_result", allocate_guarded)
    monkeypatch.setattr(Launcher, "launch", launch_guarded)
    torch.testing.assert_close(run_forward_backward(), expected)
    assert result_addresses


@pytest.mark.parametrize("guard_side", GUARD_SIDES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layer_name", ["across_channel_lrn", "within_channel_lrn", "fft_conv"])
def test_lab_kernels_stay_in_bounds(monkeypatch, layer_name, dtype, guard_side):
    input = torch.randn(3, 19, 6, 7).to(dtype).requires_grad_()
    weight = torch.randn(5, 19, 5, 5)
    bias = torch.randn(5)
    layer = {
        "across_channel_lrn": AcrossChannelLrn(19),
        "within_channel_lrn": WithinChannelLrn(),
        "fft_conv": lambda input: fft_conv2d(input, weight, bias, 2),
    }[layer_name]
    original_run_kernel = compiler._run_kernel
    guarded_copies = []
    tensor_counts = []  # one for each launch

    def run_forward_backward():
        output = layer(input)
        return output, *torch.autograd.grad(output, input, output.detach())

    def get_guarded_address(tensor):
        guarded_copy = copy_next_to_guard_page(tensor, guard_side)
        guarded_copies.append((tensor, guarded_copy))
        return torch._C.TensorBase.data_ptr(guarded_copy)

    def run_kernel_and_copy_back(*arguments):
        original_run_kernel(*arguments)
        tensor_counts.append(len(guarded_copies))
        while guarded_copies:
            tensor, guarded_copy = guarded_copies.pop()
            tensor.data.copy_(guarded_copy)

    expected = run_forward_backward()
    monkeypatch.setattr(torch.Tensor, "data_ptr", get_guarded_address)
    monkeypatch.setattr(compiler, "_run_kernel", run_kernel_and_copy_back)
    monkeypatch.setattr(compiler, "compile_kernel", compiler.compile_kernel.__wrapped__)
    torch.testing.assert_close(run_forward_backward(), expected)
    assert len(tensor_counts) >= 2
    assert min(tensor_counts) >= 2
