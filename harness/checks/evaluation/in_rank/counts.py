"""Hears a script report how many samples or tokens it has trained on."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from harness.checks.evaluation.in_rank.printed_output import LONGEST_LINE, PrintedOutput, as_lines
from harness.checks.evaluation.records import COUNTED, RecordCounts, ReportedCount, ReportedCounts
from harness.evidence.record import Kind
from harness.rank.callers import users_location
from harness.rank.hooks.listener import Listener

_NUMBER = r"\d[\d,]*\.?\d*(?:e\+?\d+)?"
# As in "consumed_tokens: 4,096" and "4096 tokens".
_LABEL_FIRST = re.compile(
    rf"(?i)(?P<label>(?:[a-z]+[ _/])?{COUNTED}(?:[ _][a-z]+)?)['\"]?[ :=]+['\"]?(?P<value>{_NUMBER})"
)
_NUMBER_FIRST = re.compile(rf"(?i)(?<![\w.:=])(?P<value>{_NUMBER}) (?P<label>{COUNTED})(?! ?/| per|[ :=]+\d)")
_NO_TOTAL = re.compile(r"(?i)per|sec|local|rank")
_MOST_LABELS, _MOST_REPORTS = 8, 32


class CountRecorder(Listener[RecordCounts]):
    def install(self) -> None:
        self._record = ReportedCounts()
        if self.observer.assignment.rank == 0:
            PrintedOutput(self._hear)

    def on_scalars_logged(self, scalars: Mapping[str, Any]) -> None:
        for line in as_lines({name: value for name, value in scalars.items() if re.search(COUNTED, str(name))}):
            self._hear(line)

    def run_records(self, is_end: bool) -> Iterator[Kind]:
        if is_end:
            yield self._record

    def _hear(self, line: str) -> None:
        by_label, observer = self._record.by_label, self.observer
        if not observer.has_stepped or len(line) > LONGEST_LINE or not re.search(COUNTED, line.lower()):
            return
        for found in (*_LABEL_FIRST.finditer(line), *_NUMBER_FIRST.finditer(line)):
            label = found["label"]
            if not _NO_TOTAL.search(label) and (label in by_label or len(by_label) < _MOST_LABELS):
                value, location = float(found["value"].replace(",", "")), users_location(observer.assignment.locator)
                if len(reports := by_label.setdefault(label, [])) < _MOST_REPORTS:
                    reports.append(ReportedCount(step=observer.step.number - 1, value=value, location=location))
