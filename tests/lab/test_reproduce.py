"""`momentpool reproduce`, and the published results and tables."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from update_results_page import PAGE_PATH, RESULTS_DIRECTORY, fill_tables, format_published_tables

from momentpool.lab.config import recipes
from momentpool.lab.nets.architectures import build_model
from momentpool.lab.reproduce import experiments
from momentpool.lab.reproduce.figures import draw_dataset_samples
from momentpool.lab.reproduce.markdown_page import write_summary_page
from momentpool.lab.reproduce.robustness import build_pooling_variants, read_probes, shift_images
from momentpool.lab.reproduce.tables import read_experiment_results
from momentpool.lab.training.evaluation import add_noise

pytestmark = pytest.mark.slow

MNIST_RESULTS_PATH = Path("out/mnist/results.json")


@pytest.fixture
def mnist_command(mnist_directory, monkeypatch):
    """The arguments that reproduce the MNIST experiment into out/. With --quick, it has one epoch."""
    monkeypatch.setattr(experiments, "QUICK_EPOCHS", 1)
    return ["reproduce", "--only", "mnist", "--data-dir", str(mnist_directory), "--device", "cpu", "--out", "out"]


@pytest.fixture(scope="module")
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("quick-run")


@pytest.fixture
def quick_run_output(run_cli, mnist_command, cache_directory):
    """Fill out/ with a finished --quick run, and return its standard output. It is trained once for the module."""
    stdout_path = cache_directory / "stdout.txt"
    if stdout_path.exists():
        shutil.copytree(cache_directory / "out", "out")
    else:
        status, output, _ = run_cli(*mnist_command, "--quick")
        assert status == 0
        shutil.copytree("out", cache_directory / "out")
        stdout_path.write_text(output, encoding="utf-8")
    return stdout_path.read_text(encoding="utf-8")


def read_moment_test_error():
    runs = json.loads(MNIST_RESULTS_PATH.read_text())["runs"]
    return next(run["test_error"] for run in runs if run["pool"] == "moment")


def test_reproduce_prints_estimate_first(quick_run_output):
    assert quick_run_output.index("About") < quick_run_output.index("Tables and figures")


@pytest.mark.usefixtures("quick_run_output")
class TestQuickRun:
    def test_summary_is_labeled(self):
        assert "QUICK FORM" in Path("out/summary.md").read_text(encoding="utf-8")

    def test_summary_shows_error_beside_paper_error(self):
        assert f"{read_moment_test_error():.2f} (0.93)" in Path("out/summary.md").read_text(encoding="utf-8")

    def test_draws_dataset_samples(self):
        assert Path("out/figure3-mnist.png").read_bytes().startswith(b"\x89PNG")

    def test_probe_matches_test_error(self):
        errors = read_probes(Path("out/mnist"))["moment", 0]["errors"]
        assert errors["plain"] == errors["expected"] == pytest.approx(read_moment_test_error())

    def test_resume_keeps_results(self, run_cli, mnist_command):
        expected = MNIST_RESULTS_PATH.read_text()
        _, _, error_output = run_cli(*mnist_command, "--quick")
        assert "already holds 4 of the 4 runs" in error_output
        assert MNIST_RESULTS_PATH.read_text() == expected

    def test_full_run_rejects_directory(self, run_cli, mnist_command):
        status, _, _ = run_cli(*mnist_command)
        assert status == 1


def test_estimate_writes_no_output(run_cli, mnist_command):
    _, output, _ = run_cli(*mnist_command, "--quick", "--estimate")
    assert "minutes on cpu" in output
    assert not Path("out").exists()


def test_reproduce_rejects_unknown_experiment(run_cli):
    status, _, error_output = run_cli("reproduce", "--only", "mnist,svhn")
    assert status == 1
    assert "'svhn'" in error_output


def test_summary_links_samples_of_each_dataset(mnist_sample, tmp_path):
    for name in ("mnist", "cifar10"):
        draw_dataset_samples(tmp_path, name, mnist_sample)
    summary = write_summary_page(tmp_path).read_text(encoding="utf-8")
    assert "(figure3-mnist.png)" in summary
    assert "(figure3-cifar10.png)" in summary


def test_shift_images_replicates_edges():
    images = torch.arange(9, dtype=torch.uint8).view(1, 3, 3, 1)
    assert shift_images(images, pixels=1).flatten().tolist() == [0, 0, 1, 0, 0, 1, 3, 3, 4]


def test_add_noise_standard_deviation():
    gray = torch.full((50, 20, 20, 1), 128, dtype=torch.uint8)
    assert add_noise(gray, 16).float().std().item() == pytest.approx(16, rel=0.03)


def test_add_noise_clamps_instead_of_wrapping():
    black = torch.zeros((50, 20, 20, 1), dtype=torch.uint8)
    assert add_noise(black, 16).max() < 128


@pytest.fixture
def moment_model():
    return build_model(recipes.MNIST, "moment", (28, 28, 1), 10, torch.Generator()).eval()


def test_pooling_variants_change_output(moment_model):
    images = torch.rand(4, 1, 28, 28)
    original = moment_model(images)
    variants = build_pooling_variants(moment_model, "moment")
    is_unchanged = {name: torch.equal(variant(images), original) for name, variant in variants.items()}
    assert is_unchanged == {"sample": False, "expected": True, "nearest": False, "before ReLU": False}


def test_pooling_variants_do_not_modify_model(moment_model):
    images = torch.rand(4, 1, 28, 28)
    expected = moment_model(images)
    for variant in build_pooling_variants(moment_model, "moment").values():
        variant(images)
    assert torch.equal(moment_model(images), expected)


def test_published_results_match_experiments():
    results_by_name = read_experiment_results(RESULTS_DIRECTORY)
    assert results_by_name
    for name, results in results_by_name.items():
        experiment = experiments.EXPERIMENTS_BY_NAME[name]
        assert all(recipes.Recipe(**run["recipe"]) == experiment.recipe for run in results["runs"])
        assert (results["data"]["scored_on"] == "validation") == experiment.is_tuning


def test_docs_tables_match_published_results():
    text = PAGE_PATH.read_text(encoding="utf-8")
    assert "<!-- table: " in text
    assert fill_tables(text, format_published_tables()) == text, "Run scripts/update_results_page.py."


@pytest.mark.parametrize("body", ["", "outdated\n"])
def test_fill_tables_fills_only_marked_tables(body):
    actual = fill_tables(f"before\n<!-- table: a -->\n{body}<!-- end -->\nafter", {"a": "A", "b": "B"})
    assert actual == "before\n<!-- table: a -->\nA\n<!-- end -->\nafter"


def test_fill_tables_rejects_unknown_name():
    with pytest.raises(ValueError, match="one of a, but got 'b'"):
        fill_tables("<!-- table: b -->\n<!-- end -->", {"a": "A"})
