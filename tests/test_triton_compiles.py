"""The Triton kernels compile for real GPUs. This needs no GPU, and finds errors that the interpreter does not."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from cases import DTYPES, VALID_CASES, Case, make_window_kwargs, select_method_mode

from momentpool.functional import batch_norm_relu_pool, relu_pool

pytestmark = pytest.mark.slow

TARGETS = {
    "sm_70": ("cuda", 70, 32),  # V100
    "sm_75": ("cuda", 75, 32),  # T4
    "sm_80": ("cuda", 80, 32),  # A100
    "sm_90": ("cuda", 90, 32),  # H100
    "gfx942": ("hip", "gfx942", 64),  # MI300
}


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is published only for Linux")
@pytest.mark.parametrize("target_name", TARGETS)
def test_kernels_compile(target_name):
    pytest.importorskip("triton", "3.6")
    # Interpreted and compiled kernels cannot share a process.
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run([sys.executable, __file__, target_name], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count(target_name) >= 2 * len(select_cases(target_name))


def select_cases(target_name):
    """The H100 gets all cases, and each other target half of them."""
    first_index = list(TARGETS).index(target_name) % 2
    cases = VALID_CASES if target_name == "sm_90" else VALID_CASES[first_index::2]
    return [Case((8, 4, 32, 32), make_window_kwargs(2)), *cases]


def compile_kernels(target_name):
    """Compile a forward and a backward pass for each case, and print the target of each kernel's assembly."""
    import triton
    from triton.backends.compiler import GPUTarget

    from momentpool._backends import triton as backend
    from momentpool._backends.triton.launcher import Launcher

    target = GPUTarget(*TARGETS[target_name])
    is_amd = target.backend == "hip"
    torch.version.hip = "7.0" if is_amd else None
    mock_driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda device: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(mock_driver)
    kernels = []

    def compile_without_launch(launcher, *arguments):
        launch_config = launcher.launch_config
        kernel = launcher.kernel.warmup(*arguments, *launch_config.arguments, grid=(1,), **launch_config.options)
        assert kernel.asm["hsaco" if is_amd else "cubin"]
        assembly = kernel.asm["amdgcn" if is_amd else "ptx"]
        assert not re.search(r"\b(atom|red)\.global|_atomic_", assembly)
        print(re.search(r"target.*(sm_\d+|gfx\d+)", assembly)[1])
        kernels.append(kernel)

    def alternate_strength_arguments(strength):
        """On a GPU, a module passes its strength as a tensor, and a function as a float."""
        return (torch.tensor(strength), 0.0) if len(kernels) % 3 else (None, strength)

    backend._get_strength_arguments = alternate_strength_arguments
    backend.get_unsupported_reason = lambda device, dtype: None
    Launcher.launch = compile_without_launch
    for index, case in enumerate(select_cases(target_name), start=list(TARGETS).index(target_name)):
        method, mode = select_method_mode(backend, case, index)
        input = case.make_input(DTYPES[index % 4]).requires_grad_()
        output, _ = case.get_function(method)(
            input, **case.window_kwargs, return_indices=True, mode=mode, backend="triton"
        )
        output.backward(torch.empty_like(output))

    # One fused block for each layout, each with batch statistics and with running ones.
    for case, dtype in zip(VALID_CASES[:2], (torch.float32, torch.bfloat16), strict=True):
        input = case.make_input(dtype).requires_grad_()
        statistics = torch.ones(2, case.shape[1])
        parameters = torch.ones(2, case.shape[1], requires_grad=True)
        for training in (True, False):
            output = batch_norm_relu_pool(
                input, *statistics, *parameters, training, **case.window_kwargs, backend="triton"
            )
            output.backward(torch.empty_like(output))
        relu_pool(input.detach(), **case.window_kwargs, mode="expected", backend="triton")

    # In the contiguous format, a warp must run along positions, or its loads do not coalesce.
    assert re.search(rf"threadsPerWarp = \[(1, {target.warp_size}|{target.warp_size}, 1)\]", kernels[0].asm["ttgir"])


if __name__ == "__main__":
    compile_kernels(sys.argv[1])
