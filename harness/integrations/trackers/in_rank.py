"""Hears the scalars that a script sends to a tracker."""

from collections.abc import Mapping
from typing import Any

from harness.rank.hooks.observer import Observer
from harness.rank.patching import Function, Patch

_WHY = "It hears logged metrics."
_WANDB = Patch(_WHY, "wandb.sdk.wandb_run:Run.log")
_ONE_METRIC = Patch(_WHY, "mlflow.tracking.client:MlflowClient.log_metric")
_SEVERAL_METRICS = Patch(_WHY, "mlflow.tracking.client:MlflowClient.log_batch")


def install(observer: Observer) -> None:
    def hear(scalars: object) -> None:
        if observer.is_listening and isinstance(scalars, Mapping):
            observer.emit("on_scalars_logged", scalars)

    def log(original: Function, run: object, /, *args: Any, **kwargs: Any) -> Any:
        hear(args[0] if args else kwargs.get("data"))
        return original(run, *args, **kwargs)

    def log_metric(original: Function, client: object, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("run_id", "key", "value"), args, strict=False)) | kwargs
        hear({given.get("key"): given.get("value")})
        return original(client, *args, **kwargs)

    def log_batch(original: Function, client: object, /, *args: Any, **kwargs: Any) -> Any:
        metrics = args[1] if len(args) > 1 else kwargs.get("metrics", ())
        hear({metric.key: metric.value for metric in metrics} if isinstance(metrics, list | tuple) else None)
        return original(client, *args, **kwargs)

    if observer.is_heard("on_scalars_logged"):
        _WANDB.wrap(log)
        _ONE_METRIC.wrap(log_metric)
        _SEVERAL_METRICS.wrap(log_batch)
