"""The plots of the HTML report, as shapes in a box whose corner is (0, 0) at the top left."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wikibridge.simulator.results import Column, Result, size_classes
from wikibridge.text import counted

WIDTH = 460
HEIGHT = 180
_PERIODS = 60
_DURATIONS = {"10 s": 10, "1 min": 60, "10 min": 600, "1 h": 3600, "6 h": 21600, "1 d": 86400}
_DURATIONS |= {"7 d": 604_800, "30 d": 2_592_000}

Values = NDArray[np.float64]


class Tick(NamedTuple):
    position: float
    label: str


class Bar(NamedTuple):
    series: int
    x: float
    width: float
    height: float
    label: str


@dataclass
class Chart:
    title: str
    x_title: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    lines: list[str] = field(default_factory=list)
    """The points of one polyline for each policy."""
    bars: list[Bar] = field(default_factory=list)
    outlines: list[Bar] = field(default_factory=list)
    """At full height, where some jobs never ran. A gap there would look like no wait."""


def draw(results: Sequence[Result]) -> list[Chart]:
    if not any(result.summary.jobs for result in results):
        return []
    longest = max(result.summary.max_wait_s or 0 for result in results)
    unit, seconds = ("hours", 3600) if longest > 36_000 else ("minutes", 60)
    if longest < 300:
        unit, seconds = "seconds", 1
    return [
        _by_size("Mean bounded slowdown by job size", results, "mean_bounded_slowdown", 1),
        _by_size(f"Mean wait by job size, in {unit}", results, "mean_wait_s", seconds),
        _waits(results, longest),
        _by_size(f"Longest wait by job size, in {unit}", results, "max_wait_s", seconds),
        _over_time("Processors in use, in %", results, _in_use),
        _over_time("Jobs waiting", results, _waiting),
    ]


def _axis(highest: float) -> tuple[float, list[Tick]]:
    """Return pixels per unit, and round ticks from 0 to at least `highest`."""
    highest = round(highest, 6) or 1
    power = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 5 >= highest)
    steps = math.ceil(highest / step)
    ticks = [Tick(HEIGHT * (1 - n / steps), f"{n * step:,.10g}") for n in range(steps + 1)]
    return HEIGHT / (steps * step), ticks


def _lines(title: str, x_title: str, x_ticks: list[Tick], series: Sequence[Values]) -> Chart:
    scale, y_ticks = _axis(max(values.max() for values in series))
    across = np.linspace(0, WIDTH, len(series[0]))
    lines = [
        " ".join(f"{x:.1f},{HEIGHT - y * scale:.1f}" for x, y in zip(across, values, strict=True))
        for values in series
    ]
    return Chart(title, x_title, x_ticks, y_ticks, lines=lines)


def _by_size(title: str, results: Sequence[Result], figure: str, unit: int) -> Chart:
    groups = [result.summary.by_size for result in results]
    lost = [result.never_ran_by_size() for result in results]
    classes = [
        (label, high)
        for label, _, high in size_classes(results[0].cluster_procs)
        if any(label in group for group in groups) or any(counts[label] for counts in lost)
    ]
    values = {
        (place, series): getattr(group[label], figure) / unit
        for place, (label, _) in enumerate(classes)
        for series, group in enumerate(groups)
        if label in group
    }
    scale, y_ticks = _axis(max(values.values()))
    slot = WIDTH / len(classes)
    width = slot * 0.8 / len(results)

    def bar(place: int, series: int, height: float, label: str) -> Bar:
        return Bar(series, slot * (place + 0.1) + width * series, width, height, label)

    bars = [bar(*key, value * scale, f"{value:,.1f}") for key, value in values.items()]
    outlines = [
        bar(place, series, HEIGHT, f"{counted(counts[label], 'job', ',')} never ran")
        for place, (label, _) in enumerate(classes)
        for series, counts in enumerate(lost)
        if counts[label]
    ]
    x_ticks = [
        Tick(slot * (place + 0.5), label if len(classes) < 8 else f"≤{high}")
        for place, (label, high) in enumerate(classes)
    ]
    return Chart(title, "processors", x_ticks, y_ticks, bars=bars, outlines=outlines)


def _waits(results: Sequence[Result], longest: int) -> Chart:
    longest = max(longest, 60)
    limits = np.geomspace(1, longest, 120)
    series = []
    for result in results:
        waits = np.sort(np.append(result.ran.wait, [math.inf] * len(result.stopped)))
        longer = len(waits) - np.searchsorted(waits, limits, side="right")
        series.append(100 * longer / max(len(waits), 1))
    x_ticks = [
        Tick(WIDTH * math.log(seconds, longest), label)
        for label, seconds in _DURATIONS.items()
        if seconds <= longest
    ]
    never = " or never ran" * any(result.stopped for result in results)
    title = f"Jobs that waited longer{never}, in %"
    return _lines(title, "wait (logarithmic)", x_ticks, series)


def _over_time(
    title: str, results: Sequence[Result], measure: Callable[[Result, Values], Values]
) -> Chart:
    first = results[0].jobs[0].job.queue_time
    last = max(max(result.ends) for result in results)
    edges = np.linspace(first, last, _PERIODS + 1)
    pattern = "%Y-%m-%d" if last - first > 5 * 86400 else "%d %b %H:%M"
    if last - first < 600:
        pattern = "%H:%M:%S"
    x_ticks = [
        Tick(
            WIDTH * part, f"{datetime.fromtimestamp(first + part * (last - first), UTC):{pattern}}"
        )
        for part in (0.1, 0.3, 0.5, 0.7, 0.9)
    ]
    series = [measure(result, edges) for result in results]
    return _lines(title, f"UTC; the mean in each of {_PERIODS} periods", x_ticks, series)


def _in_use(result: Result, edges: Values) -> Values:
    runs = result.ran
    used = _mean_level(runs.end - runs.runtime, runs.end, runs.procs, edges)
    return used * (100 / runs.cluster_procs)


def _waiting(result: Result, edges: Values) -> Values:
    """A job that never ran counts as waiting to the end."""
    runs, lost = result.ran, np.array([each.job.queue_time for each in result.never_ran], np.int64)
    arrived = np.append(runs.submit, lost)
    served = np.append(runs.submit + runs.wait, np.maximum(lost, int(edges[-1])))
    return _mean_level(arrived, served, np.ones_like(arrived), edges)


def _mean_level(begins: Column, ends: Column, amounts: Column, edges: Values) -> Values:
    """The mean sum of the amounts whose spans are open, between each edge and the next."""
    area = [np.sum(amounts * (np.clip(edge, begins, ends) - begins)) for edge in edges]
    return np.diff(np.array(area, np.float64)) / np.diff(edges)
