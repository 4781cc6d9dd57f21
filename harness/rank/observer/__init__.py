"""Watches an unmodified training script through torch's hooks, and reports each optimizer step.

Outside `parity` it changes no value, draws no random number and issues no collective. Start with `steps.py`.
"""

from harness.rank.observer.steps import Observer

__all__ = ["Observer"]
