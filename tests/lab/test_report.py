"""The summary table and report.html."""

import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
from matplotlib.colors import is_color_like
from matplotlib.markers import MarkerStyle

from momentpool.lab.report.chart_style import get_pool_style
from momentpool.lab.report.console_summary import print_summary
from momentpool.lab.report.html import render_report
from momentpool.lab.report.statistics import compute_differences
from momentpool.lab.report.summary_table import MISSING_VALUE, format_summary_columns, format_table_notes
from momentpool.lab.report.timing import format_timing_notes
from momentpool.lab.report.verdict_text import format_confidence_interval, format_verdict

from .synthetic_results import make_results

RESULTS_DIRECTORY = Path(__file__).parents[2] / "results"
MISCLASSIFIED = {"max": [range(50), range(52)], "moment": [range(10), range(13)]}
TIED_MISTAKES = {"max": [range(10), range(50)], "moment": [range(10), range(50)]}
MARKUP_TEXT = '"><script>alert(1)</script> {{ 7*7 }} $\\frac$ &amp; 猫'  # HTML, Jinja and mathtext syntax


class ParsedReport(HTMLParser):
    """Renders `results`, and collects the tags, the text nodes and the URLs that follow the style sheet."""

    def __init__(self, results):
        super().__init__()
        self.results = results
        self.tags = set()
        self.texts = []
        self.urls = []
        _, _, body = render_report(results).partition("</style>")
        self.feed(body)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.urls += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        if data.strip():
            self.texts.append(data.strip())

    def get_texts_after(self, text, count):
        start = self.texts.index(text) + 1
        return self.texts[start : start + count]


def test_summary_columns():
    columns = format_summary_columns(make_results(TIED_MISTAKES))
    assert [(header, cells[0]) for header, cells in columns.items()] == [
        ("Pooling", "max"),
        ("Seeds", "2"),
        ("Train error, %", "0.75 ± 0.71"),
        ("Test error, %", "3.00 ± 2.83"),
        ("Gap", "2.25"),
        ("Epoch, s", "1.50"),
    ]


def test_summary_prints_confidence_interval(capsys):
    print_summary(make_results(TIED_MISTAKES), Path("out"))
    expected = "\nmoment minus max: +0.00 points, 95% confidence interval -0.28 to +0.28\n\nReport:"
    assert expected in capsys.readouterr().out


def test_standard_error_is_positive_without_misclassifications():
    notes = format_table_notes(make_results({"max": [[]]}, images=30))
    assert "standard error of about 4.04 points" in " ".join(notes)


def test_no_timing_note_on_same_hardware():
    assert not format_timing_notes(make_results({"max": [[1], [2], [3]], "moment": [[1]]}))


@pytest.mark.parametrize("hardware", [{"name": "H100", "device": "cuda"}, {"threads": 16}])
def test_times_exclude_other_hardware(hardware):
    results = make_results({"max": [[1], [2], [3]], "moment": [[1]]})
    for run in results["runs"][1:]:
        run["hardware"] |= hardware
        run["curves"]["train_seconds"] = [0.1] * 3
    assert format_summary_columns(results)["Epoch, s"] == ["1.50", MISSING_VALUE]
    assert "Times are from the 1 run on Z80 with 2 threads." in format_table_notes(results)
    assert "Z80 with 2 threads" in render_report(results)


def test_report_omits_times_if_every_run_changed_hardware():
    results = make_results({"max": [[1]]})
    [run] = results["runs"]
    run["earlier_hardware"] = [{"hardware": {"device": "cuda", "name": "H100"}, "versions": run["versions"]}]
    assert "Time per epoch" not in ParsedReport(results).texts


@pytest.fixture(scope="module")
def report():
    return ParsedReport(make_results(MISCLASSIFIED))


def test_report_starts_with_verdict(report):
    assert report.texts[:2] == ["Pooling on pets", format_verdict(report.results)]


def test_report_shows_difference(report):
    [difference] = compute_differences(report.results)
    expected = ["moment", "2", "-3.95", format_confidence_interval(difference)]
    assert report.get_texts_after("95% confidence interval", count=4) == expected


def test_report_shows_median_epoch_time(report):
    assert report.get_texts_after("Time per epoch", count=2) == ["max", "1.50 s"]


def test_report_shows_confusion_matrix(report):
    _note, *actual = report.get_texts_after("Confusion matrices", count=10)
    assert actual == ["max", "a", "b", "a", "1898", "102", "b", "0", "0"]


def test_report_shows_only_effective_settings(report):
    assert report.get_texts_after("--lr", count=1) == ["0.05"]
    assert {"--width", "--model"}.isdisjoint(report.texts)  # they have no effect on LeNet


def test_report_shows_command(report):
    assert report.get_texts_after("Command to reproduce", count=1) == [report.results["command"]]


def test_report_shows_strength_of_runs():
    results = make_results({"max": [range(10)], "moment:strength=0.25": [range(10)]})
    results["settings"] = {"strength": 1.0}
    results["runs"][1]["recipe"]["strength"] = 0.25
    assert re.search(r"--strength\D+0\.25", render_report(results))


@pytest.fixture(scope="module", params=[4, 100], ids=["tables", "heatmaps"])
def markup_report(request):
    """A report in which every user-supplied string is `MARKUP_TEXT`. The parameter is the class count."""
    results = make_results(MISCLASSIFIED, class_names=[MARKUP_TEXT, *map(str, range(1, request.param))])
    results["data"] |= {"name": MARKUP_TEXT, "notes": [MARKUP_TEXT]}
    results["command"] = MARKUP_TEXT
    return ParsedReport(results)


def test_report_escapes_user_text(markup_report):
    assert "script" not in markup_report.tags
    assert markup_report.texts[0] == f"Pooling on {MARKUP_TEXT}"
    assert markup_report.get_texts_after("Count", count=3) == [MARKUP_TEXT, "1", "102"]


def test_report_embeds_all_images(markup_report):
    heatmap_count = 2 if markup_report.results["data"]["classes"] == 100 else 0
    actual = [re.match(r"data:image/(\w+)", url)[1] for url in markup_report.urls]
    assert actual == ["svg"] * 3 + ["png"] * heatmap_count


@pytest.fixture(scope="module")
def diverged_report():
    return ParsedReport(make_results({"max": [[], []], "moment": [[], None]}))


def test_report_omits_interval_for_one_seed(diverged_report):
    assert "95% confidence interval" not in diverged_report.texts


def test_report_names_diverged_run(diverged_report):
    assert "moment, seed 1 diverged in epoch 1 and has no result." in diverged_report.texts


def test_report_labels_validation_error():
    results = json.loads((RESULTS_DIRECTORY / "choices/lrn-within-decay-250/results.json").read_text())
    html = render_report(results)
    assert "Validation error" in html
    assert "test error" not in html.lower()


def test_unknown_method_gets_distinct_style():
    style = get_pool_style("blur")
    assert is_color_like(style.color)
    assert style.marker in MarkerStyle.filled_markers
    for pool in ("max", "avg", "moment", "stochastic", "moment-nearest", "moment-bilinear"):
        assert style.color != get_pool_style(pool).color
        assert style.marker != get_pool_style(pool).marker


@pytest.mark.parametrize("method", ["moment", "blur"])
def test_style_ignores_settings(method):
    assert get_pool_style(f"{method}:dropout=0.5") == get_pool_style(method)


def test_report_renders_unknown_method():
    report = ParsedReport(make_results({"max": MISCLASSIFIED["max"], "blur": MISCLASSIFIED["max"]}))
    assert report.get_texts_after("95% confidence interval", count=1) == ["blur"]
