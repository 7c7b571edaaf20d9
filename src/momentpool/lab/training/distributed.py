"""Communication between the processes that torchrun started. A single process sends nothing."""

import atexit
import gc
import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import cast

import torch.distributed as dist

from ..console import stderr_console, stdout_console
from ..errors import LabError

_TIMEOUT = timedelta(days=1)  # an idle rank waits for the others' epochs; a terminated rank is detected immediately


@dataclass(frozen=True)
class ProcessGroup:
    """This process's rank among `count` processes. All ranks must call each method together."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0

    @property
    def is_coordinator(self) -> bool:
        """Whether this is rank 0."""
        return self.rank == 0

    def all_gather[T](self, value: T) -> list[T]:
        """All-gather: return every rank's `value`, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def gather[T](self, value: T) -> list[T]:
        """Gather: return every rank's `value` on rank 0. The result on other ranks is unspecified."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.gather_object(value, values if self.is_coordinator else None)
        return values

    def call_and_broadcast[T](self, function: Callable[..., T], *args: object) -> T:
        """Call `function(*args)` on rank 0 only, and broadcast its result or its error."""
        results: list[T | None] = [None]
        with self.propagate_errors():
            if self.is_coordinator:
                results[0] = function(*args)
        if self.world_size > 1:
            dist.broadcast_object_list(results, src=0)
        return cast(T, results[0])

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Raise one rank's `LabError` or `OSError` on all ranks. The others would only see a broken connection."""
        local_message = None
        try:
            yield
        except (LabError, OSError) as error:
            if self.world_size == 1:
                raise
            local_message = str(error)
        for message in self.all_gather(local_message):
            if message is not None:
                raise LabError(message)


def init_process_group() -> ProcessGroup:
    """Join torchrun's process group, or return a group of one if torchrun started no other process."""
    if "LOCAL_RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return ProcessGroup()
    if not dist.is_initialized():
        # DDP imports this module. Imported after initialization, it would keep a reference to the group, whose
        # threads then abort the process at exit.
        importlib.import_module("torch.distributed.nn")
        dist.init_process_group("gloo", timeout=_TIMEOUT)
        atexit.register(_destroy_process_group)
    group = ProcessGroup(
        rank=dist.get_rank(), world_size=dist.get_world_size(), local_rank=int(os.environ["LOCAL_RANK"])
    )
    # Results are printed once, and progress once per node.
    stdout_console.quiet = not group.is_coordinator
    stderr_console.quiet = group.local_rank > 0
    return group


def _destroy_process_group() -> None:
    gc.collect()  # unreachable DDP models also reference the group
    if dist.is_initialized():
        dist.destroy_process_group()
