"""Stores a module's strength, and keeps it consistent with the module's state dict entries.

The strength is a Python float and not a buffer, because loaders, DDP and Opacus treat every buffer as a weight.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeGuard

import torch
from torch import Tensor, nn

from ._errors import PoolingError
from ._module_internals import ModuleWithCallbacks
from ._state_dict import (
    CONFIG_KEY,
    KEYS,
    STRENGTH_KEY,
    ZERO_STRENGTH_FLAG,
    PoolingConfig,
    decode_config,
    decode_strength,
    encode_config,
)
from ._torch_compat import get_buffer_slots, get_state_dict_metadata


def _create_tensor(values: float | list[int], device: torch.device | str = "cpu") -> Tensor:
    """Return a float32 tensor that can be updated in place later, even if inference mode is active now."""
    with torch.inference_mode(mode=False):
        if isinstance(values, list):
            return torch.tensor(values, dtype=torch.float32, device=device)
        return torch.full((), values, dtype=torch.float32, device=device)


class _StateDictEntries:
    """The tensors that `state_dict()` returns. `torch.distributed.checkpoint.load` and EMA write to them in place."""

    def __init__(self, config: PoolingConfig, strength: float) -> None:
        self.config = config
        self.tensors = {CONFIG_KEY: _create_tensor(encode_config(config)), STRENGTH_KEY: _create_tensor(strength)}
        self.applied_values = self.read_values()

    def read_values(self) -> list[object]:
        """Return the tensors' values, omitting fake tensors, which have none.

        Writes are detected by comparing values, because a write through `.data` changes no version counter.
        """
        return [tensor.tolist() for tensor in self.tensors.values() if type(tensor) is Tensor]


class StrengthState:
    """The strength as a float, and as tensors that compiled code and CUDA graphs read in place of a constant."""

    def __init__(self, value: float, device: torch.device | str = "cpu") -> None:
        self.value = value
        self.tensor = _create_tensor(value, device)  # on the module's device
        self.other_tensors: dict[torch.device, Tensor] = {}  # on the devices of other inputs
        self.state_dict_entries: _StateDictEntries | None = None

    def set_value(self, value: float) -> None:
        """Set the float, and update every tensor in place."""
        self.value = value
        for tensor in (self.tensor, *self.other_tensors.values()):
            tensor.fill_(value)

    def move_to(self, device: torch.device) -> None:
        """Make `device` the module's device, unless it is the meta device, which stores no values."""
        if device.type == "meta" or device == self.tensor.device:
            return
        tensor = self.get_tensor(device)
        del self.other_tensors[device]
        self.other_tensors[self.tensor.device] = self.tensor  # a captured CUDA graph may still read it
        self.tensor = tensor

    def get_tensor(self, device: torch.device) -> Tensor:
        """Return the strength tensor on `device`, creating it on first use."""
        if device == self.tensor.device:
            return self.tensor
        if device not in self.other_tensors:
            # A graph would capture the initialization, and each replay would then reset the strength.
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                raise PoolingError(
                    f"the pooling module must be on {device} before a CUDA graph is captured, but it is on "
                    f"{self.tensor.device}. Move the module, or call it once before the capture"
                )
            self.other_tensors[device] = _create_tensor(self.value, device)
        return self.other_tensors[device]


class _InitializedTensor(Tensor):
    """A tensor whose `empty_like` is a copy: transformers assigns that to each entry that a checkpoint lacks."""

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        plain_args = tuple(arg.as_subclass(Tensor) if isinstance(arg, cls) else arg for arg in args)
        result = Tensor.__torch_function__(function, (Tensor,), plain_args, kwargs)
        return result.copy_(plain_args[0]) if function is torch.empty_like else result


def _create_entry_property(key: str) -> property:
    """Return a property that exposes the state dict entry `key` as an attribute, as a buffer would be."""

    def get_entry(module: "StrengthModule") -> Tensor:
        assigned_entry = get_buffer_slots(module)[key]
        if assigned_entry is not None:
            return assigned_entry
        entries = _StateDictEntries(module._momentpool_get_config(), module._momentpool_record.value)
        return entries.tensors[key].as_subclass(_InitializedTensor)

    return property(get_entry)


class StrengthModule(ModuleWithCallbacks):
    """The base of every module that has a strength. Its names have a prefix because users' classes inherit them.

    transformers and accelerate bypass `load_state_dict`, and assign each entry as a buffer. So each key has a buffer
    slot that holds None, which `buffers()` skips. `apply_pending_writes` validates and clears an assigned slot.
    """

    _momentpool_record: StrengthState
    momentpool_config__convert_the_model_before_loading = _create_entry_property(CONFIG_KEY)
    momentpool_strength__convert_the_model_before_loading = _create_entry_property(STRENGTH_KEY)

    def _momentpool_get_config(self) -> PoolingConfig:
        raise NotImplementedError

    def _momentpool_load_config(self, config: PoolingConfig) -> None:
        """Apply the stored `config.converts_global_calls`, which affects only modules with converted calls."""

    def __getstate__(self) -> dict[str, object]:
        """Store the strength as a float, and its device as a tensor, so that a pickle names no private class."""
        strength = get_strength(self)
        state = dict(super().__getstate__())
        state["_momentpool_record"] = strength
        state["_momentpool_tensor"] = self._momentpool_record.tensor
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # Earlier pickles hold the tensor as a buffer, and the earliest have no strength.
        legacy_tensor = get_buffer_slots(self).get(STRENGTH_KEY)
        tensor = vars(self).pop("_momentpool_tensor", legacy_tensor)
        strength = min(state.get("_momentpool_record", 1.0), 1.0)
        add_strength(self, strength)
        if tensor is not None:
            self._momentpool_record.move_to(tensor.device)

    def train(self, mode: bool = True) -> Self:
        """Set the training mode, and apply pending writes, which a compiled `forward` cannot do."""
        if not torch.compiler.is_compiling():
            apply_pending_writes(self)
        return super().train(mode)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield the buffers and, with `recurse=False`, the state dict entries.

        `torch.distributed.checkpoint.state_dict` adds DDP's prefix only to keys that `recurse=False` lists.
        """
        yield from super().named_buffers(prefix, recurse, remove_duplicate)
        if not recurse and self._momentpool_record.value > 0:
            for key in KEYS:
                if get_buffer_slots(self)[key] is None:
                    qualified_key = f"{prefix}.{key}" if prefix else key
                    yield qualified_key, getattr(self, key)

    def _momentpool_before_apply(self, transform: Callable[[Tensor], Tensor]) -> None:
        """Follow only a change of device: `half()` must not round the strength, nor `to_empty()` discard it."""
        apply_pending_writes(self)
        state = self._momentpool_record
        state.move_to(transform(state.tensor.clone()).device)

    def _momentpool_before_save(self) -> None:
        _apply_assigned_entries(self)

    def _momentpool_after_save(self, state_dict: dict[str, Tensor], prefix: str) -> None:
        """Add the config and strength entries, or only a metadata flag if the strength is 0."""
        state = self._momentpool_record
        if state.value == 0:
            metadata = get_state_dict_metadata(state_dict).get(prefix.removesuffix("."), {})
            metadata[ZERO_STRENGTH_FLAG] = True
            return
        config = self._momentpool_get_config()
        if state.state_dict_entries is None or state.state_dict_entries.config != config:
            state.state_dict_entries = _StateDictEntries(config, state.value)
        for key, tensor in state.state_dict_entries.tensors.items():
            # safetensors rejects aliased entries, which a module with two names would produce.
            is_duplicate = any(tensor is entry for entry in state_dict.values())
            state_dict[prefix + key] = tensor.clone() if is_duplicate else tensor

    def _momentpool_before_load(
        self, state_dict: dict[str, Tensor], prefix: str, metadata: Mapping[str, object]
    ) -> list[str]:
        """Load the config and strength entries. An unconverted model's state dict leaves the strength unchanged."""
        _apply_assigned_entries(self)
        config_entry = state_dict.pop(prefix + CONFIG_KEY, None)
        strength_entry = state_dict.pop(prefix + STRENGTH_KEY, None)
        try:
            _load_entries(self, config_entry, strength_entry)
        except PoolingError as error:
            module_name = prefix.removesuffix(".") or type(self).__name__
            return [f"Cannot load the pooling module {module_name!r}: {error}."]
        if strength_entry is not None:
            self._momentpool_record.state_dict_entries = None
        elif metadata.get(ZERO_STRENGTH_FLAG):
            write_strength(self, 0.0)
        return []


def add_strength(module: StrengthModule, value: float, device: torch.device | str = "cpu") -> None:
    """Initialize the strength of `module` to a validated `value`, replacing any previous state."""
    _clear_buffer_slots(module)
    module._momentpool_record = StrengthState(value, device)


def remove_strength(module: StrengthModule) -> None:
    """Delete the attributes that `add_strength` created."""
    for key in KEYS:
        del get_buffer_slots(module)[key]
    del module._momentpool_record


def get_strength(module: StrengthModule) -> float:
    """Return the strength, after applying pending writes."""
    apply_pending_writes(module)
    return module._momentpool_record.value


def get_forward_strength(module: StrengthModule) -> float:
    """Return the strength, but leave assigned entries in their slots: `torch.func.functional_call` removes them."""
    slots = get_buffer_slots(module)
    if slots[STRENGTH_KEY] is None:
        state = module._momentpool_record
        has_no_pending_writes = slots[CONFIG_KEY] is None and state.state_dict_entries is None
        return state.value if has_no_pending_writes else get_strength(module)
    _, strength = _decode_entries(module, slots[CONFIG_KEY], slots[STRENGTH_KEY])
    return strength


def write_strength(module: StrengthModule, value: float) -> None:
    """Set the strength to a validated `value`. State dicts that were returned earlier keep the previous value."""
    apply_pending_writes(module)
    module._momentpool_record.state_dict_entries = None
    module._momentpool_record.set_value(value)


def apply_pending_writes(module: StrengthModule) -> None:
    """Validate and load entries that were assigned to `module` as buffers, or modified in place in its state dict."""
    _apply_assigned_entries(module)
    entries = module._momentpool_record.state_dict_entries
    if entries is not None and entries.read_values() != entries.applied_values:
        _load_entries(module, entries.tensors[CONFIG_KEY], entries.tensors[STRENGTH_KEY])
        entries.applied_values = entries.read_values()


def _apply_assigned_entries(module: StrengthModule) -> None:
    """Validate and load entries that were assigned to `module` as buffers, and clear their slots."""
    slots = get_buffer_slots(module)
    config_entry = slots[CONFIG_KEY]
    strength_entry = slots[STRENGTH_KEY]
    if config_entry is None and strength_entry is None:
        return
    _load_entries(module, config_entry, strength_entry)
    _clear_buffer_slots(module)
    module._momentpool_record.state_dict_entries = None
    if strength_entry is not None and not strength_entry.is_cpu:
        module._momentpool_record.move_to(strength_entry.device)


def _clear_buffer_slots(module: nn.Module) -> None:
    get_buffer_slots(module).update(dict.fromkeys(KEYS))


def _load_entries(module: StrengthModule, config_entry: Tensor | None, strength_entry: Tensor | None) -> None:
    config, strength = _decode_entries(module, config_entry, strength_entry)
    module._momentpool_load_config(config)
    module._momentpool_record.set_value(strength)


def _decode_entries(
    module: StrengthModule, config_entry: Tensor | None, strength_entry: Tensor | None
) -> tuple[PoolingConfig, float]:
    """Return the stored config and strength, or the module's own where an entry is absent.

    Raises:
        PoolingError: If an entry is invalid, or has a different method or mode than `module`.
    """
    module_config = module._momentpool_get_config()
    if _has_data(config_entry):
        stored_config = decode_config(config_entry)
    elif _has_data(strength_entry):  # the legacy format stores only the strength
        stored_config = module_config._replace(converts_global_calls=True)
    else:
        stored_config = module_config
    if stored_config.format_keywords() != module_config.format_keywords():
        raise PoolingError(
            f"the state dict has {stored_config.format_keywords()}, "
            f"but the module has {module_config.format_keywords()}. "
            "Pass the stored settings to convert, or use momentpool.load_converted_state_dict"
        )
    strength = module._momentpool_record.value
    if _has_data(strength_entry):
        strength = decode_strength(strength_entry, module_config, current_strength=strength)
    return stored_config, strength


def _has_data(entry: Tensor | None) -> TypeGuard[Tensor]:
    """Return whether `entry` is present and not on the meta device. An invalid entry may not be a tensor."""
    return entry is not None and not getattr(entry, "is_meta", False)
