"""`harness doctor`: probes gather facts in subprocesses, and a pure function judges them."""

from harness.doctor.diagnosis import diagnose, render, render_json
from harness.doctor.examination import examine

__all__ = ["diagnose", "examine", "render", "render_json"]
