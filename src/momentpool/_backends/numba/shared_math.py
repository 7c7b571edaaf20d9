"""`kernel_math`, bound to the CPU's vector operations."""

from types import SimpleNamespace

from ..._simd.vector import I32, Value, maximum, minimum, where
from .. import kernel_math as unbound_kernel_math
from ..module_binding import bind_module

_OPS = SimpleNamespace(where=where, minimum=minimum, maximum=maximum, abs=abs, sqrt=Value.sqrt, int32=I32)
kernel_math = bind_module(unbound_kernel_math, _OPS)
