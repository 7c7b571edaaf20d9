"""The `momentpool` command."""

import io
import sys
from typing import NoReturn

from ..console import stderr_console
from ..errors import LabError
from ..training.allocator import disable_malloc_trimming
from .commands import app


def main() -> None:
    """Run the command in `sys.argv`. An error that the user can fix exits with status 1 and no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the terminal's encoding may lack a character of a file or class name
    disable_malloc_trimming()
    try:
        app(prog_name="momentpool")
    except (LabError, OSError) as error:
        _exit_with_error(str(error))
    except MemoryError:
        _exit_with_error("There is not enough memory for these images. Lower --image-size, or use fewer images.")


def _exit_with_error(message: str) -> NoReturn:
    stderr_console.print(f"Error: {message}", style="red")
    sys.exit(1)
