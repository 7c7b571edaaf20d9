"""Dropout before the last layer of a user-defined model. It uses hooks, so the state dict keys do not change."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

_LAYER_TYPES = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_RENAMED_ATTRIBUTES = {
    "share": "probability",
    "is_in_place": "is_installed",
    "_last": "_last_layer",
    "_watchers": "_hook_handles",
}


class LastLayerDropout:
    """Adds dropout before the last linear or convolutional layer that `model` calls.

    The first forward pass identifies that layer, so dropout applies from the second.
    """

    def __init__(self, model: nn.Module, probability: float) -> None:
        self.probability = probability
        self.is_installed = False
        self._last_layer: nn.Module | None = None
        layers = [layer for layer in model.modules() if isinstance(layer, _LAYER_TYPES)]
        self._hook_handles = [layer.register_forward_pre_hook(self._record_layer) for layer in layers]
        self._hook_handles.append(model.register_forward_hook(self._install_dropout))

    def _record_layer(self, layer: nn.Module, _: object) -> None:
        self._last_layer = layer

    def _install_dropout(self, *_: object) -> None:
        for handle in self._hook_handles:
            handle.remove()
        if self._last_layer is not None:
            self._last_layer.register_forward_pre_hook(partial(_apply_dropout, self.probability))
            self.is_installed = True

    # A model that version 0.1 pickled before its first forward pass holds this object, and names its hooks so.
    _note = _record_layer
    _put_in_place = _install_dropout

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({_RENAMED_ATTRIBUTES.get(name, name): value for name, value in state.items()})


def _apply_dropout(probability: float, layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return F.dropout(inputs[0], probability, training=layer.training), *inputs[1:]
