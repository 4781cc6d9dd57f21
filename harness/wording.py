"""Phrases that many messages share."""

from collections.abc import Iterable, Sequence


def count(number: int, noun: str, plural: str | None = None) -> str:
    """'1 step', '20 steps'."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def listing(items: Iterable[object], limit: int = 4) -> str:
    """'a', 'a and b', 'a, b, c and 7 more'."""
    words = [f"{item:.10g}" if isinstance(item, float) else str(item) for item in items]
    if len(words) > limit:
        words[limit - 1 :] = [f"{len(words) - limit + 1:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def numbered(noun: str, numbers: Sequence[int], limit: int = 6) -> str:
    """'rank 1', 'steps 3 and 7'."""
    return f"{noun}{'' if len(numbers) == 1 else 's'} {listing(numbers, limit)}"


def ranks(numbers: Iterable[int]) -> str:
    return numbered("rank", sorted(numbers))


def sentence(clause: str) -> str:
    """'the loss fell' becomes 'The loss fell.'"""
    return f"{clause[:1].upper()}{clause[1:]}."


def size(number_of_bytes: float) -> str:
    """'512 B', '1.5 GiB'."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if number_of_bytes < 1024:
            return f"{number_of_bytes:.4g} {unit}"
        number_of_bytes /= 1024
    return f"{number_of_bytes:.4g} TiB"
