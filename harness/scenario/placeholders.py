"""The placeholders in a script's arguments."""

import difflib
import re
from collections.abc import Sequence

from harness.errors import UsageError
from harness.scenario.node import canonical

_NAMES = ("seed", "world_size", "global_batch", "per_rank_batch", "steps")
_LATER = "checkpoint"  # filled in on the node, where the path is known
# `${name}` is the interpolation of Hydra and shells, and so the script's own.
_BRACED = re.compile(r"(?<!\$)\{(?:\{(?P<escaped>[\w -]{1,40})\}|(?P<name>[\w -]{1,40}))\}")
_DEGREE = re.compile(
    r"tp|pp|(tp|pp|cp|ep|sp|dp)_(size|degree)"
    r"|(tensor|pipeline|context|sequence|expert|model|data)(_model)?_parallel(ism)?(_shard|_replicate)?(_size|_degree)?"
)


def fill_placeholders(
    args: Sequence[str], *, seed: int, world_size: int, data_parallel_size: int, global_batch: int | None, steps: int
) -> list[str]:
    """Leaves `{checkpoint}` and all other braces alone. Raises UsageError for one that cannot be filled."""
    values = {"seed": seed, "world_size": world_size, "steps": steps}

    def fill(match: re.Match[str]) -> str:
        name = match["name"] or match["escaped"]
        meant = next(iter(difflib.get_close_matches(canonical(name), (*_NAMES, _LATER), n=1, cutoff=0.75)), None)
        if meant is None or name == _LATER:
            return match[0]
        if match["escaped"]:
            return match[0][1:-1]
        if name != meant:
            raise UsageError(
                f"unknown placeholder {match[0]}; did you mean {{{meant}}}? "
                f"To pass it on as it is, write {{{match[0]}}}"
            )
        if name in values:
            return str(values[name])
        if global_batch is None:
            raise UsageError(f"{match[0]} needs a global batch; set workload.global_batch, or give --global-batch")
        return str(global_batch if name == "global_batch" else per_rank_batch(global_batch, data_parallel_size))

    return [_BRACED.sub(fill, argument) for argument in args]


def for_one_process(args: Sequence[str], world_size: int) -> list[str]:
    """With each degree of parallelism set to 1, since one process could meet no other."""
    changed = list(args)
    for index, argument in enumerate(args):
        option, equals, value = argument.rpartition("=")
        name = option if equals else args[index - 1] if index and args[index - 1].startswith("-") else ""
        is_degree = _DEGREE.fullmatch(name.rpartition(".")[2].lstrip("-+").replace("-", "_").lower())
        if is_degree and value.isdecimal() and int(value) > 1 and world_size % int(value) == 0:
            changed[index] = f"{option}{equals}1"
    return changed


def per_rank_batch(global_batch: int, data_parallel_size: int) -> int:
    share, remainder = divmod(global_batch, data_parallel_size)
    if remainder:
        near = " or ".join(str(n * data_parallel_size) for n in (share, share + 1) if n)
        raise UsageError(
            f"global_batch {global_batch} does not divide among {data_parallel_size} data-parallel ranks; use {near}"
        )
    return share
