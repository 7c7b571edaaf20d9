"""Train a model with each pooling and compare the results: `cli` from a shell, `compare` and `trial` from Python."""

from ._pickle_migration import register_legacy_modules
from .api import Comparison, compare
from .errors import LabError
from .trial_api import Trial, trial

__all__ = ["Comparison", "LabError", "Trial", "compare", "trial"]

register_legacy_modules()
