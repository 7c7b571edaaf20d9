"""Reads the settings that an output directory stores, and compares them with the requested ones.

A directory resumes from its stored settings: an omitted option takes its stored value, and a given option must equal
it. `--model` is never taken from the directory, because a stored file must not decide what code is imported.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from ..config.recipes import SETTING_NAMES, Recipe
from ..errors import LabError, format_option_name
from ..filesystem import path_exists
from ..serialization.archives import read_archive
from ..serialization.read_errors import translate_read_errors
from ..serialization.results import (
    ARCHIVE_FILE_PATTERN,
    CHECKPOINTS_DIRECTORY,
    MODELS_DIRECTORY,
    REPORT_FILE,
    Job,
    Results,
    Settings,
    list_finished_jobs,
    read_results,
    read_results_if_present,
)

# The value of each setting in a directory that predates it.
_IMPLICIT_SETTINGS = asdict(Recipe()) | {"folds": ""}
_FINGERPRINT_SETTINGS = ("function", "model_version")  # `check_code_unchanged` compares these
_MISMATCH_TEMPLATES = {
    "folds": "runs with other cross-validation folds (or another choice of --folds or --no-folds)",
    "data": "other data (or another --validation, --group or --image-size)",
    "layers": "a --model with other layers",
    "processes": "runs that shared each batch among {stored} processes, but got {requested}",
}
# The readers below ignore these errors, because `open_output_directory` reports them.
_READ_ERRORS = (LabError, OSError, KeyError)


def read_stored_settings(directory: Path | None) -> Settings:
    """Return the settings that the directory's runs share, with those that it predates, or {} if it has no runs."""
    if directory is not None:
        with suppress(*_READ_ERRORS):
            settings = next(_iterate_stored_settings(directory, read_results_if_present(directory)), None)
            if settings:
                return _IMPLICIT_SETTINGS | settings
    return {}


def read_stored_metric(directory: Path | None) -> str | None:
    """Return the metric name of the trial in `directory`, if there is one."""
    if directory is not None:
        with suppress(*_READ_ERRORS):
            return read_results(directory)["data"]["metric"]
    return None


def get_stored_recipe(stored_settings: Settings) -> Recipe:
    """Return the recipe in the result of `read_stored_settings`."""
    return Recipe(**{name: stored_settings[name] for name in SETTING_NAMES})


def select_default_pools(directory: Path | None, default_pools: Sequence[str]) -> list[str]:
    """Return the pooling configs to run when the user names none: the directory's, or else `default_pools`.

    A directory that holds only some of `default_pools` gets all of them, since its command may have been interrupted.
    """
    stored_pools = []
    if directory is not None:
        with suppress(*_READ_ERRORS):
            stored_pools += [job.pool for job in list_finished_jobs(read_results(directory))]
        with suppress(*_READ_ERRORS):
            checkpoint_paths = sorted((directory / CHECKPOINTS_DIRECTORY).glob(ARCHIVE_FILE_PATTERN))
            stored_pools += [Job.parse_pool(path.name) for path in checkpoint_paths]
    if set(stored_pools) <= set(default_pools):
        return list(default_pools)
    return list(dict.fromkeys(stored_pools))


def read_resumable_results(directory: Path, requested_settings: Settings) -> Results | None:
    """Return the directory's results, if any. Raises `LabError` if it holds any file of another experiment."""
    results = read_results_if_present(directory)
    report_path = directory / REPORT_FILE
    if not results and path_exists(report_path):
        raise LabError(f"{report_path} belongs to another experiment. Choose another --out, or move the file.")
    for stored_settings in _iterate_stored_settings(directory, results):
        check_settings_match(directory, stored_settings, requested_settings)
    return results


def check_settings_match(directory: Path, stored_settings: Settings, requested_settings: Settings) -> None:
    """Raise a `LabError` that names the first of `requested_settings` that differs from its stored value."""
    holds_trial = "function" in stored_settings
    if holds_trial != ("function" in requested_settings):
        source = "a trial" if holds_trial else "compare"
        raise LabError(f"{directory} holds the runs of {source}. Choose another output directory.")
    higher_is_better = stored_settings.get("higher_is_better")
    if higher_is_better != requested_settings.get("higher_is_better"):
        raise LabError(f"{directory} holds runs with {higher_is_better=}. Pass that, or choose another out.")

    stored_settings = _IMPLICIT_SETTINGS | stored_settings
    for name, requested_value in requested_settings.items():
        stored_value = stored_settings.get(name)
        if name in _FINGERPRINT_SETTINGS or stored_value == requested_value:
            continue
        template = _MISMATCH_TEMPLATES.get(name, "runs with {option} {stored}, but got {requested}")
        mismatch = template.format(
            option=format_option_name(name),
            stored=_format_setting(stored_value),
            requested=_format_setting(requested_value),
        )
        raise LabError(f"{directory} holds {mismatch}. Choose another --out, or pass the settings that created it.")


def _format_setting(value: object) -> str:
    return "unset" if value == "" else str(value)


def _iterate_stored_settings(directory: Path, results: Results | None) -> Iterator[Settings]:
    """Yield the settings in `results` and in each checkpoint."""
    subdirectories = {"checkpoint": CHECKPOINTS_DIRECTORY}
    if results:
        yield results["settings"]
    else:  # models remain after results.json has been moved
        subdirectories["model"] = MODELS_DIRECTORY
    for format_name, subdirectory in subdirectories.items():
        for path in (directory / subdirectory).glob(ARCHIVE_FILE_PATTERN):
            # Another process may have just deleted the checkpoint of a run that it finished.
            with suppress(FileNotFoundError), translate_read_errors(path, format_name):
                yield dict(read_archive(path, format_name).header["settings"])
