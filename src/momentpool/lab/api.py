"""`compare`, which notebooks and the CLI share. It imports the training code only after validating its arguments."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .config.defaults import check_overrides
from .config.pooling import parse_pooling_configs
from .config.precision import Precision
from .config.recipes import Overrides, SettingValue
from .data.builtin import BUILTIN_DATASETS, MNIST_SAMPLE_NAME
from .errors import validate_option
from .experiment.command_line import build_reproduction_command
from .filesystem import expand_user_path
from .report.console_summary import ExperimentResult, print_summary
from .serialization.results import Job

if TYPE_CHECKING:
    from .models import TrainedModel

DEFAULT_POOLS = ("max", "avg", "moment")
BUILTIN_DATASET_SEED_COUNT = 3
CUSTOM_DATASET_SEED_COUNT = 5


@dataclass(frozen=True, repr=False)
class Comparison(ExperimentResult):
    """The result of `compare`.

    Attributes:
        verdict: One sentence on whether the poolings differ significantly.
        advice: Which pooling to use, and how.
        results: The contents of results.json.
        folder: The output directory.
    """

    def model(self, pool: str | None = None, seed: int | None = None) -> "TrainedModel":
        """Load the trained model of one run.

        Args:
            pool: The run's pooling, with its settings if the directory has several configs of it. Default: moment
                pooling, or else the first.
            seed: The run's seed. Default: the lowest.

        Returns:
            The model, with its input normalization and class names.

        Raises:
            LabError: If the directory has no such run.

        Example:
            >>> model = compare("photos").model("moment", seed=1)  # doctest: +SKIP
        """
        from .models import load_model

        # The stored --model is safe to import: the caller of `compare` passed it, or the directory was refused.
        return load_model(self.folder, pool, seed, self.results["settings"]["model"])


def compare(
    data: str | Path = MNIST_SAMPLE_NAME,
    pools: str | Sequence[str] | None = None,
    seeds: int | None = None,
    ddp: bool = False,
    *,
    seed: int = 0,
    data_dir: str | Path | None = None,
    image_size: int | None = None,
    group: str | None = None,
    folds: bool | None = None,
    validation: int = 0,
    out: str | Path | None = None,
    model_version: str | None = None,
    device: str = "auto",
    precision: str = Precision.AUTO,
    **overrides: SettingValue | Callable[..., object] | None,
) -> Comparison:
    """Train an image classifier with each pooling and seed, and compare the test errors, as `momentpool compare` does.

    An `out` that already has runs is resumed, and only the missing runs are trained. `folds`, `precision` and the
    `overrides` then default to their stored values. `model` and the arguments that select the data must be repeated.

    Args:
        data: The name of a built-in dataset, or the path of a directory, a .zip, a table or an .npz.
        pools: Pooling names, as a sequence or separated by commas. Each may have settings, as in
            `"max,moment:strength=0.5"`. Default: max, avg and moment, or those in `out` if it has any others.
        seeds: The number of runs of each pooling. Default: 3 for a built-in dataset, and otherwise 5.
        ddp: Under torchrun, split each batch among the ranks, as `momentpool train` does. By default each rank trains
            different runs.
        seed: The first seed.
        data_dir: The directory that holds a built-in dataset. Default: the download cache.
        image_size: The height and width that custom images are resized to.
        group: The column, such as a patient ID, whose groups must not span the training and test splits, or "none".
        folds: Whether to test each seed on a different cross-validation fold, if the data has no test split.
            Default: True.
        validation: Evaluate on this many held-out training images instead of the test split.
        out: The output directory. Default: a new one under runs/.
        model_version: Replaces the fingerprint of a custom `model`, to resume after a harmless change to its code.
        device: "auto", or a torch device such as "cpu" or "cuda:1".
        precision: The training dtype: "auto", "float32" or "bfloat16".
        **overrides: Any field of `Recipe`, such as `epochs=5`, `lr=0.01` or `flip=True`. `model` may also be an
            importable function or class.

    Returns:
        The verdict, the results and the trained models. A run that diverges is listed in `results["diverged"]`.

    Raises:
        LabError: If an argument or the data is invalid, or `out` holds runs with other settings.

    Example:
        >>> comparison = compare("photos", pools="max,moment", epochs=5, out="runs/photos")  # doctest: +SKIP
        >>> print(comparison.verdict)  # doctest: +SKIP
    """
    output_directory = expand_user_path(out)
    pooling_configs = parse_pooling_configs(resolve_default_pools(out, DEFAULT_POOLS) if pools is None else pools)
    _validate_counts(seeds=seeds, seed=seed, validation=validation, image_size=image_size)
    if folds is not None:
        validate_option("folds", folds, bool)
    given_overrides = _normalize_overrides(overrides)
    model_name = check_overrides(given_overrides, pooling_configs).model
    source = _get_data_source(data)

    from .experiment.planning import DataOptions, plan_comparison
    from .experiment.resume import check_settings_match, read_stored_settings
    from .experiment.runner import run_experiment
    from .training.device import create_device_context
    from .training.distributed import init_process_group

    process_group = init_process_group()
    stored_settings = process_group.call_and_broadcast(read_stored_settings, output_directory)
    if output_directory and stored_settings:
        # Checked first, because the stored settings of a trial or of another model may be invalid for this one.
        check_settings_match(output_directory, stored_settings, {"model": model_name})
    if precision == Precision.AUTO:
        precision = stored_settings.get("precision", precision)
    data_options = DataOptions(source, data_dir, image_size, group, validation, folds)
    with process_group.propagate_errors():
        device_context = create_device_context(device, precision, process_group, ddp)
        plan, options = plan_comparison(data_options, given_overrides, pooling_configs, stored_settings, model_version)
    options["device"] = None if device == "auto" else device
    options["precision"] = device_context.precision
    build_command = partial(build_reproduction_command, source, options, device_context.data_parallel_group.world_size)

    if seeds is None:
        seeds = BUILTIN_DATASET_SEED_COUNT if source in BUILTIN_DATASETS else CUSTOM_DATASET_SEED_COUNT
    # Ordered by seed, so that the runs of an interrupted comparison are still paired.
    jobs = [Job(config.name, run_seed) for run_seed in range(seed, seed + seeds) for config in pooling_configs]
    with device_context.activate():
        path, results = run_experiment(plan, device_context, process_group, jobs, output_directory, build_command)
    print_summary(results, path)
    return Comparison(path, results)


def resolve_default_pools(out: str | Path | None, default_pools: Sequence[str]) -> list[str]:
    """Return rank 0's `select_default_pools` on every rank."""
    if out is None:
        return list(default_pools)

    from .experiment.resume import select_default_pools
    from .training.distributed import init_process_group

    return init_process_group().call_and_broadcast(select_default_pools, expand_user_path(out), default_pools)


def _validate_counts(**counts: int | None) -> None:
    minimums = {"seeds": 1, "seed": 0, "validation": 0, "image_size": 1}
    for name, count in counts.items():
        if count is not None:
            validate_option(name, count, int, minimums[name])


def _normalize_overrides(overrides: Mapping[str, Any]) -> Overrides:
    """Drop the None values, and replace a callable `model` by its `module:name`. `Recipe` validates the rest."""
    normalized = {name: value for name, value in overrides.items() if value is not None}
    factory = normalized.get("model")
    if callable(factory) and hasattr(factory, "__qualname__"):
        normalized["model"] = f"{factory.__module__}:{factory.__qualname__}"
    return normalized


def _get_data_source(data: str | Path) -> str:
    """Return `data` as a string. A `Path` is always a path, even if a built-in dataset has the same name."""
    if isinstance(data, Path) and str(data) in BUILTIN_DATASETS:
        return f"./{data}"
    return os.fspath(data)
