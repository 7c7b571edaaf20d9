"""Pooling of the wrapper tensors that max pooling accepts: quantized, oneDNN and distributed tensors."""

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from ._errors import PoolingError

if TYPE_CHECKING:
    from torch.distributed.tensor import DeviceMesh, DTensor, Placement, Shard

# Takes a dense tensor and a seed. Returns the output, and the indices if they were requested.
DensePoolFunction = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor | None]]

_SHARD_SEED_MULTIPLIER = 0x1E3779B97F4A7C15  # large, so that the shards of consecutive seeds get different seeds


def is_wrapper_tensor(input: Tensor) -> bool:
    """Whether `input` is anything but a dense local tensor. `pool_wrapper_tensor` rejects the unsupported kinds."""
    return input.is_quantized or input.layout != torch.strided or input.is_nested or _is_distributed(input)


def pool_wrapper_tensor(
    pool: DensePoolFunction, input: Tensor, seed: Tensor | None, ndim: int
) -> tuple[Tensor, Tensor | None]:
    """Apply `pool` to the dense values of `input`, and wrap the output like `input`."""
    if _is_distributed(input):
        return _pool_distributed_tensor(pool, cast("DTensor", input), seed, ndim)
    if input.is_quantized:
        if input.qscheme() != torch.per_tensor_affine:
            raise PoolingError(
                f"a quantized input must use torch.per_tensor_affine, as in max pooling, but got {input.qscheme()}"
            )
        output, indices = pool(input.dequantize(), seed)
        return torch.quantize_per_tensor(output, input.q_scale(), input.q_zero_point(), input.dtype), indices
    if input.is_mkldnn:
        output, indices = pool(input.to_dense(), seed)
        return output.to_mkldnn(), indices  # type: ignore[attr-defined]
    actual = "a nested tensor" if input.is_nested else input.layout
    raise PoolingError(f"input must be a dense tensor, but got {actual}")


def _is_distributed(input: Tensor) -> bool:
    if type(input) is Tensor:
        return False
    # Importing DTensor takes a second, and no instance can exist before it is imported.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(input, module.DTensor)


def _pool_distributed_tensor(
    pool: DensePoolFunction, input: "DTensor", seed: Tensor | None, ndim: int
) -> tuple[Tensor, Tensor | None]:
    from torch.distributed.tensor import DTensor, Replicate

    mesh = input.device_mesh
    leading_shape = input.shape[:-ndim]
    # A window needs all of its elements, so only the batch and channel dimensions stay sharded.
    placements = [
        placement if placement.is_shard() and cast("Shard", placement).dim < len(leading_shape) else Replicate()
        for placement in input.placements
    ]
    local_input = input.redistribute(placements=placements).to_local()
    local_leading_shape = local_input.shape[:-ndim]
    if 0 in local_leading_shape:  # a rank may get no channels, but only the batch dimension may be empty
        local_input = local_input.reshape(0, 1, *local_input.shape[-ndim:])
    if seed is not None:
        seed = _derive_shard_seed(seed, mesh, placements)
    output, indices = pool(local_input, seed)

    def wrap_shard(shard: Tensor) -> Tensor:
        spatial_shape = shard.shape[-ndim:]
        global_meta = torch.empty(*leading_shape, *spatial_shape, device="meta")
        shard = shard.reshape(*local_leading_shape, *spatial_shape).contiguous()
        return DTensor.from_local(shard, mesh, placements, shape=global_meta.shape, stride=global_meta.stride())

    return wrap_shard(output), None if indices is None else wrap_shard(indices)


def _derive_shard_seed(seed: Tensor, mesh: "DeviceMesh", placements: Sequence["Placement"]) -> Tensor:
    """Return a seed that is equal across replicas and differs across shards, however the ranks were seeded."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    seed_placements = [Replicate() if placement.is_shard() else Partial("max") for placement in placements]
    replica_seed = DTensor.from_local(seed, mesh, seed_placements).full_tensor()
    coordinates = cast(Sequence[int], mesh.get_coordinate())
    shard_index = 0
    for placement, coordinate, size in zip(placements, coordinates, mesh.shape, strict=True):
        if placement.is_shard():
            shard_index = shard_index * size + coordinate
    return replica_seed ^ (shard_index * _SHARD_SEED_MULTIPLIER % 2**63)
