"""`batch_norm_relu_pool` and `relu_pool` against batch norm, ReLU and the reference pooling."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from cases import DTYPES, VALID_CASES, Case, apply_layout, make_grad_output, make_random_case, make_window_kwargs

from momentpool import _backends
from momentpool._backends import numba
from momentpool._backends.interface import CompileError
from momentpool._dispatch import generic_pool
from momentpool.functional import batch_norm_relu_pool, moment_pool2d, relu_pool

SLIDING_CASES = [case for case in VALID_CASES if not case.is_adaptive]
SETTINGS = [
    {"method": "moment", "mode": "sample", "strength": 0.5},
    {"method": "moment", "mode": "expected", "strength": 0.25},
    {"method": "stochastic", "mode": "sample", "strength": 1.0},
    {"method": "moment", "mode": "nearest", "strength": 0.0},
    {"method": "stochastic", "mode": "expected", "strength": 1.0},
]
NORM_KINDS = ["training", "frozen", "none"]
SMALL_CASES = [
    Case((3, 8, 6, 6), make_window_kwargs(2), "channels_last"),
    Case((3, 2, 6, 34), make_window_kwargs(3, 2, 1)),
]


def make_norm_tensors(channel_count, dtype=torch.float32):
    """Return the running mean, running variance, weight and bias. The weights have both signs, and one is 0."""
    weight = torch.randn(channel_count, dtype=dtype)
    weight[1:2] = 0
    bias = torch.randn(channel_count, dtype=dtype)
    return [torch.randn(channel_count, dtype=dtype), torch.rand(channel_count, dtype=dtype) + 0.5, weight, bias]


def run_fused(input, norm_tensors, *, training, **kwargs):
    if not norm_tensors:
        return relu_pool(input, **kwargs)
    return batch_norm_relu_pool(input, *norm_tensors, training=training, **kwargs)


def run_unfused(input, norm_tensors, *, training, **kwargs):
    normalized = F.batch_norm(input, *norm_tensors, training=training) if norm_tensors else input
    return generic_pool(normalized.relu(), ndim=input.dim() - 2, **kwargs, backend="reference")


def run_forward_and_backward(function, input, norm_tensors, **kwargs):
    """Return the output, the gradients and the running statistics, in float64 on the CPU."""
    input = input.detach().requires_grad_()
    norm_tensors = [None if tensor is None else tensor.to(input.device, copy=True) for tensor in norm_tensors]
    parameters = [tensor.requires_grad_() for tensor in norm_tensors[2:] if tensor is not None]
    output = function(input, norm_tensors, **kwargs)
    gradients = torch.autograd.grad(output, [input, *parameters], make_grad_output(output))
    results = [output, *gradients, *norm_tensors[:2]]
    return [tensor.detach().double().cpu() for tensor in results if tensor is not None]


def assert_matches_unfused(backend, input, norm_tensors, *, training=True, tolerance=None, **kwargs):
    kwargs = {"method": "moment", "seed": 7, "training": training, **kwargs}
    fused = partial(run_fused, backend=backend.name)
    actual = run_forward_and_backward(fused, backend.move_to_device(input), norm_tensors, **kwargs)
    assert ("fused_forward" in backend.calls) == (bool(norm_tensors) or kwargs.get("mode") != "expected")
    wide_tensors = [None if tensor is None else tensor.double() for tensor in norm_tensors]
    expected = run_forward_and_backward(run_unfused, input.double(), wide_tensors, **kwargs)
    tolerance = tolerance or torch.finfo(input.dtype).eps * (200 if input.dtype.itemsize > 2 else 4)
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        scale = expected_tensor.nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(actual_tensor, expected_tensor, rtol=0, atol=tolerance * scale, equal_nan=True)


def make_input(case, dtype=torch.float32):
    return apply_layout((torch.randn(case.shape) * 2 + 0.5).to(dtype), case.layout)


@pytest.mark.parametrize("norm_kind", NORM_KINDS)
@pytest.mark.parametrize(("case_index", "case"), list(enumerate(SLIDING_CASES)), ids=str)
def test_matches_unfused(kernel_backend, case_index, case, norm_kind):
    kind_index = NORM_KINDS.index(norm_kind)
    if kernel_backend.is_interpreted and case_index % 3 != kind_index:
        pytest.skip("the interpreter is slow, so it runs one kind of norm for each case")
    settings = SETTINGS[(case_index + 2 * kind_index) % len(SETTINGS)]
    norm_tensors = [] if norm_kind == "none" else make_norm_tensors(case.shape[1])
    kwargs = {"training": norm_kind == "training", **settings, **case.window_kwargs}
    assert_matches_unfused(kernel_backend, make_input(case), norm_tensors, **kwargs)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_random_geometry(default_backend, seed):
    case = make_random_case(100 + seed)
    if case.is_adaptive:
        case = case._replace(window_kwargs=make_window_kwargs(1, 2))
    input = make_input(case._replace(shape=(2, *case.shape[1:])), torch.float64)
    norm_tensors = make_norm_tensors(case.shape[1], torch.float64)
    assert_matches_unfused(default_backend, input, norm_tensors, tolerance=1e-9, strength=0.5, **case.window_kwargs)


@pytest.mark.parametrize(
    "case",
    [
        Case((5, 70, 61, 67), make_window_kwargs(3, 2, 1), "channels_last"),
        Case((7, 3, 101, 130), make_window_kwargs(3, 2, 1)),
        Case((301, 5, 8, 8), make_window_kwargs(2)),
        Case((2, 6, 90, 95), make_window_kwargs(9, 4, 2), "channels_last"),
    ],
    ids=str,
)
@pytest.mark.slow
def test_multi_tile_input(default_backend, case):
    norm_tensors = make_norm_tensors(case.shape[1], torch.float64)
    input = make_input(case, torch.float64)
    assert_matches_unfused(default_backend, input, norm_tensors, tolerance=1e-9, strength=0, **case.window_kwargs)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("case", SMALL_CASES, ids=str)
def test_dtypes(kernel_backend, case, dtype):
    norm_tensors = make_norm_tensors(case.shape[1], torch.promote_types(dtype, torch.float32))
    assert_matches_unfused(kernel_backend, make_input(case, dtype), norm_tensors, strength=0.5, **case.window_kwargs)


def test_bfloat16_parameters(kernel_backend):
    input = make_input(SMALL_CASES[0], torch.bfloat16)
    assert_matches_unfused(kernel_backend, input, make_norm_tensors(8, torch.bfloat16), strength=0.5, kernel_size=2)


@pytest.mark.parametrize("absent_indices", [(2, 3), (3,), (0, 1)], ids=["no affine", "no bias", "no running stats"])
def test_absent_norm_tensors(kernel_backend, absent_indices):
    norm_tensors = [None if index in absent_indices else tensor for index, tensor in enumerate(make_norm_tensors(8))]
    assert_matches_unfused(kernel_backend, make_input(SMALL_CASES[0]), norm_tensors, strength=0.5, kernel_size=2)


@pytest.mark.parametrize("case", SMALL_CASES, ids=str)
def test_variance_is_accurate_with_large_mean(kernel_backend, case):
    input = kernel_backend.move_to_device(apply_layout(torch.randn(case.shape) + 1e4, case.layout))
    running_mean = input.new_zeros(case.shape[1])
    running_var = input.new_zeros(case.shape[1])
    kwargs = {"training": True, "momentum": 1.0, "backend": kernel_backend.name, **case.window_kwargs}
    batch_norm_relu_pool(input, running_mean, running_var, **kwargs)
    torch.testing.assert_close(running_var.double(), input.double().var((0, 2, 3)), rtol=1e-5, atol=0)


def test_padding_gets_no_mass_from_the_shift(kernel_backend):
    norm_tensors = [torch.zeros(2), torch.ones(2), torch.ones(2), torch.full((2,), 50.0)]
    kwargs = {"training": False, "mode": "expected", **SMALL_CASES[1].window_kwargs}
    assert_matches_unfused(kernel_backend, make_input(SMALL_CASES[1]), norm_tensors, **kwargs)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, -1e9, 1e30])
@pytest.mark.parametrize("strength", [0.0, 0.5])
def test_exceptional_values(kernel_backend, value, strength):
    input = make_input(SMALL_CASES[0])
    input[0, :4, 1, 1] = value
    assert_matches_unfused(kernel_backend, input, [], strength=strength, kernel_size=2)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_result_is_independent_of_thread_count(layout):
    input = apply_layout(torch.randn(16, 8, 48, 48), layout)
    norm_tensors = make_norm_tensors(8)
    results = []
    original_thread_count = torch.get_num_threads()
    for thread_count in (1, 3):
        torch.set_num_threads(thread_count)
        results.append(run_forward_and_backward(run_fused, input, norm_tensors, training=True, kernel_size=2, seed=1))
    torch.set_num_threads(original_thread_count)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_consumes_the_generator_like_unfused():
    input = torch.rand(2, 8, 6, 6)
    torch.manual_seed(1)
    actual = relu_pool(input, 2), torch.rand(1)
    torch.manual_seed(1)
    torch.testing.assert_close(actual, (moment_pool2d(input, 2), torch.rand(1)), rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["sample", "expected"])
@pytest.mark.parametrize("norm_kind", NORM_KINDS)
def test_second_derivatives(norm_kind, mode):
    running_mean, running_var, _, bias = make_norm_tensors(2, torch.float64)

    def run_block(input, weight, bias):
        norm_tensors = [] if norm_kind == "none" else [running_mean.clone(), running_var.clone(), weight, bias]
        return run_fused(input, norm_tensors, training=norm_kind == "training", kernel_size=2, mode=mode, seed=3)

    inputs = [torch.randn(2, 2, 2, 4, dtype=torch.float64), torch.tensor([1.5, -0.7], dtype=torch.float64), bias]
    inputs = [tensor.requires_grad_() for tensor in inputs]
    assert torch.autograd.gradcheck(run_block, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(run_block, inputs)


def test_relu_pool_in_expected_mode(kernel_backend):
    input = make_input(SMALL_CASES[1])
    kwargs = {"mode": "expected", "strength": 0.5, **SMALL_CASES[1].window_kwargs}
    actual = relu_pool(kernel_backend.move_to_device(input), **kwargs, backend=kernel_backend.name)
    assert kernel_backend.calls == ["fused_forward"]
    torch.testing.assert_close(actual.cpu(), moment_pool2d(input.relu(), **kwargs, backend="reference"))


def test_input_that_depends_on_the_weight():
    input = torch.randn(2, 2, 4, 4)
    weight = torch.tensor([1.5, -0.7], requires_grad=True)
    gradients = []
    for function in (run_fused, run_unfused):
        kwargs = {"training": True, "kernel_size": 2, "method": "moment", "mode": "expected"}
        output = function(input.pow(2) + input * weight.view(2, 1, 1), [None, None, weight, None], **kwargs)
        gradients.append(torch.autograd.grad(output.square().sum(), weight))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("has_norm", "expected_bytes_per_output"), [(False, 1), (True, 1 + 4 + 4 * 4)])
def test_saves_no_intermediate_tensor(has_norm, expected_bytes_per_output):
    input = torch.randn(4, 8, 64, 64, requires_grad=True)
    saved_tensors = []
    with torch.autograd.graph.saved_tensors_hooks(saved_tensors.append, lambda packed: packed):
        output = run_fused(input, [None, None] if has_norm else [], training=True, kernel_size=2)
    saved_bytes = sum(tensor.nbytes for tensor in saved_tensors)
    assert saved_bytes / output.numel() == pytest.approx(expected_bytes_per_output, abs=0.1)


def test_changed_saved_tensor_raises():
    input = torch.randn(2, 8, 6, 6, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor[:1]):
        output = batch_norm_relu_pool(input, None, None, training=True, kernel_size=2)
    with pytest.raises(ValueError, match="the tensor saved for backward must be"):
        output.sum().backward()


@pytest.mark.parametrize(
    "function_name", ["compute_forward_table", "fused_forward", "compute_backward_table", "fused_backward"]
)
def test_compile_failure_falls_back_to_reference(monkeypatch, function_name):
    def raise_compile_error(*args):
        raise CompileError("no compiler")

    input = make_input(SMALL_CASES[1])
    norm_tensors = make_norm_tensors(2)
    kwargs = {"training": True, "seed": 1, **SMALL_CASES[1].window_kwargs}
    expected = run_forward_and_backward(run_fused, input, norm_tensors, **kwargs)
    monkeypatch.setattr(_backends.selection, "_failed_variants", set())
    monkeypatch.setattr(_backends.selection, "_warned_backend_names", set())
    monkeypatch.setattr(numba, function_name, raise_compile_error)
    with pytest.warns(UserWarning, match="no compiler"):
        actual = run_forward_and_backward(run_fused, input, norm_tensors, **kwargs)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("input", [torch.zeros(0, 2, 4, 4), torch.ones(1, 2, 4, 4, dtype=torch.int32)], ids=str)
def test_unsupported_input_runs_unfused(input):
    assert torch.equal(relu_pool(input, 2), moment_pool2d(input, 2))


@pytest.mark.parametrize(
    ("input", "kwargs", "message"),
    [
        (torch.ones(4, 4), {}, "3, 4 or 5 dimensions"),
        (torch.ones(1, 2, 1, 1), {"training": True}, "more than 1 value per channel"),
        (torch.ones(2, 2, 4, 4), {}, "running_mean must be defined"),
        (torch.ones(2, 2, 4, 4), {"training": True, "weight": torch.ones(3)}, "weight should contain 2 elements"),
        (torch.ones(2, 2, 4, 4), {"training": True, "method": "median"}, "method must be one of"),
        (torch.ones(2, 2, 4, 4), {"training": True, "strength": 2}, "strength must be from 0 to 1"),
    ],
)
def test_invalid_arguments_raise(input, kwargs, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        batch_norm_relu_pool(input, None, None, kernel_size=1, **kwargs)


@pytest.mark.parametrize("norm_kind", NORM_KINDS)
@pytest.mark.slow
def test_operator_registration(norm_kind):
    mean, variance, weight, bias = make_norm_tensors(8)
    parameters = {
        "training": (weight.requires_grad_(), bias.requires_grad_(), None, None),
        "frozen": (weight, bias, mean, variance),
        "none": (None, None, None, None),
    }[norm_kind]
    window = ([2, 2], [2, 2], [0, 0], [1, 1], False, [])
    input = make_input(SMALL_CASES[0]).requires_grad_()
    has_norm = norm_kind != "none"
    arguments = (input, *parameters, has_norm, 1e-5, torch.tensor(1), True, *window, True, "moment", "sample", None)
    results = torch.library.opcheck(torch.ops.momentpool.fused_pool.default, arguments)
    assert set(results.values()) == {"SUCCESS"}
