"""The format of results.json, and the file names in an output directory. docs/cli.md describes both."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..data.dataset import Dataset
from ..filesystem import path_exists
from ..validation import get_evaluation_split_name
from .read_errors import check_format_version, translate_read_errors

FORMAT_VERSION = 2
RESULTS_FILE = "results.json"
PENDING_RESULTS_FILE = "results.pending.json"  # the latest results, until they can replace results.json
REPORT_FILE = "report.html"
MODELS_DIRECTORY = "models"
CHECKPOINTS_DIRECTORY = "checkpoints"
ARCHIVE_FILE_PATTERN = "*-seed*.safetensors"  # matches every `Job.file_name`

_MIN_IMBALANCE_RATIO = 3  # of the largest class to the smallest, from which the metric is the balanced error

Results = dict[str, Any]
Record = dict[str, Any]  # an item of results["runs"] or results["diverged"]
Settings = dict[str, Any]  # results["settings"], which all runs in a directory share


class Job(NamedTuple):
    """Identifies one run of an experiment. Users' pickles may name this class, its fields and its module."""

    pool: str  # the name of a pooling config, with its settings
    seed: int

    def __str__(self) -> str:
        return f"{self.pool}, seed {self.seed}"

    @property
    def file_name(self) -> str:
        """The name of the run's model file and of its checkpoint. Windows allows no colon in it."""
        return f"{self.pool.replace(':', '+')}-seed{self.seed}.safetensors"

    @staticmethod
    def parse_pool(file_name: str) -> str:
        """Return the `pool` of the job that has this `file_name`."""
        return file_name.rpartition("-seed")[0].replace("+", ":")


def list_jobs(records: list[Record]) -> list[Job]:
    """Return the job of each record."""
    return [Job(record["pool"], record["seed"]) for record in records]


def list_finished_jobs(results: Results) -> list[Job]:
    """Return the jobs that need no more training, including those that diverged."""
    return list_jobs(results["runs"] + results["diverged"])


def create_comparison_results(dataset: Dataset, settings: Settings) -> Results:
    """Return the results of a comparison that has no runs yet."""
    labels_by_fold = dataset.list_test_labels()
    data = {
        "name": dataset.name,
        "credit": dataset.attribution,
        "classes": dataset.class_count,
        "class_names": list(dataset.class_names),
        "notes": list(dataset.notes),
        "fingerprint": dataset.fingerprint,
        "scored_on": get_evaluation_split_name(dataset),
        "train_images": len(dataset.train),
        "test_images": len(dataset.test),
        "leak": dataset.leakage_clause,
        "folds": [len(labels) for labels in labels_by_fold],
    }
    class_sizes = np.bincount(np.append(dataset.train.labels, dataset.test.labels))
    if class_sizes.max() >= _MIN_IMBALANCE_RATIO * class_sizes[class_sizes > 0].min():
        data["test_labels"] = [labels.tolist() for labels in labels_by_fold]
    groups_by_fold = dataset.list_test_groups()
    if any(len(np.unique(groups)) < len(groups) for groups in groups_by_fold):
        data["test_groups"] = [groups.tolist() for groups in groups_by_fold]
    return _create_results(data, settings)


def create_trial_results(name: str, metric: str, settings: Settings, group_indices: list[int] | None) -> Results:
    """Return the results of a trial that has no runs yet."""
    data: dict[str, object] = {"name": name, "metric": metric, "scored_on": "test", "notes": [], "leak": ""}
    if group_indices is not None:
        data["test_groups"] = [group_indices]
    return _create_results(data, settings)


def _create_results(data: dict[str, object], settings: Settings) -> Results:
    return {
        "format_version": FORMAT_VERSION,
        "command": "",
        "data": data,
        "settings": settings,
        "runs": [],
        "diverged": [],
    }


def is_trial(results: Results) -> bool:
    """Whether `results` comes from `trial` and not from `compare`."""
    return "metric" in results["data"]


def get_fold_sizes(results: Results) -> list[int]:
    """Return the number of test examples in each cross-validation fold."""
    if is_trial(results):
        return [len(results["runs"][0]["scores"])]
    return results["data"].get("folds") or [results["data"]["test_images"]]


def get_groups(results: Results, fold: int) -> np.ndarray:
    """Return the group index of each test example in `fold`. Without groups, each example is its own group."""
    groups_by_fold = results["data"].get("test_groups")
    if groups_by_fold:
        return np.array(groups_by_fold[fold])
    return np.arange(get_fold_sizes(results)[fold])


def serialize_results(results: Results) -> str:
    """Return indented JSON, with each list of numbers on one line."""
    return _format_json(results, line_break="\n") + "\n"


def _format_json(value: object, line_break: str) -> str:
    """Format `value` at the indentation that `line_break` ends with.

    `json.dumps` is several times slower with `indent`, and a run may hold 100,000 numbers.
    """
    inner_break = line_break + "  "
    if isinstance(value, dict) and value:
        items = [f"{inner_break}{json.dumps(key)}: {_format_json(item, inner_break)}" for key, item in value.items()]
        return "{" + ",".join(items) + line_break + "}"
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
        items = [inner_break + _format_json(item, inner_break) for item in value]
        return "[" + ",".join(items) + line_break + "]"
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def get_results_path(directory: Path) -> Path:
    """Return the path of the latest results, which is the pending file if there is one."""
    pending_path = directory / PENDING_RESULTS_FILE
    return pending_path if pending_path.exists() else directory / RESULTS_FILE


def read_results_if_present(directory: Path) -> Results | None:
    """Like `read_results`, but return None if `directory` has no results.json."""
    return read_results(directory) if path_exists(directory / RESULTS_FILE) else None


def read_results(directory: Path) -> Results:
    """Read the latest results in `directory`. Raises `LabError` if they are corrupt or have a newer format."""
    path = get_results_path(directory)
    with translate_read_errors(path, "results"):
        results = json.loads(path.read_bytes())
        check_format_version(path, results["format_version"], FORMAT_VERSION)
        list_finished_jobs(results)  # raises if a record lacks "pool" or "seed"
        return {**results, "settings": dict(results["settings"])}
