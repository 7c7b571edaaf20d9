"""Export a model to ONNX with a dynamic batch size.

Requires onnx, onnxscript and onnxruntime, which has no build for Python 3.15.
"""

import onnxruntime
import torch
from torch import nn

from momentpool import MomentPool2d

model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), MomentPool2d(3, stride=2)).eval()
example_input = torch.rand(2, 3, 32, 32)
batch_size = torch.export.Dim("batch")
torch.onnx.export(model, (example_input,), "model.onnx", input_names=["x"], dynamic_shapes=({0: batch_size},))

x = torch.rand(5, 3, 32, 32)
session = onnxruntime.InferenceSession("model.onnx")
(onnx_output,) = session.run(output_names=None, input_feed={"x": x.numpy()})
difference = (torch.from_numpy(onnx_output) - model(x)).abs().max()
print(f"maximum absolute difference from PyTorch: {difference:.1e}")
