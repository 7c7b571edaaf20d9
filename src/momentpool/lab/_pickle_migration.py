"""Lets whole-model pickles from earlier versions load.

A pickle stores each class and hook as a module path and a name. `_CURRENT_NAMES` maps those that have since changed
to their current location. After moving or renaming anything that a model or a `TrainedModel` references, add it here.
"""

import importlib
import pkgutil
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

_PACKAGE = "momentpool.lab"

_ARCHITECTURE_NAMES = {
    "FlattenKeepingLayout": "nets.architectures:FlattenKeepingLayout",
    "ReluThenPool": "nets.architectures:ReluThenPool",
}
_CUSTOM_MODEL_NAMES = {
    "_DefaultLayout": "nets.custom:_DefaultLayout",
    "_in_default_layout_for_backward": "nets.custom:_make_input_contiguous",
}
_RECIPE_NAMES = {
    name: f"config.recipes:{name}" for name in ("Lrn", "Net", "Optimizer", "Pixels", "Recipe", "Resize", "Schedule")
}

# {stored module: {stored name: "current module:current name"}}, with modules relative to `_PACKAGE`.
_CURRENT_NAMES = {
    # The flat layout of the first release.
    "batches": {"Normaliser": "nets.normalizer:Normalizer"},
    "fourier_conv": {"FourierConv2d": "nets.fft_conv:FftConv2d"},
    "lrn": {"AcrossChannelLrn": "nets.lrn:AcrossChannelLrn", "WithinChannelLrn": "nets.lrn:WithinChannelLrn"},
    "nets": _ARCHITECTURE_NAMES,
    "own_model": _CUSTOM_MODEL_NAMES,
    "recipes": _RECIPE_NAMES,
    "results": {"Job": "serialization.results:Job"},
    # The later layout of version 0.1. Unpickling imports each parent package too.
    "data.pixels": {},
    "data.pixels.preparation": {
        "FirstPreparation": "data.images.preprocess:LegacyPreprocessing",
        "Preparation": "data.images.preprocess:Preprocessing",
    },
    "data.pixels.resizing": {"Resizing": "data.images.resizing:Resizing"},
    "data.pixels.scales": {"Scale": "data.images.intensity:IntensityRange"},
    "formats": {},
    "formats.results": {"Job": "serialization.results:Job"},
    "nets.building": _ARCHITECTURE_NAMES,
    "nets.dropout": {
        "LastLayerDropout": "nets.last_layer_dropout:LastLayerDropout",
        "_dropped": "nets.last_layer_dropout:_apply_dropout",
    },
    "nets.fourier_conv": {"FourierConv2d": "nets.fft_conv:FftConv2d"},
    "nets.normaliser": {"Normaliser": "nets.normalizer:Normalizer"},
    "nets.own": _CUSTOM_MODEL_NAMES,
    "nets.swapping": {
        "_count_examples": "nets.trial_hooks:count_examples",
        "_draw_in_step": "nets.trial_hooks:advance_rng",
        "_note_call": "nets.trial_hooks:record_call",
    },
    "settings": {},
    "settings.recipes": _RECIPE_NAMES,
}
_EXISTING_MODULES = ("nets",)  # now a package, whose `__init__` imports nothing


def register_legacy_modules() -> None:
    """Make every stored module importable, with a `__getattr__` that imports a name's target on first access."""
    for stored_module in _CURRENT_NAMES:
        module_name = f"{_PACKAGE}.{stored_module}"
        if stored_module in _EXISTING_MODULES:
            module = importlib.import_module(module_name)
        else:
            module = module_from_spec(ModuleSpec(module_name, loader=None))
            sys.modules[module_name] = module
        vars(module)["__getattr__"] = partial(_resolve_stored_name, stored_module)


def _resolve_stored_name(stored_module: str, name: str) -> object:
    current_name = _CURRENT_NAMES[stored_module].get(name)
    if current_name is None:
        raise AttributeError(f"module '{_PACKAGE}.{stored_module}' has no attribute {name!r}")
    return pkgutil.resolve_name(f"{_PACKAGE}.{current_name}")
