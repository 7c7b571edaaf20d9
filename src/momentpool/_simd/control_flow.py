"""Branches and loops that execute when the kernel runs, as opposed to when it is compiled."""

from collections.abc import Iterator
from contextlib import AbstractContextManager

from numba.core import cgutils

from .ir_builder import get_builder
from .vector import BOOL, I64, Operand, Value, full


def emit_if(condition: Operand, likely: bool | None = None) -> AbstractContextManager[object]:
    """Emit the body of `with emit_if(...)` under a run-time condition. `likely` is a hint for the code layout."""
    return get_builder().if_then(full(condition, BOOL).ir_value, likely)


def emit_branches(condition: Value) -> Iterator[bool]:
    """Emit the body of `for is_true in emit_branches(...)` twice, specialized for each outcome of `condition`."""
    with get_builder().if_else(condition.ir_value, likely=True) as (true_branch, false_branch):
        with true_branch:
            yield True
        with false_branch:
            yield False


def emit_loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
    """Emit the body of `for index in emit_loop(...)` once, inside a run-time loop over an int64 range."""
    bounds = [full(bound, I64).ir_value for bound in (start, stop, step)]
    with cgutils.for_range_slice(get_builder(), *bounds) as (index, _):
        yield Value(index)
