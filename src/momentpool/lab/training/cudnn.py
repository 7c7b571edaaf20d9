"""Overrides single cuDNN flags. `torch.backends.cudnn.flags` resets every flag that it is not given."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def _override_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def benchmark_algorithms() -> Iterator[None]:
    """Enable `cudnn.benchmark`, unless determinism is requested: it may select another algorithm in each process."""
    cudnn = torch.backends.cudnn
    is_deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    with _override_attribute(cudnn, "benchmark", cudnn.benchmark or not is_deterministic):
        yield


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Run float32 convolutions in full precision."""
    with _override_attribute(torch.backends.cudnn.conv, "fp32_precision", "ieee"):  # type: ignore[attr-defined]
        yield
