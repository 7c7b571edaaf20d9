"""The exception for invalid pooling arguments."""


class PoolingError(ValueError, RuntimeError):
    """An invalid argument. It is also a RuntimeError, because code written for max pooling catches that type."""
