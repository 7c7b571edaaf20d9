"""torch.compile, activation checkpointing and the registered operators."""

import pytest
import torch
import torch.nn.functional as F
from cases import METHOD_MODES, apply_layout
from torch.utils.checkpoint import checkpoint

from momentpool import AdaptiveMomentPool2d, MomentPool1d, MomentPool2d, StochasticPool3d
from momentpool._backends.interface import MethodConfig
from momentpool._call_config import CallConfig, pack_operator_arguments
from momentpool._validation import make_adaptive_window, make_sliding_window
from momentpool.functional import moment_pool2d

pytestmark = pytest.mark.slow

parametrize_training = pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()
    # The cache key covers only the code that calls an operator, so a cached graph would hide a change to the operator.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def assert_gradient_matches(layer, x, output):
    """In training, the gradient must go to the elements that `output` holds. In evaluation, it must match eager."""
    (grad_input,) = torch.autograd.grad(output.sum(), x)
    if layer.training:
        torch.testing.assert_close((grad_input * x).double().sum(), output.double().sum(), rtol=1e-7, atol=0)
        assert grad_input.sum() == output.numel()
    else:
        expected_output = layer(x)
        (expected_grad_input,) = torch.autograd.grad(expected_output.sum(), x)
        torch.testing.assert_close(output, expected_output)
        torch.testing.assert_close(grad_input, expected_grad_input)


@parametrize_training
@pytest.mark.parametrize(
    ("layer", "shapes", "layout"),
    [
        (MomentPool2d(3, 2, 1, ceil_mode=True), [(5, 4, 12, 14), (6, 4, 17, 21), (3, 4, 30, 9)], "channels_last"),
        (MomentPool1d(2), [(3, 20), (5, 31)], "contiguous"),
        (StochasticPool3d(2), [(3, 4, 6, 8, 10), (5, 4, 9, 7, 11)], "contiguous"),
        (AdaptiveMomentPool2d(3), [(5, 4, 10, 14), (6, 4, 17, 19), (2, 4, 9, 12)], "contiguous"),
    ],
    ids=["2d", "1d", "3d", "adaptive"],
)
def test_dynamic_shapes_do_not_recompile(default_backend, layer, shapes, layout, training):
    compiled = torch.compile(layer.train(training), fullgraph=True, dynamic=True)
    for step, shape in enumerate(shapes * 2):
        x = apply_layout(torch.rand(shape, device=default_backend.device), layout).requires_grad_()
        with torch._dynamo.config.patch(error_on_recompile=step > 0):
            output = compiled(x)
        assert default_backend.calls[-1] == "forward"
        assert output.stride() == layer(x).stride()
        assert_gradient_matches(layer, x, output)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_compiled_calls_are_not_merged(default_backend, requires_grad):
    """The compiler merges equal calls only in a graph that it differentiates, and only if they are not its outputs."""
    pool = MomentPool2d(2)
    x = torch.rand(4, 4, 8, 8, device=default_backend.device, requires_grad=requires_grad)
    compiled = torch.compile(lambda x: torch.stack([pool(x), pool(x), moment_pool2d(x, 2, seed=3)]), fullgraph=True)
    first, second, seeded = compiled(x)
    first_of_next_step = compiled(x)[0]
    assert not torch.equal(first, second)
    assert not torch.equal(first, first_of_next_step)
    assert torch.equal(seeded, moment_pool2d(x, 2, seed=3))


@parametrize_training
@pytest.mark.parametrize("variant", ["eager", "reentrant", "compiled"])
def test_checkpoint_recomputes_same_samples(default_backend, variant, training):
    pool = MomentPool2d(2).train(training)

    def run_checkpointed(x):
        return checkpoint(lambda x: pool(x * 2).square(), x, use_reentrant=variant == "reentrant")

    function = torch.compile(run_checkpointed, fullgraph=True) if variant == "compiled" else run_checkpointed
    x = (torch.rand(4, 4, 8, 8, device=default_backend.device) + 1).requires_grad_()
    output = function(x)
    output.sum().backward()
    # The output is homogeneous of degree 2 in each window, so this holds only for the forward pass's own samples.
    torch.testing.assert_close(F.avg_pool2d(x.grad * x, 2) * 4, 2 * output)


@pytest.mark.parametrize(("method", "mode"), METHOD_MODES)
@pytest.mark.parametrize(
    ("window", "layout"),
    [
        (make_sliding_window(2, kernel_size=3, stride=2, padding=1, dilation=1, ceil_mode=True), "contiguous"),
        (make_adaptive_window(2, output_size=(3, None)), "channels_last"),
    ],
    ids=["sliding", "adaptive"],
)
def test_opcheck(default_backend, method, mode, window, layout):
    x = apply_layout(torch.randn(2, 3, 7, 8, device=default_backend.device), layout).requires_grad_()
    seed = torch.tensor(5, device=default_backend.device) if mode == "sample" else None
    return_offsets = mode != "expected"
    return_indices = True
    call = CallConfig(window, layout == "channels_last", MethodConfig(method, mode), backend=None)
    config_arguments = pack_operator_arguments(call, strength=1.0, like=x)
    forward_arguments = (x, seed, return_offsets, return_indices, *config_arguments)
    assert set(torch.library.opcheck(torch.ops.momentpool.pool, forward_arguments).values()) == {"SUCCESS"}

    output, window_offsets, _ = torch.ops.momentpool.pool(*forward_arguments)
    saved = window_offsets if return_offsets else x.detach()
    backward_arguments = (output.detach(), saved, x.shape, *config_arguments)
    assert set(torch.library.opcheck(torch.ops.momentpool.pool_backward, backward_arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("mode", ["sample", "expected"])
def test_compiled_func_grad(mode):
    compute_gradient = torch.func.grad(lambda x: moment_pool2d(x, 2, mode=mode, seed=1).square().sum())
    compiled = torch.compile(compute_gradient, fullgraph=True, backend="aot_eager")
    x = torch.randn(2, 3, 4, 4)
    torch.testing.assert_close(compiled(x), compute_gradient(x))
