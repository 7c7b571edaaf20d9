"""`momentpool export`: an ONNX model that needs neither torch nor momentpool, or a plain state dict."""

import copy
import json
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path

import safetensors.torch
import torch

from .console import suppress_logging_below_error
from .errors import LabError
from .filesystem import write_new_file
from .models import TrainedModel

FORMAT_VERSION = 1


def export_model(model: TrainedModel, path: Path) -> None:
    """Write `model` to the new file `path`, as ONNX or as safetensors weights, according to its suffix."""
    serializers = {".onnx": _serialize_onnx, ".safetensors": _serialize_weights}
    serialize = serializers.get(path.suffix.lower())
    if serialize is None:
        raise LabError(f"Cannot write {path}: its name must end in .onnx, or in .safetensors for the weights alone.")
    write_new_file(path, lambda: serialize(model))


def _build_metadata(model: TrainedModel) -> dict[str, str]:
    return {
        "format_version": str(FORMAT_VERSION),
        "class_names": json.dumps(model.class_names),
        "preparation": str(model.preparation),
        "pixel_scales": json.dumps(model.preparation.scales),
        "pool": model.job.pool,
        "seed": str(model.job.seed),
    }


def _serialize_weights(model: TrainedModel) -> bytes:
    """Serialize the state dict. The model's input is `(pixels - mean) * scale`, with both terms in the metadata."""
    metadata = _build_metadata(model)
    metadata["image_shape"] = json.dumps(model.image_shape)
    for name, values in model.normaliser.state_dict().items():
        is_per_channel = values.dim() == 2  # the normalizer repeats these for each pixel of a row
        metadata[name] = json.dumps((values[0] if is_per_channel else values).tolist())
    weights = {name: tensor.clone().contiguous() for name, tensor in model.net.state_dict().items()}
    return safetensors.torch.save(weights, metadata)


def _serialize_onnx(model: TrainedModel) -> bytes:
    if not find_spec("onnxscript"):
        raise LabError("Export needs ONNX: pip install onnx onnxscript")
    proto = _export_onnx_program(model).model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, which contain local paths
    for key, value in _build_metadata(model).items():
        proto.metadata_props.add(key=key, value=value)
    return proto.SerializeToString()


def _export_onnx_program(model: TrainedModel) -> torch.onnx.ONNXProgram:
    """Export `model.whole()` with a dynamic batch size."""
    pipeline = copy.deepcopy(model.whole()).cpu().eval()
    example_images = torch.zeros(2, *model.image_shape, dtype=torch.uint8)
    try:
        # The exporter warns about optional packages that these models do not use.
        with warnings.catch_warnings(action="ignore"), suppress_logging_below_error(logging.getLogger("torch.onnx")):
            program = torch.onnx.export(
                pipeline,
                (example_images,),
                input_names=["images"],
                output_names=["probabilities"],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        first_line = str(error.__cause__ or error).strip().partition("\n")[0]
        raise LabError(f"torch cannot export this model to ONNX: {first_line}") from error
    assert program is not None
    return program
