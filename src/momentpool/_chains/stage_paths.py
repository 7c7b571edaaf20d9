"""Recognizes the call of a stage in a method's syntax tree, and describes the stage by a path from `self`."""

import ast
from types import FunctionType, ModuleType
from typing import NamedTuple

import torch.nn.functional as F

from .._introspection import get_closure_values, walk_code_objects
from .relu_functions import RELU_FUNCTIONS

# Attribute names and indices from the module, or a single key of `RELU_FUNCTIONS`.
type StagePath = tuple[str | int, ...]

ALL_ITEMS = "*"  # ends the path of an iterable of stages


class StageCall(NamedTuple):
    path: StagePath
    input: ast.expr


class StageParser:
    """Parses the expressions of one method."""

    def __init__(self, function: FunctionType, definition: ast.FunctionDef) -> None:
        code = function.__code__
        # `self` identifies the module only if nothing else binds that name.
        self_name = code.co_varnames[0] if code.co_argcount else None
        binding_count = sum(_get_bound_name(node) == self_name for node in ast.walk(definition))
        self.self_name = self_name if binding_count == 1 else None
        self._scope = {**function.__globals__, **get_closure_values(function)}
        for nested_code in walk_code_objects(code):
            for name in nested_code.co_varnames + nested_code.co_cellvars:
                self._scope.pop(name, None)

    def parse_call(self, expression: ast.AST | None) -> StageCall | None:
        match expression:
            case ast.Call(func=ast.Attribute(value=input, attr="relu" | "relu_" as name), args=[], keywords=[]):
                return StageCall((f"x.{name}()",), input)
            case ast.Call(func=function, args=[input, *options], keywords=keywords) if not isinstance(
                input, ast.Starred
            ):
                option_sources = [ast.unparse(option) for option in (*options, *keywords)]
                path = self._parse_relu_function(function, option_sources)
                if path is None and not option_sources:
                    path = self.parse_path(function)
                return StageCall(path, input) if path else None
        return None

    def parse_path(self, expression: ast.expr) -> StagePath | None:
        """Return the path of an expression such as `self.layers[0].pool`. That of `self` is empty."""
        step: str | int
        match expression:
            case ast.Name(id=name) if name == self.self_name:
                return ()
            case ast.Attribute(value=owner, attr=attribute) if not attribute.startswith("__"):  # those are mangled
                step = attribute
            case ast.Subscript(value=owner, slice=index) if ast.unparse(index).removeprefix("-").isdigit():
                step = int(ast.unparse(index))
            case _:
                return None
        owner_path = self.parse_path(owner)
        return None if owner_path is None else (*owner_path, step)

    def _parse_relu_function(self, expression: ast.expr, option_sources: list[str]) -> StagePath | None:
        function = self._resolve_global(expression)
        if function is F.relu and option_sources in (["True"], ["inplace=True"]):
            return ("F.relu(x, inplace=True)",)
        if option_sources in ([], ["False"], ["inplace=False"]):
            return next(((key,) for key, relu in RELU_FUNCTIONS.items() if relu.function is function), None)
        return None

    def _resolve_global(self, expression: ast.expr) -> object:
        if isinstance(expression, ast.Name):
            return self._scope.get(expression.id)
        if isinstance(expression, ast.Attribute):
            owner = self._resolve_global(expression.value)
            return getattr(owner, expression.attr, None) if isinstance(owner, ModuleType) else None
        return None


def _get_bound_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        return node.id
    return node.arg if isinstance(node, ast.arg) else None
