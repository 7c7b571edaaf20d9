"""Hashes a function and everything that it references, to detect an edit before an output directory is resumed.

Output directories store these hashes. A change to the pickled bytes makes every such directory fail to resume.
"""

import csv
import functools
import gc
import hashlib
import io
import os
import site
import sys
import sysconfig
import threading
import uuid
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle  # type: ignore[import-untyped]
import torch
from rich.console import Console

from ..._introspection import get_referenced_names
from ..._torch_compat import get_uncompiled_function

_LIBRARY_DIRECTORIES = tuple(
    Path(directory).resolve()
    for directory in (
        *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
        str(Path(__file__).parents[2]),
    )
)
# These cannot be pickled, and hold no settings.
_HANDLE_TYPES = (
    io.IOBase,
    type(threading.Lock()),
    type(threading.RLock()),
    threading.Thread,
    threading.local,
    type(csv.writer(io.StringIO())),
    Console,
)
_CACHED_FUNCTION_TYPE = type(functools.cache(print))
# Entries of a module, class or function that depend on its location or on the process, and not on its behavior.
_IGNORED_KEYS = frozenset(
    {
        "__annotate__",
        "__annotations__",
        "__annotations_cache__",
        "__conditional_annotations__",
        "__doc__",
        "__builtins__",
        "__cached__",
        "__file__",
        "__loader__",
        "__path__",
        "__spec__",
        "__warningregistry__",
        "__firstlineno__",
        "__slotnames__",
        "_cloudpickle_submodules",
    }
)
_TORCHRUN_VARIABLES = ("LOCAL_RANK", "RANK", "WORLD_SIZE")
# Pickle identifies a function or class by its module's name. Stored fingerprints have these modules' original names.
_ORIGINAL_MODULE_NAMES = {
    "momentpool.lab.config.recipes": "momentpool.lab.settings.recipes",
    "momentpool.lab.nets.custom": "momentpool.lab.nets.own",  # its input layer is part of every custom --model
    "momentpool.lab.nets.trial_adapter": "momentpool.lab.nets.swapping",
    "momentpool.lab.serialization.results": "momentpool.lab.formats.results",
    "momentpool.lab.trial_api": "momentpool.lab.trials",
}
_DIGEST_LENGTH = 12  # hexadecimal digits

# For a function that modifies its own globals: maps the digest after its runs to the digest before them.
_initial_digests: dict[str, str] = {}


class Fingerprint(NamedTuple):
    """The result of `compute_fingerprint`, or a version that the user passed as `digest`."""

    digest: str
    strings: Collection[str] = ()  # every string that the value references; some may be paths
    error: str = ""  # why the value cannot be serialized, in which case the digest matches no other


def compute_fingerprint(value: object) -> Fingerprint:
    """Hash `value` as cloudpickle serializes it, with the user's own modules by value and libraries by name."""
    strings: set[str] = set()
    try:
        with _pickle_user_modules_by_value():
            digest = _hash_value(value, strings)[:_DIGEST_LENGTH]
    except Exception as error:  # an object's __reduce__ can raise anything
        return Fingerprint(uuid.uuid4().hex[:_DIGEST_LENGTH], error=f"{type(error).__name__}: {error}")
    return Fingerprint(_initial_digests.get(digest, digest), strings)


@contextmanager
def ignore_side_effects(function: object, initial_digest: str) -> Iterator[None]:
    """Let a later call in this process resume although `function` has changed its own state, such as a log."""
    try:
        yield
    finally:
        _initial_digests.setdefault(compute_fingerprint(function).digest, initial_digest)


@functools.cache
def is_library_path(path: str) -> bool:
    """Whether `path` is in the standard library, an installed package or momentpool."""
    resolved_path = Path(path).resolve()
    return any(resolved_path.is_relative_to(directory) for directory in _LIBRARY_DIRECTORIES)


def list_user_modules() -> dict[str, ModuleType]:
    """Return the imported modules whose source is outside the standard library and the installed packages."""
    user_modules = {}
    for name, module in list(sys.modules.items()):
        if type(module) is not ModuleType or module.__name__ != name:
            continue
        path = vars(module).get("__file__")
        if isinstance(path, str) and path.endswith(".py") and Path(path).is_absolute() and not is_library_path(path):
            user_modules[name] = module
    return user_modules


@contextmanager
def _pickle_user_modules_by_value() -> Iterator[None]:
    registered_names = cloudpickle.list_registry_pickle_by_value()
    with ExitStack() as stack:
        for name, module in list_user_modules().items():
            if name not in registered_names:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _hash_value(value: object, strings: set[str]) -> str:
    """Return the SHA-256 of the pickled `value`, and add the strings that it references to `strings`."""
    pickler = _HashingPickler(strings)
    pickler.dump(value)
    return pickler.digest.hexdigest()


class _HashingPickler(cloudpickle.Pickler):
    """Hashes its output, and omits what differs between processes: addresses, source locations and set order."""

    def __init__(self, strings: set[str]) -> None:
        self.digest = hashlib.sha256()
        self._strings = strings
        # By id. Each entry holds the original dict too, so that its id is not reused.
        self._filtered_dicts: dict[int, tuple[object, list[tuple[object, object]]]] = {}
        super().__init__(file=self, protocol=5)

    def write(self, data: bytes) -> None:
        self.digest.update(data)

    def persistent_id(self, value: object) -> object:
        """Return the object that pickle writes instead of `value`, or None to write `value` itself."""
        if type(value) is str:  # written as an int, which pickle does not memoize by identity
            self._strings.add(value)
            encoded = _ORIGINAL_MODULE_NAMES.get(value, value).encode(errors="surrogatepass")
            return int.from_bytes(hashlib.blake2s(encoded).digest())
        if type(value) is set or type(value) is frozenset:
            return sorted(_hash_value(member, self._strings) for member in value)
        if type(value) is CodeType:
            fields = [value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable]
            return [*fields, *_read_process_settings(value)]
        if isinstance(value, _HANDLE_TYPES) and not isinstance(value, io.BytesIO | io.StringIO):
            file_name = str(getattr(value, "name", "")) if isinstance(value, io.IOBase) else ""
            return [type(value).__name__, file_name]
        if isinstance(value, torch.Tensor):
            return _describe_tensor(value)
        if type(value) is dict and not value.keys().isdisjoint(_IGNORED_KEYS):
            items = [(key, item) for key, item in value.items() if key not in _IGNORED_KEYS]
            # Always the same list for one dict, so that pickle's memo ends a reference cycle.
            _, items = self._filtered_dicts.setdefault(id(value), (value, items))
            return items
        return None

    def reducer_override(self, value: Any) -> Any:
        """Return a `__reduce__` tuple for `value`, or `NotImplemented` to use pickle's default."""
        if type(value) is ModuleType and value.__name__ in cloudpickle.list_registry_pickle_by_value():
            return ModuleType, (value.__name__,), vars(value)  # unlike cloudpickle's, this allows circular imports
        if type(value) is FunctionType:
            uncompiled_function = get_uncompiled_function(value)
            if uncompiled_function is not value:
                return functools.partial, (uncompiled_function,)
        if isinstance(value, _CACHED_FUNCTION_TYPE) and _is_user_function(value.__wrapped__):
            function_and_results = [referent for referent in gc.get_referents(value) if referent is not type(value)]
            return object, (), function_and_results
        try:
            reduced = super().reducer_override(value)
        except NameError:  # from an annotation that only a type checker can evaluate
            reduced = super().reducer_override(_copy_without_annotations(value))
        if reduced is NotImplemented:
            return reduced
        if type(value) is FunctionType and _has_dynamic_global_lookup(value):
            constructor, arguments, state, *rest = reduced
            definitions = [item for item in value.__globals__.values() if isinstance(item, FunctionType | type)]
            return constructor, arguments, (state, definitions), *rest
        if isinstance(value, type) and len(reduced) > 2:
            constructor, arguments, *rest = reduced
            *stable_arguments, _random_class_id, _extra = arguments
            return constructor, tuple(stable_arguments), *rest
        return reduced


def _describe_tensor(tensor: torch.Tensor) -> list[object]:
    """Return the tensor's metadata and content, independent of its device, strides and storage."""
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        return [tuple(tensor.shape), sparse.indices(), sparse.values()]
    dense = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    data = dense.view(-1).view(torch.uint8).numpy()
    return [tensor.dtype, tuple(tensor.shape), tensor.requires_grad, hashlib.sha256(data).digest()]


def _read_process_settings(code: CodeType) -> list[object]:
    """Return the command-line arguments and the environment variables that `code` may read."""
    settings: list[object] = []
    if not {"argv", "parse_args", "parse_known_args"}.isdisjoint(code.co_names):
        settings.append(sys.argv[1:])
    if not {"environ", "getenv"}.isdisjoint(code.co_names):
        names = [name for name in code.co_consts if isinstance(name, str) and name.isidentifier()]
        settings += [os.environ.get(name) for name in names if name not in _TORCHRUN_VARIABLES]
    return settings


def _is_user_function(function: object) -> bool:
    return isinstance(function, FunctionType) and not is_library_path(function.__code__.co_filename)


def _has_dynamic_global_lookup(function: FunctionType) -> bool:
    """Whether `function` may look up a global by a string, as in `globals()[name]`, which cloudpickle misses."""
    names = get_referenced_names(function.__code__)
    return _is_user_function(function) and ("globals" in names or {"sys", "modules"} <= names)


def _copy_without_annotations(function: FunctionType) -> FunctionType:
    copy = FunctionType(
        function.__code__, function.__globals__, argdefs=function.__defaults__, closure=function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
