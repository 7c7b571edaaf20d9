"""The samples are independent of each other, and depend only on the seed and the output's index."""

import pytest
import torch
from cases import apply_layout
from scipy.stats import chisquare

from momentpool import MomentPool2d
from momentpool.functional import moment_pool1d, moment_pool2d, moment_pool3d

MIN_P_VALUE = 1e-4


def sample_window_offsets(backend, seed, shape=(16, 16, 32, 32)):
    """Return the offset that each output selects in a constant 2x2 window: four equally likely values."""
    _, indices = backend(moment_pool2d, torch.ones(shape), 2, return_indices=True, seed=seed)
    rows = indices // shape[-1] % 2
    columns = indices % 2
    return rows * 2 + columns


def assert_independent(first, second):
    pair_counts = torch.bincount((first * 4 + second).flatten(), minlength=16)
    assert chisquare(pair_counts).pvalue > MIN_P_VALUE


@pytest.mark.parametrize("dim", range(4), ids=["images", "channels", "rows", "columns"])
@pytest.mark.parametrize("seed", [0, 1, 2**62])
def test_neighbors_are_independent(default_backend, dim, seed):
    offsets = sample_window_offsets(default_backend, seed).movedim(dim, 0)
    assert_independent(offsets[::2], offsets[1::2])


@pytest.mark.parametrize("other_seed", [1, 2, -1, 2**31, 2**32, 2**63])
def test_seeds_are_independent_at_any_shift(default_backend, other_seed):
    first = sample_window_offsets(default_backend, seed=0).flatten()
    second = sample_window_offsets(default_backend, other_seed).flatten()
    for shift in range(-2, 3):
        assert_independent(first, second.roll(shift))


def test_consecutive_seeds_are_independent(default_backend):
    offsets = torch.stack([sample_window_offsets(default_backend, seed, shape=(1, 1, 2, 2)) for seed in range(2000)])
    assert_independent(offsets[::2], offsets[1::2])


def test_three_axes_are_independent(default_backend):
    _, indices = default_backend(moment_pool3d, torch.ones(5000, 8, 2, 2, 2), 2, return_indices=True, seed=9)
    assert chisquare(torch.bincount(indices.flatten())).pvalue > MIN_P_VALUE


def test_samples_are_stable_across_releases(backend):
    _, indices = backend(moment_pool1d, torch.ones(1, 1, 48), 2, return_indices=True, seed=2016)
    offsets = (indices % 2).flatten().tolist()
    assert "".join(map(str, offsets)) == "100101100100010010100111"


def test_samples_ignore_layout_and_thread_count(default_backend):
    x = torch.randint(0, 9, (8, 32, 40, 40)).float()
    original_thread_count = torch.get_num_threads()
    outputs = []
    try:
        for thread_count, layout in [(1, "contiguous"), (3, "contiguous"), (2, "channels_last"), (2, "sliced")]:
            torch.set_num_threads(thread_count)
            outputs.append(default_backend(moment_pool2d, apply_layout(x, layout), 3, 2, seed=1))
            assert torch.get_num_threads() == thread_count
    finally:
        torch.set_num_threads(original_thread_count)
    assert all(torch.equal(outputs[0], output) for output in outputs[1:])


def test_default_seed_follows_manual_seed(default_backend):
    x = torch.rand(2, 4, 8, 8, device=default_backend.device)
    pool = MomentPool2d(2)
    torch.manual_seed(1)
    first = pool(x)
    second = pool(x)
    torch.manual_seed(1)
    assert torch.equal(pool(x), first)
    assert not torch.equal(first, second)
    assert default_backend.calls == ["forward"] * 3


def test_eval_does_not_advance_generator():
    x = torch.rand(2, 4, 8, 8)
    rng_state = torch.get_rng_state()
    MomentPool2d(2).eval()(x)
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize("seed", [7, torch.tensor([7])], ids=["int", "tensor"])
def test_explicit_seed_does_not_advance_generator(seed):
    x = torch.rand(2, 4, 8, 8)
    rng_state = torch.get_rng_state()
    moment_pool2d(x, 2, seed=seed)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_tensor_seed_matches_int_seed():
    x = torch.rand(2, 4, 8, 8)
    assert torch.equal(moment_pool2d(x, 2, seed=torch.tensor([7])), moment_pool2d(x, 2, seed=7))
