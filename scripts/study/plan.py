"""The tasks, the pooling configs and the seeds. Those of each task were fixed before its test data was evaluated."""

from collections.abc import Callable
from functools import partial
from itertools import chain, product
from typing import NamedTuple

from .stage import StageConfig
from .tasks.digits import run_digits
from .tasks.membranes import run_membranes
from .tasks.photos import run_small_cifar, run_trashnet, run_trashnet_fine_tuning
from .tasks.series import run_series

_FIRST_SEEDS = {"tune": 0, "choose": 10, "test": 100}  # so that no two stages share a seed
STAGES = list(_FIRST_SEEDS)

# One config of each family is selected, for all the tasks together. No family has more configs than max pooling's grid.
CONFIGS_BY_FAMILY = {
    "dropout": ["max:dropout=0.2", "max:dropout=0.5"],
    "stochastic": ["stochastic", "stochastic:strength=0.5:ramp=1"],
    "moment": ["moment", "moment:ramp=1", "moment:strength=0.5", "moment:strength=0.5:ramp=1", "moment:strength=0.25"],
}
CANDIDATE_CONFIGS = ["max", *chain.from_iterable(CONFIGS_BY_FAMILY.values())]
# See variants.py. These need the study's own training loop. max:window=3 is the control for the wider window.
VARIANT_CONFIGS = [
    "moment:only=first",
    "moment:only=last",
    "max:window=3",
    "moment:strength=0.5:window=3",
    "moment:mean_gradient=true",
    "moment:strength=0.5:mean_gradient=true",
    "moment:samples=8",
    "moment:refit=true",
]
ALWAYS_TESTED_CONFIGS = ["max", "avg", "moment"]


class HyperparameterGrid(NamedTuple):
    """The values of which the "tune" stage tries every combination, with max pooling."""

    learning_rates: tuple[float, ...]
    weight_decays: tuple[float, ...]


class Task(NamedTuple):
    """A dataset and a model on which the poolings are compared."""

    name: str  # also its subdirectory of the output directory
    title: str
    run_stage: Callable[[StageConfig], None]
    data_subdirectory: str
    grid: HyperparameterGrid
    seed_counts: dict[str, int]  # by stage
    includes_variants: bool = False
    includes_noise_metric: bool = False  # whether its error under pixel noise counts as another task

    def get_seeds(self, stage: str) -> range:
        first_seed = _FIRST_SEEDS[stage]
        return range(first_seed, first_seed + self.seed_counts[stage])

    @property
    def tuning_configs(self) -> list[str]:
        """The pooling configs of the "tune" stage."""
        combinations = product(self.grid.learning_rates, self.grid.weight_decays)
        return [f"max:lr={lr:g}:weight_decay={weight_decay:g}" for lr, weight_decay in combinations]

    @property
    def candidate_configs(self) -> list[str]:
        """The pooling configs of the "choose" stage."""
        return CANDIDATE_CONFIGS + VARIANT_CONFIGS if self.includes_variants else CANDIDATE_CONFIGS


_ADAMW_GRID = HyperparameterGrid(learning_rates=(0.001, 0.003, 0.01, 0.03), weight_decays=(0.01, 0.3))
_SGD_GRID = HyperparameterGrid(learning_rates=(0.03, 0.1, 0.3), weight_decays=(0.0005, 0.005))

TASKS = [
    Task(
        name="series",
        title="Time series, linear head",
        run_stage=run_series,
        data_subdirectory="ucr",
        grid=_ADAMW_GRID,
        seed_counts={"tune": 1, "choose": 2, "test": 3},
        includes_variants=True,
    ),
    Task(
        name="series-averaged",
        title="Time series, averaging head",
        run_stage=partial(run_series, global_average_pooling=True),
        data_subdirectory="ucr",
        grid=_ADAMW_GRID,
        seed_counts={"tune": 1, "choose": 2, "test": 3},
    ),
    Task(
        name="digits",
        title="Spoken digits",
        run_stage=run_digits,
        data_subdirectory="spoken-digits",
        grid=_ADAMW_GRID,
        seed_counts={"tune": 2, "choose": 3, "test": 8},
        includes_variants=True,
    ),
    Task(
        name="membranes",
        title="Membranes",
        run_stage=run_membranes,
        data_subdirectory="membranes",
        grid=_ADAMW_GRID,
        seed_counts={"tune": 2, "choose": 3, "test": 8},
        includes_variants=True,
    ),
    Task(
        name="small-cifar",
        title="Small CIFAR-10",
        run_stage=run_small_cifar,
        data_subdirectory="cifar-10-batches-bin",
        grid=_SGD_GRID,
        seed_counts={"tune": 1, "choose": 2, "test": 5},
        includes_noise_metric=True,
    ),
    Task(
        name="trashnet",
        title="TrashNet",
        run_stage=run_trashnet,
        data_subdirectory="trashnet",
        grid=_SGD_GRID,
        seed_counts={"tune": 1, "choose": 0, "test": 5},
    ),
    Task(
        name="trashnet-fine-tuned",
        title="TrashNet, fine-tuned",
        run_stage=run_trashnet_fine_tuning,
        data_subdirectory="trashnet",
        grid=HyperparameterGrid(learning_rates=(0.001, 0.003, 0.01), weight_decays=(0.01, 0.3)),
        seed_counts={"tune": 1, "choose": 0, "test": 5},
    ),
]
