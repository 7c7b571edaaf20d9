"""Times the forward and backward pass of batch norm, ReLU and max pooling: fused, and in eager and compiled PyTorch."""

import argparse
import copy
import functools
import math
import random
import statistics
from typing import NamedTuple

import torch
from timing import Workload, capture_cuda_graph, describe_machine, print_header, print_row, time_interleaved
from torch import Tensor, nn

from momentpool import convert

STRENGTHS = (0, 0.25)
MEMORY_FORMATS = {"channels_last": torch.channels_last, "contiguous": torch.contiguous_format}
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
ELEMENT_COUNT_RANGES = {"cpu": (2e6, 16e6), "cuda": (2e7, 2e8)}


class BlockShape(NamedTuple):
    input_shape: tuple[int, int, int, int]
    kernel_size: int

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.input_shape))}, {self.kernel_size}x{self.kernel_size}"


def sample_shapes(seed: int, count: int, device: str) -> list[BlockShape]:
    """Return shapes of image models. Windows alternate between 2x2 and padded 3x3, both at stride 2."""
    rng = random.Random(seed)
    min_count, max_count = ELEMENT_COUNT_RANGES[device]
    shapes = []
    for index in range(count):
        channel_count = rng.choice([16, 24, 32, 48, 64, 96, 128, 192, 256])
        height = rng.randint(14, 128)
        width = rng.choice([height, rng.randint(14, 128)])
        element_count = math.exp(rng.uniform(math.log(min_count), math.log(max_count)))
        batch_size = max(2, round(element_count / (channel_count * height * width)))
        shapes.append(BlockShape((batch_size, channel_count, height, width), kernel_size=2 + index % 2))
    return shapes


def run_forward_and_backward(block: nn.Module, input: Tensor, grad_output: Tensor) -> None:
    torch.autograd.grad(block(input), [input, *block.parameters()], grad_output)


def build_workloads(shape: BlockShape, layout: str, options: argparse.Namespace) -> dict[str, Workload]:
    pool = nn.MaxPool2d(shape.kernel_size, stride=2, padding=shape.kernel_size // 3)
    block = nn.Sequential(nn.BatchNorm2d(shape.input_shape[1]), nn.ReLU(inplace=True), pool).to(options.device)
    input = torch.randn(shape.input_shape, device=options.device)
    input = input.to(DTYPES[options.dtype], memory_format=MEMORY_FORMATS[layout]).requires_grad_()
    grad_output = torch.randn_like(block(input))
    torch.compiler.reset()
    blocks = {"eager": block}
    if options.compile:
        blocks["compiled"] = torch.compile(copy.deepcopy(block), dynamic=False)
    for strength in STRENGTHS:
        blocks[f"fused {strength}"] = convert(copy.deepcopy(block), strength=strength, fuse=True)
    workloads: dict[str, Workload] = {
        name: functools.partial(run_forward_and_backward, block, input, grad_output) for name, block in blocks.items()
    }
    return {name: capture_cuda_graph(workload) for name, workload in workloads.items()} if options.graphs else workloads


def print_layout_table(shapes: list[BlockShape], layout: str, options: argparse.Namespace) -> None:
    baseline_names = ["eager", "compiled"] if options.compile else ["eager"]
    fused_names = [f"fused {strength}" for strength in STRENGTHS]
    print_header(f"{layout}, {options.dtype}, ms", *baseline_names, *fused_names)
    rows = []
    for shape in shapes:
        timings = time_interleaved(build_workloads(shape, layout, options), options.device, seconds=options.seconds)
        print_row(shape, *timings.values())
        row = {name: timing.median_ms for name, timing in timings.items()}
        rows.append({**row, "the faster": min(row[name] for name in baseline_names)})
    for baseline_name in [*baseline_names, "the faster"]:
        speedups = [[row[baseline_name] / row[name] for row in rows] for name in fused_names]
        cells = [f"{statistics.geometric_mean(values):.2f} ({min(values):.2f})" for values in speedups]
        print_row(f"speedup over {baseline_name} (worst)", *[""] * len(baseline_names), *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--dtype", default="float32", choices=DTYPES)
    parser.add_argument("--layouts", nargs="+", default=list(MEMORY_FORMATS), choices=MEMORY_FORMATS)
    parser.add_argument("--seed", type=int, default=1, help="selects the shapes; the kernels were tuned on seed 0")
    parser.add_argument("--count", type=int, default=8, help="the number of shapes")
    parser.add_argument("--only", type=int, help="time only the shape with this index")
    parser.add_argument("--seconds", type=float, default=0.5, help="the time for each cell")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True, help="time torch.compile too")
    parser.add_argument("--graphs", action="store_true", help="replay CUDA graphs, which removes the Python overhead")
    options = parser.parse_args()
    shapes = sample_shapes(options.seed, options.count, options.device)
    print(describe_machine(options.device))
    for layout in options.layouts:
        print_layout_table(shapes if options.only is None else [shapes[options.only]], layout, options)


if __name__ == "__main__":
    main()
