"""Builds the model that `--model` names, and replaces its max pools as `convert` does."""

import inspect
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from ..config.recipes import Recipe
from ..errors import LabError, add_error_context
from .last_layer_dropout import LastLayerDropout
from .pooling import replace_pooling
from .timm_models import create_timm_model

_CHECK_BATCH_SIZE = 2


# The "layers" setting of an output directory hashes the model's repr, so renaming this class would prevent resuming.
class _DefaultLayout(nn.Module):
    """Copies its input to the contiguous format, because models that flatten with `view` fail on channels_last."""

    def forward(self, x: Tensor) -> Tensor:
        return x.clone(memory_format=torch.contiguous_format)  # `contiguous` is a no-op on single-channel images


def _make_input_contiguous(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """Forward pre-hook that keeps channels_last inputs from a padded average pool on an accelerator.

    Before torch 2.14, that combination shifts the gradient on CUDA (pytorch#188344).
    """
    (x,) = inputs
    return x.clone(memory_format=torch.contiguous_format) if x.stride(1) == 1 and not x.is_cpu else x


def build_custom_model(
    recipe: Recipe, pool: str, image_shape: tuple[int, ...], class_count: int, seed: int
) -> nn.Sequential:
    """Return `Sequential(layout conversion, recipe.model)` in training mode, after checking one forward pass."""
    option = f"--model {recipe.model}"
    height, width, channels = image_shape
    with torch.random.fork_rng(devices=[]), _add_working_directory_to_path():
        torch.default_generator.manual_seed(seed)
        user_model = _create_user_model(recipe, image_shape, class_count)
        with add_error_context(f"{option} cannot use {pool} pooling"):
            user_model = replace_pooling(
                user_model,
                pool,
                recipe.strength,
                swap_stride_1=recipe.swap_stride_1,
                swap_same_padding=recipe.swap_same_padding,
            )
        model = nn.Sequential(nn.Identity() if recipe.timm_name else _DefaultLayout(), user_model)
        for layer in model.modules():
            if isinstance(layer, nn.AvgPool1d | nn.AvgPool2d) and torch.tensor(layer.padding).any():
                layer.register_forward_pre_hook(_make_input_contiguous)
        dropout = LastLayerDropout(model, recipe.dropout) if recipe.dropout else None
        batch = torch.zeros(_CHECK_BATCH_SIZE, channels, height, width)
        with add_error_context(f"{option} failed on a batch of shape {tuple(batch.shape)}"), torch.no_grad():
            logits = model.eval()(batch)  # also initializes lazy layers

    if dropout and not dropout.is_installed:
        raise LabError(f"--dropout needs a linear or convolutional layer, but {option} calls none.")
    expected_shape = (_CHECK_BATCH_SIZE, class_count)
    actual = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
    if actual != expected_shape:
        raise LabError(
            f"{option} must return logits of shape {expected_shape} for {_CHECK_BATCH_SIZE} images "
            f"and {class_count} classes, but got {actual}."
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise LabError(f"{option} must have trainable parameters, but none has requires_grad=True.")
    return model.train()


def import_model_factory(recipe: Recipe) -> object:
    """Import the function or class that `recipe.model` names."""
    with _add_working_directory_to_path():
        return pkgutil.resolve_name(recipe.model)


def get_user_model(model: nn.Module) -> nn.Module:
    """Return the user's module within a result of `build_custom_model`."""
    return model.get_submodule("1")


@contextmanager
def _add_working_directory_to_path() -> Iterator[None]:
    """`python -m` puts the working directory on `sys.path`, but a console script does not."""
    directory = str(Path.cwd())
    sys.path.insert(0, directory)
    try:
        yield
    finally:
        sys.path.remove(directory)


def _create_user_model(recipe: Recipe, image_shape: tuple[int, ...], class_count: int) -> nn.Module:
    height, width, channels = image_shape
    if recipe.timm_name:
        timm_model = create_timm_model(
            recipe.timm_name, pretrained=recipe.pretrained, num_classes=class_count, in_chans=channels
        )
        return timm_model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    with add_error_context(f"--model {recipe.model} could not be built"):
        model = _call_model_factory(recipe.model, class_count, in_channels=channels, image_size=(height, width))
    if not isinstance(model, nn.Module):
        raise LabError(f"--model {recipe.model} must return a torch.nn.Module, but got {type(model).__name__}.")
    return model


def _call_model_factory(name: str, class_count: int, **optional_kwargs: object) -> object:
    """Call the factory with those of `optional_kwargs` that it declares, and with `num_classes` if it accepts that."""
    from annotationlib import Format

    factory = pkgutil.resolve_name(name)
    # Its annotations may refer to names that are imported only under TYPE_CHECKING.
    parameters = inspect.signature(factory, annotation_format=Format.FORWARDREF).parameters
    kwargs = {key: value for key, value in optional_kwargs.items() if key in parameters}
    has_var_keyword = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    if "num_classes" in parameters or has_var_keyword:
        kwargs["num_classes"] = class_count
    return factory(**kwargs)
