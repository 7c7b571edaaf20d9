"""The reference back end: its tap representations, chunking, memory use and differentiable forward pass."""

import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from cases import METHOD_MODES, VALID_CASES, make_grad_output
from torch.utils._python_dispatch import TorchDispatchMode

from momentpool._backends import reference
from momentpool._backends.interface import MethodConfig
from momentpool._backends.reference import chunking, windows
from momentpool._geometry import compute_geometry
from momentpool._validation import make_sliding_window
from momentpool.functional import moment_pool2d, moment_pool3d

SMALL_CASES = [case for case in VALID_CASES if math.prod(case.shape[2:]) < 250]
SMALL_SLIDING_CASES = [case for case in SMALL_CASES if not case.is_adaptive]

parametrize_method_modes = pytest.mark.parametrize(("method", "mode"), METHOD_MODES)


def make_input_with_special_values(case):
    """Return an input with a few NaNs, infinities and mask values."""
    x = case.make_input().clone()
    for value in (math.nan, math.inf, -math.inf, -1e4):
        x[torch.rand_like(x) < 0.005] = value
    return x


def make_kwargs(case, mode):
    return {**case.window_kwargs, "mode": mode, "seed": 3, "strength": 1 if mode == "nearest" else 0.75}


def force_gathered_taps(monkeypatch):
    monkeypatch.setattr(windows, "_MAX_SLICED_TAPS", 0)
    monkeypatch.setattr(windows, "_MAX_SLICED_OVERLAPPING_TAPS", 0)


def force_small_chunks(monkeypatch):
    monkeypatch.setattr(chunking, "_MIN_CHUNK_BYTES", 0)


@parametrize_method_modes
@pytest.mark.parametrize("force_code_path", [force_gathered_taps, force_small_chunks])
def test_code_paths_agree(reference_backend, monkeypatch, method, mode, force_code_path):
    for case in SMALL_SLIDING_CASES:
        x = make_input_with_special_values(case)
        kwargs = make_kwargs(case, mode)
        expected = reference_backend.run_forward_and_backward(case.get_function(method), x, **kwargs)
        with monkeypatch.context() as patch:
            force_code_path(patch)
            actual = reference_backend.run_forward_and_backward(case.get_function(method), x, **kwargs)
        torch.testing.assert_close(actual, expected, equal_nan=True)


@parametrize_method_modes
def test_autograd_of_forward_matches_backward(reference_backend, method, mode):
    """An exported program differentiates the forward pass, which must also be right at kinks and special values."""
    for case in SMALL_CASES if method == "moment" else SMALL_SLIDING_CASES:
        x = make_input_with_special_values(case)
        kwargs = make_kwargs(case, mode)
        expected = reference_backend.run_forward_and_backward(case.get_function(method), x, **kwargs).grad_input
        pool = torch.func.functionalize(functools.partial(case.get_function(method), **kwargs))
        output = pool(x.requires_grad_())
        (actual,) = torch.autograd.grad(output, x, make_grad_output(output))
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("mode", ["sample", "expected"])
@pytest.mark.parametrize(
    ("shape", "window", "dtype"),
    [
        ((4, 32, 112, 112), (3, 2, 1), torch.float32),
        ((1, 64, 128, 128), (3, 1, 1), torch.float32),
        ((8, 32, 96, 96), (2,), torch.bfloat16),
        ((4, 32, 96, 96), (8,), torch.float32),
    ],
    ids=str,
)
def test_peak_memory_is_at_most_four_inputs(shape, window, dtype, mode):
    x = torch.randn(shape, dtype=dtype, requires_grad=True)
    grad_output = torch.ones_like(F.max_pool2d(x, *window))
    with torch.profiler.profile(profile_memory=True) as profile:
        torch.autograd.grad(moment_pool2d(x, *window, mode=mode, backend="reference"), x, grad_output)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak_bytes = max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    assert x.nbytes < peak_bytes <= 4 * x.nbytes


class DtypeRecorder(TorchDispatchMode):
    """Collects the dtypes of all operator results."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.dtypes.add(result.dtype)
        return result


@parametrize_method_modes
@pytest.mark.parametrize("kernel_size", [3, 7])
def test_float32_input_uses_no_float64(method, mode, kernel_size):
    x = torch.randn(2, 3, 15, 15)
    window = make_sliding_window(2, kernel_size, stride=None, padding=1, dilation=1, ceil_mode=False)
    geometry = compute_geometry(window, x.shape, channels_last=False)
    config = MethodConfig(method, mode)
    seed = torch.tensor(1)
    strength = 0.5
    with DtypeRecorder() as recorder:
        result = reference.forward(x, seed, strength, geometry, config, return_offsets=True, return_indices=True)
        reference.index_backward(result.output, result.window_offsets, geometry)
        reference.expected_backward(result.output, x, strength, geometry, config)
    assert torch.float32 in recorder.dtypes
    assert torch.float64 not in recorder.dtypes


def test_fully_masked_3d_window_index():
    """In channels_last, torch's max pooling returns an index from another window."""
    x = torch.full((1, 3, 4, 4, 4), -math.inf)
    _, expected = F.max_pool3d(x, 2, return_indices=True)
    _, actual = moment_pool3d(x.to(memory_format=torch.channels_last_3d), 2, return_indices=True, backend="reference")
    assert torch.equal(actual, expected)
