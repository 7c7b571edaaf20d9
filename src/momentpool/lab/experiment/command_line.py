"""Builds the shell command that reproduces all runs in an output directory, however many calls made them."""

import re
import shlex
import sys
from collections.abc import Mapping
from itertools import groupby

from ..errors import format_option_name
from ..serialization.results import Job


def build_reproduction_command(data: str, options: Mapping[str, object], ddp_world_size: int, jobs: list[Job]) -> str:
    """Return a command that trains `jobs`, or several commands with one `--out` if no single one selects them.

    Options whose value is None are omitted. `ddp_world_size` is the number of processes that share each batch.
    """
    if ddp_world_size > 1:
        program = ["torchrun", "--nproc-per-node", str(ddp_world_size), "-m", "momentpool.lab"]
        job_groups = [(range(job.seed, job.seed + 1), [job.pool]) for job in jobs]  # only `train` uses DDP
    else:
        program = ["momentpool"]
        job_groups = list(_group_pools_by_seed_range(jobs).items())

    shared_arguments = []
    for name, value in options.items():
        shared_arguments += _format_option(name, value)
    if len(job_groups) > 1:
        shared_arguments += ["--out", "repeat"]
    if data.startswith("-"):
        data = f"./{data}"

    commands = []
    for seeds, pools in job_groups:
        if len(seeds) == len(pools) == 1:
            arguments = ["train", data, "--pool", pools[0]]
        else:
            arguments = ["compare", data, "--pools", ",".join(pools), "--seeds", str(len(seeds))]
        if seeds.start:
            arguments += _format_option("seed", seeds.start)
        commands.append(quote_command([*program, *arguments, *shared_arguments]))
    # Not &&, because a diverged run makes its command fail. Only a newline works in both cmd and PowerShell.
    separator = "\n" if sys.platform == "win32" else "; "
    return separator.join(commands)


def quote_command(arguments: list[str]) -> str:
    """Join `arguments`, quoted for the shell of this platform."""
    if sys.platform == "win32":
        return " ".join(map(_quote_windows_argument, arguments))
    return shlex.join(arguments)


def _quote_windows_argument(argument: str) -> str:
    """Quote for both cmd and PowerShell, or for PowerShell only if either would expand `argument` in double quotes."""
    if re.fullmatch(r"[\w.:/\\-]+", argument):
        return argument
    if re.search(r'[$`"]|%.*%', argument):
        return "'" + argument.replace("'", "''") + "'"
    escaped = re.sub(r"\\+$", r"\g<0>\g<0>", argument)  # a trailing backslash would escape the closing quote
    return f'"{escaped}"'


def _group_pools_by_seed_range(jobs: list[Job]) -> dict[range, list[str]]:
    """Split each pooling's seeds into consecutive ranges, and list the poolings that have each range."""
    pools_by_range: dict[range, list[str]] = {}
    for pool in dict.fromkeys(job.pool for job in jobs):
        seeds = sorted(job.seed for job in jobs if job.pool == pool)
        offsets = {seed: seed - index for index, seed in enumerate(seeds)}  # constant within a consecutive range
        for _, group in groupby(seeds, key=offsets.get):
            consecutive_seeds = list(group)
            seed_range = range(consecutive_seeds[0], consecutive_seeds[-1] + 1)
            pools_by_range.setdefault(seed_range, []).append(pool)
    return pools_by_range


def _format_option(name: str, value: object) -> list[str]:
    if value is None:
        return []
    if isinstance(value, bool):
        return [format_option_name(name if value else f"no_{name}")]
    return [format_option_name(name), str(value)]
