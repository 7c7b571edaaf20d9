"""Writes an experiment's results, report, models and checkpoints to its output directory."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from ..console import stderr_console
from ..data.summary import ClassSummary
from ..errors import LabError
from ..filesystem import FileInUseError, path_exists, replace_file, write_atomically
from ..serialization.archives import Archive, read_archive, write_archive
from ..serialization.results import (
    CHECKPOINTS_DIRECTORY,
    FORMAT_VERSION,
    MODELS_DIRECTORY,
    PENDING_RESULTS_FILE,
    REPORT_FILE,
    RESULTS_FILE,
    Job,
    Results,
    get_fold_sizes,
    get_results_path,
    is_trial,
    list_finished_jobs,
    read_results,
    serialize_results,
)
from .fingerprint import Fingerprint
from .inputs import save_inputs
from .locking import lock_output_directory
from .resume import read_resumable_results, read_stored_settings
from .staleness import check_code_unchanged
from .work_items import FinishedRun

CommandBuilder = Callable[[list[Job]], str]  # returns the command that reproduces the given jobs

_REPORT_INTERVAL = 60  # seconds
# These keys of results["data"] affect the verdict, and may have been absent or different when the runs were saved.
_UPDATABLE_DATA_KEYS = ("leak", "test_labels", "test_groups", "metric")


class OutputDirectory:
    """A locked output directory, from `open_output_directory`. `empty_results` describes the requested experiment."""

    def __init__(
        self, path: Path, empty_results: Results, class_summaries: list[ClassSummary], build_command: CommandBuilder
    ) -> None:
        self.path = path
        self.results = read_resumable_results(path, empty_results["settings"]) or empty_results
        self._class_summaries = class_summaries
        self._build_command = build_command
        self._last_report_time = time.monotonic()
        self._has_unreported_changes = False
        self._update_metadata(empty_results)
        for job in self.finished_jobs:
            self._get_checkpoint_path(job).unlink(missing_ok=True)

    @property
    def finished_jobs(self) -> list[Job]:
        return list_finished_jobs(self.results)

    def read_checkpoint(self, job: Job) -> Archive | None:
        path = self._get_checkpoint_path(job)
        return read_archive(path, "checkpoint") if path_exists(path) else None

    def save_checkpoint(self, job: Job, checkpoint: Archive) -> None:
        self._write_archive(self._get_checkpoint_path(job), "checkpoint", checkpoint)

    def save_finished_run(self, run: FinishedRun, job_order: list[Job]) -> None:
        """Write the model, then the results, and then delete the checkpoint, so that an interruption loses nothing."""
        if "scores" in run.record:
            self._check_score_count(run.job, len(run.record["scores"]))
        save_inputs(self.path, run.record.pop("inputs", {}))
        if run.model:
            self._write_archive(self.path / MODELS_DIRECTORY / run.job.file_name, "model", run.model)

        job_indices = {job: index for index, job in enumerate(job_order)}
        records = self.results["diverged" if run.diverged else "runs"]
        records.append({"pool": run.job.pool, "seed": run.job.seed, **run.record})
        records.sort(key=lambda record: job_indices[Job(record["pool"], record["seed"])])
        self.results["command"] = self._build_command(sorted(self.finished_jobs, key=lambda job: job_indices[job]))
        self._save_results()

        self._get_checkpoint_path(run.job).unlink(missing_ok=True)
        if time.monotonic() - self._last_report_time > _REPORT_INTERVAL:
            self.update_report()

    def update_report(self) -> None:
        """Write report.html if it is missing or older than the results."""
        report_path = self.path / REPORT_FILE
        results_path = get_results_path(self.path)
        if not results_path.exists():
            return
        is_current = report_path.exists() and report_path.stat().st_mtime >= results_path.stat().st_mtime
        if is_current and not self._has_unreported_changes:
            return

        from ..report.html import render_report  # imports matplotlib, which is slow

        html = render_report(read_results(self.path), self._class_summaries)
        with self._warn_if_file_in_use():
            write_atomically(report_path, html.encode(errors="replace"))
        self._last_report_time = time.monotonic()
        self._has_unreported_changes = False

    def _update_metadata(self, empty_results: Results) -> None:
        """Add what the stored results lack, and replace results.json by a pending file."""
        if is_trial(self.results) and self.results["runs"]:
            _check_group_count(empty_results, get_fold_sizes(self.results)[0])
        needs_saving = path_exists(self.path / PENDING_RESULTS_FILE)

        model_version = empty_results["settings"].get("model_version")
        if model_version is not None and "model_version" not in self.results["settings"]:
            self.results["settings"]["model_version"] = model_version  # later calls are checked against it
            needs_saving = True

        stored_data = self.results["data"]
        current_data = empty_results["data"]
        if any(current_data.get(key) not in ("", None, stored_data.get(key)) for key in _UPDATABLE_DATA_KEYS):
            self.results["data"] = stored_data | current_data
            self.results["command"] = self._build_command(self.finished_jobs)
            needs_saving = True

        if needs_saving:
            self._save_results()

    def _check_score_count(self, job: Job, score_count: int) -> None:
        if self.results["runs"]:
            expected_count = get_fold_sizes(self.results)[0]
            if score_count != expected_count:
                raise LabError(
                    f"The trial function must return {expected_count:,} scores, as in earlier runs, but got "
                    f"{score_count:,} for {job}. Score the same test examples in every run, or return one number."
                )
        _check_group_count(self.results, score_count)

    def _save_results(self) -> None:
        if not self.results["runs"]:  # if every run diverged, the directory stays free for other settings
            return
        self.results["format_version"] = FORMAT_VERSION
        pending_path = self.path / PENDING_RESULTS_FILE
        write_atomically(pending_path, serialize_results(self.results).encode())
        with self._warn_if_file_in_use():
            replace_file(pending_path, self.path / RESULTS_FILE)
        self._has_unreported_changes = True

    @contextmanager
    def _warn_if_file_in_use(self) -> Iterator[None]:
        try:
            yield
        except FileInUseError as error:
            stderr_console.print(
                f"{error} No results are lost: once it is closed, the same command with --out {self.path} updates it."
            )

    def _write_archive(self, path: Path, format_name: str, archive: Archive) -> None:
        header = {**archive.header, "settings": self.results["settings"]}
        write_archive(path, format_name, Archive(archive.tensors, header))

    def _get_checkpoint_path(self, job: Job) -> Path:
        return self.path / CHECKPOINTS_DIRECTORY / job.file_name


@contextmanager
def open_output_directory(
    path: Path,
    empty_results: Results,
    class_summaries: list[ClassSummary],
    build_command: CommandBuilder,
    fingerprint: Fingerprint | None,
) -> Iterator[OutputDirectory]:
    """Create or resume the directory, and hold its lock. `fingerprint` is that of the trial function or the --model."""
    # Checked before locking too, so that a refused directory does not even get a lock file.
    read_resumable_results(path, empty_results["settings"])
    if fingerprint:
        version_key = "function" if is_trial(empty_results) else "model_version"
        stored_version = read_stored_settings(path).get(version_key)
        check_code_unchanged(path, stored_version, fingerprint, is_trial=is_trial(empty_results))
    path.mkdir(parents=True, exist_ok=True)
    with lock_output_directory(path):
        yield OutputDirectory(path, empty_results, class_summaries, build_command)
        with suppress(OSError):  # it is absent, or holds checkpoints of runs that this call did not request
            (path / CHECKPOINTS_DIRECTORY).rmdir()


def create_numbered_directory(name: str) -> Path:
    """Create and return `runs/NAME-N`, with the lowest N that is unused."""
    Path("runs").mkdir(exist_ok=True)
    for number in count(1):
        path = Path("runs", f"{name}-{number}")
        with suppress(FileExistsError):
            path.mkdir()
            break
    return path


def _check_group_count(results: Results, score_count: int) -> None:
    for groups in results["data"].get("test_groups", []):
        if len(groups) != score_count:
            raise LabError(f"groups must have one item for each of {score_count:,} scores, but got {len(groups):,}.")
