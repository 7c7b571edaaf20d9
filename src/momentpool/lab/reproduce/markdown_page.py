"""Writes summary.md, with every table and figure for which the output directory has results."""

from pathlib import Path

from ..filesystem import write_atomically
from .experiments import EXPERIMENTS, QUICK_RUN_NOTE
from .figures import CAPTIONS, draw_result_figures, list_figure_paths
from .tables import format_all_tables, read_experiment_results

SUMMARY_FILE = "summary.md"
_TABLE_HEADINGS = {
    "headline": "Overview",
    "choices": "Hyperparameter tuning on validation images",
    "robustness": "Pixel noise and shifts",
    "evaluation": "Evaluation modes of the trained models",
    **{experiment.name: experiment.title for experiment in EXPERIMENTS},
}


def write_summary_page(output_directory: Path) -> Path:
    """Redraw the figures, write summary.md, and return its path."""
    results_by_name = read_experiment_results(output_directory)
    draw_result_figures(output_directory, results_by_name)
    blocks = ["# Moment pooling: the paper's experiments"]
    if any(QUICK_RUN_NOTE in results["data"]["notes"] for results in results_by_name.values()):
        blocks.append(f"**{QUICK_RUN_NOTE}**")
    for name, table in format_all_tables(output_directory).items():
        blocks += [f"## {_TABLE_HEADINGS[name]}", table]
    for number, caption in CAPTIONS.items():
        figure_paths = list_figure_paths(output_directory, number)
        if figure_paths:
            blocks.append(f"## Figure {number}: {caption}")
            blocks += [f"![{caption}]({figure_path.name})" for figure_path in figure_paths]
    path = output_directory / SUMMARY_FILE
    write_atomically(path, ("\n\n".join(blocks) + "\n").encode())
    return path
