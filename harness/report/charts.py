"""The charts of `report.html`, as shapes placed in percent. Where points are grouped, the worst one is drawn."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from harness import wording
from harness.report import axes
from harness.report.axes import ChartAxis
from harness.results.verdict import Check, JobResult, RankVerdict

_MOST_RANKS = 64
_MOST_STEPS = 200
_MOST_DOTS = 40
_COLOURS = 6
_SHADES = 4

_Values = list[float | None]


@dataclass(frozen=True)
class Mark:
    """A box, or a dot if it has no size. `y` counts from the top."""

    style: str
    tooltip: str
    x: float
    y: float
    width: float = 0
    height: float = 0


@dataclass
class Chart:
    kind: str
    title: str
    x_label: str
    y_label: str
    x: ChartAxis
    y: ChartAxis
    legend: dict[str, str]  # label -> style
    note: str = ""
    boxes: list[Mark] = field(default_factory=list)
    dots: list[Mark] = field(default_factory=list)
    lines: list[tuple[str, str]] = field(default_factory=list)  # style, SVG path

    def add_box(self, style: str, tooltip: str, x: tuple[float, float], y: tuple[float, float]) -> None:
        (left, right), (bottom, top) = map(self.x.place, x), sorted(map(self.y.place, y))
        self.boxes.append(Mark(style, tooltip, left, 100 - top, right - left, top - bottom))

    def add_dot(self, style: str, tooltip: str, x: float, y: float) -> None:
        self.dots.append(Mark(style, tooltip, self.x.place(x), 100 - self.y.place(y)))

    def add_line(self, style: str, points: Sequence[tuple[float, float | None]]) -> None:
        """A missing value leaves a gap."""
        path, pen = [], "M"
        for x, y in points:
            if y is not None:
                path.append(f"{pen}{self.x.place(x):g} {100 - self.y.place(y):.4g}")
            pen = "M" if y is None else "L"
        self.lines.append((style, "".join(path)))


def charts_of(job: JobResult, verdicts: Sequence[RankVerdict]) -> dict[str, Chart]:
    """By the name of the check that each one illustrates."""
    drawers: dict[str, Callable[[Check, dict[int, Check]], Chart | None]] = {
        "replicas": _replica_map,
        "parity": _parity,
        "throughput": _step_times,
        "bandwidth": _bandwidth,
        "links": _link_matrix,
        "compute": _device_speeds,
        "duration": _trend,
    }
    charts = {}
    for check in job.checks:
        if check.name in drawers:
            by_rank = {one.rank: own for one in verdicts for own in one.checks if own.name == check.name}
            if chart := drawers[check.name](check, by_rank):
                charts[check.name] = chart
    return charts


def _replica_map(_: Check, by_rank: dict[int, Check]) -> Chart | None:
    differs = {rank: check.series.get("differs", []) for rank, check in by_rank.items()}
    steps = max(map(len, differs.values()), default=0)
    if not steps:
        return None
    last_rank = max(differs)
    downwards = _downwards(axes.counting(0, last_rank))
    legend = {"same weights": "same", "differs": "bad"}
    chart = Chart("map", "Where replicas part", "step", "rank", axes.counting(0, steps - 1), downwards, legend)
    rows, columns = axes.groups(range(last_rank + 1), _MOST_RANKS), axes.groups(range(steps), _MOST_STEPS)
    for row in rows:
        # For each step: True if a rank of this row differs, False if none does, None if none got there.
        known = itertools.zip_longest(*(differs.get(rank, []) for rank in row))
        flags = [any(step) if any(flag is not None for flag in step) else None for step in known]
        for style, first, last in _stretches(flags, columns):
            where = f"{_span('rank', row[0], row[-1])}, {_span('step', first, last)}"
            tooltip = f"{where}: {'differs' if style == 'bad' else 'same weights'}"
            chart.add_box(style, tooltip, (first - 0.5, last + 0.5), (-row[0] + 0.5, -row[-1] - 0.5))
    chart.lines.append(("gaps", _gaps("M0 {:.4g}H100", len(rows), 32) + _gaps("M{:.4g} 0V100", len(columns), 50)))
    if len(rows[0]) > 1 or len(columns[0]) > 1:
        cell = f"{wording.count(len(rows[0]), 'rank')} and {wording.count(len(columns[0]), 'step')}"
        chart.note = f"A cell covers {cell}, and is marked if any of them differs."
    return chart


def _gaps(line: str, cells: int, most: int) -> str:
    """Lines between cells, where there are few enough to tell apart."""
    return "".join(line.format(100 * cell / cells) for cell in range(1, cells)) if cells <= most else ""


def _stretches(flags: list[bool | None], columns: list[Sequence[int]]) -> Iterator[tuple[str, int, int]]:
    """Style, first step and last step of each stretch of equal cells."""

    def style_of(column: Sequence[int]) -> str:
        inside = flags[column[0] : column[-1] + 1]
        return "bad" if True in inside else "same" if False in inside else ""

    for style, group in itertools.groupby(columns, style_of):
        stretch = list(group)
        if style:
            yield style, stretch[0][0], stretch[-1][-1]


def _parity(check: Check, by_rank: dict[int, Check]) -> Chart | None:
    check = _with_series(check, by_rank)
    errors, limits = _numbers(check, "error"), _numbers(check, "limit")
    if all(error is None for error in errors):
        return None
    limits = (limits + [None] * len(errors))[: len(errors)]
    y = axes.decades([value for value in errors + limits if value is not None])
    legend = {"error": "series-0", "limit": "limit", "above the limit": "bad"}
    chart = Chart(
        "parity",
        "Gradient error against one process",
        "step",
        "relative error",
        axes.counting(1, len(errors)),
        y,
        legend,
    )

    def excess(index: int) -> float:
        error, limit = errors[index], limits[index]
        if error is None:
            return -1
        return math.inf if math.isnan(error) else error / max(limit, 1e-300) if limit is not None else 0

    shown = [max(group, key=excess) for group in axes.groups(range(len(errors)), _MOST_STEPS)]
    chart.add_line("limit", [(index + edge, limits[index]) for index in shown for edge in (0.5, 1.5)])
    chart.add_line("series-0", [(index + 1, errors[index]) for index in shown])
    for index in shown:
        error, limit, above = errors[index], limits[index], excess(index) > 1
        if error is not None and (above or len(shown) <= _MOST_DOTS):
            tooltip = f"step {index + 1}: error {error:.2g}" + ("" if limit is None else f", limit {limit:.2g}")
            chart.add_dot("bad" if above else "series-0", tooltip, index + 1, error)
    if None in errors:
        chart.note = "Gaps are steps that could not be compared."
    return chart


def _step_times(_: Check, by_rank: dict[int, Check]) -> Chart | None:
    whole = {rank: ms for rank, check in by_rank.items() if (ms := _median_ms(check, "step_seconds")) is not None}
    if not whole:
        return None
    own = {rank: _median_ms(by_rank[rank], "compute_seconds") for rank in whole}
    legend = {"whole step": "faint", "computing": "series-0"}
    x, y = axes.counting(0, max(whole)), axes.from_zero(whole.values())
    chart = Chart("times", "Median step time per rank", "rank", "ms", x, y, legend)
    bars = axes.groups(sorted(whole), _MOST_RANKS)
    for ranks in bars:
        slowest = max(ranks, key=lambda rank: own[rank] or whole[rank])
        computing = own[slowest]
        gap = len(ranks) * (0.3 if len(bars) < 8 else 0.1)
        span = (ranks[0] - 0.5 + gap, ranks[-1] + 0.5 - gap)
        tooltip = f"rank {slowest}: {whole[slowest]:.4g} ms a step"
        tooltip += "" if computing is None else f", {computing:.4g} ms of it computing"
        chart.add_box("faint", tooltip, span, (0, whole[slowest]))
        if computing is not None:
            chart.add_box("series-0", tooltip, span, (0, computing))
    if len(bars[0]) > 1:
        chart.note = f"Each bar is the slowest of {len(bars[0])} ranks."
    return chart


def _bandwidth(check: Check, by_rank: dict[int, Check]) -> Chart | None:
    check = _with_series(check, by_rank)
    curves = {}
    for name in (key.removesuffix("/bytes") for key in check.series if key.endswith("/bytes")):
        pairs = zip(_numbers(check, f"{name}/bytes"), _numbers(check, f"{name}/bus_gb_per_sec"), strict=False)
        if points := [(size, rate) for size, rate in pairs if size and rate is not None and math.isfinite(rate)]:
            curves[name] = sorted(points)
    if not curves:
        return None
    sizes, rates = zip(*itertools.chain(*curves.values()), strict=True)
    legend = {name: f"series-{index % _COLOURS}" for index, name in enumerate(curves)}
    x, y = axes.logarithmic(sizes, wording.size), axes.from_zero(rates)
    chart = Chart("bandwidth", "Bus bandwidth against size", "message size", "GB/s", x, y, legend)
    for name, points in curves.items():
        chart.add_line(legend[name], points)
        for size, rate in points:
            chart.add_dot(legend[name], f"{name}, {wording.size(size)}: {rate:.3g} GB/s", size, rate)
    return chart


def _link_matrix(_: Check, by_rank: dict[int, Check]) -> Chart | None:
    links = [
        (sender, int(peer), rate, latency or 0, bool(is_slow))
        for sender, check in by_rank.items()
        for peer, rate, latency, is_slow in zip(
            *(_numbers(check, name) for name in ("peer", "gb_per_sec", "latency_seconds", "slow")), strict=False
        )
        if peer is not None and math.isfinite(peer) and rate and math.isfinite(rate)
    ]
    if not links:
        return None
    last_rank, fastest = max(max(link[:2]) for link in links), max(link[2] for link in links)
    side = math.ceil((last_rank + 1) / _MOST_RANKS)
    legend = {f"to {fastest * (shade + 1) / _SHADES:.3g} GB/s": f"shade-{shade}" for shade in range(_SHADES)}
    ranks = axes.counting(0, last_rank)
    chart = Chart(
        "map", "Bandwidth of each link", "receiver", "sender", ranks, _downwards(ranks), legend | {"slow": "bad"}
    )
    worst_last = sorted(links, key=lambda link: (link[4], -link[2]))
    for (row, column), link in {(link[0] // side, link[1] // side): link for link in worst_last}.items():
        sender, receiver, rate, latency, is_slow = link
        style = "bad" if is_slow else f"shade-{min(_SHADES - 1, int(_SHADES * rate / fastest))}"
        tooltip = f"rank {sender} to rank {receiver}: {rate:.3g} GB/s, {1000 * latency:.3g} ms{', slow' * is_slow}"
        left, top = column * side - 0.5, row * side - 0.5
        chart.add_box(style, tooltip, (left, left + side), (-top, -top - side))
    chart.lines.append(("gaps", _gaps("M0 {:.4g}H100", last_rank + 1, 32) + _gaps("M{:.4g} 0V100", last_rank + 1, 32)))
    if side > 1:
        chart.note = f"A cell shows the slowest link between {side} senders and {side} receivers."
    return chart


def _device_speeds(check: Check, by_rank: dict[int, Check]) -> Chart | None:
    flops = {rank: own.metrics.get("device/flops_per_sec", 0) for rank, own in by_rank.items()}
    if not (rates := {rank: rate / 1e9 for rank, rate in flops.items() if 0 < rate < math.inf}):
        return None
    x, y = axes.counting(0, max(rates)), axes.from_zero(rates.values())
    chart = Chart(
        "times", "Speed of each device", "rank", "GFLOP/s", x, y, {"matrix products": "series-0", "at fault": "bad"}
    )
    culprits = {finding.rank for finding in check.findings}
    for ranks in axes.groups(sorted(rates), _MOST_RANKS):
        worst, gap = min(ranks, key=lambda rank: (rank not in culprits, rates[rank])), 0.15 * len(ranks)
        tooltip, span = f"rank {worst}: {rates[worst]:,.1f} GFLOP/s", (ranks[0] - 0.5 + gap, ranks[-1] + 0.5 - gap)
        chart.add_box("bad" if worst in culprits else "series-0", tooltip, span, (0, rates[worst]))
    return chart


def _trend(check: Check, _: dict[int, Check]) -> Chart | None:
    minutes = [(seconds or 0) / 60 for seconds in _numbers(check, "seconds")]
    curves = {}
    for name in [name for name in check.series if name != "seconds"][:_COLOURS]:
        if first := next(filter(None, values := _numbers(check, name)), None):
            curves[name] = [value and 100 * value / first for value in values]
    if len(minutes) < 2 or not curves:
        return None
    legend = {name: f"series-{index}" for index, name in enumerate(curves)}
    x, y = axes.from_zero(minutes), axes.from_zero(filter(None, itertools.chain(*curves.values())))
    chart = Chart("trend", "Rates over time", "minutes", "% of the first round", x, y, legend)
    for name, values in curves.items():
        chart.add_line(legend[name], list(zip(minutes, values, strict=False)))
    return chart


def _downwards(ranks: ChartAxis) -> ChartAxis:
    return ChartAxis(-ranks.high, -ranks.low, {-rank: label for rank, label in ranks.labels.items()})


def _with_series(check: Check, by_rank: dict[int, Check]) -> Check:
    return next((candidate for candidate in [check, *by_rank.values()] if candidate.series), check)


def _numbers(check: Check, name: str) -> _Values:
    """Numbers that are not finite are stored as strings."""
    return [
        float(value) if isinstance(value, int | float) or value in ("NaN", "Infinity", "-Infinity") else None
        for value in check.series.get(name, [])
    ]


def _median_ms(check: Check, name: str) -> float | None:
    seconds = [value for value in _numbers(check, name) if value is not None and math.isfinite(value)]
    return 1000 * statistics.median(seconds) if seconds else None


def _span(noun: str, first: int, last: int) -> str:
    return f"{noun} {first}" if first == last else f"{noun}s {first} to {last}"
