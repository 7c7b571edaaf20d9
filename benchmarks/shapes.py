"""The pooling layers and input shapes that the benchmarks time. Each input has at least a million elements."""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

import momentpool
from momentpool import functional


class PoolingFamily(NamedTuple):
    """The implementations of one kind of pooling, and its PyTorch baselines, by number of spatial dimensions."""

    modules: dict[int, type[nn.Module]]
    functions: dict[int, Callable[..., Tensor]]
    max_modules: dict[int, type[nn.Module]]
    average_modules: dict[int, type[nn.Module]]
    is_adaptive: bool = False


MOMENT = PoolingFamily(
    modules={1: momentpool.MomentPool1d, 2: momentpool.MomentPool2d, 3: momentpool.MomentPool3d},
    functions={1: functional.moment_pool1d, 2: functional.moment_pool2d, 3: functional.moment_pool3d},
    max_modules={1: nn.MaxPool1d, 2: nn.MaxPool2d, 3: nn.MaxPool3d},
    average_modules={1: nn.AvgPool1d, 2: nn.AvgPool2d, 3: nn.AvgPool3d},
)
STOCHASTIC = MOMENT._replace(
    modules={1: momentpool.StochasticPool1d, 2: momentpool.StochasticPool2d, 3: momentpool.StochasticPool3d},
    functions={1: functional.stochastic_pool1d, 2: functional.stochastic_pool2d, 3: functional.stochastic_pool3d},
)
ADAPTIVE_MOMENT = PoolingFamily(
    modules={
        1: momentpool.AdaptiveMomentPool1d,
        2: momentpool.AdaptiveMomentPool2d,
        3: momentpool.AdaptiveMomentPool3d,
    },
    functions={
        1: functional.adaptive_moment_pool1d,
        2: functional.adaptive_moment_pool2d,
        3: functional.adaptive_moment_pool3d,
    },
    max_modules={1: nn.AdaptiveMaxPool1d, 2: nn.AdaptiveMaxPool2d, 3: nn.AdaptiveMaxPool3d},
    average_modules={1: nn.AdaptiveAvgPool1d, 2: nn.AdaptiveAvgPool2d, 3: nn.AdaptiveAvgPool3d},
    is_adaptive=True,
)


class BenchmarkCase(NamedTuple):
    """One pooling layer and the shape of its input."""

    name: str
    input_shape: tuple[int, ...]
    window_args: tuple[int, ...]  # (kernel_size, stride, padding), or (output_size,) for adaptive pooling
    family: PoolingFamily = MOMENT
    ceil_mode: bool = False

    @property
    def ndim(self) -> int:
        """The number of spatial dimensions."""
        return len(self.input_shape) - 2

    @property
    def window_kwargs(self) -> dict[str, bool]:
        """The keyword arguments that follow `window_args`."""
        return {} if self.family.is_adaptive else {"ceil_mode": self.ceil_mode}

    def __str__(self) -> str:
        window_template = "to {}" if self.family.is_adaptive else "k{} s{} p{}"
        shape = "x".join(map(str, self.input_shape))
        return f"{self.name} {shape} {window_template.format(*self.window_args)}"


PAPER_CASES = [
    BenchmarkCase("paper", (100, 64, 32, 32), (3, 2, 0), ceil_mode=True),
    BenchmarkCase("paper", (100, 64, 16, 16), (3, 2, 0), ceil_mode=True),
    BenchmarkCase("paper", (256, 128, 8, 8), (3, 2, 0), ceil_mode=True),
    BenchmarkCase("LeNet", (128, 20, 24, 24), (2, 2, 0)),
]
MODEL_CASES = [
    *PAPER_CASES,
    BenchmarkCase("ResNet", (8, 64, 112, 112), (3, 2, 1)),
    BenchmarkCase("ResNet", (32, 64, 112, 112), (3, 2, 1)),
    BenchmarkCase("VGG", (1, 64, 224, 224), (2, 2, 0)),
    BenchmarkCase("VGG", (32, 512, 14, 14), (2, 2, 0)),
    BenchmarkCase("U-Net", (2, 128, 141, 141), (2, 2, 0)),
    BenchmarkCase("Inception", (16, 192, 28, 28), (3, 1, 1)),
    BenchmarkCase("YOLO", (8, 512, 20, 20), (5, 1, 2)),
    BenchmarkCase("wide", (8, 48, 75, 75), (7, 3, 3)),
    BenchmarkCase("gray", (1, 1, 1531, 1531), (3, 2, 1)),
    BenchmarkCase("color", (16, 3, 227, 227), (3, 2, 0)),
    BenchmarkCase("audio", (8, 128, 4000), (4, 4, 0)),
    BenchmarkCase("audio", (16, 64, 5001), (3, 3, 0)),
    BenchmarkCase("video", (2, 64, 8, 56, 56), (2, 2, 0)),
    BenchmarkCase("video", (2, 64, 8, 56, 56), (3, 2, 1)),
    BenchmarkCase("adaptive", (32, 256, 13, 13), (6,), ADAPTIVE_MOMENT),
    BenchmarkCase("adaptive", (16, 128, 1000), (64,), ADAPTIVE_MOMENT),
    BenchmarkCase("adaptive", (2, 64, 15, 28, 28), (7,), ADAPTIVE_MOMENT),
    BenchmarkCase("stochastic", (100, 64, 32, 32), (3, 2, 0), STOCHASTIC, ceil_mode=True),
    BenchmarkCase("stochastic", (8, 128, 4000), (4, 4, 0), STOCHASTIC),
    BenchmarkCase("stochastic", (2, 64, 8, 56, 56), (2, 2, 0), STOCHASTIC),
]
# On a GPU, launch overhead dominates the time of smaller inputs.
LARGE_CASES = [
    BenchmarkCase("paper", (2000, 64, 32, 32), (3, 2, 0), ceil_mode=True),
    BenchmarkCase("ResNet", (256, 64, 112, 112), (3, 2, 1)),
    BenchmarkCase("VGG", (64, 64, 224, 224), (2, 2, 0)),
    BenchmarkCase("U-Net", (32, 128, 141, 141), (2, 2, 0)),
    BenchmarkCase("Inception", (256, 192, 28, 28), (3, 1, 1)),
    BenchmarkCase("YOLO", (128, 512, 20, 20), (5, 1, 2)),
    BenchmarkCase("audio", (256, 128, 4000), (4, 4, 0)),
    BenchmarkCase("video", (32, 64, 16, 56, 56), (2, 2, 0)),
    BenchmarkCase("adaptive", (1024, 256, 13, 13), (6,), ADAPTIVE_MOMENT),
    BenchmarkCase("stochastic", (256, 64, 112, 112), (3, 2, 1), STOCHASTIC),
]


_MAX_LOG2_SPATIAL_SIZE = {1: 14, 2: 8, 3: 6}  # by number of spatial dimensions


def generate_random_cases(seed: int, *, case_count: int, min_element_count: float) -> list[BenchmarkCase]:
    """Return cases with log-uniform sizes, whose inputs have 1 to 8 times `min_element_count` elements."""
    rng = random.Random(seed)
    cases = []
    while len(cases) < case_count:
        ndim = rng.choice([1, 2, 2, 2, 3])
        kernel_size = rng.choice([2, 3, 5, 7])
        spatial_shape = [int(2 ** rng.uniform(3, _MAX_LOG2_SPATIAL_SIZE[ndim])) for _ in range(ndim)]
        batch_size = int(2 ** rng.uniform(0, 8))
        channel_count = int(2 ** rng.uniform(0, 9))
        input_shape = (batch_size, channel_count, *spatial_shape)
        if min_element_count <= math.prod(input_shape) <= 8 * min_element_count:
            stride = rng.randint(2, kernel_size)
            padding = rng.randint(0, kernel_size // 2)
            cases.append(BenchmarkCase("random", input_shape, (kernel_size, stride, padding)))
    return cases
