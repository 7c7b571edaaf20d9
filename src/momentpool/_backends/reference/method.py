"""The base class of a pooling method's reference implementation."""

from collections.abc import Sequence

from torch import Tensor

from .taps import TapFunction
from .windows import Windows


class ReferenceMethod:
    """A probability distribution over the elements of each window. All tensors use the tap layout.

    The caller applies the strength, and max pools the windows that contain NaN, an infinity or a mask value.

    A `tap` stands for one window position in `SlicedTaps`, but for all of them in `GatheredTaps`, which large windows
    use. So combine taps with the reductions of `self.taps`, not with a loop. A tensor with one value for each window
    has the shape of `windows.scale`, and one with a value for each tap has the shape of `windows.get_value(tap)`.

    Attributes:
        uniform_count: The number of uniform samples that `select_offsets` needs for each window, from 1 to 3.
    """

    uniform_count = 1

    def __init__(self, windows: Windows) -> None:
        self.windows = windows
        self.taps = windows.taps

    def select_offsets(self, uniforms: Sequence[Tensor]) -> Tensor | None:
        """Return the int64 window offset of the in-bounds element that `uniforms` sample in each window.

        The first `uniform_count` tensors of `uniforms` are the method's, each with a sample in [0, 1) for every window.
        The in-bounds positions along an axis of `taps.axes` run from `first` to `last` inclusive, and
        `taps.compute_offset` converts one position for each axis to a window offset.

        `uniforms` is empty unless the mode is `"sample"`. Returning None then selects the maximum for `indices`.
        """
        raise NotImplementedError

    def compute_mean(self) -> Tensor:
        """Return the mean of the sampled element, which is the output in `"expected"` mode.

        Multiply each value by its probability before the sum, which could otherwise overflow.
        """
        raise NotImplementedError

    def make_derivative_function(self) -> TapFunction:
        """Return a function that gives the partial derivative of the mean with respect to a tap's value.

        Its result must have the shape of `windows.get_value(tap)`, even if it is the same for all taps: it is not
        broadcast. The caller ignores the derivatives of out-of-bounds taps.
        """
        raise NotImplementedError
