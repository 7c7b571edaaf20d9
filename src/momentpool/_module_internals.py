"""Access to the private attributes and methods of `nn.Module`. tests/test_module_internals.py checks each one."""

from collections.abc import Callable, Collection, Mapping
from typing import Self

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

# The instance attributes that `nn.Module.__init__` creates: `training`, and the tables of members and hooks.
MODULE_STATE_NAMES = frozenset(vars(nn.Module()))


def copy_module_state(source: nn.Module, target: nn.Module, *, excluded_buffers: Collection[str] = ()) -> None:
    """Give `target` the `training` flag, parameters, buffers, submodules and hooks of `source`.

    The hook tables are shared, so a handle that was returned for `source` also removes its hook from `target`.
    `target` keeps its own buffers, and does not get those in `excluded_buffers`.
    """
    buffers = {name: buffer for name, buffer in source._buffers.items() if name not in excluded_buffers}
    buffers.update(target._buffers)
    vars(target).update({name: value for name, value in vars(source).items() if name in MODULE_STATE_NAMES})
    target._buffers = buffers


def get_children(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Return the direct submodules by name. It is faster than `named_children`, which is a generator."""
    return module._modules


def is_plain_module_call(module: nn.Module, module_class: type[nn.Module]) -> bool:
    """Return whether calling `module` runs only `module_class.forward`: no hook, override or compiled form."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
        or module._compiled_call_impl is not None
        or "forward" in module.__dict__
        or type(module).forward is not module_class.forward
        or type(module).__call__ is not nn.Module.__call__
    )


class ModuleWithCallbacks(nn.Module):
    """A module that is notified when it is moved, cast, saved or loaded.

    PyTorch has no public hook for moves and casts. Its public state dict hooks are stored on the instance, so they
    would be written to pickles and inherited by a replacement module. The callbacks' names have a prefix because
    users' classes inherit them.
    """

    def _momentpool_before_apply(self, transform: Callable[[Tensor], Tensor]) -> None:
        """Called before `to`, `half`, `to_empty` or the like applies `transform` to the module's tensors."""

    def _momentpool_before_save(self) -> None:
        """Called before `state_dict` reads the module's parameters and buffers."""

    def _momentpool_after_save(self, state_dict: dict[str, Tensor], prefix: str) -> None:
        """Called after the module's own entries, but before its submodules', are added to `state_dict`."""

    def _momentpool_before_load(
        self, state_dict: dict[str, Tensor], prefix: str, metadata: Mapping[str, object]
    ) -> list[str]:
        """Called before the module's own entries are loaded. Return error messages for `load_state_dict` to raise.

        `state_dict` is a copy of the caller's. Keys that are removed from it are not reported as unexpected.
        """
        return []

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: bool, **kwargs: bool) -> Self:
        self._momentpool_before_apply(fn)
        return super()._apply(fn, *args, **kwargs)

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        self._momentpool_before_save()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        self._momentpool_after_save(destination, prefix)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        local_metadata: dict[str, object],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        error_msgs.extend(self._momentpool_before_load(state_dict, prefix, local_metadata))
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
