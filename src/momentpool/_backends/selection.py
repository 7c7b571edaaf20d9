"""Selects a back end for a device and dtype, and falls back to the reference if the default one fails."""

import warnings
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from .._errors import PoolingError
from .._geometry import Geometry
from . import reference
from .interface import FLOAT_DTYPES, Backend, CompileError
from .self_test import run_self_test


def _import_numba_backend() -> Backend:
    from . import numba

    return numba


def _import_triton_backend() -> Backend:
    from . import triton

    return triton


# The kernel back ends are imported on first use, because their compilers are slow to import and may be missing.
_BACKEND_LOADERS: dict[str, Callable[[], Backend]] = {
    "reference": lambda: reference,
    "numba": _import_numba_backend,
    "triton": _import_triton_backend,
}
BACKEND_NAMES = tuple(_BACKEND_LOADERS)
_DEFAULT_BACKEND_NAMES = {"cpu": "numba", "cuda": "triton"}  # by device type

_selected_backends: dict[tuple[str | None, torch.device, torch.dtype], Backend] = {}  # the results of `select_backend`
_warned_backend_names: set[str] = set()
_failed_variants: set[Hashable] = set()  # the keys of calls whose kernel failed to compile


def run_with_fallback[*Args, Result](
    name: str | None,
    method: str | None,
    get_function: Callable[[Backend], Callable[[Tensor, *Args], Result]],
    tensor: Tensor,
    *args: *Args,
) -> Result:
    """Return `get_function(backend)(tensor, *args)`, with the back end `name` or the default one for `tensor`.

    `method` is the pooling method that the function must implement, if any. Without its kernels, the default is the
    reference. If a default back end's kernel fails to compile, this call and later calls of that variant use
    the reference too.
    """
    backend = select_backend(name, tensor.device, tensor.dtype)
    if method and not backend.supports_method(method):
        if name is not None:
            raise PoolingError(f"backend={name!r} has no kernels for {method} pooling. Use None or 'reference'")
        backend = reference
    elif name is None and _failed_variants and _get_variant_key(tensor, *args) in _failed_variants:
        backend = reference
    try:
        return get_function(backend)(tensor, *args)
    except CompileError as error:
        if name is not None:
            raise
        _failed_variants.add(_get_variant_key(tensor, *args))
        _warn_about_fallback(tensor.device, f"{error}. Other windows and shapes keep their kernels")
        return get_function(reference)(tensor, *args)


def _get_variant_key(*args: object) -> Hashable:
    """Return everything that can select a kernel: all arguments except tensor values and a float strength.

    The functions of `Backend` take different arguments, so the key also identifies the function.
    """
    key: list[Hashable] = []
    for argument in args:
        if isinstance(argument, Tensor):
            key.append((argument.device, argument.dtype, argument.stride()))
        elif isinstance(argument, Geometry):
            key.append(tuple(vars(argument).values()))
        elif isinstance(argument, tuple):
            key.append(_get_variant_key(*argument))
        elif not isinstance(argument, float):
            key.append(argument)
    return tuple(key)


def select_backend(name: str | None, device: torch.device, dtype: torch.dtype) -> Backend:
    """Return the back end `name`, or for None the fastest one that works. Raise PoolingError if `name` cannot run."""
    backend = _selected_backends.get((name, device, dtype))
    if backend is not None:
        return backend

    candidate_name = name or _get_default_backend_name(device, dtype)
    unsupported_reason = _get_unsupported_reason(candidate_name, device, dtype)
    if unsupported_reason:
        if name is not None:
            raise PoolingError(f"backend={name!r} cannot run: {unsupported_reason}")
        return _fall_back_to_reference(device, dtype, unsupported_reason)

    backend = _BACKEND_LOADERS[candidate_name]()
    if name is None and backend is not reference:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return backend  # the self-test synchronizes with the device, so a later call runs it
        failure_reason = run_self_test(backend, device, dtype)
        if failure_reason:
            return _fall_back_to_reference(device, dtype, failure_reason)
    _selected_backends[name, device, dtype] = backend
    return backend


def has_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a kernel back end exists for `device` and `dtype`. It may still fail to load."""
    return device.type in _DEFAULT_BACKEND_NAMES and dtype in FLOAT_DTYPES


def can_run_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the default back end has kernels that load and pass the self-test."""
    return has_kernels(device, dtype) and select_backend(name=None, device=device, dtype=dtype) is not reference


def _get_default_backend_name(device: torch.device, dtype: torch.dtype) -> str:
    return _DEFAULT_BACKEND_NAMES[device.type] if has_kernels(device, dtype) else "reference"


def _get_unsupported_reason(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    if name != "reference" and dtype not in FLOAT_DTYPES:
        return f"input must have a floating-point dtype, but got {dtype}"
    try:
        return _BACKEND_LOADERS[name]().get_unsupported_reason(device, dtype)
    except Exception as error:  # a Numba that is incompatible with NumPy or llvmlite raises many exception types
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            return f"{name} is not installed"
        return f"importing it failed ({type(error).__name__}: {error})"


def _fall_back_to_reference(device: torch.device, dtype: torch.dtype, reason: str) -> Backend:
    _selected_backends[None, device, dtype] = reference
    _warn_about_fallback(device, f"{reason}. At strength 0, momentpool uses torch's max pooling")
    return reference


def _warn_about_fallback(device: torch.device, reason: str) -> None:
    """Warn once for each back end."""
    name = _DEFAULT_BACKEND_NAMES[device.type]
    if name not in _warned_backend_names:
        _warned_backend_names.add(name)
        warnings.warn(f"momentpool uses its slow reference back end, because {name} cannot run: {reason}", stacklevel=3)
