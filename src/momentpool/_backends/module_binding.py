"""Binds a module of shared arithmetic to the operations of one back end."""

from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any

# The annotations of shared code. Each back end has its own types, with no common base class.
type Operand = Any  # a torch tensor, a CPU vector, a Triton block or a Python number
type Operands = Sequence[Operand]
type DType = Any


def bind_module(
    module: ModuleType,
    ops: object,
    wrap_function: Callable[[FunctionType], object] = lambda function: function,
    wrap_constant: Callable[[object], object] = lambda constant: constant,
) -> Any:
    """Return a copy of `module` whose global `ops` is the given one, with functions and numbers wrapped for a compiler.

    Triton compiles a function from its source, and resolves names in its globals, so new globals are sufficient.
    """
    copy = ModuleType(module.__name__)
    namespace = vars(copy)
    namespace.update(vars(module), ops=ops)
    for name, value in vars(module).items():
        if isinstance(value, FunctionType) and name != "__annotate__":  # Python generates that one, without source
            namespace[name] = wrap_function(FunctionType(value.__code__, namespace))
        elif isinstance(value, int | float) or value in (Operand, Operands, DType):  # Triton evaluates annotations
            namespace[name] = wrap_constant(value)
    return copy
