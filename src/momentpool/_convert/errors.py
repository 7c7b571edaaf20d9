"""The internal exception for pooling that `convert` skips."""


class UnconvertibleError(Exception):
    """A pooling module or call cannot be converted. The message is the reason that is shown to the user."""
