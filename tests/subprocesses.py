"""Runs test scripts in new Python processes."""

import os
import subprocess
import sys

SCRIPT_HEADER = """
import torch

import momentpool
from momentpool.functional import moment_pool2d

def assert_numba_matches_reference(kernel_size=3):
    input = torch.randint(0, 9, (8, 16, 32, 32)).float()
    for mode in ("sample", "expected"):
        actual = moment_pool2d(input, kernel_size, 2, mode=mode, seed=1, backend="numba")
        expected = moment_pool2d(input, kernel_size, 2, mode=mode, seed=1, backend="reference")
        torch.testing.assert_close(actual, expected)
"""
TORCHRUN_TWO_RANKS = [
    *("-m", "torch.distributed.run", "--nproc-per-node", "2"),
    *("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"),
]


def start_script(directory, body, launcher=(), environment=None):
    script_count = len(list(directory.glob("*.py")))
    script = directory / f"script{script_count}.py"
    script.write_text(SCRIPT_HEADER + body)
    env = os.environ | {name: str(value) for name, value in (environment or {}).items()}
    command = [sys.executable, *launcher, script]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def wait_for_output(process):
    """Assert that `process` succeeds, and return its output."""
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


def run_script(directory, body, launcher=(), environment=None):
    return wait_for_output(start_script(directory, body, launcher, environment))
