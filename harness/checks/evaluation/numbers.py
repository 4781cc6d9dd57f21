"""Pairs the numbers in the lines that two runs printed."""

import math
import re
from collections import Counter
from dataclasses import dataclass

from harness.evidence.phases import Evaluated

_NUMBER = re.compile(r"(?<![\w.])-?(?:\d+(?:,\d{3})*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|\b(?:nan|inf)\b")
_NOT_COMPARED = re.compile(r"\x1b\[[\d;]*\w|\d{2,4}[-/]\d\d[-/]\d{2,4}|\d+:\d\d(?::\d\d)?(?:[.,]\d+)?")

Place = tuple[str, int, int]  # a line without its numbers, which such line it is, and which number in it


@dataclass(frozen=True)
class Number:
    text: str
    line: str
    collectives: int  # between the last forward pass and its line

    @property
    def value(self) -> float:
        return float(self.text.replace(",", ""))

    @property
    def last_digit(self) -> float:
        """The worth of it. 0 for a whole number."""
        digits, _, exponent = self.text.lower().partition("e")
        return float(10 ** (int(exponent or 0) - len(digits.partition(".")[2]))) if "." in digits.rstrip(".") else 0

    def equals(self, other: "Number", tolerance: float, factor: float = 1) -> bool:
        """But for the rounding of sums and of print. A format may give 0.5 and 0.5312, so the finer counts."""
        last_digit = min(self.last_digit, other.last_digit) * max(1, factor)
        is_close = math.isclose(self.value, factor * other.value, rel_tol=tolerance, abs_tol=1.01 * last_digit)
        return is_close or (self.text == other.text and factor == 1)


def numbers_of(evaluated: Evaluated | None) -> dict[Place, Number]:
    found: dict[Place, Number] = {}
    seen: Counter[str] = Counter()
    for line in (line for one in (evaluated.passes if evaluated else ()) for line in one.lines):
        text = _NOT_COMPARED.sub("", line.text)
        seen[form := "".join(_NUMBER.sub("#", text).split())] += 1
        for index, number in enumerate(_NUMBER.findall(text)):
            found[form, seen[form], index] = Number(number, " ".join(text.split()), line.collectives)
    return found
