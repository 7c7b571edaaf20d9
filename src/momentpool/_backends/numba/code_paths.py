"""Emits a reduction twice: a fast path for typical windows, and a general path that is correct for all."""

import math
from collections.abc import Callable

from ..._simd.control_flow import emit_if
from ..._simd.memory import Array
from ..._simd.vector import BOOL, Value, Variable, full
from ..fusion import Fusion
from .channel_table import ChannelTable, apply_relu, make_norm_relu
from .max_reduction import MaxResult, reduce_max
from .methods import REDUCTIONS
from .tap_reader import Padding, TapReader, allocate_padding
from .variant import Variant
from .window_reduction import WindowReduction
from .windows import WindowVector


class PathEmitter:
    """Each `emit_*` method calls its `consume` callback once for each path."""

    def __init__(
        self, variant: Variant, input: Array, strength: Value, forward_table: ChannelTable | None = None
    ) -> None:
        assert variant.spec.config is not None
        self._reduction_class = REDUCTIONS[variant.spec.config.method]
        self._input = input
        self._forward_table = forward_table
        self._strength = strength
        self._zero_padding = allocate_padding(0, input, variant.lane_count)
        self._max_padding = allocate_padding(-math.inf, input, variant.lane_count)

    def emit_method(self, windows: WindowVector, consume: Callable[[TapReader, WindowReduction], None]) -> None:
        def reduce(reader: TapReader) -> WindowReduction:
            return self._reduction_class(reader, self._max_padding, self._strength)

        self._emit_paths(windows, self._zero_padding, reduce, WindowReduction.is_fast_path_eligible, consume)

    def emit_max_pool(self, windows: WindowVector, consume: Callable[[TapReader, MaxResult], None]) -> None:
        def is_valid(result: MaxResult) -> Value:
            return ~(windows.is_active & result.is_exceptional).any()

        self._emit_paths(windows, self._max_padding, reduce_max, is_valid, consume)

    def _emit_paths[Result](
        self,
        windows: WindowVector,
        padding: Padding,
        reduce: Callable[[TapReader], Result],
        is_valid: Callable[[Result], Value],
        consume: Callable[[TapReader, Result], None],
    ) -> None:
        fast_reader = self._make_reader(windows, padding, is_fast_path=True)
        is_done = Variable(full(0, BOOL))
        with emit_if(fast_reader.are_unmasked_loads_safe(), likely=True):
            result = reduce(fast_reader)
            with emit_if(is_valid(result), likely=True):
                consume(fast_reader, result)
                is_done.set(1)
        with emit_if(~is_done, likely=False):
            general_reader = self._make_reader(windows, padding, is_fast_path=False)
            consume(general_reader, reduce(general_reader))

    def _make_reader(self, windows: WindowVector, padding: Padding, *, is_fast_path: bool) -> TapReader:
        reader = TapReader(windows, self._input, padding, is_fast_path)
        if self._forward_table:
            reader.activation = make_norm_relu(self._forward_table, windows.coordinates)
        elif windows.variant.spec.fusion == Fusion.RELU:
            reader.activation = apply_relu
        return reader
