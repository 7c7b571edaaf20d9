"""Terminal output: results go to stdout, and progress and errors go to stderr."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

# C0 and C1 controls, line separators, bidirectional overrides, and the surrogates of an undecodable file name.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    """Replace each control character in `text` with its Python escape sequence, which a terminal only displays."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


class _EscapingConsole(Console):
    """Escapes the control characters of every printed string, except its line breaks."""

    def render_str(self, text: str, **options: Any) -> Text:
        escaped_lines = [escape_controls(line) for line in re.split(r"\r?\n", text)]
        return super().render_str("\n".join(escaped_lines), **options)


# Messages contain user paths, which must not be parsed as markup, and must not wrap so that they can be copied.
stdout_console = _EscapingConsole(markup=False, emoji=False, highlight=False, soft_wrap=True)
stderr_console = _EscapingConsole(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


def create_progress_bars(*extra_columns: ProgressColumn) -> Progress:
    """Return progress bars that show the remaining time and are cleared on exit. They need an interactive stderr."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=24),
        TimeRemainingColumn(),
        TextColumn("left"),
        *extra_columns,
        console=stderr_console,
        transient=True,
        refresh_per_second=4,
        disable=not stderr_console.is_interactive,
    )


@contextmanager
def suppress_logging_below_error(logger: logging.Logger) -> Iterator[None]:
    """Set the level of `logger` to `ERROR` for the duration of the context."""
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
