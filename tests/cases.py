"""The table of valid inputs that every back end runs, and helpers that build inputs."""

import random
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from momentpool import functional
from momentpool._backends import POOLING_METHODS
from momentpool._dispatch import generic_pool

METHODS = list(POOLING_METHODS)
METHOD_MODES = [(name, mode) for name, method in POOLING_METHODS.items() for mode in method.modes]
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
LAYOUTS = ["contiguous", "channels_last", "sliced", "sliced_channels_last", "transposed", "expanded"]

_POOLING_FUNCTIONS = {
    "moment": {1: functional.moment_pool1d, 2: functional.moment_pool2d, 3: functional.moment_pool3d},
    "stochastic": {1: functional.stochastic_pool1d, 2: functional.stochastic_pool2d, 3: functional.stochastic_pool3d},
    "adaptive_moment": {
        1: functional.adaptive_moment_pool1d,
        2: functional.adaptive_moment_pool2d,
        3: functional.adaptive_moment_pool3d,
    },
}
_MAX_POOLS = {1: F.max_pool1d, 2: F.max_pool2d, 3: F.max_pool3d}
_ADAPTIVE_MAX_POOLS = {1: F.adaptive_max_pool1d, 2: F.adaptive_max_pool2d, 3: F.adaptive_max_pool3d}


def get_pooling_function(method, ndim):
    if method not in _POOLING_FUNCTIONS:
        return partial(generic_pool, method=method, ndim=ndim)
    return _POOLING_FUNCTIONS[method][ndim]


def select_method_mode(backend, case, index, method_modes=METHOD_MODES):
    """Cycle through the entries of `method_modes` that both `backend` and `case` support."""
    supported = [
        (method, mode)
        for method, mode in method_modes
        if backend.supports_method(method) and (method == "moment" or not case.is_adaptive)
    ]
    return supported[index % len(supported)]


class Case(NamedTuple):
    """An input shape and memory layout, with the keyword arguments that define the windows."""

    shape: tuple
    window_kwargs: dict
    layout: str = "contiguous"

    @property
    def ndim(self):
        return len(self.shape) - 2

    @property
    def is_adaptive(self):
        return "output_size" in self.window_kwargs

    def get_function(self, method):
        """Return the pooling function. An adaptive case ignores `method`, because only moment pooling is adaptive."""
        return get_pooling_function("adaptive_moment" if self.is_adaptive else method, self.ndim)

    def run_max_pool(self, x):
        """Return the output and indices of torch's max pooling."""
        functions = _ADAPTIVE_MAX_POOLS if self.is_adaptive else _MAX_POOLS
        return functions[self.ndim](x, **self.window_kwargs, return_indices=True)

    def make_input(self, dtype=torch.float32):
        # Small integers sum exactly in any order, so the back ends must agree even at ties and kinks.
        return apply_layout(torch.randint(-4, 9, self.shape).to(dtype), self.layout)

    def __str__(self):
        return f"{self.shape}{list(self.window_kwargs.values())}{self.layout}".replace(" ", "")


def apply_layout(x, layout):
    """Return `x` with the strides of one of `LAYOUTS`. `"expanded"` repeats the first channel."""
    if layout.startswith("sliced"):
        # NaN between the elements exposes any read outside them.
        buffer = x.new_full([2 * size + 1 for size in x.shape], float("nan"))
        if layout == "sliced_channels_last":
            buffer = apply_layout(buffer, "channels_last")
        return buffer[(slice(1, None, 2),) * x.dim()].copy_(x)
    if layout == "channels_last":
        return x.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "transposed":
        return x.transpose(0, -1).contiguous().transpose(0, -1)
    if layout == "expanded":
        return x[:, :1].expand(x.shape)
    return x


def make_grad_output(output):
    """Return a fixed gradient of small integers, which starts with -2, 3, 1."""
    return (torch.arange(output.numel()) * 5 % 7 - 2).view(output.shape).to(output)


def make_window_kwargs(kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False):
    return {
        "kernel_size": kernel_size,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "ceil_mode": ceil_mode,
    }


VALID_CASES = [
    Case((2, 3, 8, 38), make_window_kwargs(3, 2, ceil_mode=True)),
    Case((2, 32, 8, 8), make_window_kwargs(3, 2, ceil_mode=True), "channels_last"),
    Case((2, 4, 7, 9), make_window_kwargs(2)),
    Case((2, 20, 7, 9), make_window_kwargs(2), "channels_last"),
    Case((1, 3, 9, 10), make_window_kwargs((2, 3), (1, 2), 1, (2, 3)), "sliced"),
    Case((2, 3, 9, 10), make_window_kwargs(5, 3, 2), "sliced_channels_last"),
    Case((2, 2, 48), make_window_kwargs(4)),
    Case((1, 64, 30), make_window_kwargs(9, 7, 2), "channels_last"),
    Case((7, 5, 4, 3), make_window_kwargs((5, 3), 2, (0, 1), ceil_mode=True)),  # the window is larger than the plane
    Case((2, 2, 50), make_window_kwargs(4, 3, 1)),
    Case((1, 3, 5, 6, 7), make_window_kwargs(3, 2, 1), "channels_last"),
    Case((1, 2, 4, 5, 6), make_window_kwargs(2, ceil_mode=True)),
    Case((1, 2, 19, 20), make_window_kwargs((17, 16), 2)),  # more than 256 taps, so int32 window offsets
    Case((1, 2, 262), make_window_kwargs(259, 2)),  # accumulates in float64
    Case((2, 3, 10, 7), {"output_size": (4, 9)}),
    Case((2, 3, 5, 6, 7), {"output_size": (2, None, 3)}, "channels_last"),
]


def make_random_case(seed, max_sizes=(60, 24, 9)):
    """Return a case in which every window has an in-bounds tap. `max_sizes` are for 1D, 2D and 3D inputs."""
    rng = random.Random(seed)
    ndim = rng.randint(1, 3)
    sizes = [rng.randint(1, max_sizes[ndim - 1]) for _ in range(ndim)]
    shape = (rng.randint(1, 3), rng.choice([1, 2, 3, 8, 17]), *sizes)
    if rng.random() < 0.2:
        output_size = [rng.randint(1, size + 2) for size in sizes]
        return Case(shape, {"output_size": output_size}, rng.choice(LAYOUTS))
    axes = []
    for size in sizes:
        dilation = min(size, rng.choice([1, 1, 1, 1, 2, 3]))
        kernel_size = rng.randint(1, min((size - 1) // dilation + 1, 11 - 2 * ndim))
        stride = rng.choice([1, 2, 2, 3, 5])
        padding = rng.randint(0, kernel_size // 2)
        axes.append((kernel_size, stride, padding, dilation))
    arguments = make_window_kwargs(*zip(*axes, strict=True), ceil_mode=rng.random() < 0.5)
    return Case(shape, arguments, rng.choice(LAYOUTS))
