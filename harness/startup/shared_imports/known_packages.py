"""Popular packages that keep one fact of their process on import, and how a rank puts its own in that place."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any


def _set_lightning_rank(module: Any) -> None:
    module.rank_zero_only.rank = module._get_rank() or 0


def _set_torchmetrics_rank(module: Any) -> None:
    module.rank_zero_only.rank = int(os.environ.get("LOCAL_RANK", 0))


def _set_original_folder(module: Any) -> None:
    module.ORIGINAL_DIR = os.getcwd()


def _set_import_folder(module: Any) -> None:
    module._IMPORT_CWD = os.getcwd()


def _set_source_folder(module: Any) -> None:
    module.PATH_TO_TRANSFORMERS = Path("src").resolve() / "transformers"


_REFRESHERS: dict[str, Callable[[Any], None]] = {
    "lightning.fabric.utilities.rank_zero": _set_lightning_rank,
    "lightning_fabric.utilities.rank_zero": _set_lightning_rank,
    "torchmetrics.utilities.prints": _set_torchmetrics_rank,
    "multiprocess.process": _set_original_folder,
    "rich": _set_import_folder,
    "transformers.utils.auto_docstring": _set_source_folder,
}
# These go through the environment, and pick out variables that are the same in all ranks.
_KEEPING_NOTHING = {"diffusers.utils.import_utils", "fsspec.config", "numba.core.config"}
# These read the clock, the process id or random numbers on import, for nothing that training could depend on.
_KEEPING_OWN_IDS = (
    *("filelock.", "fsspec.", "psutil."),  # the process id, by which they notice a fork
    "dateutil.parser.",  # the century
    "diffusers.utils.hub_utils.",  # a session id for its requests
    "joblib._multiprocessing_helpers.",  # the name of a semaphore that it tries out
    "multiprocess.process.",  # the key of its own connections
    "numpy.f2py.rules.",  # the date in code that it generates; SciPy imports it
    "opentelemetry.context.",  # the names of its own keys
    "rich.style.",  # ids for links in a terminal
    "scipy.stats._distribution_infrastructure.",  # the examples in its docstrings
    "transformers.utils.hub.",  # a session id for its requests
    "wandb.sdk.",  # the process whose load it would chart, and the names of its temporary folders
)
# Each process must have its own, since it removes them when it ends.
_TEMPORARY_FOLDERS = {
    "wandb.sdk.data_types._private": "MEDIA_TMP",
    "wandb.sdk.artifacts.artifact": "Artifact._TMP_DIR",
}


def is_known(module: str) -> bool:
    return module in _REFRESHERS or module in _KEEPING_NOTHING


def keeps_only_own_ids(module: str) -> bool:
    return f"{module}.".startswith(_KEEPING_OWN_IDS)


def refresh() -> None:
    for name, refresher in _REFRESHERS.items():
        if name in sys.modules:
            refresher(sys.modules[name])
    for folder in temporary_folders():
        TemporaryDirectory.__init__(folder)


def temporary_folders() -> Iterator["TemporaryDirectory[str]"]:
    """A fork server removes these, and `refresh` makes them anew."""
    for name, path in _TEMPORARY_FOLDERS.items():
        with suppress(KeyError, AttributeError):
            if isinstance(folder := attrgetter(path)(sys.modules[name]), TemporaryDirectory):
                yield folder
