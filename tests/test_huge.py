"""Tensors of more than 2**31 elements. These tests need 14 GB of memory, so they run only if MOMENTPOOL_TEST_HUGE=1."""

import os

import pytest
import torch

from momentpool.functional import moment_pool2d

TAIL_ROW_COUNT = 8


def pool_tail_rows(input, backend):
    """Return the output, indices and gradient for the last `TAIL_ROW_COUNT` rows, with indices relative to those."""
    output, indices = moment_pool2d(input, 4, return_indices=True, mode="nearest", backend=backend)
    (grad_input,) = torch.autograd.grad(output, input, output.detach())
    first_index = (input.shape[2] - TAIL_ROW_COUNT) * input.shape[3]
    return output[:, :, -2:], indices[:, :, -2:] - first_index, grad_input[:, :, -TAIL_ROW_COUNT:]


@pytest.mark.skipif(not os.environ.get("MOMENTPOOL_TEST_HUGE"), reason="set MOMENTPOOL_TEST_HUGE=1")
@pytest.mark.parametrize(
    ("shape", "memory_format"),
    [((1, 1, 2**21 + 8, 1024), torch.contiguous_format), ((1, 16, 2**17 + 8, 1024), torch.channels_last)],
    ids=["contiguous", "channels_last"],
)
def test_offsets_beyond_int32(default_backend, shape, memory_format):
    input = torch.empty(shape, dtype=torch.bfloat16, device=default_backend.device, memory_format=memory_format).zero_()
    tail = torch.randint(0, 9, (*shape[:2], TAIL_ROW_COUNT, shape[3])).to(input)
    input[:, :, -TAIL_ROW_COUNT:] = tail
    actual = pool_tail_rows(input.requires_grad_(), backend=None)
    expected = pool_tail_rows(tail.requires_grad_(), backend="reference")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert default_backend.calls == ["forward", "index_backward"]
