"""Caffe's SGD and torch's AdamW, with a learning rate schedule that a CUDA graph can replay."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from ..._torch_compat import foreach_add_, foreach_copy_
from ..config.recipes import Optimizer, Recipe, Schedule
from ..errors import LabError

_ADAM_BETA2 = 0.999
_FUSED_DEVICE_TYPES = ("cpu", "cuda")
_VIEW_ALIGNMENT = 16  # in elements; foreach operations take a slow path if any tensor is unaligned


class ScheduledOptimizer(ABC):
    """Updates the trainable parameters of `model`, at the learning rates of the recipe's schedule."""

    def __init__(self, model: nn.Module, recipe: Recipe, steps_per_epoch: int = 1) -> None:
        self.recipe = recipe
        self.parameters: list[Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
        weight_indices = [index for index, parameter in enumerate(self.parameters) if parameter.ndim > 1]
        self._last_weight_index = max(weight_indices, default=None)
        # On CUDA the schedule is in device memory, so that a replayed graph reads each step's learning rate.
        device = self.parameters[0].device
        schedule_device = device if device.type == "cuda" else torch.device("cpu")
        self._learning_rates = torch.full((steps_per_epoch,), recipe.lr, device=schedule_device)
        self._step_index = torch.zeros(1, dtype=torch.int64, device=schedule_device)

    def start_epoch(self, epoch_index: int) -> None:
        """Compute the learning rates for the steps of this epoch."""
        step_count = len(self._learning_rates)
        learning_rates = [
            self.recipe.get_learning_rate(epoch_index + (step + 0.5) / step_count) for step in range(step_count)
        ]
        self._learning_rates.copy_(torch.tensor(learning_rates))
        self._step_index.zero_()

    @abstractmethod
    def update(self, gradients: Sequence[Tensor]) -> None:
        """Take one step, given the gradient of each of `parameters`."""

    @abstractmethod
    def state_dict(self) -> dict[str, Tensor]:
        """Return the state tensors, not copies, keyed "0", "1", ... as in a checkpoint's `velocity.*` entries."""

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Copy a result of `state_dict` into the existing state tensors, which a CUDA graph may reference."""
        for key, tensor in self.state_dict().items():
            tensor.copy_(state_dict[key])

    def _advance_schedule(self) -> Tensor:
        """Return this step's learning rate as a scalar tensor, and move to the next step."""
        if self.recipe.schedule == Schedule.STEP:  # constant within an epoch
            return self._learning_rates[0]
        learning_rate = self._learning_rates.index_select(0, self._step_index)
        self._step_index.add_(1).remainder_(len(self._learning_rates))
        return learning_rate[0]

    def _get_lr_multiplier(self, parameter: Tensor) -> float:
        return self.recipe.bias_lr_mult if parameter.ndim == 1 else 1.0


class CaffeSGD(ScheduledOptimizer):
    """The paper's equation 9: `v = momentum * v - lr * gradient`, then `w = w + v`.

    The learning rate is part of the velocity, so after it drops, earlier steps decay gradually. `torch.optim.SGD`
    would rescale them immediately.
    """

    def __init__(self, model: nn.Module, recipe: Recipe, steps_per_epoch: int = 1) -> None:
        super().__init__(model, recipe, steps_per_epoch)
        # On a GPU, one kernel over a flat buffer is several times faster than a foreach operation over its views.
        self._flat_velocity, self.velocities = _allocate_flat_buffer(self.parameters)
        self._flat_gradient, self._gradients = _allocate_flat_buffer(self.parameters)
        self._flat_lr_multiplier, lr_multipliers = _allocate_flat_buffer(self.parameters)
        for parameter, lr_multiplier in zip(self.parameters, lr_multipliers, strict=True):
            lr_multiplier.fill_(self._get_lr_multiplier(parameter))

    @torch.no_grad()
    def update(self, gradients: Sequence[Tensor]) -> None:
        recipe = self.recipe
        foreach_copy_(self._gradients, list(gradients))
        foreach_add_(self._gradients, self.parameters, alpha=recipe.weight_decay)
        if self._last_weight_index is not None and recipe.last_decay_mult != 1:
            extra_decay = recipe.weight_decay * (recipe.last_decay_mult - 1)
            self._gradients[self._last_weight_index].add_(self.parameters[self._last_weight_index], alpha=extra_decay)
        self._flat_gradient.mul_(self._flat_lr_multiplier)
        self._flat_velocity.mul_(recipe.momentum).addcmul_(self._flat_gradient, self._advance_schedule(), value=-1)
        foreach_add_(self.parameters, self.velocities)

    def state_dict(self) -> dict[str, Tensor]:
        return _key_by_index(self.velocities)


class ScheduledAdamW(ScheduledOptimizer):
    """`torch.optim.AdamW` with `recipe.momentum` as beta1, and no weight decay on biases and batch-norm scales."""

    def __init__(self, model: nn.Module, recipe: Recipe, steps_per_epoch: int = 1) -> None:
        if recipe.momentum >= 1:
            raise LabError(f"--momentum must be less than 1 with --optimizer adamw, but got {recipe.momentum:g}.")
        super().__init__(model, recipe, steps_per_epoch)
        # The fused kernel needs gradients with their parameter's strides, which `autograd.grad` does not guarantee.
        self._gradients = [torch.zeros_like(parameter) for parameter in self.parameters]
        is_fused = all(map(_is_fusable, self.parameters, self._gradients))
        self._adamw = torch.optim.AdamW(
            self._build_parameter_groups(), betas=(recipe.momentum, _ADAM_BETA2), fused=is_fused
        )
        # torch would create the state in the first step, but `load_state_dict` needs it before that.
        for parameter in self.parameters:
            self._adamw.state[parameter] = {
                "step": torch.zeros((), dtype=torch.float32, device=parameter.device if is_fused else "cpu"),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }

    @torch.no_grad()
    def update(self, gradients: Sequence[Tensor]) -> None:
        learning_rate = self._advance_schedule()
        # The fused kernel is the same either way, but torch requires this flag in a capture and warns of it outside.
        is_capturing = learning_rate.is_cuda and torch.cuda.is_current_stream_capturing()
        for group in self._adamw.param_groups:
            torch.mul(learning_rate, group["lr_multiplier"], out=group["lr"])
            group["capturable"] = is_capturing
        foreach_copy_(self._gradients, list(gradients))
        for parameter, gradient in zip(self.parameters, self._gradients, strict=True):
            parameter.grad = gradient
        self._adamw.step()
        self._adamw.zero_grad(set_to_none=True)

    def state_dict(self) -> dict[str, Tensor]:
        """Return every `exp_avg`, then every `exp_avg_sq`, then the step count, which all parameters share."""
        states = [self._adamw.state[parameter] for parameter in self.parameters]
        first_moments = [state["exp_avg"] for state in states]
        second_moments = [state["exp_avg_sq"] for state in states]
        return _key_by_index([*first_moments, *second_moments, states[0]["step"]])

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        super().load_state_dict(state_dict)
        first_state, *other_states = (self._adamw.state[parameter] for parameter in self.parameters)
        for state in other_states:
            state["step"].copy_(first_state["step"])

    def _build_parameter_groups(self) -> list[dict[str, object]]:
        """Group the parameters by learning rate multiplier and weight decay. Each group's `lr` is a tensor."""
        parameters_by_options: dict[tuple[float, float], list[Tensor]] = defaultdict(list)
        for index, parameter in enumerate(self.parameters):
            weight_decay = self.recipe.weight_decay if parameter.ndim > 1 else 0.0
            if index == self._last_weight_index:
                weight_decay *= self.recipe.last_decay_mult
            parameters_by_options[self._get_lr_multiplier(parameter), weight_decay].append(parameter)
        return [
            {
                "params": parameters,
                "lr": self._learning_rates.new_zeros(()),
                "lr_multiplier": lr_multiplier,
                "weight_decay": weight_decay,
            }
            for (lr_multiplier, weight_decay), parameters in parameters_by_options.items()
        ]


_OPTIMIZER_CLASSES: dict[Optimizer, type[CaffeSGD | ScheduledAdamW]] = {
    Optimizer.SGD: CaffeSGD,
    Optimizer.ADAMW: ScheduledAdamW,
}


def create_optimizer(model: nn.Module, recipe: Recipe, steps_per_epoch: int) -> ScheduledOptimizer:
    """Create the optimizer that `recipe.optimizer` names."""
    return _OPTIMIZER_CLASSES[recipe.optimizer](model, recipe, steps_per_epoch)


def _is_fusable(parameter: Tensor, gradient: Tensor) -> bool:
    """Return whether torch's fused AdamW kernel supports `parameter`."""
    has_kernel = parameter.device.type in _FUSED_DEVICE_TYPES and parameter.is_floating_point()
    return has_kernel and parameter.stride() == gradient.stride()


def _key_by_index(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {str(index): tensor for index, tensor in enumerate(tensors)}


def _allocate_flat_buffer(parameters: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Return a flat tensor of zeros, and a view of it with the shape and memory format of each parameter."""
    aligned_sizes = [math.ceil(parameter.numel() / _VIEW_ALIGNMENT) * _VIEW_ALIGNMENT for parameter in parameters]
    *offsets, total_size = accumulate(aligned_sizes, initial=0)
    buffer = torch.zeros(total_size, device=parameters[0].device)
    views = []
    for parameter, offset in zip(parameters, offsets, strict=True):
        dense_strides = torch.empty_like(parameter, device="meta").stride()
        views.append(buffer.as_strided(parameter.shape, dense_strides, offset))
    return buffer, views
