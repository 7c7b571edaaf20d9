"""Run the accuracy study of docs/accuracy.md: poolings in models with batch norm. Run it again to resume."""

import argparse
import sys
from pathlib import Path

from study.plan import STAGES, TASKS
from study.runner import run_study
from study.summary import write_summary

from momentpool.lab import LabError


def main() -> None:
    task_names = [task.name for task in TASKS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that contains the datasets")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("runs/map"),
        help="the output directory; pass results/map to add to the published runs",
    )
    parser.add_argument("--only", nargs="+", choices=task_names, default=task_names, help="the tasks to run")
    parser.add_argument("--until", choices=STAGES, default="test", help="the last stage to run")
    options = parser.parse_args()
    tasks = [task for task in TASKS if task.name in options.only]
    try:
        run_study(options.data, options.out, tasks, last_stage=options.until)
    except (LabError, FileNotFoundError) as error:
        sys.exit(f"Error: {error}")
    print(f"\nTables and chart: {write_summary(options.out)}")


if __name__ == "__main__":
    main()
