"""The paper's experiments and published errors, and the additional experiments that `momentpool reproduce` runs."""

from dataclasses import replace
from typing import NamedTuple

from ..config import recipes
from ..config.recipes import Lrn, Recipe
from ..errors import LabError
from ..serialization.results import Job

VALIDATION_IMAGE_COUNT = 5000
QUICK_TRAIN_IMAGE_COUNT = 5000
QUICK_TEST_IMAGE_COUNT = 1000
QUICK_EPOCHS = 4
# Stored in the notes of results.json, where `write_summary_page` looks for this exact text.
QUICK_RUN_NOTE = (
    f"QUICK FORM: {QUICK_EPOCHS} epochs on {QUICK_TRAIN_IMAGE_COUNT:,} images, from one seed. It shows that everything "
    "runs, and its errors cannot be compared with the paper's."
)
_MAIN_POOLS = ("max", "avg", "moment", "stochastic")
_TUNING_GROUP = "choices"


class PaperErrors(NamedTuple):
    """Error rates in percent, or None where the paper gives none."""

    train: float | None = None
    test: float | None = None


# By experiment and pooling, from tables 4, 2 and 6 and figure 4 of Yin, Su and Li (2016).
PAPER_ERRORS = {
    "mnist": {
        "avg": PaperErrors(train=0.05, test=1.51),
        "max": PaperErrors(train=0.02, test=1.07),
        "moment": PaperErrors(train=0.10, test=0.93),
    },
    "cifar10": {
        "avg": PaperErrors(train=10.40, test=19.11),
        "max": PaperErrors(train=0.00, test=19.38),
        "moment": PaperErrors(train=6.00, test=17.24),
    },
    "cifar100": {
        "avg": PaperErrors(train=27.00, test=47.03),
        "max": PaperErrors(train=1.00, test=49.64),
        "moment": PaperErrors(train=14.00, test=45.38),
    },
    "cifar10-short": {"moment": PaperErrors(test=20.57)},
}


def get_paper_errors(experiment_name: str, pool: str) -> PaperErrors:
    return PAPER_ERRORS.get(experiment_name, {}).get(pool, PaperErrors())


class Experiment(NamedTuple):
    """One recipe on one dataset, trained with each of `pools` for each seed."""

    name: str  # also its path within the output directory
    title: str
    dataset_name: str
    recipe: Recipe
    pools: tuple[str, ...]
    seed_count: int = 1

    @property
    def group(self) -> str:
        """The name that selects this experiment in `--only`."""
        return self.name.partition("/")[0]

    @property
    def is_tuning(self) -> bool:
        """Whether this experiment tries a hyperparameter setting, and so is evaluated on validation images."""
        return self.group == _TUNING_GROUP

    @property
    def jobs(self) -> list[Job]:
        return [Job(pool, seed) for seed in range(self.seed_count) for pool in self.pools]

    def make_quick_version(self) -> "Experiment":
        """Return the experiment that `--quick` runs: one seed of `QUICK_EPOCHS` epochs."""
        stepsize = QUICK_EPOCHS - 1 if self.recipe.stepsize else 0
        return self._replace(recipe=replace(self.recipe, epochs=QUICK_EPOCHS, stepsize=stepsize), seed_count=1)


_SHORT_RECIPE = replace(recipes.CIFAR10, epochs=24, stepsize=20)
_SHORT_MODERN_RECIPE = replace(recipes.MODERN_CIFAR, epochs=7, lr=0.4, crop=0)

_LRN_TUNING_EXPERIMENTS = [
    Experiment(
        name=f"{_TUNING_GROUP}/lrn-{lrn}-decay-{multiplier}",
        title=f"LRN {lrn}, last layer's weight decay x{multiplier}",
        dataset_name="cifar10",
        recipe=replace(_SHORT_RECIPE, lrn=lrn, last_decay_mult=multiplier),
        pools=("max", "moment"),
    )
    for lrn in (Lrn.ACROSS, Lrn.WITHIN)
    for multiplier in (1, 250)
]
_MODERN_TUNING_EXPERIMENTS = [
    Experiment(
        name=f"{_TUNING_GROUP}/modern-{epochs}-lr-{lr}-crop-{crop}",
        title=f"modern, {epochs} epochs, learning rate {lr}, crop {crop}",
        dataset_name="cifar10",
        recipe=replace(recipes.MODERN_CIFAR, epochs=epochs, lr=lr, crop=crop),
        pools=("moment",),
    )
    for epochs, lr, crop in [(7, 0.1, 0), (7, 0.4, 0), (7, 0.4, 2), (50, 0.1, 4), (50, 0.4, 4)]
]

EXPERIMENTS = [
    Experiment("mnist", "MNIST (table 4)", "mnist", recipes.MNIST, _MAIN_POOLS, seed_count=3),
    Experiment("cifar10", "CIFAR-10 (table 2)", "cifar10", recipes.CIFAR10, _MAIN_POOLS, seed_count=3),
    Experiment("cifar100", "CIFAR-100 (table 6)", "cifar100", recipes.CIFAR100, _MAIN_POOLS),
    Experiment(
        name="cifar10-short",
        title="CIFAR-10, stepsize 20 (figure 4)",
        dataset_name="cifar10",
        recipe=_SHORT_RECIPE,
        pools=(*_MAIN_POOLS, "moment-nearest", "moment-bilinear"),
        seed_count=3,
    ),
    Experiment(
        name="modern-short",
        title="CIFAR-10, modern recipe, short",
        dataset_name="cifar10",
        recipe=_SHORT_MODERN_RECIPE,
        pools=("max", "moment"),
        seed_count=3,
    ),
    Experiment("modern", "CIFAR-10, modern recipe", "cifar10", recipes.MODERN_CIFAR, ("max", "moment"), seed_count=2),
    *_LRN_TUNING_EXPERIMENTS,
    *_MODERN_TUNING_EXPERIMENTS,
]
EXPERIMENTS_BY_NAME = {experiment.name: experiment for experiment in EXPERIMENTS}
EXPERIMENT_GROUPS = list(dict.fromkeys(experiment.group for experiment in EXPERIMENTS))


def select_experiments(only: str, *, quick: bool) -> list[Experiment]:
    """Return the experiments of the comma-separated groups in `only`.

    An empty `only` selects all but the tuning experiments, whose outcome is already in the recipes.
    """
    default_groups = [group for group in EXPERIMENT_GROUPS if group != _TUNING_GROUP]
    groups = [group.strip() for group in only.split(",")] if only else default_groups
    experiments = []
    for group in dict.fromkeys(groups):
        if group not in EXPERIMENT_GROUPS:
            raise LabError(f"Each name in --only must be one of {', '.join(EXPERIMENT_GROUPS)}, but got {group!r}.")
        experiments += [experiment for experiment in EXPERIMENTS if experiment.group == group]
    return [experiment.make_quick_version() for experiment in experiments] if quick else experiments
