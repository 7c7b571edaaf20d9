"""Export, tracing and copying. The result must sample new values at each call, or the operation must raise."""

import copy
import io
import pickle

import onnx
import onnxruntime
import pytest
import torch
from cases import apply_layout
from torch import nn
from torch.export import Dim
from torch.jit._trace import trace as jit_trace  # public as torch.jit.trace up to torch 2.15

from momentpool import AdaptiveMomentPool2d, MomentPool1d, MomentPool2d, MomentPool3d, StochasticPool2d
from momentpool.functional import moment_pool2d

pytestmark = pytest.mark.slow

parametrize_training = pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
DYNAMIC_BATCH = ({0: Dim("batch")},)
DYNAMIC_HEIGHT_AND_WIDTH = ({2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)


def build_model(*, training):
    return nn.Sequential(nn.ReLU(), MomentPool2d(3, 2, 1, ceil_mode=True)).train(training)


def run_seeded(model, x):
    """Return the output and the input's gradient, at a fixed seed."""
    torch.manual_seed(1)
    output = model(x.requires_grad_())
    (grad_input,) = torch.autograd.grad(output.square().sum(), x)
    return output, grad_input


def assert_same_behavior(original, converted, x):
    torch.testing.assert_close(run_seeded(converted, x), run_seeded(original, x))
    is_deterministic = torch.equal(converted(x), converted(x))
    assert is_deterministic != original.training


def export_onnx_session(model, example, path, dynamic_shapes=None):
    torch.onnx.export(model, (example,), path, input_names=["x"], dynamic_shapes=dynamic_shapes)
    return onnxruntime.InferenceSession(path)


def run_session(session, x):
    (output,) = session.run(output_names=None, input_feed={"x": x.numpy()})
    return torch.from_numpy(output)


@parametrize_training
@pytest.mark.parametrize("strict", [True, False])
def test_export_uses_standard_operators(training, strict):
    model = build_model(training=training)
    program = torch.export.export(model, (torch.rand(2, 3, 9, 9),), dynamic_shapes=DYNAMIC_BATCH, strict=strict)
    assert not any("momentpool" in str(node.target) for node in program.graph.nodes if node.op != "placeholder")
    file = io.BytesIO()
    torch.export.save(program, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue()))
    assert_same_behavior(model, loaded.module(), torch.randn(5, 3, 9, 9))


@parametrize_training
@pytest.mark.parametrize("dynamic_dims", [(2,), (0, 2, 3)], ids=str)
@pytest.mark.parametrize(
    "pool",
    [MomentPool2d(3, 2, 1), MomentPool2d(2, ceil_mode=True), AdaptiveMomentPool2d(7), AdaptiveMomentPool2d((2, None))],
    ids=["padded", "ceil", "adaptive", "adaptive-rows"],
)
def test_export_with_named_dynamic_dims(training, dynamic_dims, pool):
    model = nn.Sequential(nn.Conv2d(3, 4, 7, 2, 3), pool).train(training)
    example = torch.rand(2, 3, 56, 56)
    dims = {dim: Dim(f"size{dim}", min=1 if dim == 0 else 8, max=512) for dim in dynamic_dims}
    exported = torch.export.export(model, (example,), dynamic_shapes=(dims,)).module()
    for sizes in [(1, 3, 28, 28), (3, 3, 9, 30), (2, 3, 45, 113)]:
        shape = [sizes[dim] if dim in dynamic_dims else size for dim, size in enumerate(example.shape)]
        assert_same_behavior(model, exported, torch.randn(shape))


def test_export_1d_with_dynamic_length():
    pool = MomentPool1d(3, 2).eval()
    dynamic_shapes = ({2: Dim("length", min=8, max=512)},)
    exported = torch.export.export(pool, (torch.rand(2, 3, 20),), dynamic_shapes=dynamic_shapes).module()
    assert_same_behavior(pool, exported, torch.randn(2, 3, 33))


@pytest.mark.parametrize(
    ("pool", "sizes"),
    [
        (MomentPool2d(3, 2, 1, ceil_mode=True), (8, 9)),
        (MomentPool1d(3, 2, dilation=2, eval_mode="nearest"), (20,)),
        (MomentPool3d(2), (4, 5, 6)),
        (AdaptiveMomentPool2d(3), (8, 10)),
        (StochasticPool2d(2), (8, 9)),
    ],
    ids=["2d", "1d-nearest", "3d", "adaptive", "stochastic"],
)
def test_onnx_matches_eager_on_extreme_values(tmp_path, pool, sizes):
    path = tmp_path / "model.onnx"
    model = nn.Sequential(pool).eval()
    session = export_onnx_session(model, torch.rand(2, 3, *sizes), path, DYNAMIC_BATCH)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    scales = torch.tensor([1e37, 1e-30, 1, 1, 1]).view(-1, *[1] * (len(sizes) + 1))
    x = torch.randn(5, 3, *sizes) * scales
    x[2].view(-1)[[3, 30, 50]] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    torch.testing.assert_close(run_session(session, x) / scales, model(x) / scales, equal_nan=True)


@pytest.mark.parametrize("output_size", [7, 1, (None, 3)], ids=str)
def test_onnx_adaptive_with_dynamic_size(tmp_path, output_size):
    pool = AdaptiveMomentPool2d(output_size).eval()
    session = export_onnx_session(pool, torch.rand(2, 3, 28, 28), tmp_path / "model.onnx", DYNAMIC_HEIGHT_AND_WIDTH)
    for sizes in [(23, 30), (28, 28), (7, 7), (3, 50)]:
        x = torch.rand(2, 3, *sizes)
        torch.testing.assert_close(run_session(session, x), pool(x))


def test_onnx_sliding_with_dynamic_size(tmp_path):
    model = build_model(training=False)
    session = export_onnx_session(model, torch.rand(2, 3, 12, 13), tmp_path / "model.onnx", DYNAMIC_HEIGHT_AND_WIDTH)
    x = torch.rand(2, 3, 17, 20)
    torch.testing.assert_close(run_session(session, x), model(x))


def test_onnx_in_training_samples_at_each_run(tmp_path):
    x = torch.rand(2, 3, 12, 12)
    session = export_onnx_session(build_model(training=True), x, tmp_path / "model.onnx")
    first = run_session(session, x)
    second = run_session(session, x)
    assert torch.isin(first, x).all()
    assert not torch.equal(first, second)


def test_torchscript_onnx_exporter_raises(tmp_path):
    with pytest.raises(RuntimeError, match="momentpool::pool"):
        torch.onnx.export(build_model(training=False), (torch.rand(2, 3, 9, 9),), tmp_path / "model.onnx", dynamo=False)


@parametrize_training
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_jit_trace_records_operator(training, layout):
    """A direct kernel call would leave the example's output in the trace as a constant."""
    model = build_model(training=training)
    traced = jit_trace(model, apply_layout(torch.rand(2, 3, 9, 9), layout), check_trace=False)
    assert "momentpool::pool" in str(traced.inlined_graph)
    assert_same_behavior(model, traced, torch.randn(5, 2, 12, 15))


def test_jit_trace_rejects_other_rank():
    traced = jit_trace(build_model(training=False), torch.rand(2, 3, 9, 9))
    with pytest.raises(RuntimeError, match="must have 4 dimensions, as when this call was traced"):
        traced(torch.rand(3, 9, 9))


@parametrize_training
def test_fx_model_follows_train_and_eval(training):
    model = build_model(training=not training)
    traced = torch.fx.symbolic_trace(copy.deepcopy(model))
    assert_same_behavior(model.train(training), traced.train(training), torch.randn(2, 3, 9, 9))


@parametrize_training
def test_fx_root_module_keeps_traced_mode(training):
    pool = MomentPool2d(2).train(training)
    traced = torch.fx.symbolic_trace(pool).train(not training)
    x = torch.rand(2, 3, 8, 8)
    assert torch.equal(traced(x), traced(x)) != training
    if not training:
        assert torch.equal(traced(x), pool(x))


def test_fx_function_samples_at_each_call():
    traced = torch.fx.symbolic_trace(lambda x: moment_pool2d(x, x.shape[2] // 4))
    x = torch.rand(2, 3, 8, 8)
    assert traced(x).shape == (2, 3, 4, 4)
    assert not torch.equal(traced(x), traced(x))


@parametrize_training
def test_deepcopy(training):
    model = build_model(training=training)
    assert_same_behavior(model, copy.deepcopy(model), torch.randn(2, 3, 9, 9))


@parametrize_training
def test_pickle(training):
    model = build_model(training=training)
    assert_same_behavior(model, pickle.loads(pickle.dumps(model)), torch.randn(2, 3, 9, 9))
