"""Times `momentpool compare` while other processes occupy CPU cores, with the default and a fixed thread count."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

from timing import describe_machine, print_header, print_row


def time_comparison(arguments: list[str], *, thread_count: int | None) -> float:
    """Return the wall-clock seconds of one `compare` command. If `thread_count` is None, the command selects it."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OMP_")}
    if thread_count is not None:
        environment["OMP_NUM_THREADS"] = str(thread_count)
    with tempfile.TemporaryDirectory() as output_directory:
        command = [sys.executable, "-m", "momentpool.lab", "compare", *arguments, "--out", output_directory]
        start_time = time.perf_counter()
        subprocess.run(command, env=environment, check=True, capture_output=True)
        return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="All other options are passed to compare.")
    _, arguments = parser.parse_known_args()
    core_count = os.cpu_count() or 1
    time_comparison([*arguments, "--epochs", "1"], thread_count=None)  # compiles the kernels
    print(describe_machine("cpu"))
    print_header("Busy programs", "Default, s", "Fixed threads", "Fixed, s", "Ratio")
    for process_count in (0, core_count // 2, core_count):
        thread_count = 1 if process_count else core_count
        busy_processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(process_count)]
        try:
            default_seconds = time_comparison(arguments, thread_count=None)
            fixed_seconds = time_comparison(arguments, thread_count=thread_count)
        finally:
            for process in busy_processes:
                process.kill()
        ratio = default_seconds / fixed_seconds
        print_row(process_count, f"{default_seconds:.1f}", thread_count, f"{fixed_seconds:.1f}", f"{ratio:.2f}")


if __name__ == "__main__":
    main()
