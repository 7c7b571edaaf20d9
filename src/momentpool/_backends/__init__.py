"""The implementations of the pooling methods. Each satisfies `interface.Backend`, and none imports another."""

from . import reference
from .interface import FLOAT_DTYPES, INTEGER_DTYPES
from .reference.registry import POOLING_METHODS, MethodName
from .selection import BACKEND_NAMES, can_run_kernels, has_kernels, run_with_fallback, select_backend

__all__ = [
    "BACKEND_NAMES",
    "FLOAT_DTYPES",
    "INTEGER_DTYPES",
    "POOLING_METHODS",
    "MethodName",
    "can_run_kernels",
    "has_kernels",
    "reference",
    "run_with_fallback",
    "select_backend",
]
