"""The pooling methods on every back end, against the worked examples in windows.json and against max pooling."""

import json
import math
from fractions import Fraction
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from cases import DTYPES, METHOD_MODES, METHODS, apply_layout, get_pooling_function, make_grad_output
from scipy.stats import chisquare

from momentpool import _geometry
from momentpool.functional import moment_pool1d, moment_pool2d, stochastic_pool1d, stochastic_pool2d

WORKED_EXAMPLES = json.loads(Path(__file__).with_name("windows.json").read_text())

parametrize_examples = pytest.mark.parametrize("example", WORKED_EXAMPLES, ids=lambda example: example["case"])
parametrize_method_modes = pytest.mark.parametrize(("method", "mode"), METHOD_MODES)


def assert_distribution(indices, probabilities):
    counts = torch.bincount(indices.flatten(), minlength=len(probabilities))
    is_possible = probabilities > 0
    assert counts[~is_possible].sum() == 0
    if is_possible.sum() > 1:
        assert chisquare(counts[is_possible], probabilities[is_possible] * indices.numel()).pvalue > 1e-4


@parametrize_examples
@pytest.mark.parametrize("mode", ["expected", "nearest"])
def test_moment_output_matches_example(backend, example, mode):
    window = torch.tensor(example["window"], dtype=torch.float32)
    actual = backend(get_pooling_function("moment", window.dim()), window[None], window.shape, mode=mode)
    assert actual.item() == float(Fraction(example[mode]))


@parametrize_examples
def test_moment_distribution_matches_example(backend, example):
    window = torch.tensor(example["window"], dtype=torch.float32)
    probabilities = torch.zeros(window.shape, dtype=torch.float64)
    for coordinates, probability in example["probability"].items():
        probabilities[tuple(map(int, coordinates.split(",")))] = float(Fraction(probability))
    batch_size = 500 if backend.is_interpreted else 10_000
    x = window.repeat(batch_size, 4, *[1] * window.dim())
    output, indices = backend(
        get_pooling_function("moment", window.dim()), x, window.shape, return_indices=True, seed=1
    )
    assert torch.equal(output, window.flatten()[indices])
    assert_distribution(indices, probabilities.flatten())


@pytest.mark.parametrize(("values", "masses"), [([1, -5, 3, 0, 4], [1, 0, 3, 0, 4]), ([-1, 0, -2, -3, -4], [1] * 5)])
def test_stochastic_distribution(backend, values, masses):
    x = torch.tensor(values, dtype=torch.float32).repeat(1000, 4, 1)
    _, indices = backend(stochastic_pool1d, x, 5, return_indices=True, seed=1)
    assert_distribution(indices, torch.tensor(masses).double() / sum(masses))


@pytest.mark.parametrize(("values", "expected"), [([1, -5, 3, 0, 4], 26 / 8), ([-1, 0, -2, -3, -4], -2)])
def test_stochastic_mean(backend, values, expected):
    x = torch.tensor([[values]], dtype=torch.float32)
    assert backend(stochastic_pool1d, x, 5, mode="expected").item() == pytest.approx(expected)


@parametrize_method_modes
def test_padding_is_never_selected(backend, method, mode):
    x = torch.full((2, 4, 6, 6), -3.0)
    output = backend(get_pooling_function(method, 2), x, 3, 2, 1, ceil_mode=True, mode=mode)
    torch.testing.assert_close(output, torch.full((2, 4, 4, 4), -3.0))


@pytest.mark.parametrize("mode", ["sample", "nearest"])
def test_selection_commutes_with_relu(backend, mode):
    x = torch.randn(2, 4, 9, 9)
    relu_first = backend(moment_pool2d, x.relu(), 3, 2, mode=mode, seed=5)
    pool_first = backend(moment_pool2d, x, 3, 2, mode=mode, seed=5).relu()
    assert torch.equal(relu_first, pool_first)


@pytest.mark.parametrize(("kernel_size", "expected_index"), [(2, 0), (3, 4)])
def test_nearest_tie_selects_lower_index(backend, kernel_size, expected_index):
    x = torch.rand(64, 4, 1, 1).repeat(1, 1, kernel_size, kernel_size)  # constant windows whose sums round
    _, indices = backend(moment_pool2d, x, kernel_size, return_indices=True, mode="nearest")
    assert indices.unique().tolist() == [expected_index]


@parametrize_method_modes
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_only_nonfinite_or_masked_windows_are_max_pooled(backend, method, mode, layout):
    x = torch.randn(2, 4, 10, 10)
    for value in (math.nan, math.inf, -math.inf, -8192, -1e9):
        x[torch.rand_like(x) < 0.025] = value
    x[0, 0] = -math.inf
    x = apply_layout(x, layout)
    is_special_value = ~x.isfinite() | (x <= -8192)
    uses_max = F.max_pool2d(is_special_value.float(), 3, 2, 1) > 0
    pool = get_pooling_function(method, 2)
    actual = backend.run_forward_and_backward(pool, x, 3, 2, 1, mode=mode, seed=2)

    max_output, max_indices = F.max_pool2d(x, 3, 2, 1, return_indices=True)
    torch.testing.assert_close(actual.output[uses_max], max_output[uses_max], equal_nan=True, rtol=0, atol=0)
    assert torch.equal(actual.indices[uses_max], max_indices[uses_max])
    finite_output = backend(pool, x.masked_fill(is_special_value, 0), 3, 2, 1, mode=mode, seed=2)
    torch.testing.assert_close(actual.output[~uses_max], finite_output[~uses_max])
    assert actual.grad_input.isfinite().all()


@parametrize_method_modes
@pytest.mark.parametrize("dtype", DTYPES)
def test_finite_mask_values_do_not_reach_output(backend, method, mode, dtype):
    mask_values = torch.tensor([-8192, -1e4, torch.finfo(dtype).min], dtype=dtype).view(3, 1, 1)
    x = torch.cat([torch.zeros(3, 8, 2, dtype=dtype), mask_values.expand(3, 8, 3)], dim=2)
    assert backend(get_pooling_function(method, 1), x, 5, mode=mode).eq(0).all()


def test_mask_threshold_boundary(backend):
    x = torch.tensor([[[1, -8191.5, 1], [1, -8192, 1]]])
    assert backend(moment_pool1d, x, 3, mode="nearest").flatten().tolist() == [-8191.5, 1]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("sizes", [(160_000,), (2, 20_000), (300, 300)], ids=str)
def test_large_windows_match_float64(backend, method, layout, sizes, monkeypatch):
    if backend.is_interpreted:  # the interpreter takes milliseconds per element
        sizes = (*[1] * (len(sizes) - 1), 13)
        monkeypatch.setattr(_geometry, "_MAX_FLOAT32_KERNEL_SIZE", 12)
    pool = get_pooling_function(method, len(sizes))
    x = apply_layout(torch.rand(1, 3, *sizes), layout)
    actual = backend.run_forward_and_backward(pool, x, sizes, mode="expected")

    x_float64 = x.double().requires_grad_()
    expected_output = pool(x_float64, sizes, mode="expected", backend="reference")
    expected_output.backward(make_grad_output(expected_output))
    torch.testing.assert_close(actual.output, expected_output.float(), rtol=2e-7, atol=1e-7)
    torch.testing.assert_close(actual.grad_input, x_float64.grad.float(), rtol=2e-7, atol=1e-7)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("mask_value", [-math.inf, -1e9])
def test_masked_window_has_max_pool_gradient(backend, method, mask_value):
    x = torch.tensor([[[[1.0, mask_value], [3, 2]]]])
    result = backend.run_forward_and_backward(get_pooling_function(method, 2), x, 2, mode="expected")
    assert result.grad_input.flatten().tolist() == [0, 0, -2, 0]


@parametrize_method_modes
@pytest.mark.parametrize("dtype", DTYPES)
def test_scale_invariance(backend, method, mode, dtype):
    if backend.is_interpreted and dtype != torch.float32 and mode != "expected":
        pytest.skip('the interpreter is slow, and "expected" computes the same sums')
    finfo = torch.finfo(dtype)
    pool = get_pooling_function(method, 2)
    signed = torch.randint(-7, 8, (8, 1, 6, 6) if backend.is_interpreted else (2, 4, 6, 6)).to(dtype)
    _, max_exponent = math.frexp(finfo.max)
    max_scale = 2.0 ** (max_exponent - 3)
    min_scale = finfo.smallest_normal * finfo.eps
    if backend.is_interpreted and dtype == torch.bfloat16:
        min_scale = finfo.smallest_normal  # Triton's interpreter misreads subnormal bfloat16

    # At `max_scale`, a negative value would be a mask value.
    for x, scale in [(signed, min_scale), (signed, 128 * min_scale), (signed.relu(), max_scale)]:
        expected = backend.run_forward_and_backward(pool, x, 3, 2, 1, mode=mode, seed=3)
        actual = backend.run_forward_and_backward(pool, (x.double() * scale).to(dtype), 3, 2, 1, mode=mode, seed=3)
        unscaled_output = actual.output.double() / scale
        assert torch.equal(actual.indices, expected.indices)
        if mode != "expected":
            assert torch.equal(unscaled_output, expected.output.double())
        elif scale > min_scale:  # each of the nine terms may round to a multiple of the smallest subnormal
            tolerance = max(4.5 * min_scale / scale, 16 * finfo.eps)
            torch.testing.assert_close(unscaled_output, expected.output.double(), rtol=0, atol=tolerance)
        if scale == max_scale:
            torch.testing.assert_close(actual.grad_input, expected.grad_input, rtol=8 * finfo.eps, atol=64 * finfo.eps)


@pytest.mark.parametrize("pool", [moment_pool2d, stochastic_pool2d])
@pytest.mark.parametrize("dtype", DTYPES)
def test_max_float_does_not_overflow(backend, pool, dtype):
    is_large = torch.randint(0, 5, (8, 4, 6, 6)) > 0
    x = is_large.to(dtype) * torch.finfo(dtype).max - 8000
    assert backend(pool, x, 3, 2, 1, mode="expected").isfinite().all()


@parametrize_method_modes
def test_gradcheck(backend, method, mode):
    x = torch.randn(1, 2, 4, 5, dtype=torch.float64, device=backend.device, requires_grad=True)

    def pool(x):
        return get_pooling_function(method, 2)(x, 3, 2, 1, mode=mode, seed=4, backend=backend.name)

    assert torch.autograd.gradcheck(pool, x, fast_mode=backend.is_interpreted)
    assert set(backend.calls) == {"forward", "expected_backward" if mode == "expected" else "index_backward"}


@pytest.mark.parametrize(
    ("values", "derivatives"),
    [
        ([2.0, 0, 2], [-0.5, 1, 0.5]),
        ([0.0, 0, 5], [0, 0, 1]),
        ([0.0, 0, 0], [0, 1, 0]),
        ([1.0, 2, 1], [0.25, 1, -0.25]),
    ],
)
def test_gradient_at_kinks(backend, values, derivatives):
    result = backend.run_forward_and_backward(moment_pool1d, torch.tensor([[values]]), 3, mode="expected")
    assert (result.grad_input / make_grad_output(result.output)).flatten().tolist() == derivatives


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_gradients_accumulate_in_float32(backend, dtype):
    x = torch.zeros(1, 1, 13, dtype=dtype, device=backend.device)
    x[..., 6] = 1  # all seven windows select this element
    output = moment_pool1d(x.requires_grad_(), 7, 1, backend=backend.name)
    large = 2 / torch.finfo(dtype).eps  # in `dtype`, large + 1 == large
    output.backward(torch.tensor([[[1, 1, 1, large, -large, 1, 1]]]).to(output))
    assert x.grad[0, 0, 6] == 5
    assert "index_backward" in backend.calls
