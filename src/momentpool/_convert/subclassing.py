"""Generates subclasses that override a class's methods with rewritten ones."""

import functools
from abc import ABCMeta
from collections.abc import Callable, Collection, Mapping
from types import FunctionType

from torch import nn

from .._introspection import get_referenced_names, get_unwrapped_names
from .ast_rewrite import FunctionRewriter
from .call_sites import build_call_replacement
from .errors import UnconvertibleError
from .reachability import can_reach_max_pool, get_names_used_by_methods, is_user_code


class _ConvertedStaticMethod:
    """A descriptor that pools with the module's settings on an instance, and is the original function on the class."""

    def __init__(self, original: Callable[..., object], converted: Callable[..., object]) -> None:
        self.original = original
        self.converted = converted

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Callable[..., object]:
        return self.original if module is None else functools.partial(self.converted, module)


def build_overriding_subclasses(
    module_class: type, *, converts_global_calls: bool
) -> tuple[dict[type, type], list[str]]:
    """Generate a subclass of each class in the MRO of `module_class` that has convertible max-pool calls.

    Returns:
        The subclasses by base class, in method resolution order, and the reasons for the calls that are skipped.
    """
    static_method_names = {
        name
        for base in module_class.__mro__
        for name, member in vars(base).items()
        if isinstance(member, staticmethod) and can_reach_max_pool(member)
    }
    build_replacement = functools.partial(build_call_replacement, converts_global_calls=converts_global_calls)
    rewriter = FunctionRewriter(build_replacement, static_method_names)
    subclasses = {}
    skip_reasons = []
    for base in module_class.__mro__:
        methods, base_skip_reasons = _rewrite_methods(base, get_names_used_by_methods(module_class), rewriter)
        skip_reasons += base_skip_reasons
        if methods:
            subclasses[base] = create_subclass(base, (base,), methods)
    return subclasses, skip_reasons


def create_subclass(original_class: type, bases: tuple[type, ...], members: Mapping[str, object]) -> type:
    """Return a class with these `bases` and `members`, and with the name and metaclass of `original_class`.

    Neither `__init_subclass__` nor the metaclass runs: they may require arguments, or register the class.
    """
    hook_blocker = type("SubclassHookBlocker", (), {"__init_subclass__": lambda cls, **kwargs: None})
    namespace = {
        "__module__": original_class.__module__,
        "__qualname__": original_class.__qualname__,
        "__doc__": original_class.__doc__,
        **members,
    }
    create_class: Callable[..., type] = ABCMeta.__new__ if isinstance(original_class, ABCMeta) else type.__new__
    return create_class(type(original_class), original_class.__name__, (hook_blocker, *bases), namespace)


def get_unfused_class(module_class: type) -> type:
    """Return the class from which `fuse=True` generated `module_class`, or else `module_class` itself."""
    return vars(module_class).get("_momentpool_unfused_class", module_class)


def _rewrite_methods(
    base: type, attribute_names: frozenset[str], rewriter: FunctionRewriter
) -> tuple[dict[str, object], list[str]]:
    """Return the rewritten methods that `base` itself defines, and the reasons for the calls that are skipped."""
    methods: dict[str, object] = {}
    skip_reasons = []
    for name, member in vars(base).items():
        # The prefix matches `__annotations__`, `__annotate_func__` and `__annotations_cache__`.
        if name == "__init__" or name.startswith("__annotat") or isinstance(member, type):
            continue
        is_static = isinstance(member, staticmethod)
        function = member.__func__ if is_static else member
        uses_static_method = _may_access_through_class(member, rewriter.static_method_names)
        if not (uses_static_method or can_reach_max_pool(function, attribute_names)):
            continue
        if not (isinstance(function, FunctionType) and is_user_code(function)):
            skip_reasons.append(f"{name} is not a plain method")
            continue
        try:
            result = rewriter.rewrite_function(function, is_method=not is_static)
        except UnconvertibleError as error:
            skip_reasons.append(str(error))
            continue
        skip_reasons += result.skip_reasons
        if result.function is not None:
            methods[name] = _ConvertedStaticMethod(function, result.function) if is_static else result.function
    return methods, skip_reasons


def _may_access_through_class(member: object, attribute_names: Collection[str]) -> bool:
    """Return whether `member` is a method that may read one of these attributes from the class, not the instance."""
    function = member.__func__ if isinstance(member, classmethod) else member
    if not isinstance(function, FunctionType):
        return False
    used_names = get_unwrapped_names(function) or get_referenced_names(function.__code__)
    references_class = isinstance(member, classmethod) or not used_names.isdisjoint(("type", "__class__"))
    return references_class and not used_names.isdisjoint(attribute_names)
