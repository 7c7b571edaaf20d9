"""Interleaved timing, peak memory measurement, and Markdown output for the benchmarks."""

import importlib.metadata
import itertools
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

type Workload = Callable[[], object]

_WARMUP_CALL_COUNT = 2
_MIN_CUDA_CALL_COUNT = 16  # enough for kernel launches to run ahead of the GPU, as they do in a model


class Timing(NamedTuple):
    """The duration of one call."""

    median_ms: float
    relative_iqr: float  # the interquartile range, as a fraction of the median

    def format_spread(self) -> str:
        return f"±{self.relative_iqr * 50:.0f}%"

    def __str__(self) -> str:
        precision = ".0f" if self.median_ms >= 100 else ".3g"
        return f"{self.median_ms:{precision}} {self.format_spread()}"


def time_interleaved[Key](
    workloads: Mapping[Key, Workload], device: str, *, seconds: float, round_count: int = 7
) -> dict[Key, Timing]:
    """Time each workload for about `seconds` in total. They alternate, so that drift affects all of them equally."""
    min_call_count = _MIN_CUDA_CALL_COUNT if device == "cuda" and seconds else 1
    call_counts = {}
    for key, workload in workloads.items():
        _measure_mean_seconds(workload, device, call_count=_WARMUP_CALL_COUNT)
        seconds_per_call = _measure_mean_seconds(workload, device, call_count=_WARMUP_CALL_COUNT)
        call_counts[key] = max(min_call_count, int(seconds / round_count / seconds_per_call))

    samples: dict[Key, list[float]] = {key: [] for key in workloads}
    for _ in range(round_count):
        for key, workload in workloads.items():
            samples[key].append(_measure_mean_seconds(workload, device, call_count=call_counts[key]))
    return {key: _summarize_samples(durations) for key, durations in samples.items()}


def _measure_mean_seconds(workload: Workload, device: str, *, call_count: int) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    start_time = time.perf_counter()
    for _ in range(call_count):
        workload()
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start_time) / call_count


def _summarize_samples(durations: list[float]) -> Timing:
    lower_quartile, median, upper_quartile = statistics.quantiles(durations, n=4)
    return Timing(median_ms=1e3 * median, relative_iqr=(upper_quartile - lower_quartile) / median)


def capture_cuda_graph(workload: Workload) -> Workload:
    """Return a function that replays the kernels of `workload` without Python overhead."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_WARMUP_CALL_COUNT):
            workload()
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        workload()
        graph.capture_end()
    torch.cuda.synchronize()
    return graph.replay


def measure_peak_megabytes(workload: Workload) -> float:
    """Return the peak increase in PyTorch's allocated memory during one call of `workload`."""
    with torch.profiler.profile(profile_memory=True) as profile:
        workload()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    byte_changes = [event.nbytes() for event in events if event.name() == "[memory]"]
    return max(itertools.accumulate(byte_changes)) / 1e6


def describe_machine(device: str) -> str:
    """Return one line with the hardware and the library versions."""
    if device == "cuda":
        hardware = torch.cuda.get_device_name()
        backend = "triton"
    else:
        hardware = f"{_get_cpu_name()} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"
        backend = "numba"
    versions = f"torch {torch.__version__}, {backend} {importlib.metadata.version(backend)}"
    return f"{hardware}; {versions}, Python {platform.python_version()}"


def _get_cpu_name() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    if cpuinfo_path.exists():
        for line in cpuinfo_path.read_text().splitlines():
            if line.startswith("model name"):
                return line.split(": ")[1]
    return platform.processor()


def print_row(*cells: object) -> None:
    """Print one row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    """Start a Markdown table with these column headers."""
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")
