"""Times the pooling layers against max and average pooling, and prints Markdown tables."""

import argparse
import functools
import itertools
import re
import statistics
from collections import defaultdict
from collections.abc import Callable

import torch
from shapes import LARGE_CASES, MODEL_CASES, PAPER_CASES, BenchmarkCase, generate_random_cases
from timing import Timing, Workload, capture_cuda_graph, describe_machine, print_header, print_row, time_interleaved
from torch import Tensor, nn

type Layer = Callable[[Tensor], Tensor]
type Timings = dict[str, Timing]  # by column name

CASES = {"paper": PAPER_CASES, "nets": MODEL_CASES, "large": LARGE_CASES}
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
MOMENTPOOL_COLUMN = "strength 1"  # the momentpool module at strength 1
LOWER_BOUND_COLUMN = "memory"  # the memory traffic alone


def format_strength_column(strength: float) -> str:
    return f"strength {strength:g}"


def build_layers(case: BenchmarkCase, options: argparse.Namespace, *, training: bool) -> dict[str, Layer]:
    """Return the layers to time, by column name."""

    def build_module(classes: dict[int, type[nn.Module]], **kwargs: float) -> nn.Module:
        module = classes[case.ndim](*case.window_args, **case.window_kwargs, **kwargs)
        return module.train(training).to(options.device)

    family = case.family
    layers = {MOMENTPOOL_COLUMN: build_module(family.modules), "max": build_module(family.max_modules)}
    if options.all_peers:
        torch.compiler.reset()
        layers |= {f"{name} compiled": torch.compile(layer, dynamic=False) for name, layer in layers.items()}
        function = family.functions[case.ndim]
        kwargs = {**case.window_kwargs, "mode": "sample" if training else "expected"}
        layers["function"] = lambda x: function(x, *case.window_args, **kwargs)
        average_pool = build_module(family.average_modules)
        if case.ndim == 3:  # PyTorch has no 3D average pooling for 16-bit dtypes on the CPU
            layers["avg"] = lambda x: average_pool(x.float()).to(x.dtype)
        else:
            layers["avg"] = average_pool
    for strength in options.strengths:
        layers[format_strength_column(strength)] = build_module(family.modules, strength=strength)
    return layers


def run_layer(layer: Layer, x: Tensor, grad_output: Tensor | None) -> object:
    """Run the forward pass, and also the backward pass if there is a `grad_output`."""
    return layer(x) if grad_output is None else torch.autograd.grad(layer(x), x, grad_output)


def read_and_write(source: Tensor, target: Tensor) -> None:
    """Read the memory of `source`, and allocate and write a tensor like `target`."""
    element_count = source.nbytes // 4 * 4 // source.itemsize  # a whole number of float32 values
    source.detach().as_strided((element_count,), (1,)).view(torch.float32).sum()
    torch.empty_like(target).zero_()


def create_lower_bound_workload(x: Tensor, output: Tensor, *, training: bool) -> Workload:
    """Return a workload with the memory traffic of a pooling layer, but none of its arithmetic."""
    if x.is_cuda:
        byte_count = x.nbytes + output.nbytes
        if training:  # forward and backward, with one byte for each output's saved window offset
            byte_count = 2 * (byte_count + output.numel())
        # A copy both reads and writes its size, which is rounded down to a multiple of 16 bytes.
        source, target = torch.empty(2, byte_count // 32 * 16, dtype=torch.uint8, device="cuda")
        return functools.partial(target.copy_, source)

    def access_memory() -> None:
        read_and_write(x, output)
        if training:
            read_and_write(output, x)

    return access_memory


def time_case(
    case: BenchmarkCase, options: argparse.Namespace, *, training: bool, layout: str, dtype: torch.dtype
) -> Timings:
    x = torch.randn(case.input_shape, device=options.device).relu().to(dtype)
    if layout == "channels_last":
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    layers = build_layers(case, options, training=training)
    output = layers[MOMENTPOOL_COLUMN](x)
    grad_output = torch.randn_like(output) if training else None
    x.requires_grad_(training)
    workloads = {name: functools.partial(run_layer, layer, x, grad_output) for name, layer in layers.items()}
    if options.graphs:
        torch.cuda.empty_cache()  # releases earlier rows' graphs, because memory cannot be freed during a capture
        workloads = {name: capture_cuda_graph(workload) for name, workload in workloads.items()}
    workloads[LOWER_BOUND_COLUMN] = create_lower_bound_workload(x, output, training=training)
    return time_interleaved(workloads, options.device, seconds=options.seconds)


def compute_ratio(timings: Timings, numerator: str, denominator: str) -> float:
    return timings[numerator].median_ms / timings[denominator].median_ms


def format_ratio_summary(rows: list[Timings], numerator: str, denominator: str) -> str:
    """Return the geometric mean and the minimum of the ratio between two columns."""
    ratios = [compute_ratio(timings, numerator, denominator) for timings in rows]
    return f"{statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f})"


def print_summary(rows_by_group: dict[str, list[Timings]], columns: list[str], strengths: list[float]) -> None:
    strength_columns = [format_strength_column(strength) for strength in strengths]
    baseline_columns = [column for column in columns if column not in (MOMENTPOOL_COLUMN, *strength_columns)]
    strength_headers = [f"max / {column}" for column in strength_columns]
    print_header("Time / strength 1: geometric mean (worst row)", *baseline_columns, *strength_headers)
    for group, rows in sorted(rows_by_group.items(), reverse=True):
        baseline_cells = [format_ratio_summary(rows, column, MOMENTPOOL_COLUMN) for column in baseline_columns]
        strength_cells = [format_ratio_summary(rows, "max", column) for column in strength_columns]
        print_row(group, *baseline_cells, *strength_cells)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--shapes", default="nets", choices=[*CASES, "random"], help="the set of layers and inputs")
    parser.add_argument("--seed", type=int, default=0, help="the seed for --shapes random")
    parser.add_argument("--only", default="", help="a regular expression that selects rows by name")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seconds", type=float, default=0.1, help="the measurement time for each table cell")
    parser.add_argument("--strengths", type=float, nargs="*", default=[0.25, 0], help="strengths besides 1")
    parser.add_argument(
        "--all-peers", action="store_true", help="also time compiled layers, the functional API and average pooling"
    )
    parser.add_argument("--graphs", action="store_true", help="replay CUDA graphs, to exclude launch overhead")
    return parser


def main() -> None:
    parser = build_parser()
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    if options.shapes == "random":
        min_element_count = 2e7 if options.device == "cuda" else 1e6
        cases = generate_random_cases(options.seed, case_count=12, min_element_count=min_element_count)
    else:
        cases = CASES[options.shapes]

    print(describe_machine(options.device))
    columns = []
    rows_by_group = defaultdict(list)
    combinations = itertools.product(["train", "eval"], ["channels_last", "contiguous"], DTYPES, cases)
    for phase, layout, dtype_name, case in combinations:
        row_name = f"{phase} {layout} {dtype_name} {case}"
        if not re.search(options.only, row_name):
            continue
        timings = time_case(case, options, training=phase == "train", layout=layout, dtype=DTYPES[dtype_name])
        if not columns:
            columns = list(timings)
            print_header("ms", *columns, "max / strength 1", "strength 1 / memory")
        speedup = compute_ratio(timings, "max", MOMENTPOOL_COLUMN)
        overhead = compute_ratio(timings, MOMENTPOOL_COLUMN, LOWER_BOUND_COLUMN)
        print_row(row_name, *timings.values(), f"{speedup:.2f}", f"{overhead:.2f}")
        rows_by_group[f"{phase} {layout} {dtype_name}"].append(timings)
        rows_by_group[f"{phase} {layout} both dtypes"].append(timings)
    if not columns:
        parser.error(f"--only must match at least one row name, but got {options.only!r}")
    print_summary(rows_by_group, columns, options.strengths)


if __name__ == "__main__":
    main()
