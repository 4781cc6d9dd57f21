"""Matches the words that people type against the known ones, and quotes them in messages."""

import difflib
import unicodedata
from collections.abc import Iterable


def canonical(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def quoted(text: str) -> str:
    return repr(text if len(text) <= 80 else text[:77] + "...")


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known word that `word` is a likely misspelling of."""
    spellings = {canonical(choice): choice for choice in known}
    matches = difflib.get_close_matches(canonical(unicodedata.normalize("NFKC", word[:200])), spellings, n=1)
    return spellings[matches[0]] if matches else None


def suggestion(word: str, known: Iterable[str], noun: str = "choices") -> str:
    """The tail of a message about an unknown word: the nearest known one, or else all of them."""
    choices = list(dict.fromkeys(known))
    if meant := nearest(word, choices):
        return f"; did you mean {meant!r}?"
    if not choices:
        return f"; there are no {noun} here"
    return f"; the {noun} are {', '.join(choices[:30])}{', ...' if len(choices) > 30 else ''}"
