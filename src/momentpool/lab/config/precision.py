"""The values of `--precision`."""

from enum import StrEnum, auto


class Precision(StrEnum):
    """The dtype to train in. `AUTO` is bfloat16 on a device that supports it natively, and otherwise float32."""

    AUTO = auto()
    FLOAT32 = auto()
    BFLOAT16 = auto()
