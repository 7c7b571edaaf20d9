"""Measures the time and peak memory of a training step of common models, before and after `convert(fuse=True)`."""

import argparse
import copy
import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from architectures import UNet, build_conv4, build_resnet18, build_vgg11
from matplotlib.figure import Figure
from timing import Timing, describe_machine, measure_peak_megabytes, print_header, print_row, time_interleaved
from torch import Tensor, nn

from momentpool import convert

STRENGTHS = (0, 0.25)
MEMORY_FORMATS = {"channels_last": torch.channels_last, "contiguous": torch.contiguous_format}


class ModelSpec(NamedTuple):
    build_model: Callable[[], nn.Module]
    image_size: int
    batch_sizes: dict[str, int]  # by device


class Measurement(NamedTuple):
    timing: Timing
    peak_megabytes: float

    def __str__(self) -> str:
        return f"{self.timing}, {self.peak_megabytes:.0f}"


MODEL_SPECS = {
    "Conv-4": ModelSpec(build_conv4, 84, {"cpu": 32, "cuda": 1024}),
    "VGG-11-BN": ModelSpec(functools.partial(build_vgg11, batch_norm=True), 224, {"cpu": 4, "cuda": 128}),
    "VGG-11": ModelSpec(build_vgg11, 224, {"cpu": 4, "cuda": 128}),
    "ResNet-18": ModelSpec(build_resnet18, 224, {"cpu": 4, "cuda": 256}),
    "U-Net": ModelSpec(UNet, 224, {"cpu": 4, "cuda": 64}),
}


def run_training_step(model: nn.Module, optimizer: torch.optim.Optimizer, images: Tensor) -> None:
    with torch.autocast("cuda", torch.bfloat16, enabled=images.is_cuda):
        logits = model(images)
        loss = F.cross_entropy(logits, torch.zeros_like(logits[:, 0], dtype=torch.int64))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()  # last, so that the profiler records both the allocation and the release of each gradient


def build_variants(model: nn.Module, *, with_compile: bool) -> dict[str, nn.Module]:
    variants = {"eager": model}
    with warnings.catch_warnings(action="ignore"):  # skip connections prevent all fusion in the U-Net
        for strength in STRENGTHS:
            variants[f"fused {strength}"] = convert(copy.deepcopy(model), strength=strength, fuse=True)
    if with_compile:
        torch.compiler.reset()
        variants["compiled"] = torch.compile(copy.deepcopy(model))
        variants[f"compiled, fused {STRENGTHS[-1]}"] = torch.compile(copy.deepcopy(variants[f"fused {STRENGTHS[-1]}"]))
    return variants


def measure_model(spec: ModelSpec, layout: str, options: argparse.Namespace) -> dict[str, Measurement]:
    to_kwargs = {"device": options.device, "memory_format": MEMORY_FORMATS[layout]}
    images = torch.randn(spec.batch_sizes[options.device], 3, spec.image_size, spec.image_size).to(**to_kwargs)
    variants = build_variants(spec.build_model().to(**to_kwargs), with_compile=options.compile)
    workloads = {
        name: functools.partial(run_training_step, model, torch.optim.SGD(model.parameters(), lr=1e-4), images)
        for name, model in variants.items()
    }
    timings = time_interleaved(workloads, options.device, seconds=options.seconds, round_count=11)
    return {name: Measurement(timings[name], measure_peak_megabytes(workloads[name])) for name in workloads}


def save_chart(rows: dict[str, dict[str, Measurement]], title: str, path: Path) -> None:
    """Draw each model's time and memory at strength 0, as a percentage of eager PyTorch's."""
    figure = Figure(figsize=(9, 1.2 + 0.4 * len(rows)), layout="constrained")
    figure.suptitle(title)
    panels = {
        "Training step time": lambda measurement: measurement.timing.median_ms,
        "Peak memory": lambda measurement: measurement.peak_megabytes,
    }
    for axes, (panel_title, get_value) in zip(figure.subplots(ncols=2, sharey=True), panels.items(), strict=True):
        percentages = [100 * get_value(row["fused 0"]) / get_value(row["eager"]) for row in rows.values()]
        axes.barh(list(rows), 100, color="#dddddd")
        axes.bar_label(axes.barh(list(rows), percentages, color="#0072b2"), fmt="%.0f%%", padding=-34, color="white")
        axes.set(title=panel_title, xlabel="% of eager PyTorch with nn.MaxPool2d", yinverted=True)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"], help="cuda uses bfloat16 autocast")
    parser.add_argument("--models", nargs="+", default=list(MODEL_SPECS), choices=MODEL_SPECS)
    parser.add_argument("--layouts", nargs="+", default=list(MEMORY_FORMATS), choices=MEMORY_FORMATS)
    parser.add_argument("--seconds", type=float, default=2, help="the minimum time for each cell")
    parser.add_argument("--compile", action="store_true", help="time torch.compile too")
    parser.add_argument("--chart", type=Path, help="save a chart to this PNG file")
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    print(describe_machine(options.device))
    rows = {}
    for model_name in options.models:
        for layout in options.layouts:
            row = measure_model(MODEL_SPECS[model_name], layout, options)
            if not rows:
                print_header("ms, and peak MB", *row)
            rows[f"{model_name}, {layout}"] = row
            print_row(f"{model_name}, {layout}", *row.values())
    if options.chart:
        hardware, _, _ = describe_machine(options.device).partition(";")
        save_chart(rows, f"convert(model, strength=0, fuse=True) on {hardware}", options.chart)


if __name__ == "__main__":
    main()
