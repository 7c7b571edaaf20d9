"""Wrappers for the private torch APIs that the package uses.

Only this file and `_module_internals.py` may use them. tests/test_torch_compat.py enforces that, and checks that each
API still behaves as assumed here.
"""

import ctypes
import functools
import operator
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import forward_ad
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes

BatchNorm = _BatchNorm  # the base class of all batch normalization layers, including lazy and synchronized ones
foreach_add_ = torch._foreach_add_
foreach_lerp_ = torch._foreach_lerp_
foreach_copy_ = torch._foreach_copy_

_HAS_EXPORTING_FLAG = hasattr(torch.compiler, "_is_exporting_flag")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# Every other kind of tensor has an extra dispatch key: lazy zeros and negations, sparse, meta, batched, functional.
_PLAIN_DISPATCH_KEYS = (
    DispatchKey.CPU,
    DispatchKey.CUDA,
    DispatchKey.AutogradCPU,
    DispatchKey.AutogradCUDA,
    DispatchKey.AutocastCPU,
    DispatchKey.AutocastCUDA,
    DispatchKey.ADInplaceOrView,
)
_NON_PLAIN_KEY_MASK = ~functools.reduce(operator.or_, [DispatchKeySet(key).raw_repr() for key in _PLAIN_DISPATCH_KEYS])


def is_plain_tensor(tensor: Tensor) -> bool:
    """Whether the storage of `tensor` holds its values. The dispatcher materializes or rejects the other kinds."""
    return type(tensor) in _PLAIN_TYPES and not torch._C._dispatch_keys(tensor).raw_repr() & _NON_PLAIN_KEY_MASK


def are_plain_tensors(*values: Tensor | float | None) -> bool:
    """Whether every tensor among `values` is plain."""
    for value in values:  # noqa: SIM110  (a generator would cost as much as the checks)
        if isinstance(value, Tensor) and not is_plain_tensor(value):
            return False
    return True


def is_exporting() -> bool:
    """Whether `torch.export` is tracing. In torch 2.11 and others, the public function is true under compile too."""
    if _HAS_EXPORTING_FLAG:
        return torch.compiler._is_exporting_flag  # type: ignore[attr-defined]
    return torch.compiler.is_exporting()


def is_in_forward_mode() -> bool:
    """Whether forward-mode AD is active."""
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Whether a torch.func transform or forward-mode AD is active."""
    return torch._C._are_functorch_transforms_active() or is_in_forward_mode()


def is_functionalizing() -> bool:
    """Whether `torch.func.functionalize` is among the active transforms."""
    functorch = torch._C._functorch
    interpreters = functorch.get_interpreter_stack() or []
    return any(interpreter.key() == functorch.TransformType.Functionalize for interpreter in interpreters)


def is_plain_eager_mode() -> bool:
    """Whether no transform, dispatch mode or tracer needs to see the call."""
    return not (
        torch._C._are_functorch_transforms_active()  # this line and the next inline `is_transformed`, for speed
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()  # torch.jit.trace would record a direct kernel call's output as a constant
    )


def has_function_mode() -> bool:
    """Whether a `TorchFunctionMode` is active, other than the one that sets the default device."""
    if not torch._C._is_torch_function_mode_enabled():
        return False
    return not all(isinstance(mode, DeviceContext) for mode in torch.overrides._get_current_function_mode_stack())


def is_directly_accessible(tensor: Tensor) -> bool:
    """Whether a kernel may read the memory of `tensor`, which compilers, tracers and torch.func could not record."""
    return not torch.compiler.is_compiling() and is_plain_eager_mode() and is_plain_tensor(tensor)


def is_exporting_to_onnx() -> bool:
    """Whether `torch.onnx.export` is tracing. The first condition keeps eager code from importing `torch.onnx`."""
    return is_exporting() and torch.onnx.is_in_onnx_export()


def get_buffer_slots(module: torch.nn.Module) -> dict[str, Tensor | None]:
    """Return the module's own buffers by name, including those that are None."""
    return module._buffers


def get_state_dict_metadata(state_dict: Mapping[str, object]) -> dict[str, dict[str, object]]:
    """Return each module's metadata, by module name. `torch.save` preserves it, and safetensors does not."""
    return getattr(state_dict, "_metadata", {})


def mark_constant_during_export[*Args, Result](function: Callable[[*Args], Result]) -> Callable[[*Args], Result]:
    """Make torch.export run `function` on real tensors, and record its result as a constant."""

    def wrapper(*args: *Args) -> Result:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return function(*args)

    # The public decorator, `torch.compiler.assume_constant_result`, would import Dynamo.
    wrapper._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return wrapper


def get_uncompiled_function[Function: Callable[..., object]](function: Function) -> Function:
    """Return the function that was passed to `torch.compile`, or `function` itself if it is not compiled."""
    return vars(function).get("_torchdynamo_orig_callable", function)


def get_current_stream(device: int) -> int:
    """Return the handle of `torch.cuda.current_stream(device)`, without the cost of constructing the stream object."""
    return torch._C._cuda_getCurrentRawStream(device)


def is_cpu_bfloat16_supported() -> bool:
    """Whether the CPU has the AVX-512 bfloat16 instructions."""
    return torch.cpu._is_avx512_bf16_supported()


def load_c_function(name: str) -> Any:
    """Return the ctypes function for the symbol `name` in torch's stable C interface."""
    # Windows resolves a bare file name to the DLL that torch has loaded, in any directory. On other platforms, symbol
    # lookup includes a library's dependencies.
    library = "torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__
    return getattr(ctypes.CDLL(library), name)
