"""Redraw the figures in results/, and fill the marked tables of docs/accuracy.md from the stored results."""

import re
from pathlib import Path

from study.chart import draw_gain_chart
from study.summary import format_study_tables

from momentpool.lab.reproduce.figures import draw_result_figures
from momentpool.lab.reproduce.tables import format_all_tables, read_experiment_results

ROOT = Path(__file__).parents[1]
PAGE_PATH = ROOT / "docs" / "accuracy.md"
RESULTS_DIRECTORY = ROOT / "results"
STUDY_DIRECTORY = RESULTS_DIRECTORY / "map"
_MARKED_TABLE = re.compile(r"<!-- table: (?P<name>\S+) -->\n.*?<!-- end -->", flags=re.DOTALL)


def format_published_tables() -> dict[str, str]:
    """Return every table that the stored results give, by the name that its marker uses."""
    return format_all_tables(RESULTS_DIRECTORY) | format_study_tables(STUDY_DIRECTORY)


def fill_tables(text: str, tables: dict[str, str]) -> str:
    """Replace what lies between each `<!-- table: NAME -->` and `<!-- end -->` in `text` with `tables[NAME]`."""

    def fill_table(match: re.Match[str]) -> str:
        name = match["name"]
        if name not in tables:
            raise ValueError(f"The name in a table marker must be one of {', '.join(tables)}, but got {name!r}.")
        return f"<!-- table: {name} -->\n{tables[name]}\n<!-- end -->"

    return _MARKED_TABLE.sub(fill_table, text)


def main() -> None:
    draw_result_figures(RESULTS_DIRECTORY, read_experiment_results(RESULTS_DIRECTORY))
    draw_gain_chart(STUDY_DIRECTORY)
    text = PAGE_PATH.read_text(encoding="utf-8")
    PAGE_PATH.write_text(fill_tables(text, format_published_tables()), encoding="utf-8")


if __name__ == "__main__":
    main()
