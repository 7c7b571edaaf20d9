"""A default back end that fails to import, to compile or to pass its self-test falls back to the reference."""

import sys

import pytest
import torch
import torch.nn.functional as F

import momentpool
from momentpool import _backends
from momentpool._backends import numba, reference, selection
from momentpool._simd import compiler, threads
from momentpool.functional import moment_pool2d


@pytest.fixture(autouse=True)
def reset_backend_selection(monkeypatch):
    monkeypatch.setattr(selection, "_selected_backends", {})
    monkeypatch.setattr(selection, "_warned_backend_names", set())
    monkeypatch.setattr(selection, "_failed_variants", set())
    monkeypatch.setattr(numba, "get_launcher", numba.launcher.Launcher)  # bypasses the cache of compiled kernels


@pytest.fixture
def triton_backend():
    pytest.importorskip("triton", minversion="3.6")
    from momentpool._backends import triton

    return triton


def select_default_backend(device, dtype=torch.float32):
    return selection.select_backend(name=None, device=torch.device(device), dtype=dtype)


def run_forward_and_backward(x, backend):
    output = moment_pool2d(x, 2, seed=1, backend=backend)
    (grad_input,) = torch.autograd.grad(output.square().sum(), x)
    return output, grad_input


def assert_falls_back(reason):
    """Assert that default calls match the reference, with a single warning that matches `reason`."""
    with pytest.warns(UserWarning, match=f"slow reference back end, because numba cannot run: {reason}") as warnings:
        for dtype in (torch.float32, torch.float64, torch.float32):
            x = torch.rand(2, 3, 8, 8, dtype=dtype, requires_grad=True)
            actual = run_forward_and_backward(x, backend=None)
            expected = run_forward_and_backward(x, backend="reference")
            torch.testing.assert_close(actual, expected)
    assert len(warnings) == 1


def raise_compiler_error(*args, **kwargs):
    raise OSError("no compiler")


@pytest.mark.parametrize("error_name", ["ImportError", "SystemError", "OSError"])
def test_numba_import_error_falls_back(monkeypatch, tmp_path, error_name):
    (tmp_path / "numba.py").write_text(f"raise {error_name}('incompatible NumPy')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in list(sys.modules):
        if name == "numba" or name.startswith((numba.__name__, "momentpool._simd")):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr(_backends, "numba")
    monkeypatch.setattr(momentpool, "_simd", momentpool._simd)  # restores the attribute, which a new import replaces
    assert_falls_back(rf"importing it failed \({error_name}: incompatible NumPy\)")


def test_compile_error_falls_back(monkeypatch):
    monkeypatch.setattr(compiler, "compile_kernel", raise_compiler_error)
    assert_falls_back(r"a kernel failed to compile \(OSError: no compiler\)")


def test_compile_error_raises_for_named_backend(monkeypatch):
    monkeypatch.setattr(compiler, "compile_kernel", raise_compiler_error)
    with pytest.raises(RuntimeError, match="no compiler"):
        moment_pool2d(torch.ones(1, 2, 2), 2, backend="numba")


def test_backward_compile_error_falls_back(monkeypatch):
    moment_pool2d(torch.ones(1, 2, 2), 2)
    compile_kernel = compiler.compile_kernel

    def compile_only_forward(*args):
        if "'forward'" not in str(args):
            raise_compiler_error()
        return compile_kernel(*args)

    monkeypatch.setattr(compiler, "compile_kernel", compile_only_forward)
    assert_falls_back("a kernel failed to compile")


def test_compile_error_affects_only_its_variant(monkeypatch):
    x = torch.rand(2, 3, 8, 8)
    moment_pool2d(x, 2)
    compile_kernel = compiler.compile_kernel
    monkeypatch.setattr(compiler, "compile_kernel", raise_compiler_error)
    with pytest.warns(UserWarning, match="Other windows and shapes keep their kernels"):
        assert torch.equal(moment_pool2d(x, 3, seed=1), moment_pool2d(x, 3, seed=1, backend="reference"))

    compilations = []

    def record_compilation(*args):
        compilations.append(args)
        return compile_kernel(*args)

    monkeypatch.setattr(compiler, "compile_kernel", record_compilation)
    moment_pool2d(x, 3)
    assert not compilations
    moment_pool2d(x, 2)
    assert len(compilations) == 1


def test_self_test_failure_falls_back(monkeypatch):
    index_backward = numba.index_backward
    monkeypatch.setattr(numba, "index_backward", lambda *args: index_backward(*args).roll(1, dims=-1))
    assert_falls_back("its self-test result differs from the reference for torch.float32 on cpu")


@pytest.mark.parametrize("dtype", _backends.FLOAT_DTYPES, ids=str)
def test_self_test_passes_without_advancing_generator(dtype):
    rng_state = torch.get_rng_state()
    assert select_default_backend("cpu", dtype) is numba
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_triton_without_c_compiler_falls_back(monkeypatch, triton_backend):
    monkeypatch.setattr(triton_backend.forward_kernel, "run", raise_compiler_error)
    monkeypatch.setattr(triton_backend, "get_launcher", triton_backend.launcher.PoolingLauncher)
    monkeypatch.setattr(triton_backend, "get_unsupported_reason", lambda *_: None)
    monkeypatch.setitem(selection._DEFAULT_BACKEND_NAMES, "cpu", "triton")
    with pytest.warns(UserWarning, match="triton cannot run.*no compiler"):
        assert select_default_backend("cpu") is reference


@pytest.mark.parametrize(
    ("capability", "is_supported"), [((6, 0), False), ((7, 0), True), ((7, 5), True), ((9, 4), True)]
)
def test_triton_minimum_compute_capability(monkeypatch, triton_backend, capability, is_supported):
    monkeypatch.setattr(triton_backend, "IS_INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "this GPU")
    reason = triton_backend.get_unsupported_reason(torch.device("cuda"), torch.float32)
    assert (reason is None) == is_supported


@pytest.fixture
def without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "momentpool._backends.triton", raising=False)
    monkeypatch.delattr(_backends, "triton", raising=False)


@pytest.mark.usefixtures("without_triton")
def test_missing_triton_falls_back():
    with pytest.warns(UserWarning, match="triton is not installed"):
        assert select_default_backend("cuda") is reference


@pytest.mark.usefixtures("without_triton")
def test_missing_triton_raises_for_named_backend():
    with pytest.raises(RuntimeError, match="backend='triton' cannot run: triton is not installed"):
        selection.select_backend("triton", torch.device("cuda"), torch.float32)


@pytest.mark.parametrize("device", ["mps", "xpu"])
def test_other_devices_use_reference(device):
    assert select_default_backend(device) is reference


@pytest.mark.parametrize("device", ["mps", "xpu"])
def test_numba_rejects_other_devices(device):
    with pytest.raises(RuntimeError, match=f"backend='numba' cannot run.*{device}"):
        selection.select_backend("numba", torch.device(device), torch.float32)


@pytest.mark.parametrize("training", [False, True])
def test_zero_strength_without_kernels_uses_max_pool(monkeypatch, default_backend, training):
    monkeypatch.setattr(selection, "_get_unsupported_reason", lambda *_: "it is not installed")
    x = torch.rand(2, 3, 8, 8, device=default_backend.device, requires_grad=True)
    with pytest.warns(UserWarning, match="At strength 0, momentpool uses torch's max pooling"):
        output = momentpool.MomentPool2d(2, strength=0).train(training)(x)
    assert output.grad_fn.name() == F.max_pool2d(x, 2).grad_fn.name()


@pytest.mark.parametrize("is_first_call", [False, True])
@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), MemoryError(), RuntimeError("Triton Error [CUDA]: out of memory")], ids=repr
)
@pytest.mark.filterwarnings("error:momentpool uses")
def test_out_of_memory_does_not_fall_back(monkeypatch, default_backend, error, is_first_call):
    def raise_error(*_):
        raise error

    x = torch.rand(2, 3, 8, 8)
    if not is_first_call:
        moment_pool2d(x, 2)
    with monkeypatch.context() as patch, pytest.raises(type(error)):
        patch.setattr(compiler, "compile_kernel", raise_error)
        moment_pool2d(x, 2)
    default_backend.calls.clear()
    moment_pool2d(x.to(default_backend.device), 2)
    assert default_backend.calls == ["forward"]


def test_parallel_for_failure_raises(monkeypatch):
    def return_failure_status(*_):
        return 1

    monkeypatch.setattr(threads, "load_parallel_for", lambda: return_failure_status)
    with pytest.raises(RuntimeError, match="torch_parallel_for failed with status 1"):
        moment_pool2d(torch.rand(16, 16, 64, 64), 2)


def test_missing_parallel_for_falls_back(monkeypatch):
    monkeypatch.setattr(threads, "load_parallel_for", raise_compiler_error)
    assert_falls_back("torch_parallel_for cannot be loaded")
