"""Calls a trial function for the jobs that the coordinator assigns to this rank, and validates its scores."""

import math
import random
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch

from ..config.pooling import PoolingConfig, parse_pooling_config
from ..console import stderr_console
from ..errors import LabError
from ..formatting import format_count, format_duration
from ..nets.trial_adapter import Swap
from ..serialization.results import Job
from ..training.device import describe_hardware, get_library_versions
from .inputs import Digests, record_inputs
from .work_items import FinishedRun, WorkItem

_MAX_SCORE_COUNT = 100_000
_ESTIMATE_AFTER_RUNS = (1, 3)  # the first run's time may include kernel compilation


class TrialWorker:
    """Runs one trial job at a time. If `referenced_strings` is None, the files that a run reads are not recorded."""

    def __init__(
        self,
        function: Callable[[Swap, int], object],
        create_swap: Callable[[PoolingConfig], Swap],
        worker_count: int,
        referenced_strings: Collection[str] | None,
    ) -> None:
        self._function = function
        self._create_swap = create_swap
        self._worker_count = worker_count
        self._referenced_strings = referenced_strings
        self._run_count = 0

    def process_item(self, item: WorkItem) -> FinishedRun:
        """Call the trial function for `item.job`. A run with a non-finite score counts as diverged."""
        job = item.job
        swap = self._create_swap(parse_pooling_config(job.pool))
        start_time = time.perf_counter()
        with _seed_global_generators(job.seed), self._record_inputs() as input_digests, swap.monitor_run():
            scores = _convert_scores(self._function(swap, job.seed), job)
        swap.check_usage(len(scores))
        seconds = time.perf_counter() - start_time

        self._run_count += 1
        if item.pending_count and self._run_count in _ESTIMATE_AFTER_RUNS:
            duration = format_duration(seconds * math.ceil(item.pending_count / self._worker_count))
            stderr_console.print(f"The {format_count(item.pending_count, 'run')} left should take about {duration}.")

        if not np.isfinite(scores).all():
            return FinishedRun(job, record={}, diverged=True)
        record = {
            "score": float(scores.mean()),
            "scores": scores.tolist(),
            "seconds": seconds,
            "strength": swap.strength,
            "random_state": swap.random_state_hash,
            "inputs": input_digests,
            "swapped_calls": swap.has_converted_calls,
            "versions": get_library_versions(),
            "hardware": describe_hardware(swap.device),
        }
        return FinishedRun(job, record)

    def _record_inputs(self) -> AbstractContextManager[Digests]:
        if self._referenced_strings is None:
            return nullcontext({})
        return record_inputs(self._function, self._referenced_strings)


@contextmanager
def _seed_global_generators(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch, and restore their states on exit."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    accelerator = torch.accelerator.current_accelerator()
    devices = range(torch.accelerator.device_count() if accelerator else 0)
    device_type = accelerator.type if accelerator and devices else "cpu"
    with torch.random.fork_rng(devices, device_type=device_type):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def _convert_scores(return_value: object, job: Job) -> np.ndarray:
    """Return the trial function's `return_value` as a 1-D float64 array."""
    prefix = f"The trial function must return a number, or one for each test example, but for {job} got"
    if isinstance(return_value, tuple):
        raise LabError(f"{prefix} a tuple. Return one metric, with the examples' scores in a list.")
    try:
        if isinstance(return_value, list):
            scores = np.array([_convert_tensor(item) for item in return_value])
        else:
            scores = np.array(_convert_tensor(return_value))
    except ValueError:
        raise LabError(f"{prefix} sequences of different lengths. Concatenate the batches' scores.") from None
    if scores.dtype.kind not in "biuf":  # bool, integer, unsigned integer or float
        raise LabError(f"{prefix} {type(return_value).__name__}.")
    is_vector = scores.size == max(scores.shape, default=1)  # at most one dimension is larger than 1
    if not scores.size or not is_vector:
        raise LabError(f"{prefix} shape {scores.shape}.")
    if scores.size > _MAX_SCORE_COUNT:
        raise LabError(
            f"{prefix} {scores.size:,} scores, and the limit is {_MAX_SCORE_COUNT:,}. "
            "Return the mean of each block of examples."
        )
    return scores.astype(float).ravel()


def _convert_tensor(value: object) -> object:
    """Return a tensor as a float64 array, and any other value unchanged."""
    return value.detach().cpu().double().numpy() if isinstance(value, torch.Tensor) else value
