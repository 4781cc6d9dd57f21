"""Reduces metrics across ranks, over a step and over an epoch."""

from harness.metrics._log import MetricLog
from harness.metrics._reduce import sync_reduce

__all__ = ["MetricLog", "sync_reduce"]
