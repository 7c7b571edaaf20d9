"""An output directory is not resumed after the code, settings or data of its runs have changed."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from momentpool.lab import LabError, compare, trial

pytestmark = pytest.mark.usefixtures("no_report")

# Each constant from 11 to 34 reaches `run` in a different way.
SOURCES = {
    "experiment.py": """
import argparse, csv, dataclasses, enum, functools, logging, os, pathlib, sys, threading, typing
import numpy as np, torch
from torch import nn
import helpers
from helpers import compute_scale

if typing.TYPE_CHECKING:
    from absent import Swap

@dataclasses.dataclass
class Config:
    steps: int = 5

class Limits(typing.NamedTuple):
    high: int = 30

def get_value_by_name():
    return 31

@functools.cache
def read_cached():
    return pathlib.Path(*["cached", "a.txt"]).read_text()

class Kind(enum.Enum):
    PLAIN = 11

class Base(nn.Sequential):
    width = 12
    def forward(self, x):
        return super().forward(x) * 13

class Model(Base):
    def __init__(self):
        super().__init__(nn.MaxPool1d(2))

@functools.cache
def get_offset():
    return 14

@torch.no_grad()
def evaluate(model):
    return model.eval()(TENSOR).sum() * 15

@torch.compile
def step(x):
    return x * 16

CONFIG = Config(steps=17)
OPTIONS = {"lr": [18], "names": {"a", "b", "c19"}}
ARGS = argparse.Namespace(epochs=20)
SCALAR = np.float64(21)
ARRAY = np.full(3, 22)
TENSOR = torch.full((1, 1, 4), 23.0)
LOADER = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.full((2,), 24)))
HANDLES = threading.Lock(), sys.stdout, logging.getLogger("experiment"), csv.writer(sys.stdout)
SPARSE = torch.full((3, 2), 34.0)[:1, 0], torch.eye(2).to_sparse()
read_cached()
LOG = []

def run(swap: Swap, seed):
    import lazy
    LOG.append((CONFIG, Kind.PLAIN, OPTIONS, ARGS, SCALAR, ARRAY, LOADER, HANDLES, step, helpers.DECAY, lazy.VALUE))
    LOG.append((Limits(), globals()["get_value_by_name"](), read_cached(), os.stat("native.txt").st_size, SPARSE))
    LOG.append((os.environ.get("LEARNING_RATE"), len(sys.argv)))
    data = sum(int(path.read_text()) for path in pathlib.Path("data").iterdir())
    torch.save(TENSOR * seed, "best.pt")
    torch.load("best.pt")
    return evaluate(swap(Model())) + get_offset() + compute_scale() + data + 25
""",
    "helpers.py": "import experiment\nDECAY = 26\ndef compute_scale():\n    return 27\n",
    "lazy.py": "VALUE = 28\n",
    "data/a.txt": "29",
    "cached/a.txt": "32",
    "native.txt": "33",
}


def write_sources(old="", new=""):
    """Write `SOURCES` to the working directory, with `old` replaced by `new`."""
    for name, source in SOURCES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(source.replace(old, new))
    for name in (*SOURCES, "data"):
        os.utime(name, (0, 0))  # a file with the run's own timestamp would count as its output


@pytest.fixture
def import_fresh(monkeypatch):
    """A function that imports a module from the working directory, as a new process would."""
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def unload_modules():
        for name in ("experiment", "helpers", "lazy", "network", "activations", "released_script"):
            sys.modules.pop(name, None)

    def import_module(name):
        unload_modules()
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield import_module
    unload_modules()


def run_trial(module, seeds, **options):
    """Run `module.run` with max pooling in the directory `out`, and return the records of its runs."""
    return trial(module.run, "max", seeds, higher_is_better=True, out="out", **options).results["runs"]


@pytest.mark.parametrize("constant", range(11, 35))
def test_edit_is_detected(import_fresh, constant):
    write_sources()
    run_trial(import_fresh("experiment"), seeds=1)
    write_sources(str(constant), "99")
    with pytest.raises(LabError, match="pass version=") as error:
        run_trial(import_fresh("experiment"), seeds=2)
    version = re.search(r"version='(\w+)'", str(error.value))[1]
    assert len(run_trial(import_fresh("experiment"), seeds=2, version=version)) == 2


def test_added_data_file_is_detected(import_fresh):
    write_sources()
    run_trial(import_fresh("experiment"), seeds=1)
    Path("data/b.txt").write_text("1")
    with pytest.raises(LabError, match="runs that read 'data'"):
        run_trial(import_fresh("experiment"), seeds=2)


@pytest.mark.parametrize("source", ["environment", "arguments"])
def test_changed_process_setting_is_detected(import_fresh, monkeypatch, source):
    write_sources()
    run_trial(import_fresh("experiment"), seeds=1)
    if source == "environment":
        monkeypatch.setenv("LEARNING_RATE", "1")
    else:
        monkeypatch.setattr(sys, "argv", [*sys.argv, "--steps=40"])
    with pytest.raises(LabError, match="before a change to its code"):
        run_trial(import_fresh("experiment"), seeds=2)


def test_assignment_to_imported_module_is_detected(import_fresh):
    write_sources()
    module = import_fresh("experiment")
    run_trial(module, seeds=1)
    module.helpers.DECAY = 0
    with pytest.raises(LabError, match="before a change to its code"):
        run_trial(module, seeds=2)


def test_function_resumes_after_modifying_own_global(import_fresh):
    write_sources()
    module = import_fresh("experiment")
    run_trial(module, seeds=1)
    assert len(run_trial(module, seeds=2)) == 2


@pytest.mark.slow
def test_unchanged_function_resumes_in_another_process():
    for seeds in (1, 2):
        write_sources("import argparse", "# a comment\n" * seeds + "import argparse")
        script = f"""
import experiment
from momentpool.lab import trial
trial(experiment.run, "max", seeds={seeds}, higher_is_better=True, out="out")
"""
        environment = os.environ | {"PYTHONHASHSEED": str(seeds)}
        process = subprocess.run([sys.executable, "-B", "-c", script], env=environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
    assert "already holds 1 of the 2 runs" in process.stderr


def test_unserializable_reference_prevents_resuming(import_fresh):
    write_sources("ARRAY = np.full(3, 22)", "ARRAY = (index for index in range(3))")
    module = import_fresh("experiment")
    run_trial(module, seeds=1)
    with pytest.raises(LabError, match=r"cannot serialize.*generator"):
        run_trial(module, seeds=2)


NETWORK_TEMPLATE = """
from torch import nn
class Network(nn.Sequential):
    def forward(self, x):
        return super().forward(x) * {}
def build(num_classes):
    return Network(nn.MaxPool2d(2), nn.Flatten(), nn.LazyLinear(num_classes))
"""


def test_edit_to_model_forward_is_detected(import_fresh, run_cli, image_directory):
    options = {"model": "network:build", "epochs": 1, "out": "out"}
    for seeds in (1, 2):
        Path("network.py").write_text("# a comment\n" * seeds + NETWORK_TEMPLATE.format(1))
        import_fresh("network")
        version = compare(image_directory, "max", seeds, **options).results["settings"]["model_version"]
    Path("network.py").write_text(NETWORK_TEMPLATE.format(0))
    import_fresh("network")
    with pytest.raises(LabError, match=f"another --model.*--model-version {version}"):
        compare(image_directory, "avg", seeds=1, **options)
    arguments = [f"--{name}={value}" for name, value in options.items()]
    assert run_cli("train", image_directory, "--pool=avg", f"--model-version={version}", *arguments).exit_code == 0


def test_edit_to_module_imported_by_forward_is_detected(import_fresh, image_directory):
    options = {"model": "network:build", "epochs": 1, "out": "out"}
    Path("network.py").write_text(NETWORK_TEMPLATE.format("__import__('activations').SCALE"))
    Path("activations.py").write_text("SCALE = 1")
    import_fresh("network")
    compare(image_directory, "max", seeds=1, **options)
    Path("activations.py").write_text("SCALE = 0")
    with pytest.raises(LabError, match=r"runs that read 'activations\.py'"):
        compare(image_directory, "avg", seeds=1, **options)


# The hashes below are in users' output directories. They must not change when momentpool's code is renamed or moved.
RELEASED_SCRIPT = """
import torch
from torch import nn
import momentpool
from momentpool import MomentPool1d, convert, set_strength
from momentpool.lab import Comparison, LabError, Trial, compare, trial

SIGNALS = torch.arange(8.0).view(1, 1, 8)

class Network(nn.Sequential):
    def forward(self, x):
        return super().forward(x) * 2

def build(num_classes):
    return Network(nn.Conv2d(1, 2, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(338, num_classes))

def run(swap, seed):
    return swap(nn.MaxPool1d(2)).eval()(momentpool.functional.moment_pool1d(SIGNALS, 2)).sum()

def run_with_globals(swap, seed):  # this hashes every function and class of the module, including the imported ones
    return globals()["run"](swap, seed)
"""
requires_recorded_bytecode = pytest.mark.skipif(
    sys.version_info[:2] != (3, 14), reason="fingerprints include bytecode, and were recorded with Python 3.14"
)


@pytest.fixture
def released_script(import_fresh):
    Path("released_script.py").write_text(RELEASED_SCRIPT)
    return import_fresh("released_script")


@pytest.fixture
def released_model_settings(released_script, mnist_directory):
    return compare("mnist", "max", seeds=1, data_dir=mnist_directory, epochs=1, model=released_script.build).results[
        "settings"
    ]


@requires_recorded_bytecode
@pytest.mark.parametrize(("function_name", "expected"), [("run", "d0570323258b"), ("run_with_globals", "0fe52cca880a")])
def test_trial_fingerprint_is_stable(released_script, function_name, expected):
    function = getattr(released_script, function_name)
    assert trial(function, "max", seeds=1, higher_is_better=True).results["settings"]["function"] == expected


@requires_recorded_bytecode
def test_model_fingerprint_is_stable(released_model_settings):
    assert released_model_settings["model_version"] == "039acd6dbd06"


def test_model_layers_hash_is_stable(released_model_settings):
    assert released_model_settings["layers"] == "52faf6c73434072f143985035ccc6724b3dcbc4cd676caea2cd4ddb4bc9b6151"
