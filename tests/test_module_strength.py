"""A module's strength when the model is moved, copied, compiled, exported or saved."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from momentpool import AdaptiveMomentPool2d, MomentPool2d, StochasticPool2d, _module_call, convert, set_strength
from momentpool._simd import compiler
from momentpool._state_dict import STRENGTH_KEY
from momentpool.functional import moment_pool2d


def build_model():
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.MaxPool2d(2))


def assert_effective_strength(pool, strength, *, training=False, device="cpu"):
    """Assert that the outputs of `pool`, which has 2x2 windows, are those of moment pooling at `strength`."""
    x = torch.rand(16, 4, 32, 32, device=device)
    actual = pool(x)
    max_output = F.max_pool2d(x, 2)
    if training:
        non_max_fraction = (actual != max_output).float().mean().item()
        non_max_fraction_at_strength_1 = (moment_pool2d(x, 2) != max_output).float().mean().item()
        assert non_max_fraction == pytest.approx(strength * non_max_fraction_at_strength_1, rel=0.1)
    else:
        expected = torch.lerp(max_output, moment_pool2d(x, 2, mode="expected"), strength)
        torch.testing.assert_close(actual, expected)


@pytest.fixture
def nested_pools():
    return nn.Sequential(MomentPool2d(2), nn.Sequential(StochasticPool2d(2), AdaptiveMomentPool2d(2, strength=0.1)))


def test_set_strength_updates_every_pool(nested_pools):
    set_strength(nested_pools, 0.3)
    assert [pool.strength for pool in (nested_pools[0], *nested_pools[1])] == [0.3, 0.3, 0.3]


def test_repr_shows_strength(nested_pools):
    set_strength(nested_pools, 0.3)
    assert "strength=0.3" in repr(nested_pools)


def test_rejected_strength_updates_no_pool(nested_pools):
    set_strength(nested_pools, 0.3)
    nested_pools[1][1].eval_mode = "nearest"
    with pytest.raises(ValueError, match="nearest"):
        set_strength(nested_pools, 0.6)
    assert nested_pools[0].strength == 0.3


def test_set_strength_rejects_unconverted_model():
    with pytest.raises(ValueError, match="convert it first"):
        set_strength(build_model(), 0.5)


class CompilationCounter:
    """Counts the graphs that Dynamo compiles, and the kernels that Numba and Triton compile or load from disk."""

    def __init__(self, monkeypatch):
        self.graph_count = 0
        self.triton_kernel_count = 0
        if torch.cuda.is_available():
            import triton

            monkeypatch.setattr(triton.knobs.compilation, "listener", self._count_triton_kernel)

    def _count_triton_kernel(self, **details):
        self.triton_kernel_count += 1

    def compile_module(self, module, backend):
        """Return `torch.compile(module)`, and count each graph that Dynamo passes to `backend`."""

        def compile_graph(graph_module, example_inputs):
            self.graph_count += 1
            return torch._dynamo.lookup_backend(backend)(graph_module, example_inputs)

        torch.compiler.reset()
        return torch.compile(module, backend=compile_graph, fullgraph=True)

    def get_counts(self):
        numba_kernel_count = compiler.compile_kernel.cache_info().misses
        return {"dynamo": self.graph_count, "numba": numba_kernel_count, "triton": self.triton_kernel_count}


@pytest.fixture
def compilation_counter(monkeypatch):
    return CompilationCounter(monkeypatch)


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.slow
def test_strength_schedule_causes_no_recompilation(default_backend, compilation_counter, training):
    pool = MomentPool2d(2, strength=0).train(training).to(default_backend.device)
    compiled_pool = compilation_counter.compile_module(pool, backend="inductor")
    counts_by_step = []
    for strength in (0, 0.3, 1, 0.7, 0):
        set_strength(compiled_pool, strength)
        assert_effective_strength(compiled_pool, strength, training=training, device=default_backend.device)
        assert_effective_strength(pool, strength, training=training, device=default_backend.device)
        counts_by_step.append(compilation_counter.get_counts())
    assert counts_by_step[0]["dynamo"] == 1
    assert counts_by_step[-1] == counts_by_step[0]


@pytest.mark.slow
def test_compilation_counter_detects_constant_strength(compilation_counter, monkeypatch):
    def get_float_strength_kwargs(module, input, mode):
        return {"strength": module._momentpool_record.value}

    monkeypatch.setattr(_module_call, "_get_strength_kwargs", get_float_strength_kwargs)
    compiled_pool = compilation_counter.compile_module(MomentPool2d(2).eval(), backend="eager")
    for strength in (0, 0.3):
        set_strength(compiled_pool, strength)
        assert_effective_strength(compiled_pool, strength)
    assert compilation_counter.get_counts()["dynamo"] == 2


@pytest.mark.slow
def test_compilation_counter_detects_new_kernel(default_backend, compilation_counter):
    initial_count = compilation_counter.get_counts()[default_backend.name]
    pool = MomentPool2d((1, 2), stride=(11, 13)).eval()  # a window that no other test compiles
    pool(torch.rand(2, 4, 32, 32, device=default_backend.device))
    assert compilation_counter.get_counts()[default_backend.name] > initial_count


def test_backward_uses_forward_strength():
    pool = MomentPool2d(2, strength=0.25).eval()
    x = torch.rand(2, 4, 8, 8, requires_grad=True)
    output = pool(x)
    set_strength(pool, 1)
    actual = torch.autograd.grad(output.sum(), x)
    expected = torch.autograd.grad(moment_pool2d(x, 2, mode="expected", strength=0.25).sum(), x)
    torch.testing.assert_close(actual, expected)


def test_strength_0_gradients_equal_max_pooling():
    def accumulate_gradients(model):
        torch.manual_seed(1)
        for _ in range(3):
            model(torch.rand(4, 2, 10, 10)).square().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    original = nn.Sequential(build_model(), nn.Dropout())  # dropout reveals any use of the random number generator
    actual = accumulate_gradients(convert(copy.deepcopy(original), strength=0))
    expected = accumulate_gradients(original)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda pool: pool.half().float(), id="float16"),
        pytest.param(lambda pool: pool.to(torch.bfloat16), id="bfloat16"),
        pytest.param(lambda pool: pool.to("meta").to_empty(device="cpu"), id="meta_to_empty"),
        pytest.param(lambda pool: pool.to_empty(device="cpu"), id="to_empty"),
        pytest.param(lambda pool: pool.to("meta"), id="meta"),
        pytest.param(copy.deepcopy, id="deepcopy"),
        pytest.param(torch.inference_mode()(copy.deepcopy), id="inference_mode_deepcopy"),
        pytest.param(lambda pool: pickle.loads(pickle.dumps(pool)), id="pickle"),
    ],
)
def test_casts_moves_and_copies_keep_strength(transform):
    pool = transform(MomentPool2d(2, strength=0.3).eval())
    assert pool.strength == 0.3
    assert_effective_strength(pool, 0.3)
    pool.strength = 0.9
    assert_effective_strength(pool, 0.9)


def test_assigned_strength_is_exported():
    pool = MomentPool2d(2)
    setattr(pool, STRENGTH_KEY, torch.tensor(0.25))
    program = torch.export.export(pool.eval(), (torch.rand(16, 4, 32, 32),))
    assert_effective_strength(program.module(), 0.25)


def test_pool_accepts_input_on_different_device():
    output = MomentPool2d(2, strength=0.3)(torch.empty(2, 3, 8, 8, device="meta"))
    assert output.shape == (2, 3, 4, 4)


@pytest.fixture
def converted_state_dict():
    """The state dict of `build_model()` at strength 0.3, after `torch.save` and `torch.load`."""
    file = io.BytesIO()
    torch.save(convert(build_model(), strength=0.3).state_dict(), file)
    file.seek(0)
    return torch.load(file)


def test_unconverted_model_rejects_converted_state_dict(converted_state_dict):
    message = r'Unexpected key.*"2\.momentpool_strength__convert_the_model_before_loading"'
    with pytest.raises(RuntimeError, match=message):
        build_model().load_state_dict(converted_state_dict)


def test_converted_model_loads_strength(converted_state_dict):
    model = convert(build_model())
    model.load_state_dict(converted_state_dict)
    assert model[2].strength == 0.3
    assert_effective_strength(model[2].eval(), 0.3)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_unconverted_state_dict_keeps_strength(device):
    state_dict = build_model().state_dict()
    with torch.device(device):
        model = convert(build_model(), strength=0.3)
    model.load_state_dict(state_dict, assign=device == "meta")
    assert list(state_dict) == ["0.weight", "0.bias"]
    assert_effective_strength(model[2].eval(), 0.3)
    assert not any(tensor.is_meta for tensor in model.state_dict().values())


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.slow
def test_export_keeps_strength_of_each_pool(strict):
    model = nn.Sequential(*[MomentPool2d(2, strength=strength) for strength in (0.2, 0, 1)]).eval()
    x = torch.rand(2, 3, 16, 16)
    exported_model = torch.export.export(model, (x,), strict=strict).module()
    torch.testing.assert_close(exported_model(x), model(x))


def test_strength_0_exports_as_max_pooling():
    program = torch.export.export(convert(build_model(), strength=0), (torch.rand(1, 2, 8, 8),))
    operators = [str(node.target) for node in program.graph.nodes if node.op == "call_function"]
    assert operators == ["aten.conv2d.default", "aten.relu.default", "aten.max_pool2d.default"]


def test_fx_trace_keeps_strength():
    model = nn.Sequential(MomentPool2d(2, strength=0.3)).eval()
    assert_effective_strength(torch.fx.symbolic_trace(model), 0.3)


@pytest.mark.parametrize("mode", ["sample", "expected"])
def test_vmap_over_strength_matches_separate_pools(mode):
    strengths = [0, 0.5]
    pools = [MomentPool2d(2, mode=mode, strength=strength) for strength in strengths]
    x = torch.rand(2, 4, 8, 8)

    def compute_gradient_and_loss(buffers, pool=pools[0]):
        return torch.func.grad_and_value(lambda x: torch.func.functional_call(pool, buffers, x).sum())(x)

    torch.manual_seed(1)
    batched_buffers = {STRENGTH_KEY: torch.tensor(strengths)}
    gradients, losses = torch.vmap(compute_gradient_and_loss, randomness="same")(batched_buffers)
    for index, pool in enumerate(pools):
        torch.manual_seed(1)
        expected = compute_gradient_and_loss(buffers={}, pool=pool)
        torch.testing.assert_close((gradients[index], losses[index]), expected)
