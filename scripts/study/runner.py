"""Runs the unfinished stages, in an order in which no test score can influence the model selection."""

from pathlib import Path

from momentpool.lab import LabError

from .plan import STAGES, Task
from .selection import is_stage_finished, list_test_configs, read_or_create_selection, select_hyperparameters
from .stage import StageConfig


def run_study(data_directory: Path, study_directory: Path, tasks: list[Task], last_stage: str = "test") -> None:
    """Run each stage up to `last_stage` for all of `tasks`, and store the results in `study_directory`."""
    subdirectories = dict.fromkeys(task.data_subdirectory for task in tasks)
    missing = [name for name in subdirectories if not (data_directory / name).is_dir()]
    if missing:
        raise LabError(
            f"{data_directory} must contain a directory for each dataset, but lacks {', '.join(missing)}. "
            "docs/accuracy.md lists the sources."
        )
    for stage in STAGES[: STAGES.index(last_stage) + 1]:
        test_configs = []
        if stage == "test":
            selection = read_or_create_selection(study_directory)
            if selection is None:
                print("The test stage starts only after the other tasks have finished their validation runs too.")
                return
            test_configs = list_test_configs(selection)
        for task in tasks:
            pools_by_stage = {"tune": task.tuning_configs, "choose": task.candidate_configs, "test": test_configs}
            if not is_stage_finished(study_directory, task, stage, pools_by_stage[stage]):
                _run_stage(data_directory, study_directory, task, stage, pools_by_stage[stage])


def _run_stage(data_directory: Path, study_directory: Path, task: Task, stage: str, pools: list[str]) -> None:
    print(f"\n{task.title}: {stage}", flush=True)
    config = StageConfig(
        data_directory=data_directory,
        output_directory=study_directory / task.name / stage,
        pools=pools,
        seeds=task.get_seeds(stage),
        hyperparameters={} if stage == "tune" else select_hyperparameters(study_directory, task),
        is_test=stage == "test",
    )
    task.run_stage(config)
