"""Training times by pooling.

Only runs on the first run's hardware count, since times from different hardware would not compare the poolings.
"""

from statistics import median

from ..formatting import format_count
from ..serialization.results import Results
from .metrics import RunRecord


def compute_median_seconds(results: Results) -> dict[str, float]:
    """Return each pooling's median time for an epoch, or in a trial for a run. Poolings with no timed run are omitted.

    The median is not affected by the epoch in which the kernels compile.
    """
    seconds_by_pool: dict[str, list[float]] = {}
    for run in _select_timed_runs(results):
        seconds = run["curves"]["train_seconds"] if "curves" in run else [run["seconds"]]
        seconds_by_pool.setdefault(run["pool"], []).extend(seconds)
    return {pool: median(seconds) for pool, seconds in seconds_by_pool.items()}


def format_timing_notes(results: Results) -> list[str]:
    """Return a sentence that names the timed hardware if only some of the runs are timed, and otherwise nothing."""
    timed_runs = _select_timed_runs(results)
    if not 0 < len(timed_runs) < len(results["runs"]):
        return []
    return [f"Times are from the {format_count(len(timed_runs), 'run')} on {_format_hardware(timed_runs[0])}."]


def _select_timed_runs(results: Results) -> list[RunRecord]:
    runs = [run for run in results["runs"] if "earlier_hardware" not in run]
    return [run for run in runs if _format_hardware(run) == _format_hardware(runs[0])]


def _format_hardware(run: RunRecord) -> str:
    hardware = run["hardware"]
    if hardware["device"] == "cpu":
        return f"{hardware['name']} with {format_count(hardware['threads'], 'thread')}"
    return hardware["name"]
