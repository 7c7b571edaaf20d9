"""The Numba and Triton kernels against the reference."""

import itertools
from functools import partial

import pytest
import torch
from cases import (
    DTYPES,
    LAYOUTS,
    METHOD_MODES,
    VALID_CASES,
    Case,
    apply_layout,
    make_grad_output,
    make_random_case,
    make_window_kwargs,
    select_method_mode,
)

from momentpool._backends import numba
from momentpool._backends.numba.launcher import Launcher
from momentpool._simd import compiler
from momentpool.functional import adaptive_moment_pool2d, moment_pool2d


def assert_matches_reference(backend, reference_backend, case, method, mode, dtype=torch.float32):
    input = case.make_input(dtype)
    pool = case.get_function(method)
    kwargs = {"mode": mode, "seed": -(2**40) - 7, **case.window_kwargs}
    output, indices, grad_input = backend.run_forward_and_backward(pool, input, **kwargs)
    expected_output, expected_indices, expected_grad = reference_backend.run_forward_and_backward(pool, input, **kwargs)
    assert torch.equal(indices, expected_indices)
    eps = torch.finfo(dtype).eps * (64 if dtype.itemsize > 2 else 1)
    torch.testing.assert_close(output, expected_output, rtol=0, atol=8 * eps if mode == "expected" else 0)
    torch.testing.assert_close(grad_input, expected_grad, rtol=2 * eps, atol=eps * expected_grad.abs().max().item())


def find_near_ties(pool, input):
    """Return a mask of the windows whose index changes if `input` is tilted by just over float32's rounding error."""
    _, indices = pool(input)
    is_near_tie = torch.zeros_like(indices, dtype=torch.bool)
    for dim, slope in itertools.product(range(2, input.dim()), (1e-4, -1e-4)):
        ramp = 1 + slope * torch.arange(input.shape[dim], dtype=input.dtype)
        _, tilted_indices = pool(input * ramp.view(-1, *[1] * (input.dim() - 1 - dim)))
        is_near_tie |= tilted_indices != indices
    return is_near_tie


@pytest.mark.parametrize(
    ("case", "method", "mode"),
    [
        (case, method, mode)
        for case in VALID_CASES
        for method, mode in METHOD_MODES
        if method == "moment" or not case.is_adaptive
    ],
    ids=str,
)
def test_matches_reference_on_integer_values(kernel_backend, reference_backend, case, method, mode):
    if kernel_backend.is_interpreted and (VALID_CASES.index(case) + METHOD_MODES.index((method, mode))) % 2:
        pytest.skip("the interpreter is slow, so it runs half of the combinations")
    assert_matches_reference(kernel_backend, reference_backend, case, method, mode)


@pytest.mark.parametrize("mode_offset", [0, 2])
@pytest.mark.parametrize(("case_index", "case"), list(enumerate(VALID_CASES)), ids=str)
def test_matches_reference_on_random_floats(kernel_backend, reference_backend, case_index, case, mode_offset):
    if kernel_backend.is_interpreted and (case_index + mode_offset // 2) % 2:
        pytest.skip("the interpreter is slow, so it runs one mode for each case")
    method, mode = select_method_mode(kernel_backend, case, case_index + mode_offset)
    input = apply_layout(torch.randn(case.shape), case.layout)
    pool = case.get_function(method)
    kwargs = {"mode": mode, "seed": 5, **case.window_kwargs}
    output, indices, grad_input = kernel_backend.run_forward_and_backward(pool, input, **kwargs)
    expected_output, expected_indices, expected_grad = reference_backend.run_forward_and_backward(
        pool, input.double(), **kwargs
    )

    is_near_tie = find_near_ties(partial(reference_backend, pool, return_indices=True, **kwargs), input.double())
    is_long_window = case.shape[-1] > 256  # the tilt moves its centroid further
    assert is_long_window or is_near_tie.sum() <= 1 + 0.01 * is_near_tie.numel()
    assert torch.equal(indices[~is_near_tie], expected_indices[~is_near_tie])
    if mode == "expected":
        torch.testing.assert_close(output.double(), expected_output, rtol=1e-5, atol=1e-5)
        torch.testing.assert_close(grad_input.double(), expected_grad, rtol=1e-5, atol=1e-5)
    else:  # a near tie may select another element, so the values are checked against the kernel's own indices
        flat_indices = indices.flatten(2)
        assert torch.equal(output.flatten(2), input.flatten(2).gather(2, flat_indices))
        scattered = (
            torch.zeros(input.shape).flatten(2).scatter_add(2, flat_indices, make_grad_output(output).flatten(2))
        )
        assert torch.equal(grad_input.flatten(2), scattered)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mode", ["sample", "expected"])
def test_input_is_not_copied(kernel_backend, layout, mode):
    input = kernel_backend.move_to_device(apply_layout(torch.rand(1, 4, 8, 8), layout)).requires_grad_()
    moment_pool2d(input, 2, mode=mode, backend=kernel_backend.name)  # the first call may run the self-test
    with torch.profiler.profile(record_shapes=True) as profile:
        moment_pool2d(input, 2, mode=mode, backend=kernel_backend.name)
    copied_shapes = [shape for event in profile.events() if event.name == "aten::copy_" for shape in event.input_shapes]
    assert list(input.shape) not in copied_shapes


@pytest.mark.parametrize("mode", ["sample", "expected", "nearest"])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_adaptive_pool_with_changing_input_size(kernel_backend, reference_backend, layout, mode):
    for spatial_size in [(6, 8), (3, 4), (2, 13), (12, 7)]:  # only the first gets specialized kernels
        case = Case((2, 5, *spatial_size), {"output_size": (3, 4)}, layout)
        assert_matches_reference(kernel_backend, reference_backend, case, "moment", mode)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("output_size", [7, (7, None)], ids=str)
def test_adaptive_pool_compiles_few_variants(monkeypatch, layout, output_size):
    variants = set()

    def record_variant(emit_body, variant, source_files):
        variants.add(variant)
        return lambda tile_count, *arguments: None

    monkeypatch.setattr(numba, "get_launcher", Launcher)
    monkeypatch.setattr(compiler, "compile_kernel", record_variant)
    for spatial_size in torch.randint(7, 51, (300, 2)).tolist():
        input = apply_layout(torch.empty(2, 16, *spatial_size), layout).requires_grad_()
        adaptive_moment_pool2d(input, output_size, backend="numba").sum().backward()
    assert 2 < len(variants) <= 6


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.slow
def test_random_geometry(kernel_backend, reference_backend, seed):
    case = make_random_case(seed, (30, 10, 5)) if kernel_backend.is_interpreted else make_random_case(seed)
    method, mode = select_method_mode(kernel_backend, case, seed)
    assert_matches_reference(kernel_backend, reference_backend, case, method, mode, DTYPES[seed % 4])


@pytest.mark.parametrize(
    "case",
    [
        Case((2, 70, 61, 67), make_window_kwargs(3, 2, 1), "channels_last"),
        Case((1, 2, 301, 517), make_window_kwargs(3, 2, 1)),
        Case((300, 5, 8, 8), make_window_kwargs(3, 2, 1)),
        Case((1, 1, 200_003), make_window_kwargs(4, 3, 1)),
        Case((1, 24, 9, 41, 43), make_window_kwargs(3, 2, 1), "channels_last"),
        Case((1, 2, 403, 307), {"output_size": (57, 310)}),
    ],
    ids=str,
)
@pytest.mark.parametrize("mode", ["nearest", "expected"])
@pytest.mark.slow
def test_multi_tile_input(default_backend, reference_backend, case, mode):
    assert_matches_reference(default_backend, reference_backend, case, "moment", mode)


@pytest.mark.parametrize(("method", "mode"), METHOD_MODES)
@pytest.mark.parametrize("case", VALID_CASES[:2], ids=str)
def test_inference_variant_matches_training_variant(kernel_backend, case, method, mode):
    input = case.make_input()
    kwargs = {"mode": mode, "seed": 1, **case.window_kwargs}
    expected, _, _ = kernel_backend.run_forward_and_backward(case.get_function(method), input, **kwargs)
    torch.testing.assert_close(kernel_backend(case.get_function(method), input, **kwargs), expected)
