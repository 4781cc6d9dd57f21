"""`harness doctor`: probes gather facts in subprocesses, and a pure function judges them."""

from harness.doctor.diagnosis import diagnose, render, render_json
from harness.doctor.facts import gather_facts

__all__ = ["diagnose", "gather_facts", "render", "render_json"]
