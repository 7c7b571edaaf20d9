"""Times exported models in ONNX Runtime and OpenVINO on one thread, before and after `convert`."""

import argparse
import copy
import importlib.metadata
import logging
import os
import warnings
from functools import partial

import torch
from architectures import UNet, build_conv_stack, build_resnet18, build_squeezenet1_1, build_vgg11
from timing import Workload, describe_machine, print_header, print_row, time_interleaved
from torch import Tensor, nn

from momentpool import convert
from momentpool.lab.config import recipes
from momentpool.lab.nets.architectures import build_model


def build_lab_model(recipe: recipes.Recipe) -> nn.Module:
    """Return the recipe's model with max pooling, for CIFAR-10."""
    return build_model(recipe, "max", (32, 32, 3), 10, torch.Generator())


# The builder and input shape of each model. The exported pooling graph was tuned on the first two only.
MODELS = {
    "ResNet-18": (build_resnet18, (1, 3, 224, 224)),
    "SqueezeNet 1.1": (build_squeezenet1_1, (1, 3, 224, 224)),
    "VGG-11": (build_vgg11, (1, 3, 224, 224)),
    "U-Net": (UNet, (1, 3, 256, 256)),
    "1d, four pools of 4": (
        partial(build_conv_stack, nn.Conv1d, nn.MaxPool1d, channels=[1, 128, 128, 256, 512], pool_size=4),
        (1, 1, 8000),
    ),
    "3d, three pools of 2": (
        partial(build_conv_stack, nn.Conv3d, nn.MaxPool3d, channels=[3, 32, 64, 128], pool_size=2),
        (1, 3, 16, 56, 56),
    ),
    "The lab's modern net": (partial(build_lab_model, recipes.MODERN), (1, 3, 32, 32)),
    "The same, batch 64": (partial(build_lab_model, recipes.MODERN), (64, 3, 32, 32)),
    "The paper's CIFAR-10 net": (partial(build_lab_model, recipes.CIFAR10), (1, 3, 32, 32)),
}


def export_onnx(model: nn.Module, x: Tensor) -> bytes:
    model_proto = torch.onnx.export(model.eval(), (x,), input_names=["x"], dynamo=True, verbose=False).model_proto
    for node in model_proto.graph.node:
        del node.metadata_props[:]  # the exporter's stack traces
    return model_proto.SerializeToString()


def create_onnxruntime_workload(onnx_model: bytes, x: Tensor) -> Workload:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(onnx_model, options)
    return lambda: session.run(output_names=None, input_feed={"x": x.numpy()})


def create_openvino_workload(onnx_model: bytes, x: Tensor) -> Workload:
    os.environ["CI"] = "true"  # disables the telemetry that OpenVINO sends on import
    import openvino

    core = openvino.Core()
    compiled_model = core.compile_model(core.read_model(onnx_model), "CPU", {"INFERENCE_NUM_THREADS": 1})
    return lambda: compiled_model(x.numpy())


RUNTIMES = {"onnxruntime": create_onnxruntime_workload, "openvino": create_openvino_workload}


def measure_model(model: nn.Module, x: Tensor) -> list[object]:
    """Return the table cells for `model`: its timings in each runtime, and the increase in file size."""
    max_model = export_onnx(model, x)
    moment_model = export_onnx(convert(copy.deepcopy(model), strength=1), x)
    cells: list[object] = []
    for create_workload in RUNTIMES.values():
        workloads = {"max": create_workload(max_model, x), "moment": create_workload(moment_model, x)}
        timings = time_interleaved(workloads, "cpu", seconds=0.7)
        ratio = timings["moment"].median_ms / timings["max"].median_ms
        cells += [timings["max"], timings["moment"], f"{ratio:.2f}"]
    added_kilobytes = round((len(moment_model) - len(max_model)) / 1e3)
    return [*cells, added_kilobytes]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    versions = [f"{runtime} {importlib.metadata.version(runtime)}" for runtime in RUNTIMES]
    print(describe_machine("cpu"), *versions, sep="; ")
    columns = [f"{runtime}: {column}" for runtime in RUNTIMES for column in ("max", "moment", "ratio")]
    print_header("ms on one thread", *columns, "More kB")
    for name, (build_module, input_shape) in MODELS.items():
        print_row(name, *measure_model(build_module(), torch.randn(input_shape)))


if __name__ == "__main__":
    main()
