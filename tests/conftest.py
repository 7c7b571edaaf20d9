"""Fixtures that run a test on each back end, unpack released files and reset global state."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from cases import make_grad_output

from momentpool import _eager_plan, _execution, _max_pool
from momentpool._backends import selection, self_test
from momentpool._fused import dispatch as fused_dispatch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when the kernels are defined

if "PYTEST_XDIST_WORKER" in os.environ:  # workers share the cores, and a spinning thread would occupy one
    torch.set_num_threads(1)
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

KERNEL_BACKENDS = ["numba", pytest.param("triton", marks=[] if torch.cuda.is_available() else pytest.mark.slow)]
RELEASED_DIRECTORY = Path(__file__).with_name("released")


class ForwardBackwardResult(NamedTuple):
    output: torch.Tensor
    indices: torch.Tensor
    grad_input: torch.Tensor


class BackendHarness:
    """Runs pooling functions on one back end and its device. `calls` lists the back-end functions that ran."""

    def __init__(self, name, monkeypatch):
        # Triton is published only for Linux, where a missing installation is a failure.
        if name == "triton" and sys.platform != "linux" and not importlib.util.find_spec("triton"):
            pytest.skip("Triton is not available on this platform")
        self.name = name
        self.calls = []
        self.device = "cuda" if name == "triton" and torch.cuda.is_available() else "cpu"
        self.is_interpreted = name == "triton" and self.device == "cpu"
        module = selection._BACKEND_LOADERS[name]()
        self._module = module
        functions = {
            "forward": module.forward,
            "fused_forward": module.fused_forward,
            "fused_backward": module.fused_backward,
            "index_backward": module.index_backward,
            "expected_backward": module.expected_backward,
        }
        for function_name, function in functions.items():
            monkeypatch.setattr(module, function_name, self._record_calls(function_name, function))

    def _record_calls(self, function_name, function):
        def wrapper(*args):
            if not any(argument is self_test.GEOMETRY for argument in args):
                self.calls.append(function_name)
            return function(*args)

        return wrapper

    def supports_method(self, method):
        return self._module.supports_method(method)

    def _call(self, function, *args, **kwargs):
        method = getattr(function, "keywords", {}).get("method")  # given only for a method without its own functions
        if method and not self.supports_method(method):
            pytest.skip(f"{method} pooling has no {self.name} kernels")
        return function(*args, backend=self.name, **kwargs)

    def move_to_device(self, x):
        """Return `x` on the back end's device, with the same strides."""
        if self.device == "cpu":
            return x
        storage_size = x.untyped_storage().nbytes() // x.element_size()
        storage = x.detach().as_strided((storage_size,), (1,), storage_offset=0)
        return storage.to(self.device).as_strided(x.shape, x.stride(), x.storage_offset())

    def __call__(self, function, x, *args, **kwargs):
        """Return the result of `function` on the CPU, and assert that this back end computed it."""
        call_count = len(self.calls)
        result = self._call(function, self.move_to_device(x), *args, **kwargs)
        assert self.calls[call_count:] == ["forward"]
        return tuple(tensor.cpu() for tensor in result) if isinstance(result, tuple) else result.cpu()

    def run_forward_and_backward(self, function, x, *args, mode, **kwargs):
        """Return the output, the indices and the input's gradient for `make_grad_output`, on the CPU."""
        x = self.move_to_device(x).detach().requires_grad_()
        call_count = len(self.calls)
        output, indices = self._call(function, x, *args, return_indices=True, mode=mode, **kwargs)
        (grad_input,) = torch.autograd.grad(output, x, make_grad_output(output))
        assert self.calls[call_count:] == ["forward", "expected_backward" if mode == "expected" else "index_backward"]
        return ForwardBackwardResult(output.detach().cpu(), indices.cpu(), grad_input.cpu())


@pytest.fixture(params=["reference", *KERNEL_BACKENDS])
def backend(request, monkeypatch):
    """Each back end."""
    return BackendHarness(request.param, monkeypatch)


@pytest.fixture(params=KERNEL_BACKENDS)
def kernel_backend(request, monkeypatch):
    """Each back end except the reference."""
    return BackendHarness(request.param, monkeypatch)


@pytest.fixture
def reference_backend(monkeypatch):
    """The reference back end."""
    return BackendHarness("reference", monkeypatch)


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def default_backend(request, monkeypatch):
    """The back end that a call without `backend` must use, on each device."""
    return BackendHarness({"cpu": "numba", "cuda": "triton"}[request.param], monkeypatch)


@pytest.fixture
def released_directory(tmp_path):
    """A directory with the files that the first release wrote."""
    directory = tmp_path / "released"
    shutil.unpack_archive(RELEASED_DIRECTORY / "version-1.zip", directory)
    return directory


@pytest.fixture
def converted_models_directory(released_directory, monkeypatch):
    """`released_directory`, with the converted models of commit 9db3281 added and their classes importable."""
    shutil.unpack_archive(RELEASED_DIRECTORY / "converted-models.zip", released_directory)
    monkeypatch.syspath_prepend(released_directory)
    yield released_directory
    sys.modules.pop("converted_net", None)


@pytest.fixture(autouse=True)
def use_kernels_for_small_inputs(monkeypatch):
    """Makes the small inputs of tests reach the kernels. A test of the size thresholds overrides this fixture."""
    monkeypatch.setattr(_max_pool, "MIN_CPU_KERNEL_TAPS", dict.fromkeys(_max_pool.MIN_CPU_KERNEL_TAPS, 0))
    monkeypatch.setattr(fused_dispatch, "MIN_CPU_ELEMENT_COUNT", 0)


@pytest.fixture(autouse=True)
def reset_global_state():
    """Makes each test independent of the random numbers and input sizes of earlier tests."""
    torch.manual_seed(0)
    _eager_plan.get_plan.cache_clear()
    _execution._specialized_sizes.clear()
    _execution.get_kernel_geometry.cache_clear()
