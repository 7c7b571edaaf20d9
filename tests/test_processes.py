"""The CPU kernels with threads, worker processes, a shared or unwritable cache, older CPUs and little memory."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from subprocesses import run_script, start_script, wait_for_output

import momentpool
from momentpool._simd import compiler
from momentpool.functional import moment_pool2d

pytestmark = pytest.mark.slow

CACHE_LOGGING_SCRIPT = """
from momentpool._simd.cache import _ChecksumFile

original_load = _ChecksumFile.load

def load_and_log(cache_file, key):
    kernel = original_load(cache_file, key)
    print("hit" if kernel else "miss")
    return kernel

_ChecksumFile.load = load_and_log
assert_numba_matches_reference(2)
assert_numba_matches_reference(3)
"""


def count_cache_accesses(directory):
    output = run_script(directory, CACHE_LOGGING_SCRIPT, environment={"NUMBA_CACHE_DIR": directory / "cache"})
    return {outcome: output.splitlines().count(outcome) for outcome in ("hit", "miss")}


@pytest.fixture(scope="module")
def shared_cache_directory(tmp_path_factory):
    """A directory whose `cache` three processes have filled concurrently, with four kernels."""
    directory = tmp_path_factory.mktemp("shared_cache")
    environment = {"NUMBA_CACHE_DIR": directory / "cache"}
    processes = [
        start_script(directory, f"for size in {sizes}: assert_numba_matches_reference(size)", environment=environment)
        for sizes in ([2, 3], [3, 2], [2, 3])
    ]
    for process in processes:
        wait_for_output(process)
    return directory


def test_concurrent_threads(default_backend):
    input = torch.randn(8, 16, 32, 32, device=default_backend.device, requires_grad=True)

    def run_step(seed):
        output = moment_pool2d(input, 3, 2, mode="expected" if seed % 2 else "sample", seed=seed)
        return output, *torch.autograd.grad(output.square().sum(), input)

    with ThreadPoolExecutor(4) as executor:
        actual = list(executor.map(run_step, range(24)))
    expected = [run_step(seed) for seed in range(24)]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_kernels_start_no_threads(tmp_path):
    body = """
import os

torch.set_num_threads(1)
moment_pool2d(torch.ones(1, 2, 2), 2)
initial_thread_count = len(os.listdir("/proc/self/task"))
assert_numba_matches_reference()
print("threads", torch.get_num_threads(), len(os.listdir("/proc/self/task")) - initial_thread_count)
"""
    assert "threads 1 0" in run_script(tmp_path, body)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_data_loader_workers(tmp_path):
    body = """
class PoolingDataset(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        assert_numba_matches_reference()
        return 1

if __name__ == "__main__":
    torch.set_num_threads(2)
    assert_numba_matches_reference()
    for start_method in ("fork", "spawn"):
        loader = torch.utils.data.DataLoader(PoolingDataset(), num_workers=2, multiprocessing_context=start_method)
        print(start_method, int(sum(loader)))
"""
    assert run_script(tmp_path, body).splitlines()[-2:] == ["fork 4", "spawn 4"]


def test_no_writable_cache_directory(tmp_path):
    # A file in place of each directory also blocks root, which permissions would not.
    package = tmp_path / "site" / "momentpool"
    shutil.copytree(Path(momentpool.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__", "lab"))
    for directory in [package, *package.rglob("*/")]:
        (directory / "__pycache__").touch()
    home = tmp_path / "home"
    home.touch()
    environment = {"PYTHONPATH": package.parent, "HOME": home, "XDG_CACHE_HOME": home, "NUMBA_CACHE_DIR": home}
    body = "assert_numba_matches_reference()\nprint(momentpool.__file__)"
    assert str(package) in run_script(tmp_path, body, environment=environment)
    assert not list(tmp_path.rglob("*.nbc"))


def test_cache_survives_concurrent_writers(shared_cache_directory):
    assert count_cache_accesses(shared_cache_directory) == {"hit": 4, "miss": 0}


def test_corrupt_cache_files_are_rebuilt(shared_cache_directory, tmp_path):
    shutil.copytree(shared_cache_directory / "cache", tmp_path / "cache")
    corruptions = [
        lambda content: b"",
        lambda content: content[:20],
        lambda content: content[:1500] + bytes(512) + content[2012:],  # within the machine code
        lambda content: content[:-1],
    ]
    for path, corrupt in zip(tmp_path.rglob("*.nbc"), corruptions, strict=True):
        path.write_bytes(corrupt(path.read_bytes()))
    assert count_cache_accesses(tmp_path) == {"hit": 0, "miss": 4}
    assert count_cache_accesses(tmp_path) == {"hit": 4, "miss": 0}


@pytest.mark.parametrize("features", ["+avx2,+fma,+f16c", ""], ids=["avx2", "baseline"])
def test_older_cpu_features(tmp_path, features):
    _, _, host_features = compiler.get_target_cpu()
    if not all(feature in host_features for feature in features.split(",")):
        pytest.skip(f"this CPU lacks {features}")
    body = """
assert_numba_matches_reference()
integers = torch.randint(0, 9, (2, 11, 9, 9)).to(memory_format=torch.channels_last)
for dtype in (torch.float16, torch.bfloat16):
    input = integers.to(dtype).requires_grad_()
    output = moment_pool2d(input, 3, 2, seed=1)
    output.sum().backward()
    assert torch.equal(output, moment_pool2d(integers, 3, 2, seed=1).to(dtype))
    assert input.grad.double().sum() == output.numel()
print("passed")
"""
    environment = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    assert "passed" in run_script(tmp_path, body, environment=environment)


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_failed_scratch_allocation_raises(tmp_path):
    body = """
import resource
from momentpool.functional import moment_pool1d

torch.set_num_threads(1)
input = torch.ones(1, 1, 2**25, requires_grad=True)
moment_pool1d(input[..., : 2**10], 2**10, mode="expected").sum().backward()  # compiles before the limit is set
output = moment_pool1d(input, 2**25, mode="expected")

# The limit leaves enough memory for the gradient, but not for its float64 sums.
used_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + int(1.9 * input.nbytes), -1))
try:
    torch.autograd.grad(output, input, output)
except torch.OutOfMemoryError as error:
    print(error)
"""
    assert "momentpool could not allocate" in run_script(tmp_path, body)
