"""Exported ONNX models in other runtimes, in float16 and after quantization."""

import functools
import math
from typing import NamedTuple

import numpy as np
import onnx.reference
import onnxruntime
import pytest
import torch
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel
from torch import nn

from momentpool import MomentPool1d, MomentPool2d, MomentPool3d, StochasticPool2d

pytestmark = pytest.mark.slow

# A module and the spatial size of its input.
POOLS = {
    "3x3": (MomentPool2d(3, 2, 1, ceil_mode=True), (9, 12)),
    "1d-half-strength": (MomentPool1d(4, 2, 1, 2, strength=0.5), (30,)),
    "3d": (MomentPool3d(2), (4, 5, 6)),
    "stochastic": (StochasticPool2d(3, 2, 1), (9, 12)),
    "nearest": (MomentPool2d(2, eval_mode="nearest"), (8, 8)),
    "large": (MomentPool2d(7, 7, 2), (20, 21)),
}
IMAGE_SCALES = torch.tensor([1, 1, 4096, 2**-10, 1])
FLOAT32_TOLERANCE = 1e-5
FLOAT16_TOLERANCE = 0.03


class ExportedPool(NamedTuple):
    pool: nn.Module
    onnx_bytes: bytes
    input: torch.Tensor
    expected: torch.Tensor


def export_onnx(model, x):
    return torch.onnx.export(model.eval(), (x,), input_names=["x"], dynamo=True, verbose=False).model_proto


def run_onnxruntime(onnx_model, x):
    session = onnxruntime.InferenceSession(onnx_model.SerializeToString())
    (output,) = session.run(output_names=None, input_feed={"x": x.numpy()})
    return torch.from_numpy(output)


def get_image_scales(batch):
    return IMAGE_SCALES.view(-1, *[1] * (batch.dim() - 1))


@functools.cache
def export_pool(name):
    """Export `POOLS[name]` on a batch of a plain, a sparse, a large, a small and a masked image."""
    pool, sizes = POOLS[name]
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(-4, 9, (5, 8, *sizes), generator=generator).float()  # exact sums, so rounding breaks no tie
    x[1] *= torch.rand(x[1].shape, generator=generator) < 0.1
    x[2].relu_()
    x[4, :4].flatten(1)[:, [3, 20]] = torch.tensor([-1e4, -math.inf])
    x[4, 4, ..., 3] = math.inf
    x[4, 5, ..., 3] = math.nan
    x = x * get_image_scales(x)
    onnx_bytes = export_onnx(pool, x).SerializeToString()
    return ExportedPool(pool, onnx_bytes, x, pool(x))


def assert_close_per_image(actual, expected, tolerance):
    scales = get_image_scales(expected)
    torch.testing.assert_close(actual.float() / scales, expected / scales, rtol=0, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize("name", POOLS)
def test_onnxruntime_float32(name):
    exported = export_pool(name)
    actual = run_onnxruntime(onnx.load_from_string(exported.onnx_bytes), exported.input)
    assert_close_per_image(actual, exported.expected, FLOAT32_TOLERANCE)


@pytest.mark.parametrize("name", POOLS)
def test_onnxruntime_float16(name):
    exported = export_pool(name)
    float16_model = convert_float_to_float16(onnx.load_from_string(exported.onnx_bytes))
    actual = run_onnxruntime(float16_model, exported.input.half())
    assert_close_per_image(actual, exported.expected, FLOAT16_TOLERANCE)


@pytest.mark.parametrize("name", POOLS)
def test_openvino(name, monkeypatch):
    monkeypatch.setenv("CI", "true")  # disables the telemetry that OpenVINO sends on import
    import openvino

    exported = export_pool(name)
    core = openvino.Core()
    compiled = core.compile_model(core.read_model(exported.onnx_bytes), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    x = exported.input
    if name == "nearest":  # OpenVINO multiplies by the reciprocal to divide, which breaks exact ties either way
        x = x * (torch.rand_like(x) + 1)
    actual = torch.from_numpy(compiled(x.numpy())[0])
    assert_close_per_image(actual, exported.pool(x), FLOAT32_TOLERANCE)


def test_float16_intermediates_do_not_overflow():
    """On a CPU, onnxruntime computes float16 in float32, which would hide an overflow that occurs on a GPU."""
    exported = export_pool("3x3")
    float16_model = OnnxModel(convert_float_to_float16(onnx.load_from_string(exported.onnx_bytes), op_block_list=[]))
    float16_model.topological_sort()
    evaluator = onnx.reference.ReferenceEvaluator(float16_model.model)
    with np.errstate(all="ignore"):
        (output,) = evaluator.run(output_names=None, feed_inputs={"x": exported.input.half().numpy()})
    actual = torch.from_numpy(output).float()
    actual[4] = exported.expected[4]  # excludes the masked image
    assert_close_per_image(actual, exported.expected, FLOAT16_TOLERANCE)


def test_export_float16_module():
    pool = MomentPool2d(3, 2, 1).half()
    x = (torch.rand(2, 3, 9, 9) * 60_000).half()
    torch.testing.assert_close(run_onnxruntime(export_onnx(pool, x), x), pool(x))


@pytest.mark.parametrize("mode", ["expected", "nearest"])
def test_graph_is_small(mode):
    graph = export_onnx(MomentPool2d(3, 2, 1, eval_mode=mode), torch.rand(1, 64, 112, 112)).graph
    assert max(math.prod(constant.dims) for constant in graph.initializer) <= 56
    assert len(graph.node) < 130
    if mode == "expected":
        assert not [node for node in graph.node if "Gather" in node.op_type]


def test_zero_strength_exports_one_max_pool():
    graph = export_onnx(MomentPool2d(3, 2, 1, strength=0), torch.rand(1, 4, 9, 9)).graph
    assert [node.op_type for node in graph.node] == ["MaxPool"]


class SingleBatchReader(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.batches = iter([{"x": x.numpy()}])

    def get_next(self):
        return next(self.batches, None)


def quantize_dynamic(source, destination, x):
    quantization.quantize_dynamic(source, destination, weight_type=QuantType.QUInt8)


def quantize_static_qdq(source, destination, x):
    quantization.quantize_static(source, destination, SingleBatchReader(x))


def quantize_static_qoperator(source, destination, x):
    quantization.quantize_static(
        source,
        destination,
        SingleBatchReader(x),
        QuantFormat.QOperator,
        activation_type=QuantType.QUInt8,
        weight_type=QuantType.QUInt8,
    )


@pytest.fixture(scope="module")
def exported_convnet(tmp_path_factory):
    """The path of an exported model, an input and the model's output."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), MomentPool2d(3, 2, 1), nn.Conv2d(8, 8, 3))
    x = torch.randn(8, 3, 20, 20)
    path = tmp_path_factory.mktemp("onnx") / "float32.onnx"
    onnx.save(export_onnx(model, x), path)
    return path, x, model(x)


@pytest.mark.parametrize("quantize", [quantize_dynamic, quantize_static_qdq, quantize_static_qoperator])
def test_int8_quantization(tmp_path, exported_convnet, quantize):
    float32_path, x, expected = exported_convnet
    int8_path = tmp_path / "int8.onnx"
    quantize(float32_path, int8_path, x)
    error = run_onnxruntime(onnx.load(int8_path), x) - expected
    assert 0 < error.norm() < 0.05 * expected.norm()
