"""Measures the time and peak memory of a training pass of the reference backend, used on devices without kernels."""

import argparse
import functools
import math
import statistics
from collections.abc import Callable

import torch
import torch.nn.functional as F
from shapes import MODEL_CASES, BenchmarkCase
from timing import describe_machine, measure_peak_megabytes, print_header, print_row, time_interleaved
from torch import Tensor

MAX_POOL_FUNCTIONS = {1: F.max_pool1d, 2: F.max_pool2d, 3: F.max_pool3d}
ELEMENT_COUNT_LIMIT = 2**23


def run_forward_backward(pool: Callable[[Tensor], Tensor], x: Tensor, grad_output: Tensor) -> None:
    torch.autograd.grad(pool(x), x, grad_output)


def build_pools(case: BenchmarkCase) -> dict[str, Callable[[Tensor], Tensor]]:
    kernel_size, stride, padding = case.window_args
    window_kwargs = {"kernel_size": kernel_size, "stride": stride, "padding": padding, "ceil_mode": case.ceil_mode}
    return {
        "max": functools.partial(MAX_POOL_FUNCTIONS[case.ndim], **window_kwargs),
        "reference": functools.partial(case.family.functions[case.ndim], **window_kwargs, backend="reference"),
    }


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(describe_machine("cpu"))
    print_header("Training, contiguous float32", "max, ms", "reference, ms", "Peak memory over the input's")
    rows = []
    for case in MODEL_CASES:
        if case.family.is_adaptive or math.prod(case.input_shape) >= ELEMENT_COUNT_LIMIT:
            continue
        pools = build_pools(case)
        x = torch.randn(case.input_shape).relu().requires_grad_()
        grad_output = torch.ones_like(pools["max"](x))
        workloads = {
            name: functools.partial(run_forward_backward, pool, x, grad_output) for name, pool in pools.items()
        }
        timings = time_interleaved(workloads, "cpu", seconds=0, round_count=3)
        memory_ratio = measure_peak_megabytes(workloads["reference"]) * 1e6 / x.nbytes
        print_row(case, timings["max"], timings["reference"], f"{memory_ratio:.1f}")
        rows.append(timings)
    means = [statistics.geometric_mean(timings[name].median_ms for timings in rows) for name in ("max", "reference")]
    print_row("Geometric mean", *[f"{mean:.3g}" for mean in means], "")


if __name__ == "__main__":
    main()
