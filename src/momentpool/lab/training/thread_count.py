"""Chooses a run's thread count once, since it determines the reduction order and so the rounding.

A thread that has finished its part of an operation spin-waits for the others, and on shared cores it then occupies a
core that they need. A passive OpenMP wait policy is not enough, because oneDNN's convolutions have their own barriers.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

import torch

from ..console import stderr_console

_PROBE_SECONDS = 0.1
_PROBE_COUNT = 4  # all must show contention, so that a light or brief load does not change a run's rounding
_MIN_WAITING_THREADS = 0.3  # a thread that shares its core with one busy process waits half of the time
_PROBE_ELEMENTS_PER_THREAD = 2**17  # above torch's grain size, so that every thread gets work


def choose_thread_count(max_threads: int) -> int:
    """Return `max_threads` minus the number of cores that other processes are using, and at least 1."""
    if max_threads == 1 or "OMP_NUM_THREADS" in os.environ:
        return max_threads
    torch.set_num_threads(max_threads)
    waiting_threads = float(max_threads)
    for _ in range(_PROBE_COUNT):
        waiting_threads = min(waiting_threads, _measure_waiting_threads(max_threads))
        if waiting_threads < _MIN_WAITING_THREADS:
            return max_threads
    # If n threads share their cores with b busy processes, n * b / (n + b) of them wait. Solve that for b.
    busy_cores = max_threads * waiting_threads / max(max_threads - waiting_threads, 1e-9)
    thread_count = max(1, max_threads - max(1, round(busy_cores)))
    stderr_console.print(
        f"Other programs are using the cores, so this run uses {thread_count} of {max_threads} threads. "
        "That changes the rounding: to get the same numbers on busy and idle cores, set OMP_NUM_THREADS."
    )
    return thread_count


def _measure_waiting_threads(thread_count: int) -> float:
    """Return the mean number of this process's threads that wait for a core while all of them are runnable."""
    values = torch.zeros(thread_count * _PROBE_ELEMENTS_PER_THREAD, device="cpu")
    start_time = time.monotonic()
    start_wait_seconds = _read_wait_seconds()
    while time.monotonic() < start_time + _PROBE_SECONDS:
        values.cos_()
    return (_read_wait_seconds() - start_wait_seconds) / (time.monotonic() - start_time)


def _read_wait_seconds() -> float:
    """Return the total run-queue time of this process's threads. Only Linux reports it; elsewhere this is 0."""
    nanoseconds = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError, IndexError):  # the thread has just exited
            nanoseconds += int(path.read_bytes().split()[1])
    return nanoseconds / 1e9
