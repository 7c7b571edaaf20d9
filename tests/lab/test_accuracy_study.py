"""The accuracy study in scripts/study: the order of its stages, its tasks, and its published results."""

import json
from itertools import chain, combinations, product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import wavfile
from study import comparisons, plan, selection, summary
from study.runner import run_study
from study.stage import StageConfig
from study.tasks import digits, membranes, series
from study.variants import apply_training_variants
from torch import nn

from momentpool import MomentPool1d
from momentpool._convert.defaults import NORMALIZED_MODEL_STRENGTH
from momentpool.lab import LabError, trial
from momentpool.lab.config.pooling import parse_pooling_config
from momentpool.lab.nets.trial_adapter import Swap
from momentpool.lab.serialization.results import list_jobs, read_results

pytestmark = pytest.mark.usefixtures("no_report")

PUBLISHED_DIRECTORY = Path(__file__).parents[2] / "results" / "map"
BEST_LR = 0.2
BEST_ON_VALIDATION = "moment:ramp=1"
BEST_ON_TEST = "moment"


def run_fake_stage(config):
    """Produce errors for which the validation and the test data favor different pooling configs."""

    def run(swap, seed):
        model = swap(nn.MaxPool1d(2))
        swap.progress(1)
        model.eval()(torch.ones(1, 1, 2))
        settings = {name: swap.setting(name, config.hyperparameters.get(name)) for name in ("lr", "weight_decay")}
        best_pool = BEST_ON_TEST if config.is_test else BEST_ON_VALIDATION
        base_error = 17 if swap.name == best_pool else 20
        seed_effect = seed % 2 * len(swap.name) / 1000
        return base_error + 10 * abs(settings["lr"] - BEST_LR) + seed_effect

    trial(
        run,
        config.pools,
        len(config.seeds),
        seed=config.seeds[0],
        higher_is_better=False,
        out=config.output_directory,
        version="1",
    )


def patch_study_plan(monkeypatch):
    """Replace the study's plan with two fake tasks and one family of configs, and return the tasks."""
    grid = plan.HyperparameterGrid(learning_rates=(0.1, BEST_LR, 0.4), weight_decays=(0.0,))
    seed_counts = {"tune": 1, "choose": 1, "test": 3}
    tasks = [plan.Task(name, name.title(), run_fake_stage, ".", grid, seed_counts) for name in "ab"]
    moment_configs = [BEST_ON_TEST, BEST_ON_VALIDATION]
    for module in (selection, comparisons, summary):
        monkeypatch.setattr(module, "TASKS", tasks)
    for module in (plan, summary):
        monkeypatch.setattr(module, "CANDIDATE_CONFIGS", ["max", *moment_configs])
    monkeypatch.setattr(selection, "CONFIGS_BY_FAMILY", {"moment": moment_configs})
    monkeypatch.setattr(selection, "ALWAYS_TESTED_CONFIGS", ["max", "moment"])
    return tasks


@pytest.fixture(scope="module")
def fake_study(tmp_path_factory):
    """Run the fake study for task "a" alone, then resume it for both tasks, and record the state after each."""
    data_directory = tmp_path_factory.mktemp("study")
    study = SimpleNamespace(directory=data_directory / "out")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("momentpool.lab.report.html.render_report", lambda *_: "")
        tasks = patch_study_plan(monkeypatch)
        run_study(data_directory, study.directory, tasks[:1])
        study.partial_stages = {path.name for path in (study.directory / "a").iterdir()}
        study.partial_comparisons = comparisons.compute_task_comparisons(study.directory)
        run_study(data_directory, study.directory, tasks)
        study.comparisons = comparisons.compute_task_comparisons(study.directory)
        study.summary = summary.write_summary(study.directory).read_text(encoding="utf-8")
    return study


def test_test_stage_waits_for_all_validation_runs(fake_study):
    assert fake_study.partial_stages == {"tune", "choose"}
    assert not fake_study.partial_comparisons


def test_selection_uses_validation_data(fake_study):
    assert json.loads((fake_study.directory / "choice.json").read_text()) == {"moment": BEST_ON_VALIDATION}


def test_test_stage_runs_all_tasks_and_seeds(fake_study):
    assert [(task.title, task.seed_count) for task in fake_study.comparisons] == [("A", 3), ("B", 3)]


def test_test_stage_uses_best_learning_rate(fake_study):
    assert fake_study.comparisons[0].baseline_value == pytest.approx(20, abs=0.01)


def test_gains_use_test_data(fake_study):
    actual = {pool: difference.gain for pool, difference in fake_study.comparisons[0].differences.items()}
    assert actual == pytest.approx({BEST_ON_TEST: 3, BEST_ON_VALIDATION: 0}, abs=0.01)


def test_summary_bolds_significant_gain(fake_study):
    assert "| **+3.0 ± 0.0** |" in fake_study.summary


def test_write_summary_draws_chart(fake_study):
    assert (fake_study.directory / "map.png").read_bytes().startswith(b"\x89PNG")


def test_run_study_rejects_missing_datasets(tmp_path):
    (tmp_path / "ucr").mkdir()
    with pytest.raises(LabError, match="but lacks spoken-digits, membranes"):
        run_study(tmp_path, tmp_path / "out", plan.TASKS)


def assert_disjoint(collections):
    for first, second in combinations(collections, 2):
        assert set(first).isdisjoint(second)


@pytest.mark.parametrize("task", plan.TASKS, ids=lambda task: task.name)
def test_stages_have_disjoint_seeds(task):
    assert_disjoint(task.get_seeds(stage) for stage in plan.STAGES)


@pytest.mark.parametrize(
    "splits",
    [
        [series.VALIDATION_DATASETS, series.TEST_DATASETS],
        digits.SPEAKER_GROUPS,
        [digits.TRAIN_TAKES, digits.VALIDATION_TAKES, digits.TEST_TAKES],
        [membranes.TRAIN_SLICES, membranes.VALIDATION_SLICES, membranes.TEST_SLICES],
    ],
    ids=["series", "speakers", "takes", "slices"],
)
def test_splits_are_disjoint(splits):
    assert_disjoint(splits)


def write_random_datasets(directory):
    """Write minimal versions of the series, digits and membranes datasets."""
    rng = np.random.default_rng(0)
    for name in ("ucr", "spoken-digits", "membranes/image", "membranes/label"):
        (directory / name).mkdir(parents=True)
    for name, split in product(series.VALIDATION_DATASETS, ("TRAIN", "TEST")):
        rows = np.column_stack([[-1, 1, -1], rng.normal(size=(3, 20))])
        np.savetxt(directory / "ucr" / f"{name}_{split}.tsv", rows, delimiter="\t")
    for digit, speaker in product(range(10), chain.from_iterable(digits.SPEAKER_GROUPS)):
        samples = rng.integers(-99, 99, size=3000, dtype=np.int16)
        wavfile.write(directory / "spoken-digits" / f"{digit}_{speaker}_0.wav", digits.SAMPLE_RATE, samples)
    for subdirectory, index in product(("image", "label"), range(12)):
        pixels = rng.integers(0, 255, size=(64, 64), dtype=np.uint8)
        Image.fromarray(pixels).save(directory / "membranes" / subdirectory / f"{index}.png")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "expected_count"), [("series-averaged", 14), ("digits", 60), ("membranes", 6)])
def test_task_scores_every_example(name, expected_count, tmp_path, monkeypatch):
    write_random_datasets(tmp_path)
    for module in (series, digits, membranes):
        monkeypatch.setattr(module, "STEP_COUNT", 2)
    monkeypatch.setattr(digits, "TRAIN_TAKES", range(1))
    monkeypatch.setattr(digits, "VALIDATION_TAKES", range(1))
    config = StageConfig(
        data_directory=tmp_path,
        output_directory=tmp_path / "out",
        pools=["max", "moment:ramp=1:refit=true:samples=2"],
        seeds=range(1),
        hyperparameters={"lr": 0.01, "weight_decay": 0.0},
        is_test=False,
    )
    [task] = [task for task in plan.TASKS if task.name == name]
    task.run_stage(config)
    runs = read_results(config.output_directory)["runs"]
    assert [len(run["scores"]) for run in runs] == [expected_count, expected_count]


@pytest.fixture
def series_split(tmp_path):
    """Two increasing series of classes 7 and 3, with NaN padding. They are equal but for one missing value."""
    for split in ("TRAIN", "TEST"):
        (tmp_path / f"X_{split}.tsv").write_text("7\t0\tNaN\t2\t3\tNaN\tNaN\n3\t0\t1\t2\t3\tNaN\tNaN\n")
    train_split, _ = series.read_dataset(tmp_path, "X")
    return train_split


def test_read_dataset_renumbers_labels(series_split):
    _, labels = series_split
    assert labels.tolist() == [1, 0]


def test_read_dataset_interpolates_missing_values(series_split):
    inputs, _ = series_split
    assert torch.equal(inputs[0], inputs[1])


def test_read_dataset_drops_padding(series_split):
    inputs, _ = series_split
    assert inputs[0, 0].diff().min() >= 0


def build_variant_model(pool):
    model = nn.Sequential(nn.MaxPool1d(2), nn.MaxPool1d(2))
    return apply_training_variants(Swap(parse_pooling_config(pool)), model)


def test_only_variant_replaces_one_layer():
    assert [type(pool) for pool in build_variant_model("moment:only=last")] == [nn.MaxPool1d, MomentPool1d]


def test_only_variant_forward():
    assert build_variant_model("moment:only=last")(torch.ones(1, 1, 4)).shape == (1, 1, 1)


def test_window_variant_sets_kernel_size():
    assert [pool.kernel_size for pool in build_variant_model("moment:window=3")] == [3, 3]


def test_mean_gradient_variant_is_straight_through():
    pool = build_variant_model("moment:mean_gradient=true")[0]
    inputs = torch.tensor([[[1.0, 3.0]]], requires_grad=True)
    sample = pool(inputs)
    assert sample.item() in (1, 3)
    [actual] = torch.autograd.grad(sample, inputs)
    [expected] = torch.autograd.grad(pool.eval()(inputs), inputs)
    assert torch.equal(actual, expected)


def test_default_strength_matches_published_selection():
    assert selection.read_selection(PUBLISHED_DIRECTORY)["moment"] == f"moment:strength={NORMALIZED_MODEL_STRENGTH}"


@pytest.mark.parametrize("task", plan.TASKS, ids=lambda task: task.name)
def test_published_test_stage_matches_plan(task):
    pools = selection.list_test_configs(selection.read_selection(PUBLISHED_DIRECTORY))
    results = read_results(PUBLISHED_DIRECTORY / task.name / "test")
    assert set(list_jobs(results["runs"])) == set(product(pools, task.get_seeds("test")))


def test_published_study_resumes_without_training(tmp_path):
    tasks = [task._replace(run_stage=lambda config: pytest.fail(f"{config} is unfinished")) for task in plan.TASKS]
    for task in tasks:
        (tmp_path / task.data_subdirectory).mkdir(exist_ok=True)
    run_study(tmp_path, PUBLISHED_DIRECTORY, tasks)


def test_default_strength_table_shows_both_intervals():
    table = summary.format_study_tables(PUBLISHED_DIRECTORY)["default-strength"]
    assert "| Small CIFAR-10 | 5 | -1.03 | -3.16 to +1.10 | -2.39 to +0.33 |" in table
