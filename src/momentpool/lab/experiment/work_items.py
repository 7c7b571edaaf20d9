"""The plan of an experiment, and the messages between its coordinator and its workers."""

from typing import NamedTuple

from ..config.recipes import Recipe
from ..data.dataset import Dataset
from ..serialization.archives import Archive
from ..serialization.results import Job, Record
from .model_info import ModelInfo


class ExperimentPlan(NamedTuple):
    """The dataset and the recipes of a comparison."""

    dataset: Dataset
    recipe: Recipe  # without the settings of any pooling config
    pooling_recipes: dict[str, Recipe]  # by the name of the pooling config
    model_info: ModelInfo | None = None  # required if `recipe.model` is set


class WorkItem(NamedTuple):
    """Tells a worker to start or continue a job."""

    job: Job
    checkpoint: Archive | None  # the state to resume from, if the job is new to the worker
    checkpoint_interval: float  # seconds, after which the worker pauses at the end of an epoch
    pending_count: int  # jobs that no worker has started


class PausedRun(NamedTuple):
    """A worker's reply when its job has epochs left."""

    job: Job
    checkpoint: Archive


class FinishedRun(NamedTuple):
    """A worker's reply when its job has completed or diverged."""

    job: Job
    record: Record
    model: Archive | None = None
    diverged: bool = False
