"""Writes the reports that lie beside `summary.json`."""

from pathlib import Path

from harness.report import html, junit, markdown, prometheus
from harness.results import files
from harness.results.verdict import Summary


def write_reports(summary: Summary, folder: Path) -> None:
    """Writes them from the summary and the rank files and logs in `folder`."""
    # The largest goes first, so that a disk that fills up leaves no green junit.xml for a run that ends in an error.
    files.write_atomically(folder / files.HTML, html.render(summary, folder).encode())
    files.write_atomically(folder / files.MARKDOWN, markdown.render(summary).encode())
    if metrics := files.metrics_path(folder):
        files.write_atomically(metrics, prometheus.render(summary))
    files.write_atomically(folder / files.JUNIT, junit.render(summary, folder))
