"""What each credential has running, and the limits on that."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field
from typing import get_args

from msgspec import Struct

from wikibridge.config.parameters.credentials import Metric
from wikibridge.scheduler.results import Refusal
from wikibridge.text import counted, format_duration

METRICS: tuple[Metric, ...] = get_args(Metric)
JOB, PROC, NODE, PS, PE, WC, MEM = range(len(METRICS))
"""After these comes a metric for each generic resource in `Limits.gres`."""
_UNITS = ("job", "processor", "node", "processor-second", "processor-equivalent", "", "MB")


class Use(Struct, frozen=True, gc=False):
    """What one started job adds to its meters."""

    sums: tuple[float, ...]
    """By metric."""
    manager: str
    nodes: tuple[int, ...]


@dataclass(slots=True, eq=False, weakref_slot=True)
class Meter:
    """The running jobs of one credential. PS and WC are summed over their end times.

    A job that asks for a number of nodes counts that many. The others count only the nodes that
    none of the credential's jobs has counted yet.
    """

    label: str
    counts_nodes: bool
    metrics: tuple[int, ...]
    """Those that are summed. The others stay at 0."""
    sums: list[float]
    nodes: Counter[tuple[str, int]] = field(default_factory=Counter)
    """The jobs on each node, by its manager and index."""
    _asked_for: Counter[tuple[str, int]] = field(default_factory=Counter)
    _uses: dict[int, Use] = field(default_factory=dict)
    _by_end: list[tuple[float, int, Use]] | None = None
    """The uses, each after its end and identity. It is kept up once `decline` has needed it."""

    def copy(self) -> "Meter":
        twin = self._totals()
        twin._uses, twin._by_end = self._uses.copy(), copy(self._by_end)
        return twin

    def _totals(self) -> "Meter":
        nodes, asked_for = self.nodes.copy(), self._asked_for.copy()
        return Meter(self.label, self.counts_nodes, self.metrics, self.sums[:], nodes, asked_for)

    def clear(self) -> None:
        self.sums, self.nodes, self._asked_for = [0] * len(self.sums), Counter(), Counter()
        self._uses, self._by_end = {}, None

    def count(self, use: Use, sign: int) -> None:
        if sign > 0:
            self._uses[id(use)] = use
            if self._by_end is not None:
                insort(self._by_end, (use.sums[WC], id(use), use))
        else:
            del self._uses[id(use)]
            if self._by_end is not None:
                del self._by_end[bisect_left(self._by_end, (use.sums[WC], id(use)))]
        self._add(use, sign)

    def _add(self, use: Use, sign: int) -> None:
        sums, amounts = self.sums, use.sums
        for metric in self.metrics:
            sums[metric] += sign * amounts[metric]
        if self.counts_nodes:
            for jobs in (self.nodes, self._asked_for) if use.sums[NODE] else (self.nodes,):
                for node in use.nodes:
                    jobs[use.manager, node] += sign
                    if not jobs[use.manager, node]:
                        del jobs[use.manager, node]

    def decline(self, metric: int, now: int) -> Iterator[tuple[int, float]]:
        """What is used now, and from each job's end on, if all run to their limits."""
        yield now, self.used(metric, now)
        rest = self._totals() if metric == NODE else Meter("", False, self.metrics, self.sums[:])
        if self._by_end is None:
            self._by_end = sorted((use.sums[WC], key, use) for key, use in self._uses.items())
        # Jobs may start and end before the caller has read on.
        for limit, _, use in self._by_end.copy():
            rest._add(use, -1)
            end = max(int(limit), now + 1)
            yield end, rest.used(metric, end)

    def used(self, metric: int, now: int) -> float:
        if metric <= PROC:
            return self.sums[metric]
        if metric == PS:
            return max(0, self.sums[PS] - now * self.sums[PROC])
        if metric == WC:
            return max(0, self.sums[WC] - now * self.sums[JOB])
        if metric == NODE:
            return self.sums[NODE] + len(self.nodes) - len(self._asked_for)
        return round(self.sums[PE], 6) if metric == PE else self.sums[metric]


@dataclass(slots=True, frozen=True)
class Cap:
    """One limit, such as MAXPROC for user alice."""

    meter: Meter
    metric: int
    soft: int
    hard: int
    name: str
    gres: str = ""
    """The generic resource that it limits, if any."""

    def refusal(self, amount: float, used: float, limit: int, state: str = "running") -> Refusal:
        def show(value: float, unit: bool = False) -> str:
            if self.metric == WC:
                return format_duration(value)
            if unit and not self.gres:
                return counted(value, _UNITS[self.metric])
            return f"{round(value, 1):.12g}" + (f" of {self.gres}" if unit else "")

        rule = f"{self.name} {self.gres}".rstrip() + f" for {self.meter.label}"
        if amount > self.hard:
            text = f"it needs {show(amount, unit=True)} and {rule} is {show(self.hard)}"
            return Refusal(self.name, text, never=True)
        soft = "the soft " if limit < self.hard else ""
        text = f"{soft}{rule} is {show(limit)}: it has {show(used, unit=True)} {state}"
        return Refusal(self.name, f"{text}, and this one needs {show(amount)} more")


@dataclass(slots=True, frozen=True)
class Limits:
    """Those that bind one set of credentials."""

    meters: tuple[Meter, ...]
    active: tuple[Cap, ...]
    idle: tuple[Cap, ...]
    node_caps: tuple[Cap, ...]
    gres: tuple[str, ...] = ()
    """The generic resources that the site limits for anyone."""
    gres_caps: tuple[Cap, ...] = ()
    by_equivalents: bool = False
    """Whether the site limits processor-equivalents for anyone."""
