"""The training loop and layers of the tasks that use `trial`.

The loop is a standard one: batch norm keeps the running statistics that it accumulated during training.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from momentpool.lab import trial
from momentpool.lab.nets.trial_adapter import Swap

from .stage import StageConfig
from .variants import BatchLoss, apply_evaluation_variants, apply_training_variants

# Takes a model, its loss function and a step count. Replaces the model's pooling, trains it, and returns it in
# evaluation mode.
TrainFunction = Callable[[nn.Module, BatchLoss, int], nn.Module]
LabeledSplit = tuple[Tensor, Tensor]  # inputs and labels

_WARMUP_FRACTION = 0.2
_EVALUATION_BATCH_SIZE = 256


def run_trial(
    config: StageConfig,
    train_and_score: Callable[[TrainFunction], Tensor | list[Tensor]],
    *,
    metric: str,
    higher_is_better: bool,
) -> None:
    """Call `train_and_score`, which returns per-example scores, for each pooling config and seed of `config`."""

    def run(swap: Swap, seed: int) -> Tensor | list[Tensor]:
        return train_and_score(partial(_train_model, swap, config.hyperparameters))

    trial(
        run,
        config.pools,
        len(config.seeds),
        seed=config.seeds[0],
        higher_is_better=higher_is_better,
        metric=metric,
        out=config.output_directory,
        strength=1,  # for the pooling configs that do not set it
        # Stored results resume only with this exact string. The default fingerprint depends on the Python version.
        version=str(config.hyperparameters),
    )


def _train_model(
    swap: Swap, hyperparameters: dict[str, float], model: nn.Module, compute_loss: BatchLoss, step_count: int
) -> nn.Module:
    """Train with AdamW and a triangular learning rate schedule."""
    model = apply_training_variants(swap, model)
    peak_lr = swap.setting("lr", hyperparameters.get("lr"))
    weight_decay = swap.setting("weight_decay", hyperparameters.get("weight_decay"))
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=weight_decay, fused=True)
    for step in range(step_count):
        progress = (step + 0.5) / step_count
        swap.progress(progress)
        lr_factor = min(progress / _WARMUP_FRACTION, (1 - progress) / (1 - _WARMUP_FRACTION))
        optimizer.param_groups[0]["lr"] = peak_lr * lr_factor
        optimizer.zero_grad()
        compute_loss(model).backward()
        optimizer.step()
    return apply_evaluation_variants(swap, model, compute_loss)


@torch.no_grad()
def compute_example_errors(model: nn.Module, split: LabeledSplit) -> Tensor:
    """Return 100 for each misclassified example, 0 for each correct one, and NaN where the logits are not finite."""
    inputs, labels = split
    logits = torch.cat([model(batch) for batch in inputs.split(_EVALUATION_BATCH_SIZE)])
    errors = 100.0 * (logits.argmax(dim=1) != labels)
    return torch.where(logits.isfinite().all(dim=1), errors, torch.nan)


def build_conv_block(in_channels: int, out_channels: int, *, ndim: int, kernel_size: int = 3) -> list[nn.Module]:
    """Return a convolution with "same" padding, batch norm and ReLU, for `ndim` of 1 or 2 spatial dimensions."""
    conv_class = nn.Conv1d if ndim == 1 else nn.Conv2d
    norm_class = nn.BatchNorm1d if ndim == 1 else nn.BatchNorm2d
    return [
        conv_class(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False),
        norm_class(out_channels),
        nn.ReLU(inplace=True),
    ]
