"""A log of step and epoch metrics."""

import math
import numbers
from dataclasses import dataclass, field, fields

import torch
import torch.distributed as dist

from harness.metrics import _group
from harness.metrics._agreement import Report, Share, require_agreement
from harness.metrics._tally import Reduction, Tally, across_ranks, as_scalar, checked_reduction


@dataclass(frozen=True)
class _LogOptions:
    on_step: bool
    on_epoch: bool
    reduce_fx: str  # by name: a lambda is a new object at each call, and on each rank
    op: str
    sync: bool
    group: tuple[int, ...] | None  # None where there is nobody to sync with
    prog_bar: bool
    logger: bool
    reduction: Reduction = field(compare=False)

    def keys(self, name: str) -> dict[str, str]:
        """The metric's key for each period that it is reported in."""
        if self.on_step and self.on_epoch:
            return {"step": f"step_{name}", "epoch": f"epoch_{name}"}
        return {"step" if self.on_step else "epoch": name}

    def recipe(self) -> str:
        return f"on_step={self.on_step}, on_epoch={self.on_epoch}, reduce_fx={self.reduce_fx}, op={self.op}"


class MetricLog:
    """Collects scalar metrics, and reduces them when a step or an epoch ends.

    `log` never communicates. `end_step` and `end_epoch` do, even with nothing to sync, which is how a metric that
    some ranks lack becomes an error instead of a hang. So every rank of `group` (default: the world) must use the
    log, unless it is `local`: then it is this rank's alone and cannot sync.
    """

    def __init__(self, group: dist.ProcessGroup | None = None, *, local: bool = False) -> None:
        self._group = group
        self._local = local
        self._options: dict[str, _LogOptions] = {}  # of this epoch's metrics
        self._step: dict[str, Tally] = {}
        self._epoch: dict[str, Tally] = {}
        self._for_prog_bar: dict[str, torch.Tensor] = {}
        self._for_logger: dict[str, torch.Tensor] = {}

    def log(
        self,
        name: str,
        value: torch.Tensor | float,
        on_step: bool = False,
        on_epoch: bool = True,
        reduce_fx: Reduction = torch.mean,
        sync: bool = False,
        op: str = "mean",
        group: dist.ProcessGroup | None = None,
        weight: torch.Tensor | float = 1,
        keep_graph: bool = False,
        prog_bar: bool = False,
        logger: bool = True,
    ) -> None:
        """Record one value. With both `on_step` and `on_epoch` it is reported as `step_<name>` and `epoch_<name>`.

        `reduce_fx` reduces this rank's values over the step or epoch. With `sync`, `op` then reduces the ranks'
        results over `group` (default: the log's). Means are weighted by `weight`, usually the batch size, and
        a value of weight 0 is left out. The value is detached unless `keep_graph` is set.
        """
        if not isinstance(name, str):
            raise TypeError(f"A metric's name must be a string, not {name!r}")
        if not (on_step or on_epoch):
            raise ValueError(f"{name!r} would never be reported. Set on_step or on_epoch.")
        _require_scalar(value, f"The value of {name!r}")
        _require_scalar(weight, f"The weight of {name!r}")
        weight = float(weight.item() if isinstance(weight, torch.Tensor) else weight)
        if not 0 <= weight < math.inf:
            raise ValueError(f"The weight of {name!r} must be finite and at least 0, not {weight}")
        reduction = checked_reduction(reduce_fx)
        options = _LogOptions(
            on_step=on_step,
            on_epoch=on_epoch,
            reduce_fx=reduction if isinstance(reduction, str) else getattr(reduction, "__name__", "a function"),
            op=_group.op_name(op),
            sync=sync,
            group=self._sync_ranks(name, group) if sync else None,
            prog_bar=prog_bar,
            logger=logger,
            reduction=reduction,
        )
        self._register(name, options)

        scalar = as_scalar(value.detach() if isinstance(value, torch.Tensor) and not keep_graph else value)
        for wanted, tallies in ((on_step, self._step), (on_epoch, self._epoch)):
            if wanted:
                tallies.setdefault(name, Tally(reduction)).add(scalar, weight)

    def end_step(self) -> dict[str, torch.Tensor]:
        """Return this step's metrics. Synced ones cover the ranks that have not yet reached `end_epoch`."""
        results = {name: tally.result() for name, tally in self._step.items()}
        shares = _shares_of_step(self._exchange(results, self._step, epoch_ended=False))
        metrics = self._publish("step", results, shares)
        self._step.clear()
        return metrics

    def end_epoch(self) -> dict[str, torch.Tensor]:
        """Return this epoch's metrics, and start a new epoch. Waits for ranks that have more steps to go."""
        # Step-only metrics are reported too, with no value, so that their names are compared.
        tallies = {name: self._epoch.get(name, Tally("sum")) for name in self._options}
        results = {name: tally.result() for name, tally in tallies.items()}
        while True:
            reports = self._exchange(results, tallies, epoch_ended=True)
            if all(report.epoch_ended for report in reports.values()):
                break
            _shares_of_step(reports)  # to raise when the others do
        shares = {rank: report.shares for rank, report in reports.items()}
        require_agreement(shares, "epoch")
        metrics = self._publish("epoch", {name: results[name] for name in self._epoch}, shares)
        for state in (self._options, self._step, self._epoch):
            state.clear()
        return metrics

    @property
    def prog_bar_metrics(self) -> dict[str, float]:
        """The latest reported value of each metric logged with `prog_bar`."""
        return {key: value.item() for key, value in self._for_prog_bar.items()}

    @property
    def logger_metrics(self) -> dict[str, float]:
        """The latest reported value of each metric logged with `logger`."""
        return {key: value.item() for key, value in self._for_logger.items()}

    def _sync_ranks(self, name: str, group: dist.ProcessGroup | None) -> tuple[int, ...] | None:
        if self._local:
            raise ValueError(f"{name!r} cannot be synced by a local log. Use MetricLog() on every rank.")
        if not _group.exists():
            return None
        own = _group.members(self._group)
        ranks = own if group is None else _group.members(group)
        if outside := sorted(set(ranks) - set(own)):
            raise ValueError(f"The group of {name!r} holds {_group.name_ranks(outside)}, which the log's does not.")
        return ranks

    def _register(self, name: str, options: _LogOptions) -> None:
        if known := self._options.get(name):
            if known != options:
                compared = [option.name for option in fields(options) if option.compare]
                changed = [option for option in compared if getattr(known, option) != getattr(options, option)]
                raise ValueError(
                    f"{name!r} was logged with another {' and '.join(changed)} earlier in this epoch. "
                    "Keep its options, or use a second name."
                )
            return
        for other, other_options in self._options.items():
            if clash := set(options.keys(name).values()) & set(other_options.keys(other).values()):
                raise ValueError(f"{name!r} and {other!r} would both be reported as {min(clash)!r}. Rename one.")
        self._options[name] = options

    def _exchange(
        self, results: dict[str, torch.Tensor], tallies: dict[str, Tally], *, epoch_ended: bool
    ) -> dict[int, Report]:
        if self._local or not _group.exists():
            return {}
        shares = {
            name: Share(ranks, self._options[name].recipe(), result.item(), tallies[name].weight)
            for name, result in results.items()
            if (ranks := self._options[name].group)
        }
        return _group.exchange(Report(epoch_ended, shares), self._group)

    def _publish(
        self, period: str, results: dict[str, torch.Tensor], shares: dict[int, dict[str, Share]]
    ) -> dict[str, torch.Tensor]:
        metrics = {}
        for name, result in results.items():
            options = self._options[name]
            if options.group and shares:
                result = _synced(result, {r: shares[r][name] for r in options.group if r in shares}, options)
            key = options.keys(name)[period]
            metrics[key] = result
            for wanted, view in ((options.prog_bar, self._for_prog_bar), (options.logger, self._for_logger)):
                if wanted:
                    view[key] = result.detach().clone()
        return metrics


def _require_scalar(value: object, what: str) -> None:
    if isinstance(value, torch.Tensor):
        if value.numel() != 1 or value.is_complex():
            raise ValueError(
                f"{what} must be one real number, not a {value.dtype} tensor of shape {tuple(value.shape)}. "
                "Reduce it first, or use sync_reduce."
            )
    elif not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a number or a tensor, not {type(value).__name__}")


def _shares_of_step(reports: dict[int, Report]) -> dict[int, dict[str, Share]]:
    shares = {rank: report.shares for rank, report in reports.items() if not report.epoch_ended}
    require_agreement(shares, "step")
    return shares


def _synced(own: torch.Tensor, shares: dict[int, Share], options: _LogOptions) -> torch.Tensor:
    # This rank's own tensor stands in for its share, so that a kept graph leads back to it.
    me, device = dist.get_rank(), own.device
    parts = [(own.cpu() if rank == me else as_scalar(share.value), share.weight) for rank, share in shares.items()]
    return across_ranks(parts, options.reduction, options.op).to(device)
