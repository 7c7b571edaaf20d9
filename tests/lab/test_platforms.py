"""Experiments on Windows, on cluster file systems, with little memory, on busy cores and inside a user's process."""

import ctypes
import errno
import itertools
import math
import shlex
import sys
import threading
from pathlib import Path

import pytest
import torch

from momentpool.lab import LabError, compare, filesystem
from momentpool.lab.experiment import coordinator
from momentpool.lab.experiment.command_line import build_reproduction_command, quote_command
from momentpool.lab.experiment.output_directory import OutputDirectory
from momentpool.lab.serialization.results import Job
from momentpool.lab.training import cudnn, device, thread_count
from momentpool.lab.training.trainer import Trainer

from .conftest import read_results

pytestmark = pytest.mark.usefixtures("no_report")


def simulate_open_files(monkeypatch, file_names, max_failures=math.inf):
    """Make replacing these files fail, as it does on Windows while another program has them open."""
    original_replace = Path.replace
    attempts = itertools.count()

    def replace_unless_open(source, target):
        if Path(target).name in file_names and next(attempts) < max_failures:
            raise PermissionError(errno.EACCES, "Access is denied")
        return original_replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_unless_open)
    monkeypatch.setattr(filesystem, "_RETRY_DELAYS_SECONDS", (0, 0, 0))


def test_open_results_file_loses_no_runs(run_cli, one_epoch_arguments, monkeypatch):
    command = ["compare", *one_epoch_arguments, "--seeds=1", "--out=out"]
    run_cli(*command, "--pools=max")
    with monkeypatch.context() as patch:
        simulate_open_files(patch, ["results.json", "report.html"])
        result = run_cli(*command)
    assert result.exit_code == 0
    assert len(read_results("out")["runs"]) == 1
    assert "results.json: it is open in another program" in result.stderr
    assert "results.pending.json" in result.stdout

    assert "already holds 3 of the 3 runs" in run_cli(*command).stderr
    assert len(read_results("out")["runs"]) == 3
    assert Path("out/report.html").read_text() == "3 runs"
    assert not Path("out/results.pending.json").exists()


def test_write_retries_while_file_is_open(monkeypatch):
    simulate_open_files(monkeypatch, ["file"], max_failures=2)
    filesystem.write_atomically(Path("file"), b"new")
    assert Path("file").read_bytes() == b"new"


@pytest.mark.parametrize("error_name", ["ENOSYS", "ENOLCK", "EOPNOTSUPP"])
def test_lock_works_without_flock(mnist_directory, monkeypatch, error_name):
    options = {"seeds": 1, "data_dir": mnist_directory, "epochs": 1, "out": "out"}
    lock_errors = []

    def raise_unsupported(*_):
        raise OSError(getattr(errno, error_name), error_name)

    def start_second_writer(*_):
        with pytest.raises(LabError, match=r"Another process is writing to out.*delete out/\.writing") as error:
            compare("mnist", "max", **options)
        lock_errors.append(error)
        return "report"

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", raise_unsupported)
    monkeypatch.setattr("momentpool.lab.report.html.render_report", start_second_writer)
    assert len(compare("mnist", "max", **options).results["runs"]) == 1
    assert len(lock_errors) == 1
    assert not Path("out/.writing").exists()


WINDOWS_QUOTING = {
    r"C:\photos\cats": r"C:\photos\cats",
    r"C:\My photos": r'"C:\My photos"',
    "C:\\My photos\\": r'"C:\My photos\\"',
    "max,moment": '"max,moment"',  # PowerShell would parse it as an array
    "Tom's & Jerry's": "\"Tom's & Jerry's\"",
    "$5 o'clock": "'$5 o''clock'",
}


@pytest.mark.parametrize(("argument", "expected"), WINDOWS_QUOTING.items())
def test_quote_command_on_windows(monkeypatch, argument, expected):
    monkeypatch.setattr(sys, "platform", "win32")
    assert quote_command(["momentpool", argument]) == f"momentpool {expected}"


@pytest.mark.skipif(sys.platform == "win32", reason="tests POSIX quoting")
@pytest.mark.parametrize("argument", WINDOWS_QUOTING)
def test_quote_command_on_posix(argument):
    assert shlex.split(quote_command([argument])) == [argument]


def test_windows_commands_are_separated_by_newlines(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    command = build_reproduction_command("a b", options={}, ddp_world_size=1, jobs=[Job("max", 0), Job("avg", 1)])
    assert command.splitlines() == [
        'momentpool train "a b" --pool max --out repeat',
        'momentpool train "a b" --pool avg --seed 1 --out repeat',
    ]


def raise_cuda_out_of_memory():
    raise torch.OutOfMemoryError("CUDA: tried to allocate 2.00 GiB")


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**58), lambda: bytes(2**60), raise_cuda_out_of_memory])
def test_out_of_memory_error_suggests_batch_size(run_cli, one_epoch_arguments, monkeypatch, allocate):
    monkeypatch.setattr(Trainer, "train_epoch", lambda *_: allocate())
    result = run_cli("train", *one_epoch_arguments)
    assert result.exit_code == 1
    assert "not enough memory on cpu. Lower --batch-size" in result.stderr


def test_other_runtime_errors_propagate(mnist_directory, monkeypatch):
    monkeypatch.setattr(Trainer, "train_epoch", lambda *_: torch.empty(-1))
    with pytest.raises(RuntimeError, match="negative dimension"):
        compare("mnist", "max", seeds=1, data_dir=mnist_directory)


def get_process_state():
    return torch.get_rng_state().tolist(), torch.get_num_threads(), list(sys.path), threading.active_count()


@pytest.mark.parametrize("model", [None, "custom_models:Net"])
@pytest.mark.usefixtures("custom_models")
def test_compare_preserves_process_state(mnist_directory, monkeypatch, model):
    options = {"seeds": 1, "data_dir": mnist_directory, "epochs": 1, "model": model}
    compare("mnist", "moment", **options)  # torch initializes some of its state on first use
    monkeypatch.setattr(ctypes.CDLL, "mallopt", lambda *_: pytest.fail("mallopt was called"), raising=False)
    torch.manual_seed(1)
    expected = get_process_state()
    compare("mnist", "moment", **options)
    assert get_process_state() == expected
    assert str(Path.cwd()) not in sys.path


def simulate_contention(monkeypatch, waiting_thread_counts):
    """Make each contention probe return the next of `waiting_thread_counts`."""
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    measurements = iter(waiting_thread_counts)
    monkeypatch.setattr(thread_count, "_measure_waiting_threads", lambda _: next(measurements))


@pytest.mark.parametrize(
    ("waiting_thread_counts", "expected"),
    [([0], 8), ([0.2] * 4, 8), ([5, 5, 0], 8), ([0.45] * 4, 7), ([2.2] * 4, 5), ([7] * 4, 1)],
)
def test_thread_count_excludes_busy_cores(monkeypatch, waiting_thread_counts, expected):
    simulate_contention(monkeypatch, waiting_thread_counts)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    assert thread_count.choose_thread_count(8) == expected


def test_explicit_thread_count_is_kept(monkeypatch):
    simulate_contention(monkeypatch, itertools.repeat(8))
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    assert thread_count.choose_thread_count(8) == 8


@pytest.fixture
def two_threads():
    original_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(original_count)


@pytest.fixture
def two_epoch_options(mnist_directory):
    return {"data": "mnist", "pools": "max", "seeds": 1, "data_dir": mnist_directory, "epochs": 2, "device": "cpu"}


def interrupt_after_first_checkpoint(monkeypatch, **options):
    """Call `compare`, and press Ctrl-C after its first epoch."""
    save_checkpoint = OutputDirectory.save_checkpoint

    def save_and_interrupt(*arguments):
        save_checkpoint(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(coordinator, "MIN_CHECKPOINT_INTERVAL", 0)
        patch.setattr(OutputDirectory, "save_checkpoint", save_and_interrupt)
        compare(**options)


@pytest.mark.parametrize(("waiting_at_start", "waiting_at_resume", "expected_threads"), [(1, 0, 1), (0, 1, 2)])
@pytest.mark.usefixtures("two_threads")
def test_resumed_run_keeps_thread_count(
    two_epoch_options, monkeypatch, waiting_at_start, waiting_at_resume, expected_threads
):
    simulate_contention(monkeypatch, itertools.repeat(waiting_at_start))
    [uninterrupted_run] = compare(**two_epoch_options).results["runs"]
    interrupt_after_first_checkpoint(monkeypatch, out="out", **two_epoch_options)
    simulate_contention(monkeypatch, itertools.repeat(waiting_at_resume))
    [resumed_run] = compare(out="out", **two_epoch_options).results["runs"]
    assert resumed_run["hardware"]["threads"] == expected_threads
    assert resumed_run["curves"]["test_loss"] == uninterrupted_run["curves"]["test_loss"]
    assert "earlier_hardware" not in resumed_run
    assert torch.get_num_threads() == 2


def test_resumed_run_records_earlier_hardware(two_epoch_options, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(device, "_get_processor_name", lambda: "Z80")
        interrupt_after_first_checkpoint(monkeypatch, out="out", **two_epoch_options)
    [run] = compare(out="out", **two_epoch_options).results["runs"]
    [segment] = run["earlier_hardware"]
    assert segment["hardware"]["name"] == "Z80"
    assert segment["last_epoch"] == 1
    assert run["hardware"]["name"] != "Z80"


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_cudnn_benchmark_keeps_other_flags(is_deterministic):
    backend = torch.backends.cudnn
    with backend.flags(enabled=True, deterministic=is_deterministic, allow_tf32=False), cudnn.benchmark_algorithms():
        assert backend.benchmark == (not is_deterministic)
        assert backend.deterministic == is_deterministic
        assert not backend.allow_tf32
    assert not backend.benchmark


@pytest.mark.parametrize("allow_tf32", [False, True])
def test_tf32_setting_is_restored(allow_tf32):
    backend = torch.backends.cudnn
    with backend.flags(enabled=True, deterministic=True, allow_tf32=allow_tf32):
        with cudnn.disable_tf32():
            assert backend.conv.fp32_precision == "ieee"
            assert backend.deterministic
        assert backend.allow_tf32 == allow_tf32
