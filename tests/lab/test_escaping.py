"""Control characters in file and class names are printed as escape sequences."""

import csv
from pathlib import Path

import pytest
from rich.table import Table

from momentpool.lab.console import stdout_console
from momentpool.lab.predict import Prediction, format_csv, format_lines

ESCAPED_NAMES = [
    ("a\x1b[2Jb", r"a\x1b[2Jb"),
    ("a\x9b2Jb", r"a\x9b2Jb"),
    ("a\r\nb", r"a\r\nb"),
    ("a\u202eb", r"a\u202eb"),
    ("caf\udce9", r"caf\udce9"),
    ("héron 猫", "héron 猫"),
]


@pytest.mark.parametrize(("name", "expected"), ESCAPED_NAMES)
def test_format_lines_escapes_names(name, expected):
    assert format_lines([Prediction(Path(name), name, 0.5)]) == f"{expected}: {expected} (50.0%)\n"


@pytest.mark.parametrize(("name", "expected"), [*ESCAPED_NAMES, (" =1+1", "' =1+1")])
def test_format_csv_escapes_names(name, expected):
    _, row = csv.reader(format_csv([Prediction(Path(name), name, 0.5)]).splitlines())
    assert row == [expected, expected, "0.5000"]


def test_cli_error_escapes_path(run_cli):
    Path("a\x1b[2Jb").mkdir()
    _, _, error_output = run_cli("compare", "a\x1b[2Jb")
    assert r"a\x1b[2Jb has no subdirectories" in error_output


def test_console_escapes_table_cell(capsys):
    table = Table("class")
    table.add_row("a\x9b2J")
    stdout_console.print(table)
    assert r"a\x9b2J" in capsys.readouterr().out
