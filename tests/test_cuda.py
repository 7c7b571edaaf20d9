"""Tests that need a GPU: CUDA graphs, streams, devices and synchronization."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F

from momentpool import MomentPool2d, convert, set_strength
from momentpool._state_dict import STRENGTH_KEY
from momentpool.functional import moment_pool2d

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@contextlib.contextmanager
def forbid_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.fixture
def input():
    return torch.rand(16, 16, 16, 16, device="cuda")


def test_graph_replay_resamples(input):
    input.requires_grad_()
    pool = MomentPool2d(2)

    def run_step():
        output = pool(input)
        return output.detach(), *torch.autograd.grad(output.sum(), input)

    with torch.cuda.stream(torch.cuda.Stream()):
        run_step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output, grad_input = run_step()
    outputs = []
    for _ in range(2):
        graph.replay()
        assert torch.equal(F.max_pool2d(grad_input * input, 2), output)
        outputs.append(output.clone())
    assert not torch.equal(*outputs)


@pytest.mark.parametrize("kwargs", [{"seed": 3}, {"mode": "expected"}], ids=str)
def test_deterministic_graph_matches_eager(input, kwargs):
    moment_pool2d(input, 2, **kwargs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = moment_pool2d(input, 2, **kwargs)
    for _ in range(2):
        input.uniform_()
        graph.replay()
        assert torch.equal(output, moment_pool2d(input, 2, **kwargs))


def test_reduce_overhead_mode_resamples(input):
    pool = torch.compile(MomentPool2d(2), mode="reduce-overhead")
    outputs = [pool(input).clone() for _ in range(5)]
    assert not torch.equal(outputs[-2], outputs[-1])


@pytest.mark.parametrize("kwargs", [{}, {"seed": 3}, {"mode": "expected"}], ids=str)
def test_forward_backward_does_not_synchronize(input, kwargs):
    input.requires_grad_()
    with forbid_synchronization():
        output = moment_pool2d(input, 2, **kwargs)
        output.sum().backward()
    # Every mode is homogeneous of degree 1, so gradient times input sums to the output over each window.
    torch.testing.assert_close(F.avg_pool2d(input.grad * input, 2) * 4, output)


def test_kernel_runs_on_current_stream(input):
    moment_pool2d(input.zero_(), 2)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # on any other stream, the kernel would run before the fill
        assert moment_pool2d(input.fill_(1), 2).min() == 1


def test_unaligned_input_after_aligned():
    buffer = torch.randint(0, 9, (2 * 8 * 8 * 16 + 1,), device="cuda").float()
    for elements in (buffer[:-1], buffer[1:]):
        input = elements.view(2, 8, 8, 16).permute(0, 3, 1, 2)
        assert torch.equal(moment_pool2d(input, 2, seed=1).cpu(), moment_pool2d(input.cpu(), 2, seed=1))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernel_runs_on_input_device():
    input = torch.randint(0, 9, (2, 4, 8, 8)).float()
    output = moment_pool2d(input.to("cuda:1"), 2, seed=1)
    assert output.device.index == 1
    assert torch.cuda.current_device() == 0
    assert torch.equal(output.cpu(), moment_pool2d(input, 2, seed=1))


@pytest.mark.parametrize("module_device", ["cpu", "cuda"])
@pytest.mark.parametrize("training", [False, True])
def test_graph_follows_strength_without_synchronizing(input, training, module_device):
    pool = MomentPool2d(2, strength=0).train(training).to(module_device)
    pool(input)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = pool(input)
    for strength in (0, 0.5, 0):
        with forbid_synchronization():
            set_strength(pool, strength)
            pool(input)
            graph.replay()
        assert torch.equal(output, F.max_pool2d(input, 2)) == (strength == 0)
        if not training:
            assert torch.equal(output, moment_pool2d(input, 2, mode="expected", strength=strength))


@pytest.mark.parametrize("compile_mode", ["default", "reduce-overhead"])
def test_compiled_copy_follows_strength_without_synchronizing(input, compile_mode):
    pool = copy.deepcopy(MomentPool2d(2).cuda().eval())
    torch.compiler.reset()
    compiled_pool = torch.compile(pool, mode=compile_mode, fullgraph=True)
    for _ in range(3):
        compiled_pool(input)
    for strength in (0.25, 0, 1):
        with forbid_synchronization(), torch._dynamo.config.patch(error_on_recompile=True):
            set_strength(pool, strength)
            output = compiled_pool(input)
            assert pool.strength == strength
            pool.state_dict()
        assert torch.equal(output, moment_pool2d(input, 2, mode="expected", strength=strength))


def test_cuda_state_dict_is_validated():
    pool = MomentPool2d(2, eval_mode="nearest").cuda()
    state_dict = {key: tensor.cuda() for key, tensor in pool.state_dict().items()}
    pool.load_state_dict(state_dict)
    state_dict[STRENGTH_KEY].fill_(0.25)
    with pytest.raises(RuntimeError, match="must be 0 or 1"):
        pool.load_state_dict(state_dict)


def build_cuda_blocks():
    """Return a fused and an unfused block with the same parameters."""
    block = torch.nn.Sequential(torch.nn.BatchNorm2d(16), torch.nn.ReLU(), torch.nn.MaxPool2d(3, 2, 1)).cuda()
    return convert(copy.deepcopy(block), strength=0, fuse=True), block


def run_block_step(block, input):
    output = block(input)
    return output.detach(), *torch.autograd.grad(output.square().sum(), [input, *block.parameters()])


def test_fused_block_does_not_synchronize(input):
    fused_block, unfused_block = build_cuda_blocks()
    with forbid_synchronization():
        actual = run_block_step(fused_block, input.requires_grad_())
    torch.testing.assert_close(actual, run_block_step(unfused_block, input), rtol=1e-3, atol=1e-3)


def test_fused_block_in_graph_updates_running_statistics(input):
    fused_block, unfused_block = build_cuda_blocks()
    input.requires_grad_()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run_block_step(fused_block, input)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        actual = run_block_step(fused_block, input)
    graph.replay()
    graph.replay()
    for _ in range(3):
        expected = run_block_step(unfused_block, input)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(fused_block.state_dict(), unfused_block.state_dict())


def test_compiled_fused_block(input):
    fused_block, unfused_block = build_cuda_blocks()
    torch.compiler.reset()
    actual = run_block_step(torch.compile(fused_block, fullgraph=True), input.requires_grad_())
    torch.testing.assert_close(actual, run_block_step(unfused_block, input), rtol=1e-3, atol=1e-3)
