"""Determines statically whether code can reach max pooling that is not a module of the model."""

import ast
import contextlib
import dis
import functools
import gc
import inspect
import sys
import textwrap
from collections import deque
from collections.abc import Collection, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import TypeGuard
from weakref import WeakSet

from torch import Tensor, nn

from .._introspection import get_closure_values, get_referenced_names, get_unwrapped_names, walk_code_objects
from .targets import MAX_POOL_CLASS_NAMES, MAX_POOL_FUNCTION_NAMES, MAX_POOLS, is_max_pool_function, is_max_pool_name

_LIBRARY_PACKAGES = {"torch", "numpy", "momentpool", *sys.stdlib_module_names}
_CONTAINER_TYPES = (dict, list, tuple, set, frozenset, deque)
_WRAPPER_TYPES = (
    MethodType,
    classmethod,
    property,
    staticmethod,
    functools.cached_property,
    functools.partial,
    functools.partialmethod,
    functools.singledispatchmethod,
)
# Attributes that are read although the calling code does not name them.
_IMPLICIT_ATTRIBUTE_NAMES = {"__call__", "__get__", "__getitem__", "__wrapped__", "forward"}
_MODULE_ENTRY_POINTS = ("__init__", "__call__", "forward")
_MAX_CONTAINER_LENGTH = 1000  # a longer container is assumed to hold data, not code
# A cache: the methods of a library's base class reach thousands of functions, mostly the same ones.
_functions_without_pooling: WeakSet[FunctionType] = WeakSet()


def is_user_code(value: object) -> bool:
    """Return whether `value` is defined outside torch, NumPy, momentpool and the standard library."""
    return not _is_library_module(str(getattr(value, "__module__", None) or ""))


def can_reach_max_pool(
    value: object, attribute_names: frozenset[str] = frozenset(), ignored_ids: Collection[int] = ()
) -> bool:
    """Return whether max pooling is among the functions, containers and objects that `value` transitively references.

    An attribute is followed only if the function that references its owner names it.

    Args:
        value: The object at which the search starts.
        attribute_names: The attributes to follow on `value` itself.
        ignored_ids: The `id` of each object that is searched separately.
    """
    visited: dict[tuple[int, frozenset[str]], object] = {}  # keeps the objects alive, so that no id is reused
    pending = [(value, attribute_names)]
    while pending:
        current, names = pending.pop()
        if type(current) is FunctionType:
            names = get_referenced_names(current.__code__)
        if (id(current), names) in visited:
            continue
        visited[id(current), names] = current
        if is_max_pool_function(current) or _is_instance(current, MAX_POOLS):
            return True
        if id(current) in ignored_ids:
            continue
        if type(current) is not FunctionType:
            pending += _get_object_references(current, names)
        elif current not in _functions_without_pooling:
            if is_user_code(current) and (_has_max_pool_name(current.__code__) or has_inline_pool_call(current)):
                return True
            pending += [(reference, names) for reference in _get_function_references(current)]

    is_search_complete = not any(object_id in ignored_ids for object_id, _ in visited)
    if is_search_complete:
        _functions_without_pooling.update(item for item in visited.values() if type(item) is FunctionType)
    return False


def has_inline_pool_call(function: FunctionType) -> bool:
    """Return whether `function` constructs a max-pool module and also calls it, as in `nn.MaxPool2d(2)(x)`."""
    code = function.__code__
    scope = {name: function.__globals__.get(name) for name in _get_operand_names(code, "LOAD_GLOBAL")}
    scope.update(get_closure_values(function))
    class_names = MAX_POOL_CLASS_NAMES & get_referenced_names(code)
    class_names |= {name for name, value in scope.items() if _is_pooling_class(value)}
    if not class_names:
        return False
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):  # without the source, assume that only `forward` calls what it constructs
        return code.co_name == "forward"

    callees = [node.func for node in ast.walk(tree) if isinstance(node, ast.Call)]
    callee_names = {ast.unparse(callee) for callee in callees}
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign) and any(ast.unparse(target) in callee_names for target in node.targets):
            callees.append(node.value)
    return any(name in class_names for callee in callees for name in _get_called_names(callee))


@functools.lru_cache(maxsize=1024)
def get_names_used_by_methods(module_class: type) -> frozenset[str]:
    """Return the names of the globals and attributes that the user-defined methods of `module_class` reference."""
    names: set[str] = set()
    for namespace in _get_class_namespaces(module_class):
        for member in namespace.values():
            if _is_instance(member, FunctionType):
                names |= get_unwrapped_names(member)
    return frozenset(names)


def _is_library_module(module_name: str) -> bool:
    package_name, _, _ = module_name.partition(".")
    return package_name in _LIBRARY_PACKAGES


def _is_instance[T](value: object, classes: type[T] | tuple[type[T], ...]) -> TypeGuard[T]:
    """Like `isinstance`, but does not evaluate the `__class__` property of a lazy proxy."""
    return issubclass(type(value), classes)


def _is_pooling_class(value: object) -> bool:
    """Return whether `value` is a max-pool class, or a module class whose methods reference max pooling by name."""
    if not (_is_instance(value, type) and issubclass(value, nn.Module)):
        return False
    if issubclass(value, MAX_POOLS):
        return True
    used_names = get_names_used_by_methods(value)  # type: ignore[arg-type]  # mypy considers classes unhashable
    return not used_names.isdisjoint(MAX_POOL_FUNCTION_NAMES | MAX_POOL_CLASS_NAMES)


def _has_max_pool_name(code: CodeType) -> bool:
    """Return whether `code` names a max-pool function, directly or in a string for `getattr`."""
    names = get_referenced_names(code)
    if not names.isdisjoint(MAX_POOL_FUNCTION_NAMES):
        return True
    constants = (constant for nested_code in walk_code_objects(code) for constant in nested_code.co_consts)
    return "getattr" in names and any(is_max_pool_name(constant) for constant in constants)


@functools.lru_cache(maxsize=4096)
def _get_operand_names(code: CodeType, opname: str) -> frozenset[str]:
    """Return the operands of the `opname` instructions in `code` and in the code nested in it."""
    return frozenset(
        instruction.argval
        for nested_code in walk_code_objects(code)
        for instruction in dis.get_instructions(nested_code)
        if instruction.opname == opname
    )


def _get_called_names(expression: ast.expr) -> Iterator[str]:
    """Yield the unqualified name of each function or class that `expression` calls."""
    for node in ast.walk(expression):
        if isinstance(node, ast.Call):
            _, _, name = ast.unparse(node.func).rpartition(".")
            yield name


def _get_function_references(function: FunctionType) -> list[object]:
    """Return the closure values, globals, imports and default arguments of `function`, and what it wraps."""
    references = list(get_closure_values(function).values())
    references.append(vars(function).get("__wrapped__"))
    references.append(vars(function).get("registry"))  # the implementations of a `functools.singledispatch` function
    if not is_user_code(function):  # max pooling inside torch's own functions is not the model's
        return [reference for reference in references if is_user_code(reference)]
    code = function.__code__
    references += [function.__globals__.get(name) for name in _get_operand_names(code, "LOAD_GLOBAL")]
    if function.__name__ == "forward":  # other methods of a library's base class import much that they never call
        references += [sys.modules.get(name) for name in _get_operand_names(code, "IMPORT_NAME")]
    return [*references, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def _get_object_references(value: object, attribute_names: frozenset[str]) -> Iterator[tuple[object, frozenset[str]]]:
    """Yield each item and named attribute of `value`, with the attribute names to follow on it."""
    for item in _get_contained_items(value):
        if type(item) not in (str, int, float):
            yield item, attribute_names
    for namespace in _get_namespaces(value):
        for name in (attribute_names | _IMPLICIT_ATTRIBUTE_NAMES).intersection(namespace):
            attribute = namespace[name]
            yield attribute, attribute_names
            if type(attribute) is FunctionType and not _is_instance(value, ModuleType):
                yield value, get_referenced_names(attribute.__code__)  # what the method reads from `self`


def _get_contained_items(value: object) -> list[object]:
    """Return the items of a container, the function and arguments of a wrapper, or the children of a module."""
    if _is_instance(value, _CONTAINER_TYPES):
        items = gc.get_referents(value)  # up to two for each entry of a dict
        return items if len(items) <= 2 * _MAX_CONTAINER_LENGTH else []
    if _is_instance(value, _WRAPPER_TYPES) or type(value).__name__ == "mappingproxy":
        return gc.get_referents(value)
    if _is_instance(value, nn.Module):
        return list(value.children())
    return []


def _get_class_namespaces(cls: type) -> list[dict[str, object]]:
    """Return the namespace of each user-defined class in the MRO of `cls`."""
    return [dict(vars(base)) for base in cls.__mro__ if is_user_code(base)]


def _get_namespaces(value: object) -> list[dict[str, object]]:
    """Return the namespaces that attribute lookup on `value` reads, other than those of libraries."""
    if _is_instance(value, Tensor) or not gc.is_tracked(value):
        return []
    if _is_instance(value, ModuleType):
        return [] if _is_library_module(vars(value).get("__name__", "")) else [vars(value)]
    if _is_instance(value, type):
        namespaces = _get_class_namespaces(value)
        if issubclass(value, nn.Module):  # referencing a module class, as `super` and `isinstance` do, is not a call
            return [_exclude_entry_points(namespace) for namespace in namespaces]
        return namespaces

    namespaces = _get_class_namespaces(type(value))
    slot_values = {
        name: getattr(value, name, None)
        for namespace in namespaces
        for name, member in namespace.items()
        if inspect.ismemberdescriptor(member)
    }
    with contextlib.suppress(AttributeError):  # `value` has no `__dict__`
        namespaces.append(object.__getattribute__(value, "__dict__"))
    return [*namespaces, slot_values]


def _exclude_entry_points(namespace: dict[str, object]) -> dict[str, object]:
    return {name: member for name, member in namespace.items() if name not in _MODULE_ENTRY_POINTS}
