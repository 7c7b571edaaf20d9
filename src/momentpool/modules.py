"""The pooling modules. Positional arguments and attributes are those of `torch.nn.MaxPool*`."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from . import functional
from ._backends.interface import validate_strength
from ._dispatch import generic_pool
from ._docstrings import document_module
from ._eager_plan import try_eager_fast_path
from ._geometry import Window
from ._module_call import call_with_module_settings
from ._state_dict import PoolingConfig
from ._strength import StrengthModule, add_strength, get_forward_strength, get_strength, write_strength
from ._torch_compat import is_plain_eager_mode
from ._types import IntOrSequence, MomentMode, OutputSize, PoolingOutput, StochasticMode
from ._validation import check_method, check_mode, make_adaptive_window, make_sliding_window


class PoolingModule(StrengthModule):
    """The base of the pooling modules, which calls `_function` with the module's window, mode and strength."""

    _ndim: ClassVar[int]
    _method: str = "moment"
    _function: ClassVar[Callable[..., PoolingOutput]]

    def __init__(self, return_indices: bool, mode: MomentMode, eval_mode: MomentMode, strength: float) -> None:
        super().__init__()
        check_mode(self._method, mode)
        check_mode(self._method, eval_mode, "eval_mode")
        self.return_indices = return_indices
        self.mode = mode
        self.eval_mode = eval_mode
        add_strength(self, validate_strength(strength, mode, eval_mode))

    @property
    def strength(self) -> float:
        """The probability of using this method instead of max pooling, from 0 to 1. It can be assigned."""
        return get_strength(self)

    @strength.setter
    def strength(self, value: float) -> None:
        write_strength(self, validate_strength(value, self.mode, self.eval_mode))

    def forward(self, input: Tensor) -> PoolingOutput:
        """Pool `input` with `mode` in training and `eval_mode` in evaluation."""
        if type(input) is Tensor and input.is_cpu and not torch.compiler.is_compiling() and is_plain_eager_mode():
            mode = self.mode if self.training else self.eval_mode
            strength = get_forward_strength(self)
            result = try_eager_fast_path(
                input, self._get_window(), self._method, mode, bool(self.return_indices), strength
            )
            if result is not None:
                return result
        # torch.fx records a leaf, as for torch's own layers, so the traced model still follows train() and eval().
        # A subclass's `forward` is already in the graph, and a call of the module would run it twice.
        if isinstance(input, torch.fx.Proxy) and type(self).forward is PoolingModule.forward:
            module_path = input.tracer.path_of_module(self)
            if module_path:  # empty if this module is the root of the trace
                return input.tracer.create_proxy("call_module", module_path, args=(input,), kwargs={})
        return call_with_module_settings(
            self,
            type(self)._function,
            input,
            self.mode,
            self.eval_mode,
            return_indices=self.return_indices,
            **self._get_window_kwargs(),
        )

    def extra_repr(self) -> str:
        fields = {**self._get_window_kwargs(), "mode": self.mode, "eval_mode": self.eval_mode}
        if self.strength != 1:
            fields["strength"] = self.strength
        return ", ".join(f"{name}={value!r}" for name, value in fields.items())

    def _get_window(self) -> Window:
        """Return the validated window arguments, with one entry for each spatial dimension."""
        raise NotImplementedError

    def _get_window_kwargs(self) -> dict[str, object]:
        """Return the keyword arguments of `_function` that define the windows."""
        raise NotImplementedError

    def _momentpool_get_config(self) -> PoolingConfig:
        return PoolingConfig(self._method, self.mode, self.eval_mode)


class _SlidingPool(PoolingModule):
    """A pooling module with the arguments of `nn.MaxPool*`."""

    def __init__(
        self,
        kernel_size: IntOrSequence,
        stride: IntOrSequence | None = None,
        padding: IntOrSequence = 0,
        dilation: IntOrSequence = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
        *,
        mode: MomentMode = "sample",
        eval_mode: MomentMode = "expected",
        strength: float = 1.0,
    ) -> None:
        super().__init__(return_indices, mode, eval_mode, strength)
        self.kernel_size = kernel_size
        self.stride = kernel_size if stride is None else stride
        self.padding = padding
        self.dilation = dilation
        self.ceil_mode = ceil_mode
        self._get_window()  # validates the arguments

    def _get_window(self) -> Window:
        return make_sliding_window(
            self._ndim, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        )

    def _get_window_kwargs(self) -> dict[str, object]:
        return {
            "kernel_size": self.kernel_size,
            "stride": self.stride,
            "padding": self.padding,
            "dilation": self.dilation,
            "ceil_mode": self.ceil_mode,
        }


class _StochasticPool(_SlidingPool):
    """A stochastic pooling module. Its constructor narrows the type of the modes, which exclude `"nearest"`."""

    _method = "stochastic"

    def __init__(
        self,
        kernel_size: IntOrSequence,
        stride: IntOrSequence | None = None,
        padding: IntOrSequence = 0,
        dilation: IntOrSequence = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
        *,
        mode: StochasticMode = "sample",
        eval_mode: StochasticMode = "expected",
        strength: float = 1.0,
    ) -> None:
        super().__init__(
            kernel_size,
            stride,
            padding,
            dilation,
            return_indices,
            ceil_mode,
            mode=mode,
            eval_mode=eval_mode,
            strength=strength,
        )


class _AdaptivePool(PoolingModule):
    """A pooling module with the arguments of `nn.AdaptiveMaxPool*`."""

    def __init__(
        self,
        output_size: OutputSize,
        return_indices: bool = False,
        *,
        mode: MomentMode = "sample",
        eval_mode: MomentMode = "expected",
        strength: float = 1.0,
    ) -> None:
        super().__init__(return_indices, mode, eval_mode, strength)
        self.output_size = output_size
        self._get_window()  # validates the argument

    def _get_window(self) -> Window:
        return make_adaptive_window(self._ndim, self.output_size)

    def _get_window_kwargs(self) -> dict[str, object]:
        return {"output_size": self.output_size}


@document_module("moment", ndim=1)
class MomentPool1d(_SlidingPool):
    """Applies 1D moment pooling, a drop-in replacement for `nn.MaxPool1d`.

    Treats each window's positive values as masses, and samples one of the elements around their centroid. The nearer
    an element is to the centroid, the higher its probability. Apply the ReLU before this module.

    Example:
        >>> import torch
        >>> MomentPool1d(4).eval()(torch.tensor([[1.0, 0, 2, 5]]))
        tensor([[3.1250]])
    """

    _ndim = 1
    _function = functional.moment_pool1d


@document_module("moment", ndim=2)
class MomentPool2d(_SlidingPool):
    """Applies 2D moment pooling, a drop-in replacement for `nn.MaxPool2d`.

    Treats each window's positive values as masses, and samples one of the elements around their centroid. The nearer
    an element is to the centroid, the higher its probability. Apply the ReLU before this module.

    Example:
        >>> import torch
        >>> pool = MomentPool2d(3, stride=2, ceil_mode=True)
        >>> pool(torch.rand(100, 64, 32, 32)).shape
        torch.Size([100, 64, 16, 16])
        >>> MomentPool2d(2).eval()(torch.tensor([[[1.0, 3], [0, 4]]]))
        tensor([[[3.1250]]])
    """

    _ndim = 2
    _function = functional.moment_pool2d


@document_module("moment", ndim=3)
class MomentPool3d(_SlidingPool):
    """Applies 3D moment pooling, a drop-in replacement for `nn.MaxPool3d`.

    Treats each window's positive values as masses, and samples one of the elements around their centroid. The nearer
    an element is to the centroid, the higher its probability. Apply the ReLU before this module.

    Example:
        >>> import torch
        >>> MomentPool3d((1, 2, 2))(torch.rand(2, 3, 4, 8, 8)).shape
        torch.Size([2, 3, 4, 4, 4])
    """

    _ndim = 3
    _function = functional.moment_pool3d


@document_module("moment", ndim=1, adaptive=True)
class AdaptiveMomentPool1d(_AdaptivePool):
    """Applies 1D adaptive moment pooling, a drop-in replacement for `nn.AdaptiveMaxPool1d`.

    This is `MomentPool1d` with windows that are computed from `output_size`.

    Example:
        >>> import torch
        >>> AdaptiveMomentPool1d(1).eval()(torch.tensor([[1.0, 0, 2, 5]]))
        tensor([[3.1250]])
    """

    _ndim = 1
    _function = functional.adaptive_moment_pool1d


@document_module("moment", ndim=2, adaptive=True)
class AdaptiveMomentPool2d(_AdaptivePool):
    """Applies 2D adaptive moment pooling, a drop-in replacement for `nn.AdaptiveMaxPool2d`.

    This is `MomentPool2d` with windows that are computed from `output_size`.

    Example:
        >>> import torch
        >>> AdaptiveMomentPool2d((5, None))(torch.rand(8, 3, 32, 9)).shape
        torch.Size([8, 3, 5, 9])
    """

    _ndim = 2
    _function = functional.adaptive_moment_pool2d


@document_module("moment", ndim=3, adaptive=True)
class AdaptiveMomentPool3d(_AdaptivePool):
    """Applies 3D adaptive moment pooling, a drop-in replacement for `nn.AdaptiveMaxPool3d`.

    This is `MomentPool3d` with windows that are computed from `output_size`.

    Example:
        >>> import torch
        >>> AdaptiveMomentPool3d((None, 4, 4))(torch.rand(2, 3, 4, 8, 8)).shape
        torch.Size([2, 3, 4, 4, 4])
    """

    _ndim = 3
    _function = functional.adaptive_moment_pool3d


@document_module("stochastic", ndim=1)
class StochasticPool1d(_StochasticPool):
    """Applies 1D stochastic pooling, a drop-in replacement for `nn.MaxPool1d`.

    Treats each window's positive values as masses, and samples an element with probability `mass / sum(mass)`
    (Zeiler and Fergus, 2013). Apply the ReLU before this module.

    Example:
        >>> import torch
        >>> StochasticPool1d(2).eval()(torch.tensor([[1.0, 3]]))
        tensor([[2.5000]])
    """

    _ndim = 1
    _function = functional.stochastic_pool1d


@document_module("stochastic", ndim=2)
class StochasticPool2d(_StochasticPool):
    """Applies 2D stochastic pooling, a drop-in replacement for `nn.MaxPool2d`.

    Treats each window's positive values as masses, and samples an element with probability `mass / sum(mass)`
    (Zeiler and Fergus, 2013). Apply the ReLU before this module.

    Example:
        >>> import torch
        >>> StochasticPool2d(2).eval()(torch.tensor([[[1.0, 3], [0, 4]]]))
        tensor([[[3.2500]]])
    """

    _ndim = 2
    _function = functional.stochastic_pool2d


@document_module("stochastic", ndim=3)
class StochasticPool3d(_StochasticPool):
    """Applies 3D stochastic pooling, a drop-in replacement for `nn.MaxPool3d`.

    Treats each window's positive values as masses, and samples an element with probability `mass / sum(mass)`
    (Zeiler and Fergus, 2013). Apply the ReLU before this module.

    Example:
        >>> import torch
        >>> StochasticPool3d((1, 2, 2))(torch.rand(2, 3, 4, 8, 8)).shape
        torch.Size([2, 3, 4, 4, 4])
    """

    _ndim = 3
    _function = functional.stochastic_pool3d


class _GenericPool(_SlidingPool):
    """A pooling module for any `method` in the registry. `convert` uses it for a method without its own classes."""

    _function = generic_pool

    def __init__(self, *args: Any, method: str, **kwargs: Any) -> None:
        check_method(method)
        self._method = method
        super().__init__(*args, **kwargs)

    def _get_window_kwargs(self) -> dict[str, object]:
        return {"method": self._method, "ndim": self._ndim, **super()._get_window_kwargs()}


class GenericPool1d(_GenericPool):
    """Takes the arguments of `MomentPool1d`, and the keyword argument `method`."""

    _ndim = 1


class GenericPool2d(_GenericPool):
    """Takes the arguments of `MomentPool2d`, and the keyword argument `method`."""

    _ndim = 2


class GenericPool3d(_GenericPool):
    """Takes the arguments of `MomentPool3d`, and the keyword argument `method`."""

    _ndim = 3
