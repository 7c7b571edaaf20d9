"""Parses a function's source, and compiles a modified definition with the original globals and closure."""

import __future__

import ast
import contextlib
import dis
import functools
import linecache
import re
from collections.abc import Callable, Collection, Mapping
from types import CellType, CodeType, FunctionType
from typing import cast

from .._introspection import get_closure_cells, get_closure_values, walk_code_objects
from .errors import UnconvertibleError

# Without the rest of its file, a function compiles to other forms of method calls, local loads and jumps.
_IGNORED_OPNAMES = frozenset({"EXTENDED_ARG", "NOP", "NOT_TAKEN", "PUSH_NULL"})
_LOCAL_OPNAME_PATTERN = re.compile("LOAD_FAST|STORE_FAST")


def parse_definition(function: FunctionType) -> ast.FunctionDef:
    """Return the syntax tree of `function`. Raise UnconvertibleError if its source is unavailable or has changed."""
    code = function.__code__
    source_lines = linecache.getlines(code.co_filename, function.__globals__)
    if not source_lines:
        raise UnconvertibleError(f"the source of {function.__name__} cannot be read: define it in a file or a notebook")
    if code.co_name == "<lambda>":
        raise UnconvertibleError("a lambda outside a method calls max pooling")
    with contextlib.suppress(SyntaxError):
        for node in ast.walk(ast.parse("".join(source_lines))):
            if isinstance(node, ast.FunctionDef) and _is_definition_of(node, function):
                return node
    raise UnconvertibleError(f"the source of {function.__name__} has changed since it was imported")


def compile_definition(
    definition: ast.FunctionDef, function: FunctionType, extra_closure_names: Collection[str] = ()
) -> CodeType:
    """Compile `definition` in a scope like that of `function`, with additional closure variables.

    It is nested in a function, whose parameters become its closure variables, and in a class that mangles private
    names as the original class does.
    """
    code = function.__code__
    enclosing_qualname, _, _ = code.co_qualname.rpartition(".")
    _, _, enclosing_name = enclosing_qualname.rpartition(".")
    class_name = f"__{enclosing_name.strip('<>')}"  # mangling ignores leading underscores
    closure_names = [name for name in (*code.co_freevars, *extra_closure_names) if name != "__class__"]
    tree = ast.parse(f"def _outer({', '.join(closure_names)}):\n class {class_name}: pass")
    outer_function = cast(ast.FunctionDef, tree.body[0])
    enclosing_class = cast(ast.ClassDef, outer_function.body[0])
    enclosing_class.body = [definition]
    flags = code.co_flags & __future__.annotations.compiler_flag
    module_code = compile(ast.fix_missing_locations(tree), code.co_filename, "exec", flags, dont_inherit=True)
    return next(nested_code for nested_code in walk_code_objects(module_code) if nested_code.co_name == code.co_name)


def copy_function(function: FunctionType, code: CodeType, closure_values: Mapping[str, object]) -> FunctionType:
    """Return a copy of `function` with this `code`, and with `closure_values` added to or replaced in its closure.

    The copy shares the original's globals and remaining closure cells.
    """
    cells = get_closure_cells(function)
    cells.update({name: CellType(value) for name, value in closure_values.items()})
    closure = tuple(cells.get(name, CellType()) for name in code.co_freevars)
    copied_function = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    # Reading `__annotations__` would evaluate them, and they may reference names that only a type checker imports.
    for attribute_name in ("__kwdefaults__", *functools.WRAPPER_ASSIGNMENTS):
        setattr(copied_function, attribute_name, getattr(function, attribute_name))
    return copied_function


def copy_wrapper(
    wrapper: FunctionType, wrapped_function: FunctionType, replacement: Callable[..., object]
) -> FunctionType:
    """Return a copy of a decorator's `wrapper` that calls `replacement` in place of `wrapped_function`.

    Raises:
        UnconvertibleError: If `wrapped_function` is not in the closure of `wrapper`.
    """
    closure_names = find_closure_names(wrapper, wrapped_function)
    if not closure_names:
        raise UnconvertibleError(f"{wrapper.__name__} has a decorator")
    copied_wrapper = copy_function(wrapper, wrapper.__code__, dict.fromkeys(closure_names, replacement))
    functools.update_wrapper(copied_wrapper, replacement)
    return copied_wrapper


def find_closure_names(function: FunctionType, value: object) -> list[str]:
    return [name for name, closure_value in get_closure_values(function).items() if closure_value is value]


def _is_definition_of(definition: ast.FunctionDef, function: FunctionType) -> bool:
    """Return whether `definition` has the name and line of `function`, and compiles to the same operations."""
    code = function.__code__
    first_line = min([definition.lineno, *(decorator.lineno for decorator in definition.decorator_list)])
    if definition.name != code.co_name or first_line != code.co_firstlineno:
        return False
    # pytest rewrites assertions, and `python -O` removes them.
    assertions = [node for node in ast.walk(definition) if isinstance(node, ast.Assert)]
    ignored_lines = {line for node in assertions for line in range(node.lineno, (node.end_lineno or node.lineno) + 1)}
    source_code = compile_definition(definition, function)
    return _list_operations(source_code, ignored_lines) == _list_operations(code, ignored_lines)


def _list_operations(code: CodeType, ignored_lines: Collection[int]) -> list[tuple[str, str]]:
    """Return the name and operand of each instruction in `code` and its nested code, in a normalized form."""
    operations: list[tuple[str, str]] = []
    for nested_code in walk_code_objects(code):
        for instruction in dis.get_instructions(nested_code):
            position = instruction.positions
            if instruction.opname in _IGNORED_OPNAMES or (position and position.lineno in ignored_lines):
                continue
            operand = instruction.argval
            local_opnames = _LOCAL_OPNAME_PATTERN.findall(instruction.opname)
            if local_opnames:  # one instruction may access two variables
                operations += zip(local_opnames, operand if isinstance(operand, tuple) else [operand], strict=False)
            elif instruction.opcode in dis.hasjrel:
                operations.append((instruction.opname, _get_line_at(nested_code, operand)))
            else:
                operations.append((instruction.opname, _format_operand(operand)))
    return operations


def _get_line_at(code: CodeType, offset: int) -> str:
    return next((str(line) for start, end, line in code.co_lines() if start <= offset < end), "")


def _format_operand(operand: object) -> str:
    if isinstance(operand, CodeType):
        return operand.co_name
    if isinstance(operand, frozenset):
        return repr(sorted(map(repr, operand)))
    is_qualified_name = isinstance(operand, str) and "<locals>" in operand  # of a nested class
    return "" if is_qualified_name else repr(operand)
