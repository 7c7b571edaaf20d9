"""Rewrites a method's syntax tree, so that its max-pool calls use the settings of its module.

Tracing would make `self.training` a constant, and a TorchFunctionMode is not active when a checkpointed block is
recomputed. A rewritten method has neither problem: a closure inside it holds the module, wherever it is called.
"""

import ast
import functools
import importlib
import sys
from collections.abc import Callable, Collection
from types import FunctionType, ModuleType
from typing import NamedTuple

from .._introspection import get_closure_values, get_referenced_names, walk_code_objects
from .errors import UnconvertibleError
from .reachability import can_reach_max_pool, has_inline_pool_call
from .recompile import compile_definition, copy_function, copy_wrapper, find_closure_names, parse_definition
from .targets import MAX_POOL_FUNCTION_NAMES, MaxPoolFunction, is_max_pool_function, is_max_pool_name

type CallReplacementBuilder = Callable[[MaxPoolFunction, ast.Call | None, Collection[str]], Callable[..., object]]

# Variables in rewritten code: the module, and `functools.partial`, which binds it to each replacement.
_MODULE_VARIABLE = "_momentpool_module"
_PARTIAL_VARIABLE = "_momentpool_partial"


class RewriteResult(NamedTuple):
    """The rewritten function, or None if no call was replaced, and the reasons for the calls that were skipped."""

    function: FunctionType | None
    skip_reasons: list[str]


class FunctionRewriter:
    """Rewrites the methods of one module class, and the functions that they call.

    Args:
        build_replacement: Given a max-pool function, its call and the caller's variable names, returns the
            replacement for that call site. The replacement takes the module as its first argument.
        static_method_names: The class's static methods that call max pooling.
    """

    def __init__(self, build_replacement: CallReplacementBuilder, static_method_names: Collection[str]) -> None:
        self.build_replacement = build_replacement
        self.static_method_names = static_method_names

    def rewrite_function(
        self, function: FunctionType, *, is_method: bool, call_stack: tuple[FunctionType, ...] = ()
    ) -> RewriteResult:
        """Return a rewritten copy of `function`. Unless it is a method, it takes the module as a new first argument.

        `call_stack` holds the functions that are being rewritten, to detect recursion.

        Raises:
            UnconvertibleError: If `function` cannot be rewritten.
        """
        wrapped_function = getattr(function, "__wrapped__", None)
        if wrapped_function:
            return self._rewrite_decorated(function, wrapped_function, is_method=is_method, call_stack=call_stack)
        if function in call_stack:
            raise UnconvertibleError(f"{function.__name__} is recursive")

        definition = parse_definition(function)
        transformer = _CallSiteTransformer(self, function, is_method=is_method, call_stack=(*call_stack, function))
        transformer.transform_definition(definition)
        if not transformer.is_modified:
            return RewriteResult(function=None, skip_reasons=transformer.skip_reasons)

        parameters = definition.args.posonlyargs + definition.args.args
        if not is_method:
            definition.args.posonlyargs.insert(0, ast.arg(_MODULE_VARIABLE))
        elif parameters:
            (assignment,) = ast.parse(f"{_MODULE_VARIABLE} = {parameters[0].arg}").body
            definition.body.insert(0, assignment)
        else:
            raise UnconvertibleError(f"{function.__name__} has no self parameter")
        closure_values = {**transformer.replacements, _PARTIAL_VARIABLE: functools.partial}
        code = compile_definition(definition, function, extra_closure_names=closure_values)
        return RewriteResult(copy_function(function, code, closure_values), transformer.skip_reasons)

    def _rewrite_decorated(
        self,
        wrapper: FunctionType,
        wrapped_function: FunctionType,
        *,
        is_method: bool,
        call_stack: tuple[FunctionType, ...],
    ) -> RewriteResult:
        """Rewrite `wrapped_function`, and return a copy of its decorator's `wrapper` that calls the result."""
        if not (is_method and find_closure_names(wrapper, wrapped_function)):
            raise UnconvertibleError(f"{wrapper.__name__} has a decorator")
        result = self.rewrite_function(wrapped_function, is_method=is_method, call_stack=call_stack)
        if can_reach_max_pool(wrapper, ignored_ids={id(wrapped_function)}):
            result.skip_reasons.append(f"the decorator of {wrapper.__name__} calls max pooling")
        if result.function is None:
            return result
        return RewriteResult(copy_wrapper(wrapper, wrapped_function, result.function), result.skip_reasons)


class _CallSiteTransformer(ast.NodeTransformer):
    """Replaces each reference to a max-pool function, or to a function that calls one, in one function's body.

    Attributes:
        replacements: The functions that the modified body expects in its closure, by variable name.
        skip_reasons: The reasons for the references that were not replaced.
        is_modified: Whether any reference was replaced.
    """

    def __init__(
        self,
        rewriter: FunctionRewriter,
        function: FunctionType,
        *,
        is_method: bool,
        call_stack: tuple[FunctionType, ...],
    ) -> None:
        code = function.__code__
        self._rewriter = rewriter
        self._function = function
        self._call_stack = call_stack
        self._self_name = code.co_varnames[0] if is_method and code.co_argcount else None
        self._variable_names = {
            name
            for nested_code in walk_code_objects(code)
            for name in nested_code.co_varnames + nested_code.co_cellvars
        }
        self._scope = {**function.__globals__, **get_closure_values(function)}
        for name in self._variable_names:  # local variables shadow globals
            self._scope.pop(name, None)
        self.replacements: dict[str, Callable[..., object]] = {}
        self.skip_reasons: list[str] = []
        self.is_modified = False

    def transform_definition(self, definition: ast.FunctionDef) -> None:
        """Modify the body of `definition` in place."""
        for node in ast.walk(definition):
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._scope.update(_resolve_torch_imports(node))
                self._report_imported_pooling(node)
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                self._variable_names.add(ast.unparse(node))
        definition.body = [self.visit(statement) for statement in definition.body]

        function = self._function
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        if any(self._can_reach_max_pool(default) for default in defaults):
            self.skip_reasons.append(f"{function.__name__} has max pooling as a default argument")
        if has_inline_pool_call(function):
            self.skip_reasons.append(f"{function.__name__} constructs a max pool at each call: create it in __init__")

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if self._is_max_pool_getattr(node):
            self.skip_reasons.append(f"{self._function.__name__} gets the max-pool function with getattr")
        if isinstance(node.func, ast.Name | ast.Attribute):
            node.func = self._transform_reference(node.func, call=node)
        else:
            node.func = self.visit(node.func)
        node.args = [self.visit(argument) for argument in node.args]
        node.keywords = [self.visit(keyword) for keyword in node.keywords]
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return self._transform_reference(node, call=None)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        return self._transform_reference(node, call=None)

    def _transform_reference(self, node: ast.Name | ast.Attribute, call: ast.Call | None) -> ast.expr:
        """Return the expression that replaces `node`. `call` is the call whose function is `node`, if any."""
        if not isinstance(node.ctx, ast.Load):
            return node
        module_variable = ast.Name(_MODULE_VARIABLE, ast.Load())
        if isinstance(node, ast.Attribute) and self._is_static_method_on_class(node):
            self.is_modified = True
            return ast.copy_location(ast.Attribute(module_variable, node.attr, ast.Load()), node)

        value = self._resolve_expression(node)
        try:
            replacement = self._build_replacement(node, value, call)
        except UnconvertibleError as error:
            self.skip_reasons.append(str(error))
            replacement = None
        if replacement is None:
            if value is None:  # a resolved attribute has been searched, and its Python module or class need not be
                self.generic_visit(node)
            return node

        self.is_modified = True
        replacement_name = f"_momentpool_{len(self.replacements)}"
        self.replacements[replacement_name] = replacement
        bound_replacement = ast.Call(
            func=ast.Name(_PARTIAL_VARIABLE, ast.Load()),
            args=[ast.Name(replacement_name, ast.Load()), module_variable],
            keywords=[],
        )
        return ast.copy_location(bound_replacement, node)

    def _build_replacement(
        self, node: ast.Name | ast.Attribute, value: object, call: ast.Call | None
    ) -> Callable[..., object] | None:
        """Return the replacement for `value`, which `node` evaluates to, or None if it needs none.

        Raises:
            UnconvertibleError: If `node` may call max pooling, but cannot be replaced.
        """
        if is_max_pool_function(value):
            return self._rewriter.build_replacement(value, call, self._variable_names - {self._self_name})
        if self._can_reach_max_pool(value):
            if not isinstance(value, FunctionType):
                raise UnconvertibleError(f"{ast.unparse(node)} references max pooling")
            result = self._rewriter.rewrite_function(value, is_method=False, call_stack=self._call_stack)
            self.skip_reasons += result.skip_reasons
            return result.function
        if isinstance(node, ast.Attribute) and self._is_unresolved_pooling_attribute(node):
            raise UnconvertibleError(f"{ast.unparse(node)} cannot be resolved statically")
        return None

    def _resolve_expression(self, node: ast.expr) -> object:
        """Return the value of a non-local name or of an attribute of a Python module or class, and otherwise None."""
        if isinstance(node, ast.Name):
            return self._scope.get(node.id)
        if isinstance(node, ast.Attribute):
            owner = self._resolve_expression(node.value)
            if isinstance(owner, ModuleType | type):
                return getattr(owner, node.attr, None)
        return None

    def _can_reach_max_pool(self, value: object) -> bool:
        return can_reach_max_pool(value, get_referenced_names(self._function.__code__))

    def _report_imported_pooling(self, node: ast.Import | ast.ImportFrom) -> None:
        """Add a skip reason for each Python module with max pooling that the function imports locally."""
        module_names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module or ""]
        for module_name in module_names:
            if self._can_reach_max_pool(sys.modules.get(module_name)):
                self.skip_reasons.append(
                    f"{self._function.__name__} imports max pooling from {module_name}: import it at module level"
                )

    def _is_static_method_on_class(self, node: ast.Attribute) -> bool:
        """Return whether `node` is `type(self).name` or `self.__class__.name`, for a static method that pools."""
        class_expressions = (f"type({self._self_name})", f"{self._self_name}.__class__")
        return node.attr in self._rewriter.static_method_names and ast.unparse(node.value) in class_expressions

    def _is_max_pool_getattr(self, node: ast.Call) -> bool:
        """Return whether `node` is like `getattr(F, f"max_pool{ndim}d")`."""
        if not (isinstance(node.func, ast.Name) and node.func.id == "getattr" and node.args):
            return False
        constants = [child.value for child in ast.walk(node) if isinstance(child, ast.Constant)]
        is_on_python_module = isinstance(self._resolve_expression(node.args[0]), ModuleType)
        return is_on_python_module and any(is_max_pool_name(constant) for constant in constants)

    def _is_unresolved_pooling_attribute(self, node: ast.Attribute) -> bool:
        """Return whether `node` has the name of a function that pools. `self.max_pool2d` is a submodule."""
        if node.attr not in MAX_POOL_FUNCTION_NAMES and node.attr not in self._rewriter.static_method_names:
            return False
        first_variable_name = next(iter(self._function.__code__.co_varnames), None)
        return ast.unparse(node.value) != first_variable_name


def _resolve_torch_imports(node: ast.Import | ast.ImportFrom) -> dict[str, object]:
    """Return the variables that an import statement binds. Packages other than torch are not imported."""
    if isinstance(node, ast.ImportFrom):
        is_from_torch = not node.level and _is_torch_module(node.module or "")
        module = importlib.import_module(node.module or "") if is_from_torch else None
        return {alias.asname or alias.name: getattr(module, alias.name, None) for alias in node.names}
    variables: dict[str, object] = {}
    for alias in node.names:
        if _is_torch_module(alias.name):
            # Without `as`, `import torch.nn` binds only `torch`.
            module_name = alias.name if alias.asname else "torch"
            variables[alias.asname or "torch"] = importlib.import_module(module_name)
    return variables


def _is_torch_module(module_name: str) -> bool:
    return module_name == "torch" or module_name.startswith("torch.")
