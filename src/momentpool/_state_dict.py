"""Encodes and decodes the two state dict entries of a pooling module whose strength is above 0.

Both are float32 tensors, so safetensors stores them, and averaging equal entries changes them only by rounding.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._backends import POOLING_METHODS
from ._backends.interface import validate_strength
from ._errors import PoolingError

# An unconverted model rejects these keys, and its error message quotes them.
CONFIG_KEY = "momentpool_config__convert_the_model_before_loading"
STRENGTH_KEY = "momentpool_strength__convert_the_model_before_loading"
KEYS = (CONFIG_KEY, STRENGTH_KEY)
# Stored in the state dict's metadata, which adds no key. It distinguishes strength 0 from an unconverted model.
ZERO_STRENGTH_FLAG = "momentpool_strength_is_zero"

_FLOAT32_TOLERANCE = 1e-4  # the rounding error of a weighted mean of thousands of state dicts


class PoolingConfig(NamedTuple):
    """The settings, other than the strength and the window, that determine a converted module's output."""

    method: str = "moment"
    mode: str = "sample"
    eval_mode: str = "expected"
    # True only for modules that were stored when calls=True also converted `F.max_pool1d(x, x.size(2))`.
    converts_global_calls: bool = False

    def format_keywords(self) -> str:
        """Return the method and modes as keyword arguments of `convert`."""
        return f"method={self.method!r}, mode={self.mode!r}, eval_mode={self.eval_mode!r}"


def _get_field_codes() -> dict[str, dict[str | bool, int]]:
    """Return the stored code of each value of each `PoolingConfig` field. Existing files depend on these codes."""
    mode_codes: dict[str | bool, int] = {"sample": 1, "expected": 2, "nearest": 3}
    return {
        "method": {name: method.state_dict_code for name, method in POOLING_METHODS.items()},
        "mode": mode_codes,
        "eval_mode": mode_codes,
        "converts_global_calls": {False: 1, True: 2},
    }


def encode_config(config: PoolingConfig) -> list[int]:
    """Return the stored code of each field of `config`."""
    field_codes = _get_field_codes()
    return [field_codes[field][value] for field, value in config._asdict().items()]


def decode_config(tensor: Tensor) -> PoolingConfig:
    """Return the config that `tensor` encodes. Raise PoolingError unless it holds valid codes, up to rounding."""
    field_codes = _get_field_codes()
    stored_codes = _read_entry(tensor, name="config", element_count=len(field_codes))
    tolerance = _get_tolerance(tensor.dtype)
    field_values = []
    for stored_code, codes in zip(stored_codes, field_codes.values(), strict=True):
        field_values += [value for value, code in codes.items() if abs(stored_code - code) <= tolerance * code]
    if len(field_values) == len(field_codes):
        config = PoolingConfig._make(field_values)
        if {config.mode, config.eval_mode} <= set(POOLING_METHODS[config.method].modes):
            return config
    raise PoolingError(
        f"the stored config must hold the integer codes of a method and its modes, but got {stored_codes}. "
        "State dicts of different methods or modes cannot be averaged"
    )


def decode_strength(tensor: Tensor, config: PoolingConfig, current_strength: float) -> float:
    """Return the validated strength in `tensor`, or `current_strength` if that rounds to it in the tensor's dtype."""
    (strength,) = _read_entry(tensor, name="strength", element_count=1)
    if tensor.is_floating_point() and strength == _round_to_dtype(current_strength, tensor.dtype):
        strength = current_strength
    elif tensor.dtype == torch.float32:
        strength = float(str(np.float32(strength)))  # 0.3, not 0.30000001192092896
    upper_tolerance = _get_tolerance(tensor.dtype)
    # A strength slightly below 1 is valid, except with "nearest", where it can only be a rounding error.
    lower_tolerance = upper_tolerance if "nearest" in (config.mode, config.eval_mode) else 1e-6
    if 1 - lower_tolerance <= strength <= 1 + upper_tolerance:
        return 1.0
    return validate_strength(strength, config.mode, config.eval_mode)


def _read_entry(entry: object, *, name: str, element_count: int) -> list[float]:
    """Return the elements of `entry`. Raise PoolingError unless it is a tensor with `element_count` of them."""
    if not isinstance(entry, Tensor) or entry.numel() != element_count:
        actual = f"shape {tuple(entry.shape)}" if isinstance(entry, Tensor) else type(entry).__name__
        raise PoolingError(f"the stored {name} must be a tensor with numel() == {element_count}, but got {actual}")
    return [float(element) for element in entry.reshape(-1).tolist()]


def _round_to_dtype(value: float, dtype: torch.dtype) -> float:
    return torch.tensor(value, dtype=dtype, device="cpu").item()


def _get_tolerance(dtype: torch.dtype) -> float:
    """Return the relative error that casting and averaging may introduce in an entry of this dtype."""
    if not dtype.is_floating_point:
        return 0.0
    return max(_FLOAT32_TOLERANCE, 2 * torch.finfo(dtype).eps)
