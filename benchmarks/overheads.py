"""Measures per-call overhead, import and first-call latency, peak memory, and scaling. Requires Linux."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile

import torch
import torch.nn.functional as F
from layers import run_layer
from timing import describe_machine, print_header, print_row, time_interleaved

from momentpool import MomentPool2d
from momentpool.functional import moment_pool2d

STRENGTHS = (0, 0.25)

# Prints the seconds for the import, and for the first forward and backward pass.
FIRST_CALL_SCRIPT = """
import time
import torch

start_time = time.perf_counter()
import momentpool
import_seconds = time.perf_counter() - start_time

x = torch.rand(100, 64, 32, 32).to(memory_format=torch.{memory_format}).requires_grad_()
start_time = time.perf_counter()
momentpool.MomentPool2d(3, 2, ceil_mode=True)(x).sum().backward()
print(import_seconds, time.perf_counter() - start_time)
"""
# Prints the increase in peak resident memory during a forward and backward pass, divided by the input's size.
PEAK_MEMORY_SCRIPT = """
import re
import torch
import momentpool

def read_peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])

def run_forward_backward(x):
    output = {pool_class}(3, 2, ceil_mode=True)(x)
    torch.autograd.grad(output, x, output.detach())

x = torch.ones({batch_size}, 64, 32, 32, dtype=torch.bfloat16, requires_grad=True)
run_forward_backward(x[:2].detach().requires_grad_())
initial_bytes = read_peak_bytes()
run_forward_backward(x)
print((read_peak_bytes() - initial_bytes) / x.nbytes)
"""


def run_script(script: str, **environment: str) -> list[float]:
    """Run `script` in a new interpreter with these additional environment variables. Return the numbers it prints."""
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | environment)
    return [float(number) for number in output.split()]


def print_call_overhead(*, training: bool) -> None:
    """Print the rows for the module and the function, on an input so small that fixed costs dominate."""
    phase = "forward + backward" if training else "evaluation"
    mode = "sample" if training else "expected"
    x = torch.rand(1, 4, 8, 8, requires_grad=training)
    grad_output = torch.rand(1, 4, 4, 4) if training else None
    layers_by_api = {
        "module": [torch.nn.MaxPool2d(2), *[MomentPool2d(2, strength=value).train(training) for value in STRENGTHS]],
        "function": [
            functools.partial(F.max_pool2d, kernel_size=2),
            *[functools.partial(moment_pool2d, kernel_size=2, mode=mode, strength=value) for value in STRENGTHS],
        ],
    }
    for api, layers in layers_by_api.items():
        workloads = {layer: functools.partial(run_layer, layer, x, grad_output) for layer in layers}
        timings = time_interleaved(workloads, "cpu", seconds=0.5, round_count=25)
        print_row(f"{phase}, {api}", *[f"{1000 * timing.median_ms:.1f}" for timing in timings.values()])


def print_first_call_latency(memory_format: str) -> None:
    script = FIRST_CALL_SCRIPT.format(memory_format=memory_format)
    with tempfile.TemporaryDirectory() as cache_directory:
        _, cold_seconds = run_script(script, NUMBA_CACHE_DIR=cache_directory)
        warm_runs = [run_script(script, NUMBA_CACHE_DIR=cache_directory) for _ in range(3)]
    import_ms = 1000 * statistics.median(import_seconds for import_seconds, _ in warm_runs)
    warm_seconds = statistics.median(call_seconds for _, call_seconds in warm_runs)
    print_row(memory_format, f"{import_ms:.0f}", f"{cold_seconds:.1f}", f"{warm_seconds:.2f}")


def print_scaling(batch_size: int) -> None:
    x = torch.rand(batch_size, 64, 32, 32, dtype=torch.bfloat16, requires_grad=True)
    grad_output = torch.rand(batch_size, 64, 16, 16).bfloat16()
    workload = functools.partial(run_layer, MomentPool2d(3, 2, ceil_mode=True), x, grad_output)
    for _ in range(15):  # until the allocator reuses memory
        workload()
    timings = time_interleaved({"moment": workload}, "cpu", seconds=1)
    values = [timings["moment"].median_ms * 1e6 / x.numel()]
    for pool_class in ("momentpool.MomentPool2d", "torch.nn.MaxPool2d"):
        values += run_script(PEAK_MEMORY_SCRIPT.format(batch_size=batch_size, pool_class=pool_class))
    print_row(f"N = {batch_size}", *[f"{value:.2f}" for value in values])


def main() -> None:
    print(describe_machine("cpu"))
    print_header("1x4x8x8, µs", "max", *[f"strength {strength}" for strength in STRENGTHS])
    print_call_overhead(training=True)
    print_call_overhead(training=False)
    print_header("First forward + backward", "import, ms", "cold cache, s", "warm cache, s")
    for memory_format in ("channels_last", "contiguous_format"):
        print_first_call_latency(memory_format)
    print_header("Nx64x32x32 bfloat16, forward + backward", "ns an element", "peak memory / input", "max pooling's")
    for batch_size in (400, 4000):
        print_scaling(batch_size)


if __name__ == "__main__":
    main()
