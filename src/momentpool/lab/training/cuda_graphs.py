"""Replays a training step as a CUDA graph. The built-in models are so small that launch overhead dominates."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from .cudnn import benchmark_algorithms

_WARMUP_STEPS = 3  # eager steps, in which kernels compile and cuDNN selects its algorithms


class GraphedStep:
    """Calls `step(indices)` through one graph per batch size. Every call takes one step, during warmup too."""

    def __init__(self, step: Callable[[Tensor], None], device: torch.device) -> None:
        self.eager_step = step
        self._stream = torch.cuda.Stream(device)
        self._call_counts: Counter[int] = Counter()
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def __call__(self, indices: Tensor) -> None:
        batch_size = len(indices)
        if batch_size not in self._graphs:
            self._warm_up_or_capture(indices)
        if batch_size in self._graphs:  # capturing a step does not execute it
            graph, static_indices = self._graphs[batch_size]
            static_indices.copy_(indices)
            graph.replay()

    def _warm_up_or_capture(self, indices: Tensor) -> None:
        batch_size = len(indices)
        self._call_counts[batch_size] += 1
        caller_stream = torch.cuda.current_stream(indices.device)
        self._stream.wait_stream(caller_stream)
        with torch.cuda.stream(self._stream), benchmark_algorithms():
            if self._call_counts[batch_size] <= _WARMUP_STEPS:
                self.eager_step(indices)
            else:
                graph = torch.cuda.CUDAGraph()
                static_indices = indices.clone()
                with torch.cuda.graph(graph, stream=self._stream):
                    self.eager_step(static_indices)
                self._graphs[batch_size] = (graph, static_indices)
        caller_stream.wait_stream(self._stream)
