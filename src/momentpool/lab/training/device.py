"""Selects the device and precision of a run, and describes them for its results."""

import importlib.metadata
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TypedDict

import torch

from ... import __version__
from ..._torch_compat import is_cpu_bfloat16_supported
from ..config.precision import Precision
from ..errors import LabError, validate_option
from .distributed import ProcessGroup

_SINGLE_PROCESS = ProcessGroup()
# Only CUDA raises a dedicated exception type. Other devices raise a RuntimeError with one of these messages.
_OUT_OF_MEMORY_PATTERN = re.compile("out of memory|can't allocate memory|not enough memory|bad_alloc|ALLOC_FAILED")


class HardwareInfo(TypedDict):
    """The "hardware" entry of a run's results."""

    device: str
    name: str
    threads: int
    system: str


@dataclass(frozen=True)
class DeviceContext:
    """The device, precision and data-parallel group that a run trains with."""

    device: torch.device
    precision: str  # "float32" or "bfloat16"
    data_parallel_group: ProcessGroup = _SINGLE_PROCESS  # the processes that split each batch

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make this the current device. On exit, restore the caller's device and RNG states."""
        device_type = self.device.type
        with (
            # CUDA graphs and NCCL use the current device.
            torch.cuda.device(self.device) if device_type == "cuda" else nullcontext(),
            torch.random.fork_rng(devices=[] if device_type == "cpu" else [self.device], device_type=device_type),
            self._translate_memory_errors(),
        ):
            yield

    @contextmanager
    def _translate_memory_errors(self) -> Iterator[None]:
        """Translate an out-of-memory error into a `LabError` that names the options to lower."""
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            if not _is_out_of_memory(error):
                raise
            raise LabError(
                f"There is not enough memory on {self.device}. Lower --batch-size first, and then --image-size "
                "or --width. The new settings need a new --out."
            ) from error

    def manual_seed(self, seed: int) -> None:
        """Seed the generators of the CPU and of this device. `torch.manual_seed` would seed all other devices too."""
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def autocast(self) -> torch.autocast:
        """Return the autocast context for this precision."""
        # CUDA graphs cannot capture the cache of cast weights, and each weight is used only once per step.
        return torch.autocast(
            self.device.type, dtype=torch.bfloat16, enabled=self.precision == "bfloat16", cache_enabled=False
        )

    def describe_environment(self) -> dict[str, object]:
        """Return the precision, library versions and hardware, as stored in results and checkpoints."""
        return {
            "precision": self.precision,
            "versions": get_library_versions(),
            "hardware": describe_hardware(self.device),
        }


def get_library_versions() -> dict[str, str]:
    """Return the versions of Python and of the packages that affect a run's results."""
    dependency_versions = {name: importlib.metadata.version(name) for name in ("torch", "numpy", "numba")}
    return {"python": platform.python_version(), "momentpool": __version__, **dependency_versions}


def describe_hardware(device: torch.device) -> HardwareInfo:
    return {
        "device": str(device),
        "name": torch.cuda.get_device_name(device) if device.type == "cuda" else _get_processor_name(),
        "threads": torch.get_num_threads(),
        "system": f"{platform.system()} {platform.machine()}",
    }


def create_device_context(
    device_name: str = "auto", precision: str = "auto", ranks: ProcessGroup = _SINGLE_PROCESS, ddp: bool = False
) -> DeviceContext:
    """Resolve `--device` and `--precision` for this process, and raise `LabError` if the device is unusable.

    With `ddp`, the `ranks` split each batch. Otherwise each rank trains runs of its own.
    """
    validate_option("precision", precision, Precision)
    is_data_parallel = ddp and ranks.world_size > 1
    if device_name == "auto":
        device_name = _select_device_type(is_data_parallel=is_data_parallel)
    if device_name == "cuda" and ranks.world_size > 1 and torch.cuda.is_available():
        # Independent runs can share a GPU, but NCCL ranks cannot.
        device_index = ranks.local_rank if ddp else ranks.local_rank % torch.cuda.device_count()
        device_name = f"cuda:{device_index}"
    try:
        device = torch.device(device_name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # the type depends on how torch was built
        first_sentence = str(error).splitlines()[0].split(". ")[0]
        raise LabError(f"Cannot use --device {device_name}: {first_sentence}") from error
    if precision == "auto":
        precision = "bfloat16" if _has_native_bfloat16(device) else "float32"
    return DeviceContext(device, str(precision), ranks if is_data_parallel else _SINGLE_PROCESS)


def _select_device_type(*, is_data_parallel: bool) -> str:
    if torch.cuda.is_available():
        return "cuda"
    if torch.backends.mps.is_available() and not is_data_parallel:  # DDP does not support MPS
        return "mps"
    return "cpu"


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY_PATTERN.search(str(error)))


def _has_native_bfloat16(device: torch.device) -> bool:
    """Emulation does not count, because it is slower than float32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and is_cpu_bfloat16_supported()


def _get_processor_name() -> str:
    if not hasattr(torch.cpu, "get_capabilities"):  # absent from older versions of torch
        return platform.machine()
    return torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
