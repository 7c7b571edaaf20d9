"""Variants of moment pooling that the library has no option for. A pooling config selects one: `moment:only=last`."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from momentpool import MomentPool1d, MomentPool2d, StochasticPool1d, StochasticPool2d, convert
from momentpool.lab.nets.trial_adapter import Swap

BatchLoss = Callable[[nn.Module], Tensor]  # returns a model's loss on a new random training batch
_SamplingPool = MomentPool1d | MomentPool2d | StochasticPool1d | StochasticPool2d

_REFIT_BATCH_COUNT = 20


def apply_training_variants(swap: Swap, model: nn.Module) -> nn.Module:
    """Replace the pooling layers of `model`, and apply the settings `window`, `only` and `mean_gradient`."""
    pool_names = [name for name, module in model.named_modules() if isinstance(module, nn.MaxPool1d | nn.MaxPool2d)]
    kernel_size = swap.setting("window", default=0)
    if kernel_size:
        for name in pool_names:
            pool_class = type(model.get_submodule(name))
            model.set_submodule(name, pool_class(kernel_size, stride=2, padding=kernel_size // 2))
    model = swap(model)
    names_to_restore = {"": [], "first": pool_names[1:], "last": pool_names[:-1]}
    for name in names_to_restore[swap.setting("only", default="")]:
        model.set_submodule(name, convert(model.get_submodule(name), method="max"))
    if swap.setting("mean_gradient", default=False):
        for pool in _list_sampling_pools(model):
            pool.register_forward_hook(_substitute_expected_gradient)
    return model


def apply_evaluation_variants(swap: Swap, model: nn.Module, compute_loss: BatchLoss) -> nn.Module:
    """Put the trained `model` in evaluation mode, and apply the settings `refit` and `samples`."""
    model.eval()
    if swap.setting("refit", default=False):
        _refit_batch_norm(model, compute_loss)
    sample_count = swap.setting("samples", default=0)
    return _MonteCarloAverage(model, sample_count) if sample_count else model


def _list_sampling_pools(model: nn.Module) -> list[_SamplingPool]:
    return [module for module in model.modules() if isinstance(module, _SamplingPool)]


def _substitute_expected_gradient(pool: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """A forward hook for a straight-through estimator: the sampled `output`, with its expected value's gradient."""
    if not pool.training:
        return output
    expected_value = pool.eval().forward(*inputs)
    pool.train()
    return expected_value + (output - expected_value).detach()


@torch.no_grad()
def _refit_batch_norm(model: nn.Module, compute_loss: BatchLoss) -> None:
    """Recompute the running statistics, with the pooling layers in evaluation mode."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.reset_running_stats()
            module.momentum = None  # selects the cumulative average over the batches
            module.train()
    for _ in range(_REFIT_BATCH_COUNT):
        compute_loss(model)
    model.eval()


class _MonteCarloAverage(nn.Module):
    """Averages `sample_count` forward passes of `model`, whose pooling layers sample in evaluation mode too."""

    def __init__(self, model: nn.Module, sample_count: int) -> None:
        super().__init__()
        self.model = model
        self.sample_count = sample_count
        for pool in _list_sampling_pools(model):
            pool.eval_mode = "sample"

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.stack([self.model(inputs) for _ in range(self.sample_count)]).mean(dim=0)
