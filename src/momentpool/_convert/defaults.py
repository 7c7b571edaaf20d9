"""The strength that `convert` and `momentpool.lab` use when none is given."""

import re

from torch import nn

PAPER_STRENGTH = 1.0
NORMALIZED_MODEL_STRENGTH = 0.25  # selected on validation data: see docs/accuracy.md

# Matched by name, because FrozenBatchNorm2d and many LayerNorm2d classes do not derive from PyTorch's.
_NORMALIZATION_CLASS_PATTERN = re.compile("(batch|group|layer|instance)_?norm", re.IGNORECASE)


def get_default_strength(model: nn.Module, *modes: str) -> float:
    """Return 0.25 for a model with batch, group, layer or instance normalization, and 1 otherwise.

    Return 1 if `modes` includes `"nearest"`, which allows no fractional strength.
    """
    classes = {base for module in model.modules() for base in type(module).__mro__}
    has_normalization = any(_NORMALIZATION_CLASS_PATTERN.search(base.__name__) for base in classes)
    return NORMALIZED_MODEL_STRENGTH if has_normalization and "nearest" not in modes else PAPER_STRENGTH
