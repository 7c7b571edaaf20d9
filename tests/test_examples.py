"""Runs the examples and the code in the documentation, and checks the documentation's links."""

import contextlib
import doctest
import re
import runpy
from pathlib import Path

import pytest

import momentpool

ROOT = Path(__file__).parents[1]
MARKDOWN_PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/results/*.md")])
CODE_BLOCK = re.compile(r"^```(?P<language>\w*)\n(?P<code>.*?)^```", flags=re.DOTALL | re.MULTILINE)


def run_example(name, working_directory):
    """Run `examples/<name>.py` and return its global variables."""
    with contextlib.chdir(working_directory):
        return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def read_python_blocks(page):
    blocks = CODE_BLOCK.finditer(page.read_text(encoding="utf-8"))
    return [block["code"] for block in blocks if block["language"] == "python"]


def read_prose(page):
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of a Markdown page."""
    headings = re.findall(r"^#+ (.+)$", read_prose(page), flags=re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]


def find_broken_links(page):
    """Return the relative links of a Markdown page whose file or anchor does not exist."""
    broken_links = []
    for link in re.findall(r"\]\(([^)\s]+)\)", read_prose(page)):
        if "://" in link:
            continue
        relative_path, _, anchor = link.partition("#")
        target = page.parent / relative_path if relative_path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    return broken_links


@pytest.mark.slow
def test_convert_example_reaches_low_error(tmp_path):
    assert run_example("convert_and_train", tmp_path)["error"] < 0.05


@pytest.mark.slow
def test_onnx_example_matches_torch(tmp_path):
    assert run_example("export_onnx", tmp_path)["difference"] < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ramp", "ramp_lightning"])
def test_ramp_example_trains_with_schedule(name, tmp_path, monkeypatch):
    strengths = []
    set_strength = momentpool.set_strength

    def record_strength(model, value):
        strengths.append(value)
        set_strength(model, value)

    monkeypatch.setattr(momentpool, "set_strength", record_strength)
    variables = run_example(name, tmp_path)
    expected = [min(step / 200, 0.5) for step in range(200)]
    assert strengths == pytest.approx(expected)
    assert variables["model"][2].strength == 0.5
    assert variables["error"] < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "min_score", "max_score"), [("trial_segmentation", 0.6, 1), ("trial_signals", 0, 0.3)]
)
def test_trial_example_reports_verdict(name, min_score, max_score, tmp_path):
    result = run_example(name, tmp_path)["result"]
    max_pooling_scores = [run["score"] for run in result.results["runs"] if run["pool"] == "max"]
    report = (tmp_path / result.folder / "report.html").read_text(encoding="utf-8")
    assert all(min_score < score < max_score for score in max_pooling_scores)
    assert "max pooling" in result.verdict
    assert result.verdict in report


def test_readme_examples_run():
    variables = {}
    for block in read_python_blocks(ROOT / "README.md"):
        exec(block, variables)
    assert list(momentpool.describe_fusion(variables["model"]).values()) == ["batch norm + ReLU + pooling"] * 5
    assert isinstance(variables["pool"], momentpool.MomentPool2d)


@pytest.mark.parametrize("name", ["usage.md", "api.md", "experiments.md"])
def test_docs_examples_pass(name):
    source = "\n".join(read_python_blocks(ROOT / "docs" / name))
    examples = doctest.DocTestParser().get_doctest(source, globs={}, name=name, filename=None, lineno=0)
    results = doctest.DocTestRunner().run(examples)
    assert results.attempted > 0
    assert results.failed == 0


@pytest.mark.parametrize("page", MARKDOWN_PAGES, ids=lambda page: page.name)
def test_markdown_links_resolve(page):
    assert find_broken_links(page) == []


def test_link_check_detects_missing_files_and_anchors(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `title`\n[a](#a-title) [b](page.md#absent) [c](absent.md)\n", encoding="utf-8")
    assert find_broken_links(page) == ["page.md#absent", "absent.md"]
