"""`trial`, which compares poolings with the user's own data, training loop and metric."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from .config.pooling import parse_pooling_configs
from .console import stderr_console
from .data.splits.leakage_groups import find_first_occurrences
from .errors import LabError, validate_option
from .filesystem import expand_user_path
from .report.console_summary import ExperimentResult, print_summary
from .serialization.results import Job, Settings, create_trial_results

if TYPE_CHECKING:
    from .nets.trial_adapter import Swap

_DEFAULT_POOLS = ("max", "moment")
_DEFAULT_METRIC = "score"


class Trial(ExperimentResult):
    """The result of `trial`.

    Attributes:
        verdict: One sentence on whether the poolings differ significantly.
        advice: Which pooling to use, and how.
        results: The contents of results.json.
        folder: The output directory.
    """


def trial(
    run: Callable[["Swap", int], object],
    pools: str | Sequence[str] | None = None,
    seeds: int = 5,
    *,
    higher_is_better: bool,
    out: str | Path | None = None,
    metric: str | None = None,
    seed: int = 0,
    strength: float | None = None,
    groups: Iterable[Hashable] | None = None,
    version: str | None = None,
) -> Trial:
    """Call `run(swap, seed)` for each pooling and seed, and compare the scores that it returns.

    An `out` that already has runs is resumed, and `metric`, `strength` and `groups` then default to their stored
    values. Under torchrun, each rank takes different runs.

    Args:
        run: Builds a model, calls `swap(model)` to replace its max pooling, and trains and evaluates it. It returns
            one number, or a list, array or tensor of shape (N,) with a score for each test example.
        pools: Pooling names, as a sequence or separated by commas. Each may have settings, as in
            `"max,moment:strength=0.5"`. Default: max and moment, or those in `out` if it has any others.
        seeds: The number of runs of each pooling.
        higher_is_better: True for a metric such as accuracy, and False for one such as a loss.
        out: The output directory. Default: a new one under runs/.
        metric: The metric's name in the verdict and the report. Default: "score".
        seed: The first seed.
        strength: The strength of poolings that set none. Default: the one that `convert` chooses for each model.
        groups: N labels, such as patient IDs. The confidence interval then samples groups instead of examples.
        version: Replaces the fingerprint of `run`, and disables the check for changed code and input files.

    Returns:
        The verdict and the results. A run with a non-finite score is listed in `results["diverged"]`.

    Raises:
        LabError: If an argument or a return value of `run` is invalid, `run` misuses `swap`, or `out` holds runs of
            another function or with other settings.

    Example:
        >>> def run(swap, seed):
        ...     model = swap(build_model())
        ...     train(model)
        ...     return model.eval()(test_inputs).argmax(1) == test_labels
        >>> print(trial(run, higher_is_better=True, metric="accuracy").verdict)  # doctest: +SKIP
    """
    from .experiment.coordinator import Coordinator, print_resume_hint_on_error, run_jobs
    from .experiment.fingerprint import Fingerprint, compute_fingerprint, ignore_side_effects
    from .experiment.output_directory import create_numbered_directory, open_output_directory
    from .experiment.resume import read_stored_metric, read_stored_settings, select_default_pools
    from .experiment.trial_worker import TrialWorker
    from .nets.trial_adapter import Swap
    from .training.distributed import init_process_group

    if not callable(run):
        raise LabError(f"run must be a function of swap and seed, but got {type(run).__name__}.")
    output_directory = expand_user_path(out)
    process_group = init_process_group()
    if pools is None:
        pools = process_group.call_and_broadcast(select_default_pools, output_directory, _DEFAULT_POOLS)
    if metric is None:
        metric = process_group.call_and_broadcast(read_stored_metric, output_directory) or _DEFAULT_METRIC
    validate_option("seeds", seeds, int, 1, option="seeds")
    validate_option("seed", seed, int, 0, option="seed")
    validate_option("higher_is_better", higher_is_better, bool, option="higher_is_better")
    validate_option("metric", metric, str, option="metric")
    if strength is not None:
        strength = validate_option("strength", strength, float, 0, 1, option="strength")

    stored_settings = process_group.call_and_broadcast(read_stored_settings, output_directory)
    swap_stride_1 = stored_settings.get("swap_stride_1", False)
    if strength is None:
        strength = stored_settings.get("strength")
    create_swap = partial(Swap, strength=strength, swap_stride_1=swap_stride_1)
    config_names = [create_swap(config).name for config in parse_pooling_configs(pools)]  # `Swap` validates a config
    jobs = [Job(name, run_seed) for run_seed in range(seed, seed + seeds) for name in config_names]
    group_indices = None if groups is None else _index_groups(groups)
    fingerprint = Fingerprint(str(version)) if version else compute_fingerprint(run)
    settings = {
        "function": fingerprint.digest,
        "higher_is_better": higher_is_better,
        "strength": strength,
        "swap_stride_1": swap_stride_1,
    }

    coordinator = None
    with ExitStack() as stack:
        if not version:
            stack.enter_context(ignore_side_effects(run, fingerprint.digest))
        with process_group.propagate_errors():
            if process_group.is_coordinator:
                path = output_directory or create_numbered_directory("trial")
                empty_results = create_trial_results(path.resolve().name, metric, settings, group_indices)
                build_call = partial(_build_reproduction_call, getattr(run, "__name__", "run"), settings, metric)
                directory = stack.enter_context(
                    open_output_directory(
                        path, empty_results, class_summaries=[], build_command=build_call, fingerprint=fingerprint
                    )
                )
                coordinator = Coordinator(directory, jobs, process_group.world_size)
                stderr_console.print(f"Saving to {path}")
        with print_resume_hint_on_error(coordinator, "call trial again with out={!r}"):
            referenced_strings = None if version else fingerprint.strings
            worker = TrialWorker(run, create_swap, process_group.world_size, referenced_strings)
            run_jobs(coordinator, process_group, process_group.world_size, worker.process_item)
        path, results = process_group.call_and_broadcast(Coordinator.finish_experiment, coordinator)
    print_summary(results, path)
    return Trial(path, results)


def _index_groups(groups: Iterable[Hashable]) -> list[int]:
    """Number the groups from 0, in the order of their first examples."""
    message = f"groups must have a name or number for each test example, but got {groups!r:.80}."
    labels = groups.tolist() if hasattr(groups, "tolist") else groups  # a tensor's elements hash by identity
    if isinstance(labels, str):
        raise LabError(message)
    try:
        _, indices = np.unique(find_first_occurrences(labels), return_inverse=True)
    except TypeError:
        raise LabError(message) from None
    return indices.tolist()


def _build_reproduction_call(function_name: str, settings: Settings, metric: str, jobs: list[Job]) -> str:
    """Return the Python call that reproduces `jobs`."""
    if not re.fullmatch(r"\w+", function_name):  # such as "<lambda>"
        function_name = "run"
    pools = list(dict.fromkeys(job.pool for job in jobs))
    first_seed = min(job.seed for job in jobs)
    seed_count = max(job.seed for job in jobs) - first_seed + 1
    arguments = [
        function_name,
        repr(pools),
        str(seed_count),
        f"higher_is_better={settings['higher_is_better']}",
        f"metric={metric!r}",
    ]
    if first_seed:
        arguments.append(f"seed={first_seed}")
    if settings["strength"] is not None:
        arguments.append(f"strength={settings['strength']:g}")
    return f"trial({', '.join(arguments)})"
