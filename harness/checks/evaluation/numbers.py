"""The numbers in what a script printed after an evaluation, and where two runs disagree on one."""

import math
import re
from collections import Counter
from dataclasses import dataclass

from harness.checks.evaluation.records import Evaluated

_NUMBER = re.compile(r"(?<![\w.])-?(?:\d+(?:,\d{3})*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|\b(?:nan|inf)\b")
_NOT_COMPARED = re.compile(r"\x1b\[[\d;]*\w|\d{2,4}[-/]\d\d[-/]\d{2,4}|\d+:\d\d(?::\d\d)?(?:[.,]\d+)?")
_RANK_LABEL = re.compile(r"(?i)(?:rank|gpu|cuda|process|proc|worker|device|node)\W{0,3}(\d+)\b(?!\.\d)")
_LOCAL_LABEL = re.compile(r"(?i)(?<![^\s(\[{'\",])(?:[a-z]+_)*local(?:_[a-z]+)*(?![^\s)\]:='\"])")  # and not in a path

_WORD = re.compile(r"[^\W\d][\w/@-]*")
_KEY = re.compile(rf"({_WORD.pattern})['\"]?\s*[:=]\s*$")

NumberKey = tuple[str, int, str]  # the form of a line, which such line it is, and the name of a number in it


@dataclass(frozen=True)
class PrintedNumber:
    text: str
    line: str
    label: str  # what stands between the number before it and itself
    collectives: int  # between the last forward pass and its line
    location: str | None

    @property
    def value(self) -> float:
        return float(self.text.replace(",", ""))

    @property
    def last_digit(self) -> float:
        """The place value of the last printed digit: 0.01 for 0.53, and 0 for a whole number."""
        digits, _, exponent = self.text.lower().partition("e")
        return float(10 ** (int(exponent or 0) - len(digits.partition(".")[2]))) if "." in digits.rstrip(".") else 0

    def equals(self, other: "PrintedNumber", tolerance: float, factor: float = 1) -> bool:
        """Whether this is `factor` times the other number, apart from the rounding of sums and of printing.

        One format may print both 0.5 and 0.5312, so the finer of the two last digits sets the tolerance.
        """
        last_digit = min(self.last_digit, other.last_digit) * max(1, factor)
        is_close = math.isclose(self.value, factor * other.value, rel_tol=tolerance, abs_tol=1.01 * last_digit)
        return is_close or (self.text == other.text and factor == 1)


@dataclass(frozen=True)
class Mismatch:
    place: NumberKey
    ranks: list[Evaluated]  # rank 0's first
    alone: Evaluated
    tolerance: float

    @property
    def reported(self) -> PrintedNumber:
        return numbers_of(self.ranks[0])[self.place]

    @property
    def expected(self) -> PrintedNumber:
        return numbers_of(self.alone)[self.place]

    def is_given_by(self, other: Evaluated | None, factor: float = 1) -> bool:
        """Whether rank 0's number is `factor` times the one that the other evaluation printed in this place."""
        number = numbers_of(other).get(self.place)
        return number is not None and self.reported.equals(number, self.tolerance, factor)

    def is_said_to_be_one_ranks(self) -> bool:
        """Whether the script presents the number as a rank's own, as in "rank 1: loss 0.53" or "local_loss 0.53"."""
        labels = [_RANK_LABEL.findall(own.line) for one in self.ranks if (own := numbers_of(one).get(self.place))]
        names_each_rank = len(labels) > 1 and all(labels) and len(set(map(tuple, labels))) > 1
        return names_each_rank or bool(_LOCAL_LABEL.search(self.reported.label))


def numbers_of(evaluated: Evaluated | None) -> dict[NumberKey, PrintedNumber]:
    """Returns the numbers that were printed after an evaluation, keyed so that they can be found in another run.

    Dates and times are left out.
    """
    found: dict[NumberKey, PrintedNumber] = {}
    seen: Counter[str] = Counter()
    for line in (line for one in (evaluated.passes if evaluated else ()) for line in one.lines):
        text = _NOT_COMPARED.sub("", line.text)
        labels = _NUMBER.split(text)
        form, names = _form_and_names(labels)
        seen[form] += 1
        for number, label, name in zip(_NUMBER.findall(text), labels, names, strict=False):
            found[form, seen[form], name] = PrintedNumber(
                number, " ".join(text.split()), label, line.collectives, line.location
            )
    return found


def _form_and_names(labels: list[str]) -> tuple[str, list[str]]:
    """Returns what identifies a line, and a name for each of its numbers, from the texts between those.

    Metrics may come in another order in another run, so a number is named after its key, or else after the number
    before it: those of "loss: 0.53 (0.61) acc=0.91" are "loss", "loss#(" and "acc".
    If two would share a name, their order counts.
    """
    names: list[str] = []
    for label in labels[:-1]:
        names.append(key[1] if (key := _KEY.search(label)) else f"{''.join(names[-1:])}#{''.join(label.split())}")
    if len(set(names)) < len(names):
        return "".join("#".join(labels).split()), list(map(str, range(len(names))))
    return " ".join(sorted([*_WORD.findall(" ".join(labels)), *names])), names


def was_reduced(evaluated: Evaluated, number: PrintedNumber) -> bool:
    """Whether any collective ran during the evaluation, or between its end and the printing of this number."""
    return bool(number.collectives or any(one.collectives for one in evaluated.passes))
