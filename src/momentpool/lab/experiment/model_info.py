"""Builds a recipe's model once before training, to get its default strength and to detect later changes to it."""

import hashlib
import re
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from ..._convert.defaults import get_default_strength
from ..config.recipes import Recipe
from ..data.dataset import Dataset
from ..errors import add_error_context
from ..nets.architectures import build_model
from ..nets.custom import import_model_factory
from .fingerprint import Fingerprint, compute_fingerprint
from .inputs import Digests, record_inputs


class ModelInfo(NamedTuple):
    """Properties of the model with max pooling. Output directories store `layers_hash` and `fingerprint.digest`."""

    default_strength: float  # the one that `convert` chooses
    layers_hash: str
    fingerprint: Fingerprint | None  # of a custom --model's code; None for a built-in or timm model
    input_digests: Digests  # of the files that building and calling a custom --model reads


def inspect_model(recipe: Recipe, dataset: Dataset, model_version: str | None) -> ModelInfo:
    """Return the `ModelInfo` of the recipe's model. `model_version` replaces the fingerprint of a custom --model."""
    generator = torch.Generator()
    untrained_recipe = replace(recipe, pretrained=False)  # the same layers, without loading weights
    build = partial(
        build_model, untrained_recipe, "max", dataset.train.images.shape[1:], dataset.class_count, generator
    )
    fingerprint = None
    input_digests: Digests = {}
    with torch.random.fork_rng(devices=[]):
        if not recipe.model or recipe.timm_name:
            model = build()
        elif model_version:
            model = build()
            fingerprint = Fingerprint(model_version)
        else:
            # Seeded as in `build_model`, because random tensors that the import creates are part of the fingerprint.
            torch.default_generator.manual_seed(generator.initial_seed())
            with add_error_context(f"--model {recipe.model} could not be imported"):
                factory = import_model_factory(recipe)
            with record_inputs(factory, compute_fingerprint(factory).strings) as input_digests:
                model = build()
            module_classes = list(dict.fromkeys(type(module) for module in model.modules()))
            fingerprint = compute_fingerprint((factory, module_classes))
    return ModelInfo(get_default_strength(model), _hash_layers(model), fingerprint, input_digests)


def _hash_layers(model: torch.nn.Module) -> str:
    description = re.sub(r" at 0x\w+", "", repr(model))  # addresses differ between processes
    return hashlib.sha256(description.encode()).hexdigest()
