"""The modules that the back ends share, with Triton functions and constants."""

import triton
import triton.language as tl

from .. import kernel_math as unbound_kernel_math
from .. import rng as unbound_rng
from .. import table_layout as unbound_table_layout
from ..module_binding import bind_module

kernel_math = bind_module(unbound_kernel_math, tl, wrap_function=triton.jit, wrap_constant=tl.constexpr)
rng = bind_module(unbound_rng, tl, wrap_function=triton.jit, wrap_constant=tl.constexpr)
table_layout = bind_module(unbound_table_layout, tl, wrap_constant=tl.constexpr)
