"""Reports of a run: terminal, JUnit, Markdown, HTML and GitHub Actions."""

from harness.report.merging import merge
from harness.report.writing import write_reports

__all__ = ["merge", "write_reports"]
