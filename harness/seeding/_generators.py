"""Seeds the global generators of Python, numpy and torch, in a rank and in its loader workers."""

import numbers
import os
import random

import numpy as np
import torch
import torch.distributed as dist

MAX_SEED = 2**32 - 1  # the limit of numpy's global generator, and of PYTHONHASHSEED

# In the environment, because a spawned loader worker inherits nothing else.
_RANK_VARIABLE = "HARNESS_DATA_PARALLEL_RANK"


def seed_everything(seed: int | None, *, data_parallel_rank: int | None = None) -> int | None:
    """Seed Python, numpy, torch and every CUDA device, and return the seed they got. Does not start CUDA.

    That seed is `seed + data_parallel_rank`, wrapped at 2**32. A `seed` of None changes nothing.
    PYTHONHASHSEED is set for the interpreters that this one starts; its own string hashes are already fixed.
    """
    if seed is None:
        return None
    base = checked_integer("seed", seed)
    offset = 0 if data_parallel_rank is None else checked_integer("data_parallel_rank", data_parallel_rank)
    own_seed = (base + offset) % (MAX_SEED + 1)

    random.seed(own_seed)
    np.random.seed(own_seed)
    torch.manual_seed(own_seed)  # queues the CUDA devices' seeds until CUDA starts
    os.environ["PYTHONHASHSEED"] = str(base)

    if data_parallel_rank is not None:
        os.environ[_RANK_VARIABLE] = str(offset)
    elif _in_group():
        os.environ[_RANK_VARIABLE] = str(dist.get_rank())
    else:
        os.environ.pop(_RANK_VARIABLE, None)
    return own_seed


def seed_worker(worker_id: int) -> None:
    """A DataLoader's `worker_init_fn`: repeatable streams that differ by rank, worker and epoch.

    The rank is the `data_parallel_rank` last given to `seed_everything`, or else the global rank.
    """
    # The loader draws a new base seed each epoch, and starts each worker's torch at base + worker_id.
    entropy = [worker_id, _data_parallel_rank(), torch.initial_seed()]
    for_python, for_numpy, for_torch = np.random.SeedSequence(entropy).spawn(3)
    random.seed(for_python.generate_state(4).tobytes())
    np.random.seed(for_numpy.generate_state(4))
    torch.manual_seed(int(for_torch.generate_state(1, np.uint64)[0]))


def checked_integer(name: str, value: object, *, lowest: int = 0) -> int:
    """Return `value` as an int in `lowest`..MAX_SEED, or raise an error that names the argument."""
    expected = f"{name} must be an integer from {lowest} to {MAX_SEED}, not {value!r}"
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(expected)
    if not lowest <= int(value) <= MAX_SEED:
        raise ValueError(expected)
    return int(value)


def _in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _data_parallel_rank() -> int:
    if _RANK_VARIABLE in os.environ:
        return int(os.environ[_RANK_VARIABLE])
    return dist.get_rank() if _in_group() else int(os.environ.get("RANK", 0))
