"""Assigns the runs that an output directory lacks to workers: one per rank, or one for all ranks under DDP."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..console import stderr_console
from ..errors import LabError
from ..formatting import format_count
from ..report.verdict_text import format_run_outcome
from ..serialization.results import Job, Results
from ..training.distributed import ProcessGroup
from .output_directory import OutputDirectory
from .work_items import FinishedRun, PausedRun, WorkItem

MIN_CHECKPOINT_INTERVAL = 2.0  # seconds
MIN_TRAIN_TO_SAVE_RATIO = 50  # of durations, so that a large model or a slow disk makes checkpoints less frequent

WorkResult = PausedRun | FinishedRun


class Coordinator:
    """The job queue. It exists only on rank 0, and nothing else writes runs to the output directory."""

    def __init__(self, directory: OutputDirectory, jobs: list[Job], worker_count: int) -> None:
        finished_jobs = directory.finished_jobs
        self.directory = directory
        self.pending_jobs = [job for job in jobs if job not in finished_jobs]
        self._active_jobs: list[Job | None] = [None] * worker_count
        self._checkpoint_interval = MIN_CHECKPOINT_INTERVAL
        # results.json lists runs in this order, whichever rank or call trained them.
        pools = list(dict.fromkeys(job.pool for job in finished_jobs + jobs))
        self._job_order = sorted({*finished_jobs, *jobs}, key=lambda job: (job.seed, pools.index(job.pool)))

        skipped_count = len(jobs) - len(self.pending_jobs)
        if skipped_count:
            stderr_console.print(
                f"{directory.path} already holds {skipped_count} of the {format_count(len(jobs), 'run')} requested."
            )

    def assign_work(self, work_results: list[WorkResult | None]) -> list[WorkItem | None]:
        """Save `work_results`, and return each worker's next item, or None for a worker that has nothing to do."""
        for result in work_results:
            if isinstance(result, PausedRun):
                self._save_checkpoint(result)
            elif result is not None:
                self._save_finished_run(result)
        return [self._create_work_item(worker_index) for worker_index in range(len(self._active_jobs))]

    def finish_experiment(self) -> tuple[Path, Results]:
        """Write the report, and return the directory's path and results."""
        self.directory.update_report()
        return self.directory.path, self.directory.results

    def _save_checkpoint(self, run: PausedRun) -> None:
        start_time = time.monotonic()
        self.directory.save_checkpoint(run.job, run.checkpoint)
        save_seconds = time.monotonic() - start_time
        self._checkpoint_interval = max(MIN_CHECKPOINT_INTERVAL, MIN_TRAIN_TO_SAVE_RATIO * save_seconds)

    def _save_finished_run(self, run: FinishedRun) -> None:
        self.directory.save_finished_run(run, self._job_order)
        self._active_jobs[self._active_jobs.index(run.job)] = None
        outcome = format_run_outcome(self.directory.results, run.record, run.diverged)
        stderr_console.print(f"{run.job}: {outcome}", style="red" if run.diverged else None)

    def _create_work_item(self, worker_index: int) -> WorkItem | None:
        job = self._active_jobs[worker_index]
        checkpoint = None
        if job is None:
            if not self.pending_jobs:
                return None
            job = self.pending_jobs.pop(0)
            self._active_jobs[worker_index] = job
            checkpoint = self.directory.read_checkpoint(job)
            if checkpoint:
                stderr_console.print(f"{job}: resuming after epoch {len(checkpoint.header['history'])}")
        return WorkItem(job, checkpoint, self._checkpoint_interval, len(self.pending_jobs))


def run_jobs(
    coordinator: Coordinator | None,
    process_group: ProcessGroup,
    worker_count: int,
    process_item: Callable[[WorkItem], WorkResult],
) -> None:
    """Call `process_item` until no job is left. Every rank calls this, and `coordinator` is None except on rank 0."""
    work_results: list[WorkResult | None] = []
    while True:
        items = process_group.call_and_broadcast(Coordinator.assign_work, coordinator, work_results)
        if not any(items):
            return
        with process_group.propagate_errors():
            item = items[process_group.rank % worker_count]
            result = process_item(item) if item else None
        # Under DDP all ranks have the same result, so only the first reports it.
        work_results = process_group.gather(result if process_group.rank < worker_count else None)


@contextmanager
def print_resume_hint_on_error(coordinator: Coordinator | None, hint_template: str) -> Iterator[None]:
    """On Ctrl-C or `LabError`, print `hint_template` formatted with the directory's path. Ctrl-C writes the report."""
    try:
        yield
    except (KeyboardInterrupt, LabError) as error:
        if coordinator:
            hint = hint_template.format(str(coordinator.directory.path))
            stderr_console.print(f"Stopped. To resume, {hint}")
            if isinstance(error, KeyboardInterrupt):
                coordinator.directory.update_report()
        raise
