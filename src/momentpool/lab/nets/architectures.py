"""The paper's three architectures, and a modern one with batch norm.

Details that the paper omits follow Caffe's examples.
"""

import math
from collections import OrderedDict
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from ..._chains.model_fusion import fuse_model
from ..._torch_compat import is_directly_accessible
from ...modules import PoolingModule
from ..config.recipes import Lrn, Net, Recipe
from ..errors import LabError
from .custom import build_custom_model
from .fft_conv import FftConv2d
from .lrn import AcrossChannelLrn, WithinChannelLrn
from .pooling import build_pool

_PAPER_KERNEL_SIZE = 5
_POOL_STRIDE = 2
_LRN_STAGE_COUNT = 2
_MAX_WIDTH_DOUBLINGS = 3


@dataclass(frozen=True)
class _PaperConfig:
    """The layer sizes of one of the paper's architectures. A stage is a convolution, a ReLU and a pooling."""

    stage_channels: tuple[int, ...]
    padding: int
    pool_size: int
    hidden_features: tuple[int, ...] = ()


_PAPER_CONFIGS = {
    Net.LENET: _PaperConfig(stage_channels=(20, 50), padding=0, pool_size=2, hidden_features=(500,)),
    Net.CIFAR10: _PaperConfig(stage_channels=(64, 64, 64), padding=2, pool_size=3),
    Net.CIFAR100: _PaperConfig(stage_channels=(64, 64, 128), padding=2, pool_size=3),
}


class ReluThenPool(nn.Module):
    """Computes `pool(relu(x))`, and may overwrite `x`.

    A pooling that selects one element commutes with ReLU. It then runs first, so that ReLU processes a quarter of
    the elements.
    """

    def __init__(self, pool: nn.Module) -> None:
        super().__init__()
        self.pool = pool

    def forward(self, x: Tensor) -> Tensor:
        mode = getattr(self.pool, "mode" if self.training else "eval_mode", None)
        if isinstance(self.pool, nn.MaxPool2d) or mode in ("sample", "nearest"):
            return self.pool(x).relu_()
        return self.pool(x.relu_())


class FlattenKeepingLayout(nn.Flatten):
    """`nn.Flatten` with a channels_last input gradient. On the CPU, a contiguous one slows the preceding layers."""

    def forward(self, x: Tensor) -> Tensor:
        if is_directly_accessible(x) and x.requires_grad and x.is_cpu:
            x.register_hook(_to_channels_last)
        return super().forward(x)


def _to_channels_last(grad: Tensor) -> Tensor:
    return grad.contiguous(memory_format=torch.channels_last) if is_directly_accessible(grad) else grad


def build_model(
    recipe: Recipe, pool: str, image_shape: tuple[int, ...], class_count: int, generator: torch.Generator
) -> nn.Sequential:
    """Build the recipe's model with the pooling named `pool`, for `image_shape` (height, width, channels).

    The initial weights depend only on `generator`.
    """
    if recipe.model:
        return build_custom_model(recipe, pool, image_shape, class_count, seed=generator.initial_seed())
    build_backbone = _build_paper_backbone if recipe.has_paper_architecture else _build_modern_backbone
    layers, feature_count = build_backbone(recipe, pool, image_shape)
    if recipe.dropout:
        layers.append(nn.Dropout(recipe.dropout))
    model = nn.Sequential(*layers, nn.Linear(feature_count, class_count))
    _initialize_weights(model, recipe.net, generator)
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def fuse_for_training(model: nn.Sequential) -> None:
    """Fuse the pooling layers of a result of `build_model`, in place. No state dict key changes."""
    for index, layer in enumerate(model):
        if isinstance(layer, ReluThenPool) and isinstance(layer.pool, PoolingModule):
            model[index] = nn.Sequential(OrderedDict(relu=nn.ReLU(), pool=layer.pool))
    fuse_model(model)


def _build_modern_backbone(recipe: Recipe, pool: str, image_shape: tuple[int, ...]) -> tuple[list[nn.Module], int]:
    """Return the layers before the classifier, and their number of output features."""
    height, width, in_channels = image_shape
    total_stride = _POOL_STRIDE ** (recipe.stages - 1)
    if max(height, width) <= total_stride:
        raise LabError(
            f"Images of {width}x{height} pixels are too small for --stages {recipe.stages}: "
            f"the longer side must be more than {total_stride} pixels."
        )
    layers: list[nn.Module] = []
    for stage in range(recipe.stages):
        out_channels = recipe.width * 2 ** min(stage, _MAX_WIDTH_DOUBLINGS)
        for _ in range(recipe.convs):
            layers += [
                nn.Conv2d(in_channels, out_channels, kernel_size=3, padding=1, bias=False),
                nn.BatchNorm2d(out_channels),
                nn.ReLU(inplace=True),
            ]
            in_channels = out_channels
        if stage < recipe.stages - 1:
            pool_layer = build_pool(pool, kernel_size=_POOL_STRIDE, stride=_POOL_STRIDE, strength=recipe.strength)
            layers[-1] = ReluThenPool(pool_layer)
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return layers, in_channels


def _build_paper_backbone(recipe: Recipe, pool: str, image_shape: tuple[int, ...]) -> tuple[list[nn.Module], int]:
    """Return the layers before the classifier, and their number of output features."""
    config = _PAPER_CONFIGS[recipe.net]
    height, width, image_channels = image_shape
    spatial_size = [height, width]
    layers: list[nn.Module] = []
    for stage, (in_channels, out_channels) in enumerate(pairwise((image_channels, *config.stage_channels))):
        layers += [
            FftConv2d(in_channels, out_channels, _PAPER_KERNEL_SIZE, config.padding),
            ReluThenPool(build_pool(pool, config.pool_size, _POOL_STRIDE, recipe.strength)),
        ]
        if recipe.lrn != Lrn.NONE and stage < _LRN_STAGE_COUNT:
            layers.append(AcrossChannelLrn(out_channels) if recipe.lrn == Lrn.ACROSS else WithinChannelLrn())
        spatial_size = [_compute_stage_output_size(size, config) for size in spatial_size]
        if min(spatial_size) < 1:
            raise LabError(
                f"Images of {width}x{height} pixels are too small for --net {recipe.net}: "
                f"the output of stage {stage + 1} would be empty."
            )

    layers.append(FlattenKeepingLayout())
    feature_counts = (config.stage_channels[-1] * math.prod(spatial_size), *config.hidden_features)
    for in_features, out_features in pairwise(feature_counts):
        layers += [nn.Linear(in_features, out_features), nn.ReLU(inplace=True)]
    return layers, feature_counts[-1]


def _compute_stage_output_size(input_size: int, config: _PaperConfig) -> int:
    conv_output_size = input_size + 2 * config.padding - _PAPER_KERNEL_SIZE + 1
    return math.ceil((conv_output_size - config.pool_size) / _POOL_STRIDE) + 1


def _initialize_weights(model: nn.Sequential, architecture: Net, generator: torch.Generator) -> None:
    """Initialize the paper's architectures as Caffe's examples do, and the modern one with torch's default bound."""
    for layer in model:
        if not isinstance(layer, nn.Conv2d | nn.Linear):
            continue
        if architecture in (Net.LENET, Net.MODERN):
            fan_in = layer.weight[0].numel()
            squared_gain = 3 if architecture == Net.LENET else 1
            bound = math.sqrt(squared_gain / fan_in)
            nn.init.uniform_(layer.weight, -bound, bound, generator=generator)
        else:
            nn.init.normal_(layer.weight, std=1e-4 if layer is model[0] else 0.01, generator=generator)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
