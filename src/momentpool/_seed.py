"""Makes the seed of a call. It is sampled outside the operators, which are then pure functions."""

import torch
from torch import Tensor

from ._backends.interface import Strength
from ._errors import PoolingError
from ._types import Seed
from ._validation import convert_to_int, is_integer


def resolve_seed(seed: Seed, mode: str, strength: Strength, device: torch.device) -> Tensor | None:
    """Return the seed as a tensor, sampling it if it is None. Modes that do not sample get None."""
    if seed is not None:
        seed = make_seed_tensor(seed, device)  # validated in every mode
    if mode != "sample":
        return None
    if seed is not None:
        return seed
    is_max_pooling = isinstance(strength, float) and strength == 0
    return make_unused_seed(device) if is_max_pooling else torch.randint(2**63 - 1, (), device=device)


def make_unused_seed(device: torch.device) -> Tensor:
    """Return an uninitialized seed for strength 0. It launches no kernel and does not advance the generator."""
    return torch.empty((), dtype=torch.int64, device=device)


def make_seed_tensor(seed: int | Tensor, device: torch.device) -> Tensor:
    """Validate `seed`, and return it as an int64 scalar on `device`. Values from 2**63 wrap around."""
    if isinstance(seed, Tensor):
        if seed.dtype != torch.int64 or seed.numel() != 1:
            raise PoolingError(
                "seed must be an int or a one-element torch.int64 tensor, "
                f"but got {seed.dtype} of shape {tuple(seed.shape)}"
            )
        return seed.to(device).reshape(())
    if not is_integer(seed):
        raise TypeError(f"seed must be an int or a one-element torch.int64 tensor, but got seed={seed!r}")
    seed = convert_to_int(seed)
    if not -(2**63) <= seed < 2**64:
        raise PoolingError(f"seed must fit in 64 bits, but got seed={seed}")
    signed_seed = seed - 2**64 if seed >= 2**63 else seed
    return torch.full((), signed_seed, dtype=torch.int64, device=device)
