"""Finds the module and the function that implement a pooling method for a kind of window."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

from torch import nn

from .. import functional, modules
from .._backends import MethodName
from .._dispatch import generic_pool
from .._types import PoolingOutput
from .targets import ADAPTIVE_1D, ADAPTIVE_2D, ADAPTIVE_3D, SLIDING_1D, SLIDING_2D, SLIDING_3D, WindowKind

ConversionMethod = MethodName | Literal["max"]


class Implementation(NamedTuple):
    build_module: Callable[..., nn.Module]
    function: Callable[..., PoolingOutput]


# Any other method in the registry gets the generic modules, and has no adaptive form.
_DEDICATED_IMPLEMENTATIONS: dict[tuple[str, WindowKind], tuple[type[nn.Module], Callable[..., PoolingOutput]]] = {
    ("moment", SLIDING_1D): (modules.MomentPool1d, functional.moment_pool1d),
    ("moment", SLIDING_2D): (modules.MomentPool2d, functional.moment_pool2d),
    ("moment", SLIDING_3D): (modules.MomentPool3d, functional.moment_pool3d),
    ("moment", ADAPTIVE_1D): (modules.AdaptiveMomentPool1d, functional.adaptive_moment_pool1d),
    ("moment", ADAPTIVE_2D): (modules.AdaptiveMomentPool2d, functional.adaptive_moment_pool2d),
    ("moment", ADAPTIVE_3D): (modules.AdaptiveMomentPool3d, functional.adaptive_moment_pool3d),
    ("stochastic", SLIDING_1D): (modules.StochasticPool1d, functional.stochastic_pool1d),
    ("stochastic", SLIDING_2D): (modules.StochasticPool2d, functional.stochastic_pool2d),
    ("stochastic", SLIDING_3D): (modules.StochasticPool3d, functional.stochastic_pool3d),
}
_GENERIC_MODULES: dict[WindowKind, type[nn.Module]] = {
    SLIDING_1D: modules.GenericPool1d,
    SLIDING_2D: modules.GenericPool2d,
    SLIDING_3D: modules.GenericPool3d,
}

MOMENTPOOL_WINDOW_KINDS = {
    **{module_class: kind for (_, kind), (module_class, _) in _DEDICATED_IMPLEMENTATIONS.items()},
    **{module_class: kind for kind, module_class in _GENERIC_MODULES.items()},
}
MOMENTPOOL_MODULES = tuple(MOMENTPOOL_WINDOW_KINDS)


def find_implementation(method: str, kind: WindowKind) -> Implementation | None:
    """Return the implementation of `method` for this kind of window, or None if it has none."""
    if (method, kind) in _DEDICATED_IMPLEMENTATIONS:
        return Implementation(*_DEDICATED_IMPLEMENTATIONS[method, kind])
    if kind.is_adaptive:
        return None
    return Implementation(
        build_module=partial(_GENERIC_MODULES[kind], method=method),
        function=partial(generic_pool, method=method, ndim=kind.ndim),
    )


def format_no_adaptive_reason(method: str) -> str:
    return f"{method} pooling has no adaptive form"
