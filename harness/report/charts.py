"""The charts of `report.html`, as shapes placed in percent. Where points are grouped, the worst one is drawn."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from harness import wording
from harness.report import axes
from harness.report.axes import ChartAxis
from harness.results.verdict import ChartSpec, Check, JobResult, RankVerdict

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
    below: "Chart | None" = None  # a second one for the same check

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
    drawers = {
        "lines": _lines,
        "limit": _against_limit,
        "flags": _flag_map,
        "bars": _bars,
        "sizes": _by_size,
        "pairs": _pair_matrix,
        "trend": _trend,
    }
    charts = {}
    for check in job.checks:
        if spec := check.chart:
            by_rank = {one.rank: own for one in verdicts for own in one.checks if own.name == check.name}
            if chart := drawers[spec.kind](spec, check, by_rank):
                chart.below, charts[check.name] = _by_module(check), chart
    return charts


def _lines(spec: ChartSpec, check: Check, by_rank: dict[int, Check]) -> Chart | None:
    check = _with_series(check, by_rank)
    curves = {
        label: [None if value is None or not math.isfinite(value) else value * spec.scale for value in values]
        for name, label in spec.labels.items()
        if (values := _numbers(check, name))
    }
    if not (known := [value for values in curves.values() for value in values if value is not None]):
        return None
    legend = {label: f"series-{index % _COLOURS}" for index, label in enumerate(curves)}
    # The points are consecutive steps, unless the series `step` says where each one lies.
    steps = [int(step or 0) for step in _numbers(check, "step")] or list(range(1, max(map(len, curves.values())) + 1))
    x = axes.counting(1, max(1, *steps))
    chart = Chart(spec.kind, spec.title, "step", spec.unit, x, axes.from_zero(known), legend)
    for label, values in curves.items():
        points = list(zip(steps, values, strict=False))[:: math.ceil(len(values) / _MOST_STEPS)]
        chart.add_line(legend[label], points)
        for step, value in points if len(points) <= _MOST_DOTS else ():
            if value is not None:
                chart.add_dot(legend[label], f"step {step}: {label} {value:.4g}", step, value)
    return chart


def _by_module(check: Check) -> Chart | None:
    """For a check that has the series `module`, `module/difference` and `module/limit`."""
    series = check.series.get("module", []), _numbers(check, "module/difference"), _numbers(check, "module/limit")
    rows = [(str(name), size, limit) for name, size, limit in zip(*series, strict=False) if size is not None and limit]
    if not rows:
        return None
    legend = {"difference": "series-0", "what rounding explains": "limit", "changed": "bad"}
    x, y = axes.counting(1, len(rows)), axes.decades([value for row in rows for value in row[1:]])
    chart = Chart("modules", "Gradient difference by module", "module", "relative", x, y, legend)

    def excess(index: int) -> float:
        return rows[index][1] / rows[index][2]

    shown = [max(group, key=excess) for group in axes.groups(range(len(rows)), _MOST_STEPS)]
    chart.add_line("limit", [(index + edge, rows[index][2]) for index in shown for edge in (0.5, 1.5)])
    for index in shown:
        name, size, limit = rows[index]
        chart.add_dot("bad" if size > limit else "series-0", f"{name}: {size:.2g}, limit {limit:.2g}", index + 1, size)
    largest = sorted(range(len(rows)), key=lambda index: -rows[index][1])[:3]
    chart.note = f"The largest: {wording.listing(f'{rows[index][0]} ({index + 1})' for index in largest)}."
    return chart


def _flag_map(spec: ChartSpec, _: Check, by_rank: dict[int, Check]) -> Chart | None:
    """A rank's series starts with the state before the first step."""
    name, label = next(iter(spec.labels.items()), ("", ""))
    differs = {rank: check.series.get(name, []) for rank, check in by_rank.items()}
    steps = max(map(len, differs.values()), default=0)
    if not steps:
        return None
    last_rank = max(differs)
    downwards = _downwards(axes.counting(0, last_rank))
    legend = {"as expected": "same", label: "bad"}
    chart = Chart(spec.kind, spec.title, "step", "rank", axes.counting(0, steps - 1), downwards, legend)
    rows, columns = axes.groups(range(last_rank + 1), _MOST_RANKS), axes.groups(range(steps), _MOST_STEPS)
    for row in rows:
        # For each step: True if a rank of this row differs, False if none does, None if none got there.
        known = itertools.zip_longest(*(differs.get(rank, []) for rank in row))
        flags = [any(step) if any(flag is not None for flag in step) else None for step in known]
        for style, first, last in _stretches(flags, columns):
            where = f"{_span('rank', row[0], row[-1])}, {_span('step', first, last)}"
            tooltip = f"{where}: {label if style == 'bad' else 'as expected'}"
            chart.add_box(style, tooltip, (first - 0.5, last + 0.5), (-row[0] + 0.5, -row[-1] - 0.5))
    chart.lines.append(("gaps", _gaps("M0 {:.4g}H100", len(rows), 32) + _gaps("M{:.4g} 0V100", len(columns), 50)))
    if len(rows[0]) > 1 or len(columns[0]) > 1:
        cell = f"{wording.count(len(rows[0]), 'rank')} and {wording.count(len(columns[0]), 'step')}"
        chart.note = f"A cell covers {cell}, and is marked if any of them is."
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


def _against_limit(spec: ChartSpec, check: Check, by_rank: dict[int, Check]) -> Chart | None:
    check = _with_series(check, by_rank)
    if len(spec.labels) != 2:
        return None
    (errors, limits), (label, limit_label) = (_numbers(check, name) for name in spec.labels), spec.labels.values()
    if all(error is None for error in errors):
        return None
    limits = (limits + [None] * len(errors))[: len(errors)]
    y = axes.decades([value for value in errors + limits if value is not None])
    legend = {label: "series-0", limit_label: "limit", f"above the {limit_label}": "bad"}
    chart = Chart(spec.kind, spec.title, "step", spec.unit, axes.counting(1, len(errors)), y, legend)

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
            tooltip = f"step {index + 1}: {label} {error:.2g}" + (
                "" if limit is None else f", {limit_label} {limit:.2g}"
            )
            chart.add_dot("bad" if above else "series-0", tooltip, index + 1, error)
    if None in errors:
        chart.note = "Gaps are steps that could not be compared."
    return chart


def _bars(spec: ChartSpec, check: Check, by_rank: dict[int, Check]) -> Chart | None:
    """The last value of a rank is the one that counts. Any before it are drawn faintly behind it."""
    heights: dict[int, dict[str, float]] = {}
    for rank, own in by_rank.items():
        for name, label in spec.labels.items():
            if (value := _height(own, name)) is not None:
                heights.setdefault(rank, {})[label] = value * spec.scale
    if not heights:
        return None
    *behind, front = spec.labels.values()
    culprits = {finding.rank for finding in check.findings} & heights.keys()
    legend = dict.fromkeys(behind, "faint") | {front: "series-0"} | ({"at fault": "bad"} if culprits else {})
    y = axes.from_zero(value for own in heights.values() for value in own.values())
    chart = Chart(spec.kind, spec.title, "rank", spec.unit, axes.counting(0, max(heights)), y, legend)
    bars, sign = axes.groups(sorted(heights), _MOST_RANKS), 1 if spec.worst == "highest" else -1
    for ranks in bars:
        worst = max(ranks, key=lambda rank: (rank in culprits, sign * list(heights[rank].values())[-1]))
        gap = len(ranks) * (0.3 if len(bars) < 8 else 0.1)
        span = (ranks[0] - 0.5 + gap, ranks[-1] + 0.5 - gap)
        told = ", ".join(f"{label} {value:.5g} {spec.unit}".strip() for label, value in heights[worst].items())
        for label, value in heights[worst].items():
            style = "bad" if label == front and worst in culprits else legend[label]
            chart.add_box(style, f"rank {worst}: {told}", span, (0, value))
    if len(bars[0]) > 1:
        chart.note = f"Each bar shows the worst of {len(bars[0])} ranks."
    return chart


def _by_size(spec: ChartSpec, check: Check, by_rank: dict[int, Check]) -> Chart | None:
    """A curve for each pair of series NAME/bytes and NAME/bus_gb_per_sec."""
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
    chart = Chart(spec.kind, spec.title, "message size", spec.unit, x, y, legend)
    for name, points in curves.items():
        chart.add_line(legend[name], points)
        for size, rate in points:
            chart.add_dot(legend[name], f"{name}, {wording.size(size)}: {rate:.3g} GB/s", size, rate)
    return chart


def _pair_matrix(spec: ChartSpec, _: Check, by_rank: dict[int, Check]) -> Chart | None:
    """Each sender has the series `peer`, `gb_per_sec`, `latency_seconds` and `slow`."""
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
    legend = {f"up to {fastest * (shade + 1) / _SHADES:.3g} GB/s": f"shade-{shade}" for shade in range(_SHADES)}
    ranks = axes.counting(0, last_rank)
    chart = Chart(
        spec.kind, spec.title, "receiving rank", "sending rank", ranks, _downwards(ranks), legend | {"slow": "bad"}
    )
    worst_last = sorted(links, key=lambda link: (link[4], -link[2]))
    for (row, column), link in {(link[0] // side, link[1] // side): link for link in worst_last}.items():
        sender, receiver, rate, latency, is_slow = link
        style = "bad" if is_slow else f"shade-{min(_SHADES - 1, int(_SHADES * rate / fastest))}"
        tooltip = f"rank {sender} to rank {receiver}: {rate:.3g} GB/s, {1000 * latency:.3g} ms"
        if is_slow:
            tooltip += ", slow"
        left, top = column * side - 0.5, row * side - 0.5
        chart.add_box(style, tooltip, (left, left + side), (-top, -top - side))
    chart.lines.append(("gaps", _gaps("M0 {:.4g}H100", last_rank + 1, 32) + _gaps("M{:.4g} 0V100", last_rank + 1, 32)))
    if side > 1:
        chart.note = f"A cell shows the slowest link between {side} senders and {side} receivers."
    return chart


def _trend(spec: ChartSpec, check: Check, _: dict[int, Check]) -> Chart | None:
    """Every series against the one named `seconds`, in percent of its first value."""
    minutes = [(seconds or 0) / 60 for seconds in _numbers(check, "seconds")]
    curves = {}
    for name in [name for name in check.series if name != "seconds"][:_COLOURS]:
        if first := next(filter(None, values := _numbers(check, name)), None):
            curves[name] = [value and 100 * value / first for value in values]
    if len(minutes) < 2 or not curves:
        return None
    legend = {name: f"series-{index}" for index, name in enumerate(curves)}
    x, y = axes.from_zero(minutes), axes.from_zero(filter(None, itertools.chain(*curves.values())))
    chart = Chart(spec.kind, spec.title, "minutes", spec.unit, x, y, legend)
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


def _height(check: Check, name: str) -> float | None:
    """The metric of this name, or else the median of the series."""
    values = [check.metrics[name]] if name in check.metrics else _numbers(check, name)
    finite = [value for value in values if value is not None and math.isfinite(value)]
    return statistics.median(finite) if finite else None


def _span(noun: str, first: int, last: int) -> str:
    return f"{noun} {first}" if first == last else f"{noun}s {first} to {last}"
