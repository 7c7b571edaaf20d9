"""Compiles the kernel for a call, and passes it tensors."""

import array
import functools
import struct
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from ... import _geometry
from ..._geometry import Geometry
from ..._simd import compiler
from ..._simd.huge_pages import advise_huge_pages
from ..._simd.vector import Value
from ..fusion import Fusion
from ..interface import MethodConfig, translate_compile_errors
from .codegen import emit_kernel
from .launch_config import configure_launch
from .variant import KernelKind, KernelSpec

_DIRECTORY = Path(__file__).parent
_SOURCE_FILES = (*sorted(_DIRECTORY.glob("*.py")), *sorted(_DIRECTORY.parent.glob("*.py")), Path(_geometry.__file__))


def compile_kernel[Variant: Hashable](
    emit_body: Callable[[Variant, Value, Value, Iterator[Value]], None], variant: Variant
) -> compiler.Kernel:
    try:
        return compiler.compile_kernel(emit_body, variant, _SOURCE_FILES)
    except Exception:
        with translate_compile_errors():  # entered only on failure, to keep cache hits cheap
            raise


def get_address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@functools.lru_cache(maxsize=64)
def to_float_argument(value: float) -> int:
    """Return the bits of a float64, since a kernel's arguments are all int64."""
    (bits,) = struct.unpack("q", struct.pack("d", value))
    return bits


class Launcher:
    """One compiled kernel with the sizes of one geometry. `input_strides` is None if it does not read the input."""

    def __init__(
        self,
        kind: KernelKind,
        geometry: Geometry,
        dtype: torch.dtype,
        input_strides: tuple[int, ...] | None = None,
        config: MethodConfig | None = None,
        offset_dtype: torch.dtype | None = None,
        has_indices: bool = False,
        fusion: Fusion = Fusion.NONE,
    ) -> None:
        computes_in_float64 = config is not None and geometry.needs_float64
        spec = KernelSpec(
            kind=kind,
            dtype_name=compiler.get_dtype_name(dtype),
            computes_in_float64=computes_in_float64,
            lane_count=compiler.get_lane_count(torch.float64 if computes_in_float64 else dtype),
            config=config,
            offset_dtype_name=compiler.get_dtype_name(offset_dtype) if offset_dtype else None,
            has_indices=has_indices,
            fusion=fusion,
        )
        variant, sizes = configure_launch(spec, geometry, input_strides)
        self._kernel = compile_kernel(emit_kernel, variant)
        self._tile_count = sizes.tile_count
        self._size_arguments = array.array("q", sizes.flatten())
        self._result_shape = geometry.output_shape if kind == KernelKind.FORWARD else geometry.input_shape
        self._result_strides = geometry.get_dense_strides(self._result_shape)

    def allocate_result(self, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        result = like.new_empty_strided(self._result_shape, self._result_strides, dtype=dtype)
        advise_huge_pages(result)
        return result

    def launch(self, *tensors: Tensor | None, strength: float = 1.0) -> None:
        """Run the kernel. `tensors` are in the order of `codegen.list_tensor_arguments`."""
        arguments = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        arguments.append(to_float_argument(strength))
        self._kernel(self._tile_count, arguments, self._size_arguments)


get_launcher = functools.lru_cache(maxsize=1024)(Launcher)
