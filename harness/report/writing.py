"""Writes the reports that lie beside `summary.json`."""

from pathlib import Path

from harness.report import html, junit, markdown
from harness.results import files
from harness.results.verdict import Summary


def write_reports(summary: Summary, folder: Path) -> None:
    """Writes `junit.xml`, `summary.md` and `report.html`, from the summary and the rank files and logs in `folder`."""
    # The largest goes first, so that a disk that fills up leaves no green junit.xml for a run that ends in an error.
    files.write_atomically(folder / files.HTML, html.render(summary, folder).encode())
    files.write_atomically(folder / files.MARKDOWN, markdown.render(summary).encode())
    files.write_atomically(folder / files.JUNIT, junit.render(summary, folder))
