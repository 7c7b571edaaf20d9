"""A container that fuses batch norm, ReLU and pooling, and a report of what a model fuses."""

from torch import nn

from ._chains.model_fusion import iterate_fused_blocks, list_chains, try_resolve_paths
from ._chains.planning import NO_RELU_REASON, get_unfused_reason, split_preceding_stages
from ._chains.runtime import run_sequential
from ._convert.calls import ConvertedCallsModule
from ._convert.targets import MAX_POOLS
from .modules import PoolingModule

NOT_FUSED_PREFIX = "not fused: "
FUSED_WITH_NORM = "batch norm + ReLU + pooling"
FUSED_WITH_RELU = "ReLU + pooling"


class FusedSequential(nn.Sequential):
    """An `nn.Sequential` that runs batch norm, ReLU and pooling, or ReLU and pooling, as one operator.

    The layers must be consecutive, and the pooling layer must be one of momentpool's. All other layers run as usual,
    and so does a layer with a hook. Outputs, gradients and running statistics differ from those of `nn.Sequential` only
    by rounding, and the state dict has the same keys.

    Args:
        *args: The layers, or an `OrderedDict` of them, as for `nn.Sequential`.

    Example:
        >>> import torch
        >>> from momentpool import MomentPool2d
        >>> block = FusedSequential(nn.BatchNorm2d(16), nn.ReLU(), MomentPool2d(2, strength=0))
        >>> block(torch.randn(8, 16, 32, 32)).shape
        torch.Size([8, 16, 16, 16])
    """

    forward = run_sequential


def describe_fusion(model: nn.Module) -> dict[str, str]:
    """Report what each pooling layer of `model` is fused with, given its current layers and hooks.

    The report comes from the source, so it does not show which code runs: a layer is reported by the call that fuses
    the most. A loop of your own over a fused `nn.Sequential`, and an input that is small or unsupported, run
    unfused.

    Args:
        model: Any model, usually the result of `convert(model, fuse=True)`.

    Returns:
        For the name of each pooling layer: `"batch norm + ReLU + pooling"`, `"ReLU + pooling"`, or `"not fused: "` and
        the reason.

    Example:
        >>> from momentpool import convert
        >>> model = nn.Sequential(nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.GELU(), nn.MaxPool2d(2))
        >>> for name, description in describe_fusion(convert(model, fuse=True)).items():
        ...     print(name, description)
        2 batch norm + ReLU + pooling
        4 not fused: no call applies it directly to the output of a ReLU without hooks or other readers
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, but got {type(model).__name__}")
    fused_pools: dict[nn.Module, str] = {}
    unfused_reasons: dict[nn.Module, str] = {}
    for module in model.modules():
        for block in iterate_fused_blocks(module):
            if fused_pools.get(block.pool) != FUSED_WITH_NORM:
                fused_pools[block.pool] = FUSED_WITH_RELU if block.norm is None else FUSED_WITH_NORM
        for paths in list_chains(module):
            stages = try_resolve_paths(module, paths)
            for index, stage in enumerate(stages):
                if isinstance(stage, PoolingModule) and unfused_reasons.get(stage, NO_RELU_REASON) == NO_RELU_REASON:
                    _, preceding_stages = split_preceding_stages(stages[:index])
                    unfused_reasons[stage] = (
                        get_unfused_reason(preceding_stages, stage) or "call convert with fuse=True"
                    )

    descriptions = {}
    for name, module in model.named_modules():
        if isinstance(module, PoolingModule):
            descriptions[name] = fused_pools.get(module) or NOT_FUSED_PREFIX + unfused_reasons.get(
                module, NO_RELU_REASON
            )
        elif isinstance(module, MAX_POOLS):
            descriptions[name] = NOT_FUSED_PREFIX + "it is not converted"
        elif isinstance(module, ConvertedCallsModule):
            descriptions[name] = NOT_FUSED_PREFIX + "it calls a pooling function, and only pooling modules are fused"
    return descriptions
