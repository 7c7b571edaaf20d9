"""Compares an accelerator's gradients with the CPU's on one small batch. A wrong one would silently skew results."""

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import LabError
from ..nets.layout import move_to_device, to_model_input
from .cudnn import disable_tf32

_CPU = torch.device("cpu")
_BATCH_SIZE = 4
# In float32, rounding changes a few ReLU signs and selected indices, which can move a gradient by a few percent.
_TOLERANCES = {torch.float32: 0.1, torch.float64: 0.001}
_CPU_ERROR_MULTIPLIER = 10
_DROPOUT_TYPES = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)

Gradients = dict[str, Tensor]


def check_gradients(model: nn.Module, image_shape: tuple[int, ...], device: torch.device) -> None:
    """Raise `LabError` if a parameter's gradient on `device` differs from the CPU's. `model` is not modified."""
    images = torch.randn(_BATCH_SIZE, *image_shape, generator=torch.Generator().manual_seed(0))
    dtypes = [torch.float32]
    expected = _compute_gradients(model, images, _CPU, torch.float32)
    with contextlib.suppress(RuntimeError):  # a user-defined model may support only float32
        expected = _compute_gradients(model, images, _CPU, torch.float64)
        if device.type == "cuda":
            dtypes.append(torch.float64)
    for dtype in dtypes:
        # A very deep model, or one with its own randomness, has errors even on the CPU.
        cpu_errors = _compute_relative_errors(_compute_gradients(model, images, _CPU, dtype), expected)
        tolerance = _TOLERANCES[dtype] + _CPU_ERROR_MULTIPLIER * max(cpu_errors.values())
        device_errors = _compute_relative_errors(_compute_gradients(model, images, device, dtype), expected)
        for name, error in device_errors.items():
            if error > tolerance:
                raise LabError(
                    f"On {device}, the gradient of {name} differs from the CPU's by {error:.1%} "
                    f"(tolerance {tolerance:.1%}), so training there would give wrong results. "
                    f"Use --device cpu, or a torch version other than {torch.__version__}."
                )


def _compute_gradients(model: nn.Module, images: Tensor, device: torch.device, dtype: torch.dtype) -> Gradients:
    """Return the gradients of a copy of `model` by parameter name, as float64 on the CPU."""
    model = move_to_device(copy.deepcopy(model), device).to(dtype).train()
    for layer in model.modules():
        if isinstance(layer, _DROPOUT_TYPES):  # masks differ between devices
            layer.eval()
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    with _ZeroSeedMode(), disable_tf32():
        logits = model(to_model_input(images.to(device, dtype)))
        labels = torch.arange(len(images), device=device) % logits.shape[1]
        loss = F.cross_entropy(logits, labels)
        gradients = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
    return {name: gradient.cpu().double() for name, gradient in zip(parameters, gradients, strict=True)}


def _compute_relative_errors(actual: Gradients, expected: Gradients) -> dict[str, float]:
    """Return each gradient's relative error in the L2 norm, with infinity in place of NaN."""
    # The gradient of a bias before batch norm is zero except for rounding, so the denominator needs a floor.
    norm_floor = 1e-3 * max(gradient.norm() for gradient in expected.values())
    errors = {}
    for name, gradient in expected.items():
        error = (actual[name] - gradient).norm() / (gradient.norm() + norm_floor + 1e-30)
        errors[name] = error.nan_to_num(nan=torch.inf).item()
    return errors


class _ZeroSeedMode(TorchFunctionMode):
    """Makes `torch.randint` return zeros, so that the pooling layers use the same seed on every device."""

    def __torch_function__(
        self,
        function: Callable[..., Tensor],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = function(*args, **(kwargs or {}))
        return result.zero_() if function is torch.randint else result
