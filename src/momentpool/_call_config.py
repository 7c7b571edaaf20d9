"""The settings of a pooling call, and their conversion to and from the operators' flat arguments."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ._backends.interface import MethodConfig, Strength
from ._geometry import Geometry, Window, compute_geometry


@dataclass(slots=True)
class CallConfig:
    """All arguments of a call except its tensors. It is not a tuple, because torch.func would flatten one."""

    window: Window
    channels_last: bool
    method_config: MethodConfig
    backend: str | None

    def compute_geometry(self, input_shape: Sequence[int]) -> Geometry:
        return compute_geometry(self.window, input_shape, self.channels_last)


def pack_operator_arguments(call: CallConfig, strength: Strength, like: Tensor) -> tuple[object, ...]:
    """Return the trailing arguments of both operators. A float `strength` becomes a tensor on the device of `like`."""
    if isinstance(strength, Tensor):
        strength_tensor = strength
    elif strength == 1:
        strength_tensor = None
    else:
        dtype = torch.float64 if like.is_cpu else torch.float32
        strength_tensor = torch.full((), strength, dtype=dtype, device=like.device)
    return (*call.window, call.channels_last, *call.method_config, call.backend, strength_tensor)


def unpack_operator_arguments(
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
    output_size: list[int],
    channels_last: bool,
    method: str,
    mode: str,
    backend: str | None,
    strength: Tensor | None = None,
) -> tuple[CallConfig, Strength]:
    """Invert `pack_operator_arguments`. The dispatcher omits `strength` when it has its default value."""
    window = Window(tuple(kernel_size), tuple(stride), tuple(padding), tuple(dilation), ceil_mode, tuple(output_size))
    call = CallConfig(window, channels_last, MethodConfig(method, mode), backend)
    return call, 1.0 if strength is None else strength
