"""Lets Fabric take arguments of its own, and hears what Lightning's CSV logger and progress bar are given."""

import sys
from collections.abc import Mapping
from typing import Any
from unittest import mock

import torch

from harness.rank import names
from harness.rank.hooks.observer import Observer
from harness.rank.patching import Function, Patch
from harness.torch_compat import Private

_PACKAGES = ("lightning.fabric", "lightning_fabric")
_ARGUMENTS = Patch(
    "Fabric accepts arguments of its own, which the `LT_*` variables would make it refuse.",
    *(Private(f"{package}.connector", "_Connector._argument_from_env") for package in _PACKAGES),
    changes=True,
    optional=True,
)
_LAUNCH = Patch(
    "Fabric accepts `launch()` and an overridden `run`, as it does under torchrun.",
    *(f"{package}.fabric:Fabric.launch" for package in _PACKAGES),
    *(Private(f"{package}.fabric", "Fabric._prepare_run_method") for package in _PACKAGES),
    changes=True,
    optional=True,
)
_DEVICES = Patch(
    "Where the script runs as one process, its Trainer gets one device on one node.",
    *(
        Private(f"{package}.trainer.connectors.accelerator_connector", "_AcceleratorConnector.__init__")
        for package in ("lightning.pytorch", "pytorch_lightning")
    ),
    changes=True,
    optional=True,
)
_CSV_LOGGER = Patch("It hears logged metrics.", "lightning.fabric.loggers.csv_logs:CSVLogger.log_metrics")
_PROGRESS_BAR = Patch(
    "It hears the metrics of the progress bar.",
    *(f"{package}.callbacks:ProgressBar.get_metrics" for package in ("lightning.pytorch", "pytorch_lightning")),
)
_MODULE_LOG = Patch(
    "It sees the line that logs a metric.",
    *(f"{package}:LightningModule.log" for package in ("lightning.pytorch", "pytorch_lightning")),
)


def install(observer: Observer) -> None:
    def log(original: Function, logger: object, /, metrics: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        if observer.is_listening:
            observer.emit("on_scalars_logged", metrics)
        return original(logger, metrics, *args, **kwargs)

    def show(get_metrics: Function, bar: object, /, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        metrics = get_metrics(bar, trainer, *args, **kwargs)
        # The sanity check takes two batches from each rank, and so other samples than in one process.
        if observer.is_listening and not trainer.sanity_checking:
            observer.emit("on_scalars_logged", metrics)
        return metrics

    def name_metric(original: Function, module: object, /, name: str, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and observer.is_listening:
            observer.emit("on_metric_named", name)
        return original(module, name, *args, **kwargs)

    names.DDP_WRAPPERS.add("_FabricModule")
    if observer.program.is_user_script:
        _ARGUMENTS.wrap(_choose_argument)
        _LAUNCH.wrap(_as_under_torchrun)
    if observer.program.alone_of:
        _DEVICES.wrap(_with_one_device)
    if observer.is_heard("on_scalars_logged"):
        _CSV_LOGGER.wrap(log)
        _PROGRESS_BAR.wrap(show)
        _MODULE_LOG.wrap(name_metric)


def _choose_argument(from_variables: Function, name: str, current: Any, default: Any) -> Any:
    """The script chooses its strategy and precision, and the job its devices."""
    if name == "strategy" and current != default:
        return current
    return from_variables(name, current if name == "precision" else default, default)


def _with_one_device(init: Function, connector: object, /, *args: Any, **kwargs: Any) -> None:
    init(connector, *args, **kwargs | {"devices": 1, "num_nodes": 1})


def _as_under_torchrun(method: Function, *args: Any, **kwargs: Any) -> Any:
    with mock.patch.object(sys.modules[method.__module__], "_is_using_cli", lambda: False, create=True):
        return method(*args, **kwargs)
