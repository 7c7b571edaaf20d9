"""Launches a Triton kernel with little host overhead."""

import functools
from collections.abc import Callable, Hashable

import torch
import triton
from torch import Tensor

from ..._geometry import Geometry
from ..._torch_compat import get_current_stream
from ..fusion import Fusion
from ..interface import MethodConfig, translate_compile_errors
from .backward_kernel import backward_kernel
from .forward_kernel import forward_kernel
from .launch_config import KernelKind, LaunchConfig, configure_launch


class Launcher:
    """A kernel with its trailing arguments, for one combination of dtypes.

    Only the first launch goes through Triton's kernel lookup, which takes longer than most of these kernels.
    """

    def __init__(self, kernel: triton.JITFunction, launch_config: LaunchConfig) -> None:
        self.kernel = kernel
        self.launch_config = launch_config
        self._runners: dict[Hashable, Callable[..., None]] = {}

    def launch(self, first_tensor: Tensor, *other_arguments: Tensor | float | None) -> None:
        """Run the kernel with the leading arguments, which change from call to call."""
        device_index = first_tensor.get_device()
        if device_index >= 0 and device_index != torch.cuda.current_device():
            with torch.cuda.device(device_index):
                return self.launch(first_tensor, *other_arguments)

        arguments = (first_tensor, *other_arguments)
        raw_arguments = [argument.data_ptr() if isinstance(argument, Tensor) else argument for argument in arguments]
        # Triton specializes on whether each pointer is None, and on its alignment.
        key = (device_index, *[argument % 16 if type(argument) is int else None for argument in raw_arguments])
        launch_config = self.launch_config
        runner = self._runners.get(key)
        if runner:
            runner(*raw_arguments, *launch_config.arguments, stream=get_current_stream(device_index))
            return
        grid = (launch_config.program_count, 1, 1)
        with translate_compile_errors():  # this also builds Triton's launcher stub, with the C compiler
            compiled_kernel = self.kernel[grid](*arguments, *launch_config.arguments, **launch_config.options)
            if compiled_kernel:  # the interpreter returns None
                self._runners[key] = compiled_kernel[grid]


class PoolingLauncher(Launcher):
    """A pooling kernel for one geometry. `input_strides` is None if it reads no strided input."""

    def __init__(
        self,
        kind: KernelKind,
        geometry: Geometry,
        dtype: torch.dtype,
        input_strides: tuple[int, ...] | None = None,
        config: MethodConfig | None = None,
        fusion: Fusion = Fusion.NONE,
    ) -> None:
        kernel = backward_kernel if kind.writes_grad_input else forward_kernel
        super().__init__(kernel, configure_launch(kind, geometry, dtype, input_strides, config, fusion))
        self._result_shape = geometry.input_shape if kind.writes_grad_input else geometry.output_shape
        self._result_strides = geometry.get_dense_strides(self._result_shape)

    def allocate_result(self, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return like.new_empty_strided(self._result_shape, self._result_strides, dtype=dtype)


get_launcher = functools.lru_cache(maxsize=1024)(PoolingLauncher)
