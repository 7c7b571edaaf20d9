"""`LabError`, and helpers that raise it with the option or operation that failed."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from numbers import Integral, Real
from typing import cast

# The abstract types also accept NumPy scalars, and an int where a float is expected.
_ACCEPTED_TYPES: dict[type, type] = {int: Integral, float: Real}


class LabError(Exception):
    """An error that the user can fix, such as an invalid option or an unreadable file.

    The CLI prints the message without a traceback.

    Example:
        >>> from momentpool.lab.data.loading import load_dataset
        >>> try:
        ...     load_dataset("mnist-sample", image_size=32)
        ... except LabError as error:
        ...     print(error)
        --image-size applies only to custom datasets, but got the built-in dataset mnist-sample.
    """


@contextmanager
def add_error_context(context: str, error_type: type[Exception] = Exception) -> Iterator[None]:
    """Re-raise an `error_type` as a `LabError` whose message starts with `context`.

    The default catches every exception, because user code and third-party code can raise any type.
    """
    try:
        yield
    except error_type as error:
        type_prefix = "" if isinstance(error, LabError) else f"{type(error).__name__}: "
        raise LabError(f"{context}: {type_prefix}{error}") from error


def format_option_name(setting: str) -> str:
    """Return the CLI option for a setting, such as `--batch-size` for `batch_size`."""
    return "--" + setting.replace("_", "-")


def validate_option[T](
    setting: str,
    value: object,
    expected_type: type[T],
    minimum: float | None = None,
    maximum: float | None = None,
    option: str = "",
) -> T:
    """Check the type and range of `value`, which may come from Python or JSON and so bypass the CLI parser.

    Args:
        setting: Name of the setting, such as `batch_size`.
        value: Value to check.
        expected_type: A built-in scalar type or a `StrEnum`.
        minimum: Inclusive lower bound.
        maximum: Inclusive upper bound. Requires `minimum`.
        option: Name to use in error messages. Defaults to the CLI option for `setting`.

    Returns:
        `value` converted to `expected_type`.

    Raises:
        LabError: If `value` has another type or is out of range. NaN is out of every range.
    """
    option = option or format_option_name(setting)
    if issubclass(expected_type, StrEnum):
        if value not in list(expected_type):
            raise LabError(f"{option} must be one of {', '.join(expected_type)}, but got {value!r}.")
    elif not isinstance(value, _ACCEPTED_TYPES.get(expected_type, expected_type)):
        raise LabError(f"{option} must be of type {expected_type.__name__}, but got {value!r}.")

    if minimum is not None:
        upper_bound = math.inf if maximum is None else maximum
        if not minimum <= cast(float, value) <= upper_bound:
            expected_range = f"at least {minimum}" if maximum is None else f"from {minimum} to {maximum:,}"
            raise LabError(f"{option} must be {expected_range}, but got {value}.")
    return cast(Callable[[object], T], expected_type)(value)
