"""The cached plans of eager calls, and the size thresholds below which torch's own kernels run."""

import pytest
import torch
import torch.nn.functional as F
from cases import VALID_CASES
from fusion_helpers import WITH_NORM, record_fused_calls
from torch import nn

from momentpool import FusedSequential, MomentPool2d
from momentpool.functional import moment_pool2d


@pytest.fixture
def use_kernels_for_small_inputs():
    """Keeps the default size thresholds."""


@pytest.mark.parametrize(("size", "expected_calls"), [(8, []), (256, ["forward"])])
def test_strength_zero_uses_torch_only_for_small_inputs(default_backend, size, expected_calls):
    input = torch.rand(1, 2, size, size, device=default_backend.device)
    assert torch.equal(MomentPool2d(2, strength=0)(input), F.max_pool2d(input, 2))
    assert default_backend.calls == (expected_calls if input.is_cpu else ["forward"])


@pytest.mark.parametrize("case", VALID_CASES, ids=str)
def test_small_input_matches_the_reference_at_strength_zero(case):
    input = case.make_input()
    results = [
        case.get_function("moment")(input, **case.window_kwargs, return_indices=True, strength=0, backend=backend)
        for backend in (None, "reference")
    ]
    torch.testing.assert_close(*results, rtol=0, atol=0, check_stride=True)


def test_small_bfloat16_gradient_is_summed_in_float32():
    input = torch.zeros(1, 1, 3, 3, dtype=torch.bfloat16)
    input[0, 0, 1, 1] = 1
    output = moment_pool2d(input.requires_grad_(), 2, 1, strength=0)
    output.backward(torch.tensor([[[[256.0, 1], [1, 0]]]], dtype=torch.bfloat16))
    assert input.grad[0, 0, 1, 1] == 258


@pytest.mark.parametrize(("size", "expected_calls"), [(8, []), (256, [WITH_NORM])])
def test_only_large_inputs_are_fused(size, expected_calls):
    with record_fused_calls() as calls:
        FusedSequential(nn.BatchNorm2d(2), nn.ReLU(), MomentPool2d(2))(torch.rand(1, 2, size, size))
    assert calls == expected_calls


@pytest.mark.parametrize(
    ("name", "value"), [("kernel_size", 3), ("stride", 1), ("ceil_mode", True), ("eval_mode", "nearest")]
)
def test_changed_attribute_gets_a_new_plan(name, value):
    input = torch.randint(0, 9, (2, 3, 7, 7)).float()
    pool = MomentPool2d(2).eval()
    pool(input)
    setattr(pool, name, value)
    kwargs = {"ceil_mode": pool.ceil_mode, "mode": pool.eval_mode, "backend": "reference"}
    torch.testing.assert_close(pool(input), moment_pool2d(input, pool.kernel_size, pool.stride, **kwargs))


def test_cached_plan_still_checks_the_storage():
    input = torch.rand(2, 3, 8, 8)
    moment_pool2d(input, 2)
    input.untyped_storage().resize_(16)
    with pytest.raises(ValueError, match="freed or resized"):
        moment_pool2d(input, 2)
