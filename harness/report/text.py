"""Users' text stays text, wherever it is shown."""

import re

_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
# Controls, characters that reorder or break lines, lone surrogates, and what XML forbids.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_COMMAND_START = re.compile(r"^(\s*):(?=:)", re.MULTILINE)


def printable(text: str) -> str:
    """Drops colour codes, and spells out each character that a terminal would obey or XML would refuse."""
    text = _ESCAPE_SEQUENCE.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
    return _UNPRINTABLE.sub(_spelled_out, text)


def _spelled_out(match: re.Match[str]) -> str:
    code = ord(match[0])
    if 0xDC80 <= code <= 0xDCFF:  # How Python carries a byte that is not UTF-8.
        code -= 0xDC00
    return f"\\x{code:02x}" if code < 0x100 else f"\\u{code:04x}"


def one_line(text: str) -> str:
    return " ".join(printable(text).split())


def without_workflow_commands(text: str) -> str:
    """GitHub's runner obeys a line that starts with `::`, and `##[` anywhere in a line.

    This is done outside Actions too, since a container in a workflow cannot tell where it runs.
    """
    return _COMMAND_START.sub(r"\1: ", text).replace("##[", "## [")


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}... ({len(text) - limit:,} more characters)"


def duration(seconds: float) -> str:
    """'3.2 s', '4 min 05 s'."""
    if not seconds >= 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest:02d} s"
