"""The `strength` argument, from exact max pooling at 0 to the unmixed method at 1, on every back end."""

import math

import pytest
import torch
import torch.nn.functional as F
from cases import (
    DTYPES,
    METHOD_MODES,
    METHODS,
    VALID_CASES,
    apply_layout,
    get_pooling_function,
    make_grad_output,
    select_method_mode,
)
from scipy.stats import chisquare

from momentpool.functional import moment_pool2d

FRACTIONAL_METHOD_MODES = [(method, mode) for method, mode in METHOD_MODES if mode != "nearest"]

parametrize_methods = pytest.mark.parametrize("method", METHODS)
parametrize_cases = pytest.mark.parametrize(("case_index", "case"), list(enumerate(VALID_CASES)), ids=str)


def view_as_bytes(x):
    """Return the bytes of `x`, with one bit pattern for all NaNs."""
    return x.nan_to_num(nan=7.0, posinf=math.inf, neginf=-math.inf).contiguous().view(torch.uint8)


@pytest.mark.parametrize("has_special_values", [False, True])
@parametrize_cases
def test_zero_strength_equals_max_pool_bitwise(backend, case_index, case, has_special_values):
    method, mode = select_method_mode(backend, case, case_index + int(has_special_values))
    if backend.is_interpreted and has_special_values and case_index % 4:
        pytest.skip("the interpreter is slow, and at strength 0 special values take the same code path")
    x = torch.randint(-3, 2, case.shape) * torch.randn(case.shape).sign()  # many ties, and zeros of both signs
    if has_special_values:
        for value in (math.nan, math.inf, -math.inf, -1e9):
            x[torch.rand_like(x) < 0.01] = value
    x = apply_layout(x, case.layout)
    rng_state = torch.get_rng_state()
    actual = backend.run_forward_and_backward(case.get_function(method), x, mode=mode, strength=0, **case.window_kwargs)
    assert torch.equal(torch.get_rng_state(), rng_state)

    x = x.contiguous().requires_grad_()
    expected_output, expected_indices = case.run_max_pool(x)
    expected_output.backward(make_grad_output(expected_output))
    assert torch.equal(view_as_bytes(actual.output), view_as_bytes(expected_output.detach()))
    assert torch.equal(actual.indices, expected_indices)
    assert torch.equal(actual.grad_input, x.grad)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", ["sample", "expected"])
def test_zero_strength_is_exact_in_every_dtype(backend, dtype, mode):
    x = torch.randn(2, 4, 6, 6).to(dtype)
    x[0, 0] = -math.inf
    actual = backend.run_forward_and_backward(moment_pool2d, x, 3, 2, 1, mode=mode, strength=0)
    expected = F.max_pool2d(x, 3, 2, 1, return_indices=True)
    torch.testing.assert_close((actual.output, actual.indices), expected, rtol=0, atol=0)


@parametrize_cases
def test_fractional_strength_matches_reference(kernel_backend, reference_backend, case_index, case):
    method, mode = select_method_mode(kernel_backend, case, case_index, FRACTIONAL_METHOD_MODES)
    x = case.make_input()
    x[(0,) * x.dim()] = -1e9
    kwargs = {"mode": mode, "seed": 9, "strength": 0.625, **case.window_kwargs}
    actual = kernel_backend.run_forward_and_backward(case.get_function(method), x, **kwargs)
    expected = reference_backend.run_forward_and_backward(case.get_function(method), x, **kwargs)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-4)


@parametrize_methods
@pytest.mark.parametrize("strength", [0.1, 0.5])
def test_sample_is_kept_with_probability_strength(backend, method, strength):
    window = torch.tensor([[[1.0, 2], [3, 1]], [[2, 5], [1, 3]]])
    max_index = window.argmax().item()
    x = window.repeat(1000 if backend.is_interpreted else 50_000, 4, 1, 1, 1)
    pool = get_pooling_function(method, 3)
    _, unmixed_indices = backend(pool, x, 2, return_indices=True, seed=3, strength=1)
    _, mixed_indices = backend(pool, x, 2, return_indices=True, seed=3, strength=strength)
    assert ((mixed_indices == unmixed_indices) | (mixed_indices == max_index)).all()
    for index in set(range(window.numel())) - {max_index}:  # the decision is independent of the sampled index
        is_kept = mixed_indices[unmixed_indices == index] == index
        count = is_kept.numel()
        kept_count = is_kept.sum().item()
        assert chisquare([kept_count, count - kept_count], [strength * count, (1 - strength) * count]).pvalue > 1e-4


@parametrize_methods
@pytest.mark.parametrize("strength", [0.3, 0.5])
def test_expected_mode_is_linear_in_strength(backend, method, strength):
    x = torch.randn(1, 2, 4, 5, dtype=torch.float64)
    pool = get_pooling_function(method, 2)
    actual = backend.run_forward_and_backward(pool, x, 3, 2, 1, mode="expected", strength=strength)
    unmixed = backend.run_forward_and_backward(pool, x, 3, 2, 1, mode="expected", strength=1)
    max_pooled = backend.run_forward_and_backward(pool, x, 3, 2, 1, mode="expected", strength=0)
    expected_output = strength * unmixed.output + (1 - strength) * max_pooled.output
    expected_grad_input = strength * unmixed.grad_input + (1 - strength) * max_pooled.grad_input
    torch.testing.assert_close(actual.output, expected_output, rtol=0, atol=1e-12)
    torch.testing.assert_close(actual.grad_input, expected_grad_input, rtol=0, atol=1e-12)
    assert torch.equal(actual.indices, max_pooled.indices if strength < 0.5 else unmixed.indices)


@parametrize_methods
def test_fractional_strength_higher_derivatives(method):
    def pool(x):
        return get_pooling_function(method, 2)(x, 3, 2, 1, mode="expected", strength=0.3)

    x = torch.randn(1, 2, 4, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(pool, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(pool, x)


@pytest.mark.parametrize(("method", "mode"), FRACTIONAL_METHOD_MODES)
def test_tensor_strength_matches_float(backend, method, mode):
    x = torch.randint(-4, 9, (2, 4, 6, 6)).float()
    pool = get_pooling_function(method, 2)
    strength_tensor = torch.tensor([0.25], device=backend.device)
    actual = backend.run_forward_and_backward(pool, x, 3, 2, 1, mode=mode, seed=1, strength=strength_tensor)
    expected = backend.run_forward_and_backward(pool, x, 3, 2, 1, mode=mode, seed=1, strength=0.25)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("strength", [0, 0.25])
def test_triton_loads_strength_from_tensor(monkeypatch, strength):
    triton = pytest.importorskip("momentpool._backends.triton")
    if not triton.IS_INTERPRETED:
        pytest.skip("on a GPU, test_tensor_strength_matches_float covers this code path")
    monkeypatch.setattr(triton, "_get_strength_arguments", lambda strength: (torch.tensor(strength), 1.0))
    x = torch.randint(-4, 9, (2, 4, 6, 6)).float()
    actual = moment_pool2d(x, 2, seed=1, strength=strength, backend="triton")
    expected = moment_pool2d(x, 2, seed=1, strength=strength, backend="reference")
    assert torch.equal(actual, expected)


def test_fractional_strength_does_not_overflow(backend):
    x = torch.full((1, 4, 6, 6), torch.finfo(torch.float32).max)
    assert backend(moment_pool2d, x, 3, 2, 1, mode="expected", strength=0.1).isfinite().all()


@pytest.mark.parametrize(
    ("kwargs", "error_type", "message"),
    [
        ({"strength": 1.5}, ValueError, "must be from 0 to 1, but got strength=1.5"),
        ({"strength": -0.1}, ValueError, "strength=-0.1"),
        ({"strength": math.nan}, ValueError, "strength=nan"),
        ({"strength": torch.tensor(2.0)}, ValueError, "strength=2.0"),
        ({"strength": "0.5"}, TypeError, "must be a number from 0 to 1, but got strength='0.5'"),
        ({"strength": None}, TypeError, "strength=None"),
        ({"strength": torch.ones(2)}, ValueError, r"floating-point tensor .* but got torch.float32 of shape \(2,\)"),
        ({"strength": torch.ones((), requires_grad=True)}, ValueError, "cannot be learned"),
        ({"strength": 0.5, "mode": "nearest"}, ValueError, 'must be 0 or 1 when .* "nearest", but got strength=0.5'),
    ],
    ids=str,
)
def test_rejects_invalid_strength(kwargs, error_type, message):
    with pytest.raises(error_type, match=message):
        moment_pool2d(torch.ones(1, 4, 4), 2, **kwargs)
