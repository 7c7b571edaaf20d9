"""The public API: shapes, layouts, indices and errors match max pooling, and docstrings and types are complete."""

import inspect
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cases import VALID_CASES, make_random_case
from torch import nn

import momentpool
from momentpool import AdaptiveMomentPool2d, MomentPool1d, MomentPool2d, MomentPool3d, functional
from momentpool.functional import adaptive_moment_pool2d, moment_pool2d, stochastic_pool2d


class Layer(NamedTuple):
    module_class: type
    function: Callable
    torch_class: type
    ndim: int


LAYERS = [
    Layer(momentpool.MomentPool1d, functional.moment_pool1d, nn.MaxPool1d, ndim=1),
    Layer(momentpool.MomentPool2d, functional.moment_pool2d, nn.MaxPool2d, ndim=2),
    Layer(momentpool.MomentPool3d, functional.moment_pool3d, nn.MaxPool3d, ndim=3),
    Layer(momentpool.AdaptiveMomentPool1d, functional.adaptive_moment_pool1d, nn.AdaptiveMaxPool1d, ndim=1),
    Layer(momentpool.AdaptiveMomentPool2d, functional.adaptive_moment_pool2d, nn.AdaptiveMaxPool2d, ndim=2),
    Layer(momentpool.AdaptiveMomentPool3d, functional.adaptive_moment_pool3d, nn.AdaptiveMaxPool3d, ndim=3),
    Layer(momentpool.StochasticPool1d, functional.stochastic_pool1d, nn.MaxPool1d, ndim=1),
    Layer(momentpool.StochasticPool2d, functional.stochastic_pool2d, nn.MaxPool2d, ndim=2),
    Layer(momentpool.StochasticPool3d, functional.stochastic_pool3d, nn.MaxPool3d, ndim=3),
]
WINDOW_CASES = VALID_CASES + [make_random_case(seed) for seed in range(100, 250)]

parametrize_layers = pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.module_class.__name__)


def get_non_singleton_strides(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def test_layer_table_is_complete():
    expected = {name for name in momentpool.__all__ if "Pool" in name}
    assert {layer.module_class.__name__ for layer in LAYERS} == expected
    assert {layer.function.__name__ for layer in LAYERS} == set(functional.__all__) - {
        "batch_norm_relu_pool",
        "relu_pool",
    }


@pytest.mark.parametrize("case", WINDOW_CASES, ids=str)
@pytest.mark.parametrize("batched", [True, False])
def test_windows_match_max_pool(reference_backend, case, batched):
    x = case.make_input() if batched else case.make_input()[0]
    pool = case.get_function("moment")
    max_output, max_indices = case.run_max_pool(x)
    output, indices = reference_backend(pool, x, **case.window_kwargs, return_indices=True)
    assert output.shape == max_output.shape
    assert indices.dtype == max_indices.dtype
    assert get_non_singleton_strides(output) == get_non_singleton_strides(max_output)
    assert torch.equal(output.flatten(-case.ndim), x.flatten(-case.ndim).gather(-1, indices.flatten(-case.ndim)))

    # Non-finite windows are max pooled, so infinities give each window's first index, and NaNs give its last.
    for value in (torch.inf, torch.nan):
        nonfinite = torch.full_like(x, value)
        _, actual = pool(nonfinite, **case.window_kwargs, return_indices=True, backend="reference")
        _, expected = case.run_max_pool(nonfinite)
        assert torch.equal(actual, expected)


@parametrize_layers
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("batched", [False, True])
def test_output_memory_format_matches_torch(default_backend, layer, requires_grad, batched):
    x = torch.rand(2, *[6] * layer.ndim, 3, device=default_backend.device).movedim(-1, 1)
    x = (x if batched else x[0]).requires_grad_(requires_grad)
    assert layer.module_class(2)(x).stride() == layer.torch_class(2)(x).stride()


@parametrize_layers
def test_positional_parameters_match_torch(layer):
    parameters = inspect.signature(layer.module_class).parameters.values()
    torch_parameters = inspect.signature(layer.torch_class).parameters.values()
    actual = [
        (parameter.name, parameter.default) for parameter in parameters if parameter.kind != parameter.KEYWORD_ONLY
    ]
    expected = [(parameter.name, parameter.default) for parameter in torch_parameters]
    assert actual == expected


@parametrize_layers
def test_attributes_match_torch(layer):
    module = layer.module_class(2)
    torch_module = layer.torch_class(2)
    for name in inspect.signature(layer.torch_class).parameters:
        assert getattr(module, name) == getattr(torch_module, name)


@parametrize_layers
def test_module_has_no_parameters(layer):
    assert not list(layer.module_class(2).parameters())


@parametrize_layers
def test_module_follows_train_and_eval(default_backend, layer):
    x = torch.rand(2, 3, *[8] * layer.ndim, device=default_backend.device)
    module = layer.module_class(2)
    assert torch.isin(module(x), x).all()
    assert torch.equal(module.eval()(x), layer.function(x, 2, mode="expected"))
    assert torch.isin(layer.module_class(2, eval_mode="sample").eval()(x), x).all()
    assert default_backend.calls == ["forward"] * 4


@pytest.mark.parametrize(
    ("pool_class", "unpool", "max_pool", "ndim"),
    [
        (MomentPool1d, F.max_unpool1d, F.max_pool1d, 1),
        (MomentPool2d, F.max_unpool2d, F.max_pool2d, 2),
        (MomentPool3d, F.max_unpool3d, F.max_pool3d, 3),
    ],
    ids=["1d", "2d", "3d"],
)
@pytest.mark.parametrize("training", [True, False])
def test_indices_work_with_max_unpool(pool_class, unpool, max_pool, ndim, training):
    x = torch.rand(2, 3, *[6] * ndim) + 1
    output, indices = pool_class(2, return_indices=True).train(training)(x)
    assert torch.equal(max_pool(unpool(output, indices, 2), 2), output)


@pytest.mark.parametrize(("pool_class", "ndim"), [(MomentPool1d, 1), (MomentPool2d, 2), (MomentPool3d, 3)])
def test_expected_mode_returns_nearest_indices(pool_class, ndim):
    x = torch.rand(2, 3, *[6] * ndim) + 1
    _, actual = pool_class(2, return_indices=True).eval()(x)
    _, expected = pool_class(2, return_indices=True, mode="nearest")(x)
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("mode", ["sample", "expected"])
def test_empty_batch(backend, mode):
    x = torch.empty(0, 3, 8, 8, device=backend.device, requires_grad=True)
    output, indices = moment_pool2d(x, 2, return_indices=True, mode=mode, backend=backend.name)
    output.sum().backward()
    assert output.shape == indices.shape == (0, 3, 4, 4)
    assert x.grad.shape == x.shape


@pytest.mark.parametrize("mode", ["sample", "expected"])
def test_zero_output_size(mode):
    assert adaptive_moment_pool2d(torch.ones(2, 3, 4, 4), 0, mode=mode).shape == (2, 3, 0, 0)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_backward_saves_one_byte_per_output(backend, memory_format):
    saved_bytes = []

    def record_size(tensor):
        saved_bytes.append(tensor.untyped_storage().nbytes())
        return tensor

    x = torch.rand(2, 4, 8, 8, device=backend.device).to(memory_format=memory_format).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        output = moment_pool2d(x, 3, 2, backend=backend.name)
    assert saved_bytes == [output.numel()]


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_output_allows_inplace_relu(backend, memory_format):
    x = torch.rand(2, 4, 8, 8, device=backend.device).to(memory_format=memory_format).requires_grad_()
    output = moment_pool2d(x, 3, 2, backend=backend.name)
    output.relu_().sum().backward()
    assert x.grad.sum() == output.numel()


@pytest.mark.parametrize(("mode", "expected"), [("nearest", 30), ("expected", 31)])
def test_integer_input(mode, expected):
    x = torch.tensor([[[10, 30], [0, 40]]], dtype=torch.uint8)
    assert moment_pool2d(x, 2, mode=mode).tolist() == [[[expected]]]


def test_lazily_negated_input():
    values = torch.tensor([[[10.0, 30], [0, 40]]])
    x = torch.complex(values, -values).conj().imag
    assert moment_pool2d(x, 2, mode="expected").item() == 31.25


@pytest.mark.parametrize(
    "arguments", [([2], []), (np.int64(2), torch.Size([2, 2])), ((np.int32(2), torch.tensor(2)),)], ids=str
)
def test_accepts_torch_argument_types(arguments):
    x = torch.rand(1, 2, 8, 8)
    assert torch.equal(moment_pool2d(x, *arguments, seed=np.int64(1)), moment_pool2d(x, 2, seed=1))


IMAGE = torch.ones(1, 2, 4, 4)
# The input, the keyword arguments and a fragment of the error message.
INVALID_FOR_MAX_POOL = [
    (IMAGE, {"kernel_size": 0}, "kernel_size=0"),
    (IMAGE, {"kernel_size": (2, 2, 2)}, "kernel_size=(2, 2, 2)"),
    (IMAGE, {"kernel_size": 2.0}, "kernel_size=2.0"),
    (IMAGE, {"kernel_size": True}, "kernel_size=True"),
    (IMAGE, {"kernel_size": 5}, "(4, 4) is too small for kernel_size=(5, 5)"),
    (IMAGE, {"stride": (1, 0)}, "stride=(1, 0)"),
    (IMAGE, {"padding": -1}, "padding=-1"),
    (IMAGE, {"padding": "same"}, "padding='same'"),
    (IMAGE, {"padding": 2}, "at most half of kernel_size, but got padding=2 and kernel_size=2"),
    (IMAGE, {"dilation": 0}, "dilation=0"),
    (IMAGE[0, 0], {}, "(4, 4)"),
    (IMAGE[:, :0], {}, "(1, 0, 4, 4)"),
    (IMAGE.bool(), {}, "torch.bool"),
    (IMAGE.cfloat(), {}, "torch.complex64"),
    (IMAGE.numpy(), {}, "ndarray"),
]
INVALID_CALLS = [
    *INVALID_FOR_MAX_POOL,
    (IMAGE, {"padding": 1, "dilation": 5}, "only padding"),
    (IMAGE, {"mode": "max"}, "mode='max'"),
    (IMAGE, {"seed": 1.5}, "seed=1.5"),
    (IMAGE, {"seed": 2**64}, f"seed={2**64}"),
    (IMAGE, {"seed": torch.ones(2, dtype=torch.int64)}, "shape (2,)"),
    (IMAGE, {"backend": "cuda"}, "backend='cuda'"),
]


def parametrize_calls(calls):
    return pytest.mark.parametrize(("x", "kwargs", "message"), calls, ids=[message for _, _, message in calls])


@parametrize_calls(INVALID_CALLS)
def test_error_reports_invalid_argument(backend, x, kwargs, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        moment_pool2d(x, **{"kernel_size": 2, "backend": backend.name, **kwargs})
    assert backend.calls == []


@parametrize_calls(INVALID_FOR_MAX_POOL)
def test_error_type_matches_max_pool(x, kwargs, message):
    for pool in (F.max_pool2d, moment_pool2d):
        with pytest.raises((RuntimeError, TypeError)):
            pool(x, **{"kernel_size": 2, **kwargs})


@pytest.mark.parametrize(
    ("module_class", "kwargs", "message"),
    [
        (MomentPool2d, {"kernel_size": 2, "eval_mode": "mean"}, "eval_mode='mean'"),
        (MomentPool2d, {"kernel_size": -2}, "kernel_size=-2"),
        (AdaptiveMomentPool2d, {"output_size": -1}, "output_size=-1"),
    ],
)
def test_constructor_rejects_invalid_argument(module_class, kwargs, message):
    with pytest.raises(ValueError, match=message):
        module_class(**kwargs)


def test_stochastic_pool_rejects_nearest():
    with pytest.raises(ValueError, match="mode='nearest'"):
        stochastic_pool2d(IMAGE, 2, mode="nearest")


def test_numba_backend_rejects_integers():
    with pytest.raises(RuntimeError, match=r"backend='numba' cannot run.*torch\.int64"):
        moment_pool2d(IMAGE.long(), 2, backend="numba")


def test_import_skips_heavy_dependencies():
    code = "import sys, momentpool; print(*{'numba', 'triton', 'matplotlib', 'torch._dynamo'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


@parametrize_layers
def test_docstrings_are_complete(layer):
    for target in (layer.module_class, layer.function):
        docstring = inspect.getdoc(target)
        assert re.findall(r"^(\w+):$", docstring, re.MULTILINE) == ["Args", "Shape", "Returns", "Raises", "Example"]
        args_section = docstring.partition("Shape:")[0]
        assert re.findall(r"^    (\w+): ", args_section, re.MULTILINE) == list(inspect.signature(target).parameters)


# With --warn-unused-ignores, each `type: ignore` asserts that its line is an error.
TYPED_CALLS = """
from typing import assert_type

from torch import Tensor

from momentpool import AdaptiveMomentPool2d, MomentPool2d, StochasticPool2d
from momentpool.functional import adaptive_moment_pool2d, moment_pool2d, stochastic_pool2d


def call_functions(x: Tensor, flag: bool) -> None:
    assert_type(moment_pool2d(x, 2, mode="nearest"), Tensor)
    assert_type(moment_pool2d(x, 2, return_indices=True), tuple[Tensor, Tensor])
    assert_type(moment_pool2d(x, 2, 2, 0, 1, False, True), tuple[Tensor, Tensor])
    assert_type(stochastic_pool2d(x, 2, return_indices=flag), Tensor | tuple[Tensor, Tensor])
    assert_type(adaptive_moment_pool2d(x, (2, None)), Tensor)
    assert_type(adaptive_moment_pool2d(x, 2, True), tuple[Tensor, Tensor])
    moment_pool2d(x, 2, mode="smaple")  # type: ignore[call-overload]
    moment_pool2d(x, 2, backend="cuda")  # type: ignore[call-overload]
    adaptive_moment_pool2d(x, 2, mode="smaple")  # type: ignore[call-overload]
    stochastic_pool2d(x, 2, mode="nearest")  # type: ignore[call-overload]


MomentPool2d(2, eval_mode="nearest")
MomentPool2d(2, mode="smaple")  # type: ignore[arg-type]
AdaptiveMomentPool2d(2, eval_mode="smaple")  # type: ignore[arg-type]
StochasticPool2d(2, mode="nearest")  # type: ignore[arg-type]
"""


@pytest.mark.slow
def test_mypy_checks_modes_and_return_types(tmp_path, pytestconfig):
    snippet = tmp_path / "typed_calls.py"
    snippet.write_text(TYPED_CALLS)
    command = [sys.executable, "-m", "mypy", "--warn-unused-ignores", "--follow-imports=silent", snippet]
    # A separate cache, because these options differ from the project's and would invalidate its cache.
    cache_directory = pytestconfig.rootpath / ".mypy_cache" / "typed_calls"
    environment = {
        **os.environ,
        "MYPYPATH": str(Path(momentpool.__file__).parents[1]),
        "MYPY_CACHE_DIR": str(cache_directory),
    }
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
