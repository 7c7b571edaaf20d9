"""Two CPU ranks on the loopback interface. Each has its own working directory, as on two nodes."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from momentpool.lab import compare

from .conftest import CUSTOM_MODELS_SOURCE, read_reproducible_outputs, read_results, write_small_mnist

pytestmark = pytest.mark.slow

# With 200 training images, the last batch has one image, which leaves a DDP rank with none.
OPTIONS = {"seeds": 1, "epochs": 3, "batch_size": 199, "device": "cpu", "precision": "float32"}
SCRIPT = f"""
import os, pytest, torch
from momentpool.lab import LabError, compare, trial
from momentpool.lab.experiment import coordinator
from momentpool.lab.report import html
from momentpool.lab.training.trainer import Trainer

rank = os.environ["RANK"]
os.mkdir(rank)
os.chdir(rank)
coordinator.MIN_CHECKPOINT_INTERVAL = 0
coordinator.MIN_TRAIN_TO_SAVE_RATIO = 0
html.render_report = lambda results, _: str(results)
options = dict(data_dir="../digits", **{OPTIONS!r})
train_epoch = Trainer.train_epoch
epoch_seeds = []
interrupt_epoch = None

def record_epoch(trainer, on_step):
    if len(trainer.history) == interrupt_epoch:
        raise KeyboardInterrupt
    epoch = train_epoch(trainer, on_step)
    epoch_seeds.append(torch.initial_seed())
    return epoch

Trainer.train_epoch = record_epoch
for name, pools, ddp in [("independent", "max,avg,moment", False), ("ddp", "max,moment", True)]:
    epoch_seeds.clear()
    compare("mnist", pools, ddp=ddp, out=name, **options)
    torch.save(epoch_seeds, name + ".seeds")
    interrupt_epoch = 2
    with pytest.raises(KeyboardInterrupt):
        compare("mnist", "moment" if ddp else "moment,avg", ddp=ddp, out=name + "-resumed", **options)
    interrupt_epoch = None
    compare("mnist", pools, ddp=ddp, out=name + "-resumed", **options)

def run(swap, seed):
    swap(torch.nn.MaxPool1d(2))
    return [torch.rand(()), int(rank)]

assert len(trial(run, "max,moment", seeds=1, higher_is_better=True, out="trial").results["runs"]) == 2
assert len(trial(run, "max,moment,avg", seeds=3, higher_is_better=True, out="trial").results["runs"]) == 9

compare("mnist", "moment", ddp=True, out="custom", model="custom_models:Net", **options)
with pytest.raises(LabError, match="holds runs with --lr"):
    compare("mnist", "max", out="independent", lr=0.5, **options)
with pytest.raises(LabError, match="ranks have different data"):
    compare("mnist", "max", validation=10 * int(rank), **options)
"""


class Launch(NamedTuple):
    root: Path  # holds the working directories "0" and "1"
    stderr: str


@pytest.fixture(scope="module")
def launch(tmp_path_factory, mnist_sample):
    """Runs `SCRIPT` under torchrun."""
    root = tmp_path_factory.mktemp("torchrun")
    write_small_mnist(root / "digits", mnist_sample)
    (root / "custom_models.py").write_text(CUSTOM_MODELS_SOURCE)
    (root / "script.py").write_text(SCRIPT)
    torchrun_arguments = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "MOMENTPOOL_DATA": str(root / "cache"),
    }
    process = subprocess.run(
        [sys.executable, *torchrun_arguments.split(), "--local-addr", "127.0.0.1", root / "script.py"],
        cwd=root,
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    return Launch(root, process.stderr)


@pytest.fixture
def one_thread():
    original_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(original_count)


def test_only_rank_0_writes_outputs(launch):
    assert sorted(path.name for path in (launch.root / "1").iterdir()) == ["ddp.seeds", "independent.seeds"]


def test_runs_are_distributed_among_ranks(launch):
    epoch_counts = [len(torch.load(launch.root / rank / "independent.seeds")) for rank in ("0", "1")]
    assert epoch_counts == [6, 3]


@pytest.mark.usefixtures("no_report", "one_thread")
def test_distributed_runs_match_single_process(launch, mnist_directory):
    compare("mnist", data_dir=mnist_directory, out="expected", **OPTIONS)
    assert read_reproducible_outputs(launch.root / "0/independent") == read_reproducible_outputs("expected")


@pytest.mark.usefixtures("no_report", "one_thread")
def test_ddp_max_pooling_matches_single_process(launch, mnist_directory):
    [expected] = compare("mnist", "max", data_dir=mnist_directory, **OPTIONS).results["runs"]
    actual = read_results(launch.root / "0/ddp")["runs"][0]
    for curve in ("running_train_loss", "test_loss", "test_error"):
        assert actual["curves"][curve] == pytest.approx(expected["curves"][curve], rel=1e-4)


def test_ddp_ranks_use_different_seeds(launch):
    assert set(torch.load(launch.root / "0/ddp.seeds")).isdisjoint(torch.load(launch.root / "1/ddp.seeds"))


def test_resumed_runs_match_uninterrupted(launch):
    assert launch.stderr.count("moment, seed 0: resuming after epoch 2") == 2
    for name in ("independent", "ddp"):
        expected = read_reproducible_outputs(launch.root / "0" / name)
        assert read_reproducible_outputs(launch.root / "0" / f"{name}-resumed") == expected


def test_trial_runs_are_distributed_among_ranks(launch):
    runs = read_results(launch.root / "0/trial")["runs"]
    assert sum(run["scores"][1] for run in runs) == 4  # the second score is the rank
    assert len({(run["seed"], run["scores"][0]) for run in runs}) == 3


def test_ddp_trains_custom_model(launch):
    assert read_results(launch.root / "0/custom")["settings"]["processes"] == 2
