"""Finds the chains in a method's syntax tree, and replaces them with a single call."""

import ast
import functools
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import NamedTuple

from .._convert.errors import UnconvertibleError
from .._convert.recompile import parse_definition
from .._introspection import get_referenced_names
from .stage_paths import ALL_ITEMS, StageParser, StagePath

type ChainPaths = tuple[StagePath, ...]

_FRAME_INSPECTING_NAMES = frozenset({"locals", "vars", "eval", "exec", "breakpoint"})
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# These evaluate each of their children exactly once.
_UNCONDITIONAL_NODES = (
    ast.Assign,
    ast.Return,
    ast.Call,
    ast.keyword,
    ast.Attribute,
    ast.Subscript,
    ast.BinOp,
    ast.Tuple,
    ast.List,
)


class _Link(NamedTuple):
    """One stage of a chain, with the expression of its input and the statement in which it is called."""

    path: StagePath
    input: ast.expr
    statement: ast.stmt


class Chain(NamedTuple):
    links: list[_Link]  # in the order in which they run
    result: ast.Call | ast.For  # the node that produces the last stage's output
    block: list[ast.stmt]  # the list that contains the statements

    @property
    def paths(self) -> ChainPaths:
        return tuple(link.path for link in self.links)


@functools.lru_cache(maxsize=1024)
def get_forward_paths(forward: FunctionType, code: CodeType) -> ChainPaths | None:
    """Return the stages of `forward` if it is one chain from its only argument. Its `code` is part of the cache key."""
    if hasattr(forward, "__wrapped__") or code.co_argcount != 2:
        return None
    try:
        definition = parse_definition(forward)
    except UnconvertibleError:
        return None
    parser = StageParser(forward, definition)
    paths: list[StagePath] = []
    variable = code.co_varnames[1]
    body = definition.body if ast.get_docstring(definition) is None else definition.body[1:]
    for statement in body:
        assigned_variable = _get_assigned_variable(statement)
        if not (isinstance(statement, ast.Return) or assigned_variable):
            return None
        assert isinstance(statement, ast.Return | ast.Assign)
        links = _parse_nested_calls(parser, statement.value, statement)
        input = links[0].input if links else statement.value
        if not _is_variable(input, variable):
            return None
        paths += [link.path for link in links]
        if assigned_variable is None:
            return tuple(paths)
        variable = assigned_variable
    return None


class ChainFinder:
    """Finds the chains of one method, within expressions and across consecutive statements."""

    def __init__(self, function: FunctionType, definition: ast.FunctionDef) -> None:
        code = function.__code__
        self.parser = StageParser(function, definition)
        self._definition = definition
        # An intermediate result may be dropped only from a variable that no closure, handler or debugger can read.
        has_exception_handler = any(isinstance(node, ast.Try | ast.TryStar) for node in ast.walk(definition))
        inspects_frame = not _FRAME_INSPECTING_NAMES.isdisjoint(get_referenced_names(code))
        self._private_variables = set(code.co_varnames) - set(code.co_cellvars)
        if has_exception_handler or inspects_frame:
            self._private_variables = set()

    def list_chains(self, is_last_stage: Callable[[StagePath], bool]) -> list[Chain]:
        """Return the longest chain that ends in each call of such a stage, in source order."""
        chains = []
        for block in _walk_blocks(self._definition.body):
            for index, statement in enumerate(block):
                if isinstance(statement, ast.For):
                    loop_link = self._parse_loop(statement)
                    if loop_link and is_last_stage(loop_link.path):
                        chains.append(Chain([loop_link], statement, block))
                for call in _walk_calls(statement):
                    links = _parse_nested_calls(self.parser, call, statement)
                    if links and is_last_stage(links[-1].path):
                        preceding_statements = block[:index] if _is_first_call(call, statement) else []
                        chains.append(Chain(self._extend_chain(links, preceding_statements), call, block))
        return chains

    def _extend_chain(self, links: list[_Link], preceding_statements: list[ast.stmt]) -> list[_Link]:
        """Prepend the stages of the preceding assignments, as long as only this chain reads their values."""
        last_statement = links[-1].statement
        link_input = links[0].input
        for statement in reversed(preceding_statements):
            variable = _get_assigned_variable(statement)
            if variable not in self._private_variables or not _is_variable(links[0].input, variable):
                break
            assert isinstance(statement, ast.Assign)
            assert variable is not None
            earlier_links = _parse_nested_calls(self.parser, statement.value, statement)
            has_other_reader = any(read is not link_input for read in _list_reads(last_statement, variable))
            if not earlier_links or has_other_reader or self._is_live_after(last_statement, variable):
                break
            links = earlier_links + links
        return links

    def _is_live_after(self, statement: ast.stmt, variable: str) -> bool:
        """Return whether code may read the value that `variable` had before `statement`, after that has run."""
        if isinstance(statement, ast.Return) or _get_assigned_variable(statement) == variable:
            return False
        loops = [node for node in ast.walk(self._definition) if isinstance(node, ast.For | ast.While)]
        enclosing_loops = [loop for loop in loops if any(node is statement for node in ast.walk(loop))]
        if enclosing_loops:  # an earlier line runs again
            return len(_list_reads(self._definition, variable)) > 1
        return any(_get_start(read) >= _get_end(statement) for read in _list_reads(self._definition, variable))

    def _parse_loop(self, loop: ast.For) -> _Link | None:
        """Parse `for layer in self.layers: x = layer(x)`."""
        if not isinstance(loop.target, ast.Name) or loop.orelse or len(loop.body) != 1:
            return None
        stage_name = loop.target.id
        variable = _get_assigned_variable(loop.body[0])
        path = self.parser.parse_path(loop.iter)
        if not (variable and path and ast.unparse(loop.body[0]) == f"{variable} = {stage_name}({variable})"):
            return None
        if not {variable, stage_name} <= self._private_variables or len(_list_reads(self._definition, stage_name)) > 1:
            return None
        return _Link((*path, ALL_ITEMS), ast.copy_location(ast.Name(variable, ast.Load()), loop), loop)


def replace_chain_end(chain: Chain, stage_count: int, function: ast.expr, arguments: list[ast.expr]) -> None:
    """Replace the last `stage_count` stages with `function(*arguments, input)`, in the syntax tree."""
    first_link = chain.links[-stage_count]
    last_statement = chain.links[-1].statement
    input = first_link.input
    if isinstance(chain.result, ast.For):
        (assignment,) = chain.result.body
        assert isinstance(assignment, ast.Assign)
        assignment.value = ast.copy_location(ast.Call(function, [*arguments, input], keywords=[]), assignment)
        chain.block[chain.block.index(last_statement)] = assignment
        return
    if first_link.statement is not last_statement:
        # The first statement keeps the stages before the replaced ones, so they still run first.
        first_statement = first_link.statement
        assert isinstance(first_statement, ast.Assign)
        first_statement.value = input
        input = ast.copy_location(ast.Name(str(_get_assigned_variable(first_statement)), ast.Load()), chain.result)
        del chain.block[chain.block.index(first_statement) + 1 : chain.block.index(last_statement)]
    chain.result.func = function
    chain.result.args = [*arguments, input]
    chain.result.keywords = []


def _parse_nested_calls(parser: StageParser, expression: ast.expr | None, statement: ast.stmt) -> list[_Link]:
    links: list[_Link] = []
    while stage_call := parser.parse_call(expression):
        links.insert(0, _Link(stage_call.path, stage_call.input, statement))
        expression = stage_call.input
    return links


def _walk_blocks(block: list[ast.stmt]) -> Iterator[list[ast.stmt]]:
    """Yield `block` and the statement lists that are nested in it, except those of other scopes."""
    yield block
    for statement in block:
        if not isinstance(statement, _SCOPES):
            for nested_block in (getattr(statement, "body", []), getattr(statement, "orelse", [])):
                yield from _walk_blocks(nested_block)


def _walk_calls(node: ast.AST) -> Iterator[ast.Call]:
    """Yield the calls in the expressions of a statement, innermost first."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt):
            yield from _walk_calls(child)
    if isinstance(node, ast.Call):
        yield node


def _is_first_call(call: ast.Call, node: ast.AST) -> bool:
    """Return whether evaluating `node` always makes `call`, and makes no other call before it."""
    if node is call:
        return True
    if not isinstance(node, _UNCONDITIONAL_NODES):
        return False
    for child in ast.iter_child_nodes(node):
        if any(descendant is call for descendant in ast.walk(child)):
            return _is_first_call(call, child)
        if any(isinstance(descendant, ast.Call) for descendant in ast.walk(child)):
            return False
    return False


def _list_reads(node: ast.AST, variable: str) -> list[ast.Name]:
    """Return the nodes that need the variable's value: loads, `del` and augmented assignments."""
    reads = []
    for descendant in ast.walk(node):
        match descendant:
            case ast.AugAssign(target=ast.Name() as name) | (ast.Name(ctx=ast.Load() | ast.Del()) as name):
                if name.id == variable:
                    reads.append(name)
    return reads


def _get_assigned_variable(statement: ast.stmt) -> str | None:
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)]):
            return name
    return None


def _is_variable(expression: ast.expr | None, variable: str | None) -> bool:
    return isinstance(expression, ast.Name) and expression.id == variable


def _get_start(node: ast.expr) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _get_end(node: ast.stmt) -> tuple[int, int]:
    return node.end_lineno or 0, node.end_col_offset or 0
