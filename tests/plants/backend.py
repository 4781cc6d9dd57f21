"""For plants: makes torch's collectives misbehave inside a real rank."""

import torch.distributed as dist

# What torch calls them before 2.13.
_OLD_NAMES = {"reduce_scatter_single": "reduce_scatter_tensor", "all_gather_single": "all_gather_into_tensor"}


def after(name):
    """The decorated function gets the call's arguments once the real call has finished, and may spoil the result."""
    name = name if hasattr(dist, name) else _OLD_NAMES[name]
    real = getattr(dist, name)

    def install(spoil):
        def call(*args, **keywords):
            if (work := real(*args, **keywords)) is not None:
                work.wait()
            spoil(*args, **keywords)

        setattr(dist, name, call)

    return install
