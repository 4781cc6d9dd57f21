"""What ranks tell each other when a step or an epoch ends, and the check that it fits together."""

from dataclasses import dataclass

from harness.metrics._group import name_ranks, who_has_what


@dataclass(frozen=True)
class Share:
    """One rank's part of one synced metric."""

    ranks: tuple[int, ...]  # the group it is reduced over
    recipe: str  # the options that these ranks must have in common
    value: float
    weight: float


@dataclass(frozen=True)
class Report:
    epoch_ended: bool
    shares: dict[str, Share]


def require_agreement(shares: dict[int, dict[str, Share]], period: str) -> None:
    """Raise unless each metric was logged alike by all of its group that is present in `shares`.

    Every rank judges the same data, so all raise together and none is left waiting.
    """
    problems = []
    claims = {(name, share.ranks) for own in shares.values() for name, share in own.items()}
    for name, ranks in sorted(claims):
        present = [rank for rank in ranks if rank in shares]
        if missing := [rank for rank in present if name not in shares[rank]]:
            others = [rank for rank in present if rank not in missing]
            problems.append(f"{name!r} is synced by {name_ranks(others)} but not by {name_ranks(missing)}")
        elif len({(shares[rank][name].recipe, shares[rank][name].ranks) for rank in present}) > 1:
            ways = {rank: f"{shares[rank][name].recipe}, group={list(shares[rank][name].ranks)}" for rank in present}
            problems.append(f"{name!r} has different options ({who_has_what(ways)})")
    if problems:
        raise RuntimeError(
            f"Ranks logged different metrics in this {period}: {'; '.join(problems)}. Log each synced metric alike "
            "on every rank of its group (with weight=0 where a rank has no data), or log it with sync=False."
        )
