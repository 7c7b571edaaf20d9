"""Models for `--model timm:NAME`, and the input that their pretrained weights expect."""

import functools
import importlib
from importlib.util import find_spec
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from ..._torch_compat import BatchNorm
from ..data.images.resizing import Resizing
from ..errors import LabError, add_error_context


class PretrainedConfig(NamedTuple):
    """The properties of a timm model that determine its preprocessing and default recipe."""

    image_size: int  # the input's height and width, in pixels
    mean: tuple[float, ...]  # per RGB channel, on a scale of 0 to 1
    std: tuple[float, ...]
    has_batch_norm: bool
    resizing: Resizing


def create_timm_model(name: str, **kwargs: object) -> nn.Module:
    """Call `timm.create_model`, and raise `LabError` if timm is missing or fails."""
    if not find_spec("timm"):
        raise LabError("--model timm:NAME needs timm: pip install timm")
    with add_error_context(f"--model timm:{name} could not be built"):
        return importlib.import_module("timm").create_model(name, **kwargs)


@functools.cache
def get_pretrained_config(name: str) -> PretrainedConfig:
    """Return the configuration of the timm model `name`, without downloading its weights."""
    with torch.random.fork_rng(devices=[]):
        model = create_timm_model(name)
    config = cast(dict[str, Any], model.pretrained_cfg)
    _, height, width = config["input_size"]
    # timm's "border" crop mode pads where the others crop. That is not implemented, so such images are stretched.
    resizing = Resizing(config["interpolation"], config["crop_pct"], keeps_aspect_ratio=config["crop_mode"] == "center")
    return PretrainedConfig(
        image_size=max(height, width),
        mean=config["mean"],
        std=config["std"],
        has_batch_norm=any(isinstance(layer, BatchNorm) for layer in model.modules()),
        resizing=resizing,
    )


def is_same_padded_max_pool(module: nn.Module) -> bool:
    """Return whether `module` is timm's `MaxPool2dSame`, without importing timm."""
    return type(module).__name__ == "MaxPool2dSame" and type(module).__module__.startswith("timm.")
