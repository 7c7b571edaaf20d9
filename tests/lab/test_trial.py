"""`trial`, which runs the user's own training function."""

import copy
import pickle
import random
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from momentpool import MomentPool1d, convert
from momentpool.lab import LabError, compare, trial
from momentpool.lab.report import statistics

from .conftest import read_results
from .synthetic_results import make_results

pytestmark = pytest.mark.usefixtures("no_report")


def build_small_model():
    return nn.Sequential(nn.Conv1d(1, 2, 3), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(6, 2))


def make_run(scores):
    """Return a trial function that returns `scores`, or `scores(pool, seed)` if that is callable."""

    def run(swap, seed):
        swap(build_small_model())
        return scores(swap.name, seed) if callable(scores) else scores

    return run


@pytest.mark.parametrize(
    ("higher_is_better", "direction", "advice"),
    [(True, "better", "momentpool.convert(model, strength=1)"), (False, "worse", "Keep max pooling")],
)
@pytest.mark.parametrize("score_shape", [(), (50,)])
def test_verdict_follows_metric_direction(higher_is_better, direction, advice, score_shape):
    means = {"max": 0.7, "moment": 0.8}
    run = make_run(lambda pool, seed: means[pool] + np.random.normal(0, 0.001, score_shape))
    result = trial(run, "max,moment", higher_is_better=higher_is_better, metric="Dice")
    assert result.verdict == f"Moment pooling is significantly {direction} than max pooling by 0.1000 in Dice."
    assert advice in result.advice


def test_confidence_interval_matches_compare():
    pools = ["max", "avg", "moment"]
    mistake_masks = {pool: np.random.default_rng(index).random((4, 300)) < 0.2 for index, pool in enumerate(pools)}
    run = make_run(lambda pool, seed: mistake_masks[pool][seed])
    trial_results = trial(run, pools, seeds=4, higher_is_better=False).results
    mistake_indices = {pool: [np.flatnonzero(mask) for mask in masks] for pool, masks in mistake_masks.items()}
    actual_differences = statistics.compute_differences(trial_results)
    expected_differences = statistics.compute_differences(make_results(mistake_indices, 300))
    for actual, expected in zip(actual_differences, expected_differences, strict=True):
        assert 100 * actual.mean == pytest.approx(expected.mean)
        assert 100 * actual.margin == pytest.approx(expected.margin)


def test_poolings_get_same_weights_and_batches():
    random_values = {}

    def run(swap, seed):
        model = swap(build_small_model())
        values = [model[0].weight.sum().item()]
        for step in range(3):
            swap.progress(step / 3)
            batch = torch.rand(4, 1, 8)
            values += [random.random(), np.random.rand(), model(batch).shape, batch.sum().item()]
        model.eval()(batch)
        random_values[swap.name, seed] = values
        return 0

    pools = ["max", "avg", "moment", "stochastic", "moment-bilinear", "moment:ramp=0.5"]
    trial(run, pools, seeds=2, higher_is_better=True)
    for (_, seed), values in random_values.items():
        assert values == random_values["max", seed]
    assert random_values["max", 0] != random_values["max", 1]


def get_generator_states():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


def test_global_generators_are_restored():
    run = make_run(lambda pool, seed: random.random() + np.random.rand() + torch.rand(()))
    expected = get_generator_states()
    trial(run, seeds=2, higher_is_better=True)
    assert get_generator_states() == expected


def test_config_settings_reach_model_and_function():
    observed = {}

    def run(swap, seed):
        model = swap(build_small_model())
        x = torch.rand(50, 1, 8)
        swap.progress(0.25)
        model(x)
        has_dropout = not torch.equal(model(x), model(x)) and not isinstance(model[1], MomentPool1d)
        assert torch.equal(model.eval()(x), model(x))
        observed[swap.name] = (getattr(model[1], "strength", None), has_dropout, swap.setting("rate", 1))
        return 0

    trial(run, "max, max:dropout=.5, moment:rate=2:ramp=0.5:strength=0.8", seeds=1, higher_is_better=True)
    assert observed == {
        "max": (None, False, 1),
        "max:dropout=0.5": (None, True, 1),
        "moment:strength=0.8:ramp=0.5:rate=2": (0.4, False, 2),
    }


class FunctionalMaxPool(nn.Module):
    def forward(self, x):
        return F.max_pool1d(x, 2)


def test_functional_calls_are_replaced():
    def run(swap, seed):
        model = swap(FunctionalMaxPool()).eval()
        return seed - model(torch.tensor([[[1.0, 3]]])).item()

    result = trial(run, higher_is_better=True)
    assert "by 0.500 in score" in result.verdict
    assert "convert(model, strength=1, calls=True)" in result.advice


def test_interrupted_trial_resumes():
    calls = []

    def run(swap, seed):
        swap(build_small_model())
        calls.append((swap.name, seed))
        if len(calls) == 4:
            raise KeyboardInterrupt
        return torch.rand(3)

    run_trial = partial(trial, run, "max,moment", higher_is_better=True)
    with pytest.raises(KeyboardInterrupt):
        run_trial(seeds=2, out="out")
    actual = run_trial(seeds=3, out="out").results["runs"]
    assert calls[3:] == [("moment", 1), ("moment", 1), ("max", 2), ("moment", 2)]
    expected = run_trial(seeds=3, out="uninterrupted").results["runs"]
    assert [record["scores"] for record in actual] == [record["scores"] for record in expected]


@pytest.fixture
def stored_run():
    """A trial function, one seed of which is stored in the directory `out`."""
    run = make_run([1, 2, 3])
    trial(run, seeds=1, higher_is_better=True, out="out", metric="Dice", strength=0.5)
    return run


@pytest.mark.usefixtures("stored_run")
def test_changed_function_needs_version():
    changed_run = make_run([4, 5, 6])
    with pytest.raises(LabError, match="before a change to its code") as error:
        trial(changed_run, higher_is_better=True, out="out")
    version = re.search(r"version='(\w+)'", str(error.value))[1]
    assert len(trial(changed_run, higher_is_better=True, out="out", version=version).results["runs"]) == 10


def test_changed_metric_direction_is_rejected(stored_run):
    with pytest.raises(LabError, match="higher_is_better=True"):
        trial(stored_run, higher_is_better=False, out="out")


def test_omitted_arguments_take_stored_values(stored_run):
    results = trial(stored_run, seeds=2, higher_is_better=True, out="out").results
    assert results["data"]["metric"] == "Dice"
    assert [record["strength"] for record in results["runs"] if record["pool"] == "moment"] == [0.5, 0.5]


@pytest.mark.usefixtures("stored_run")
def test_compare_rejects_trial_directory(mnist_directory):
    with pytest.raises(LabError, match="holds the runs of a trial"):
        compare("mnist", data_dir=mnist_directory, out="out")


@pytest.mark.parametrize(
    "scores",
    [
        [1, 0],
        [True, False],
        torch.tensor([[1.0], [0]], requires_grad=True).bfloat16(),
        [torch.ones(()), torch.zeros(())],
    ],
)
def test_score_types_are_converted(scores):
    [record] = trial(make_run(scores), "max", seeds=1, higher_is_better=True).results["runs"]
    assert record["scores"] == [1, 0]


def test_non_finite_score_counts_as_diverged():
    run = make_run(lambda pool, seed: np.nan if seed == 1 else 1)
    result = trial(run, "max", seeds=2, higher_is_better=True, out="out")
    assert read_results("out")["diverged"] == [{"pool": "max", "seed": 1}]
    assert "runs of max diverged" in result.verdict


def test_swapped_model_can_be_pickled():
    def run(swap, seed):
        model = swap(build_small_model()).eval()
        unpickled_model = pickle.loads(pickle.dumps(model))
        x = torch.rand(1, 1, 8)
        return (model(x) - unpickled_model(x)).abs().max()

    records = trial(run, seeds=1, higher_is_better=True).results["runs"]
    assert all(record["score"] < 1e-6 for record in records)


SHARED_MODEL = build_small_model()
SHARED_BACKBONE = nn.Conv1d(1, 1, 1)


def make_swapping_run(build_model):
    """Return a trial function that only swaps the result of `build_model()`."""

    def run(swap, seed):
        swap(build_model())
        return 1

    return run


def train_model_copy(swap, seed):
    model_copy = copy.deepcopy(swap(build_small_model()))
    model_copy(torch.rand(1, 1, 8))
    swap.progress(0)
    return 1


@pytest.mark.parametrize(
    ("run", "pools", "message"),
    [
        (lambda swap, seed: 1, "max", "never called swap"),
        (make_swapping_run(lambda: SHARED_MODEL), "max", "swapped or converted before"),
        (make_swapping_run(lambda: convert(build_small_model())), "max", "swapped or converted before"),
        (make_swapping_run(lambda: nn.Linear(1, 1)), "max", "there is no max pooling"),
        (make_swapping_run(lambda: nn.Sequential(SHARED_BACKBONE, nn.MaxPool1d(2))), "max", "a part of it"),
        (train_model_copy, "moment:ramp=0.5", "not a copy"),
        (make_run((0.9, 0.3)), "max", "got a tuple"),
        (make_run(1), "max:lr=3", "never read swap.setting"),
        (make_run(1), "moment:ramp=0.5", "never called swap.progress"),
        (make_run(1), "max:dropout=0.5", "needs the swapped model to be called"),
        (make_run(1), "moment:strength=2", "must be from 0 to 1"),
        (make_run(None), "max", "got NoneType"),
        (make_run({"dice": 1}), "max", "got dict"),
        (make_run([]), "max", r"shape \(0,\)"),
        (make_run(np.ones((3, 2))), "max", r"shape \(3, 2\)"),
        (make_run([[1, 2], [3]]), "max", "different lengths"),
        (make_run(np.ones(100_001)), "max", "the limit is 100,000"),
        (make_run(lambda pool, seed: [1] * (2 + seed)), "max", "Score the same test examples"),
    ],
)
def test_invalid_function_is_rejected(run, pools, message):
    with pytest.raises(LabError, match=message):
        trial(run, pools, seeds=2, higher_is_better=True, out="out")
    assert not Path("out/results.json").exists() or len(read_results("out")["runs"]) == 1


@pytest.mark.parametrize(
    ("norm_class", "strength", "expected"),
    [(nn.Identity, None, 1), (nn.BatchNorm1d, None, 0.25), (nn.BatchNorm1d, 0.5, 0.5)],
)
def test_default_strength_matches_convert(norm_class, strength, expected):
    def run(swap, seed):
        model = swap(nn.Sequential(norm_class(1), nn.MaxPool1d(2)))
        return model[1].strength

    [record] = trial(run, "moment", seeds=1, higher_is_better=True, strength=strength).results["runs"]
    assert record["score"] == expected
    assert record["strength"] == expected


def score_with_fixed_seed(swap, seed):
    torch.manual_seed(0)
    model = swap(build_small_model()).eval()
    return model(torch.rand(30, 1, 8)).sum(1) + np.random.rand() * 1e-6


def score_with_forked_seed(swap, seed):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = build_small_model()
        x = torch.rand(30, 1, 8)
    return swap(model).eval()(x).sum()


@pytest.mark.parametrize(
    ("run", "cause"), [(score_with_fixed_seed, "resets torch's seed"), (score_with_forked_seed, "identical scores")]
)
def test_fixed_seed_gets_no_verdict(run, cause):
    result = trial(run, seeds=3, higher_is_better=True)
    assert re.match(f"There is no verdict: .*{cause}", result.verdict)
    assert "remove torch.manual_seed" in result.advice
    assert not any(difference.is_significant for difference in statistics.compute_differences(result.results))


def test_fixed_seed_for_test_data_gets_verdict():
    def run(swap, seed):
        model = swap(build_small_model()).eval()
        torch.manual_seed(0)
        return model(torch.rand(30, 1, 8)).sum(1)

    assert trial(run, seeds=3, higher_is_better=True).verdict.startswith("Moment pooling")


def make_phased_run(phases):
    """Return a trial function with one forward pass for each of `phases`.

    "step" and "train" use training mode, and "step" is followed by an optimizer step. "eval" and "shape_check" use
    evaluation mode, and "shape_check" has a single example.
    """

    def run(swap, seed):
        model = swap(build_small_model())
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        for phase in phases:
            batch_size = 1 if phase == "shape_check" else 4
            model_copy = copy.deepcopy(model).train(mode=phase in ("step", "train"))
            model_copy(torch.rand(batch_size, 1, 8))
            if phase == "step":
                optimizer.step()
        return torch.rand(4)

    return run


@pytest.mark.parametrize(
    "phases",
    [["train"], ["step", "train"], ["step", "eval", "step", "train"], ["step", "train", "shape_check"]],
    ids=str,
)
def test_scoring_in_training_mode_is_rejected(phases):
    with pytest.raises(LabError, match=r"Call model\.eval\(\)"):
        trial(make_phased_run(phases), seeds=1, higher_is_better=True, out="out")
    assert [record["pool"] for record in read_results("out")["runs"]] == ["max"]


@pytest.mark.parametrize(
    "phases",
    [["step", "train", "train", "eval"], ["step", "eval", "step"], ["step", "eval", "train"], ["step"]],
    ids=str,
)
def test_scoring_in_evaluation_mode_is_accepted(phases):
    assert len(trial(make_phased_run(phases), seeds=1, higher_is_better=True).results["runs"]) == 2


@pytest.mark.slow
def test_compiled_model_is_monitored_without_recompiling():
    def run(swap, seed):
        torch.compiler.reset()
        model = torch.compile(swap(build_small_model()), backend="eager", fullgraph=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        for step in range(4):
            optimizer.step()
            swap.progress(step / 4)
            with torch._dynamo.config.patch(error_on_recompile=step > 1):
                scores = model(torch.rand(4, 1, 8)).sum(1)
        return scores

    with pytest.raises(LabError, match=r"Call model\.eval\(\)"):
        trial(run, "moment:ramp=1", seeds=1, higher_is_better=True)


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        (None, "is significantly better"),
        (torch.arange(500) // 50, "no significant difference"),
        (["a"] * 500, "belong to one group"),
    ],
)
def test_groups_are_sampling_units(groups, expected):
    patient_effects = np.random.default_rng(0).normal(size=10)
    patient_effects += 0.3 - patient_effects.mean()
    effects = {"max": 0, "moment": np.repeat(patient_effects, 50)}
    run = make_run(lambda pool, seed: effects[pool] + np.random.rand(500) / 100)
    assert expected in trial(run, higher_is_better=True, groups=groups).verdict


@pytest.mark.parametrize(
    ("groups", "message"),
    [("ab", "a name or number"), ([[1], [2]], "a name or number"), ([1], "each of 2 scores, but got 1")],
)
def test_invalid_groups_are_rejected(groups, message):
    with pytest.raises(LabError, match=message):
        trial(make_run([1, 2]), higher_is_better=True, groups=groups)
