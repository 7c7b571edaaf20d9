"""Generates a subclass of a module's class, in which the chains that can be fused go through `run_chain`."""

import ast
import dis
import functools
import inspect
import re
from collections.abc import Callable, Collection
from types import CodeType, FunctionType
from typing import SupportsIndex

import torch
from torch import nn

from .._convert.errors import UnconvertibleError
from .._convert.recompile import compile_definition, copy_function, copy_wrapper, parse_definition
from .._convert.subclassing import create_subclass, get_unfused_class
from .._introspection import get_unwrapped_names
from .analysis import ChainFinder, ChainPaths, replace_chain_end
from .planning import SEQUENTIAL_PATHS, has_sequential_forward
from .runtime import run_module_chain, run_sequential

type _Methods = tuple[tuple[str, FunctionType, CodeType], ...]  # the code is part of a cache key, as it can be reloaded

_RUN_CHAIN_VARIABLE = "_momentpool_run_chain"
_DYNAMIC_SUPER_PATTERN = re.compile(
    r"\bsuper (None )?(type\b|\w+ __class__\b)"
)  # in the operands of a method's bytecode


class FusedModule(nn.Module):
    """The first base of a generated class. The names have a prefix because users' classes inherit them."""

    _momentpool_unfused_class: type
    _momentpool_fused_chains: tuple[ChainPaths, ...]

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        """Pickle a reference to the original class, because the generated class cannot be imported."""
        if get_unfused_class(type(self)) is type(self):  # another tool has derived a class, which copies must keep
            return super().__reduce_ex__(protocol)
        arguments = (self._momentpool_unfused_class, self._momentpool_fused_chains)
        return create_empty_fused_module, arguments, self.__getstate__()


def create_empty_fused_module(original_class: type, chains: tuple[ChainPaths, ...]) -> nn.Module:
    """Return an uninitialized module for unpickling. Stored pickles reference this function, so it cannot be moved."""
    return object.__new__(build_fused_class(original_class, chains))


def list_class_chains(module_class: type, child_names: frozenset[str]) -> list[ChainPaths]:
    """Return the chains in the methods of `module_class` that end in one of its `child_names`."""
    if _uses_dynamic_super(module_class):
        return []
    if has_sequential_forward(module_class):
        return [SEQUENTIAL_PATHS]
    return [
        paths
        for _, method, code in _list_methods(module_class, child_names)
        for paths in _list_method_chains(inspect.unwrap(method), code, child_names)
    ]


def build_fused_class(original_class: type, chains: tuple[ChainPaths, ...]) -> type:
    """Return the subclass in which `chains` are rewritten, or `original_class` if it needs or allows no rewriting."""
    if not has_sequential_forward(original_class):
        methods = _list_methods(original_class, {str(paths[-1][0]) for paths in chains})
    elif chains:
        methods = _list_methods(original_class, child_names=(), extra_name="forward")
    else:
        methods = ()
    return _build_cached_class(original_class, chains, methods)


@functools.lru_cache(maxsize=1024)
def _build_cached_class(original_class: type, chains: tuple[ChainPaths, ...], methods: _Methods) -> type:
    members: dict[str, object] = {}
    for name, method, _ in methods:
        try:
            is_sequential = name == "forward" and has_sequential_forward(original_class)
            fused_method = run_sequential if is_sequential else _rewrite_method(method, chains)
        except UnconvertibleError:  # the method stays unfused, which computes the same result
            continue
        if fused_method is not method:
            members[name] = _guard_against_patches(fused_method, original_class, name, method)
    if not members:
        return original_class
    members |= {"_momentpool_unfused_class": original_class, "_momentpool_fused_chains": chains}
    return create_subclass(original_class, (FusedModule, original_class), members)


def _list_methods(module_class: type, child_names: Collection[str], extra_name: str = "") -> _Methods:
    """Return the methods that reference one of `child_names`, and the method `extra_name`."""
    return tuple(
        (name, method, inspect.unwrap(method).__code__)
        for name, method in inspect.getmembers_static(module_class, inspect.isfunction)
        if name == extra_name or (name != "__init__" and not get_unwrapped_names(method).isdisjoint(child_names))
    )


@functools.lru_cache(maxsize=1024)
def _list_method_chains(method: FunctionType, code: CodeType, child_names: frozenset[str]) -> list[ChainPaths]:
    try:
        finder = ChainFinder(method, parse_definition(method))
    except UnconvertibleError:
        return []
    return [chain.paths for chain in finder.list_chains(lambda path: path[0] in child_names)]


def _rewrite_method(method: FunctionType, chains: tuple[ChainPaths, ...]) -> FunctionType:
    """Return a copy of `method` that calls `run_module_chain` for `chains`, or `method` if it has none of them."""
    wrapped_method = getattr(method, "__wrapped__", None)
    if isinstance(wrapped_method, FunctionType):
        rewritten_method = _rewrite_method(wrapped_method, chains)
        return method if rewritten_method is wrapped_method else copy_wrapper(method, wrapped_method, rewritten_method)

    definition = parse_definition(method)
    finder = ChainFinder(method, definition)
    is_modified = False
    # Each replacement changes the tree, so the search starts again. The longest chains have priority.
    for paths in sorted(chains, key=len, reverse=True):
        while chain := next((c for c in finder.list_chains(paths[-1].__eq__) if c.paths[-len(paths) :] == paths), None):
            function, *arguments = _parse_expressions(_RUN_CHAIN_VARIABLE, str(finder.parser.self_name), repr(paths))
            for node in (function, *arguments):
                for descendant in ast.walk(node):
                    ast.copy_location(descendant, chain.result)
            replace_chain_end(chain, len(paths), function, arguments)
            is_modified = True
    if not is_modified:
        return method
    code = compile_definition(definition, method, extra_closure_names=[_RUN_CHAIN_VARIABLE])
    return copy_function(method, code, {_RUN_CHAIN_VARIABLE: run_module_chain})


def _parse_expressions(*sources: str) -> list[ast.expr]:
    return [ast.parse(source, mode="eval").body for source in sources]


def _guard_against_patches(
    fused_method: Callable[..., object], original_class: type, name: str, method: FunctionType
) -> Callable[..., object]:
    """Return a method that calls `fused_method`, unless the original has been patched or reloaded since."""
    code = method.__code__

    @functools.wraps(method)
    def call_current_method(self: nn.Module, *args: object, **kwargs: object) -> object:
        current_method = getattr(original_class, name)
        is_unchanged = current_method is method and (torch.compiler.is_compiling() or method.__code__ is code)
        return (fused_method if is_unchanged else current_method)(self, *args, **kwargs)

    return call_current_method


def _uses_dynamic_super(module_class: type) -> bool:
    """Whether a method calls `super(type(self), self)` or `super(self.__class__, self)`, which a subclass breaks."""
    for base in module_class.__mro__:
        for member in vars(base).values():
            if isinstance(member, FunctionType) and "super" in member.__code__.co_names:
                operands = " ".join(str(instruction.argval) for instruction in dis.get_instructions(member))
                if _DYNAMIC_SUPER_PATTERN.search(operands):
                    return True
    return False
