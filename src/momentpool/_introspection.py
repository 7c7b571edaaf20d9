"""Reads the code objects, referenced names and closures of Python functions."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType


def walk_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, and the code of every function, class and lambda that is nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from walk_code_objects(constant)


@functools.lru_cache(maxsize=4096)
def get_referenced_names(code: CodeType) -> frozenset[str]:
    """Return the names of the globals and attributes that `code`, or code nested in it, references."""
    return frozenset(name for nested_code in walk_code_objects(code) for name in nested_code.co_names)


def get_unwrapped_names(function: Callable[..., object]) -> frozenset[str]:
    """Return `get_referenced_names` of the undecorated function, or an empty set if that is not a Python function."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return get_referenced_names(code) if code else frozenset()


def get_closure_cells(function: FunctionType) -> dict[str, CellType]:
    """Return the closure cells of `function` by variable name."""
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def get_closure_values(function: FunctionType) -> dict[str, object]:
    """Return the values in the closure of `function` by variable name, omitting unassigned variables."""
    values = {}
    for name, cell in get_closure_cells(function).items():
        with suppress(ValueError):  # raised by an empty cell
            values[name] = cell.cell_contents
    return values
