"""Throttling: what each credential has running, and how much more it may."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, get_args
from weakref import WeakValueDictionary

from wikibridge.config.parameters.credentials import (
    CredentialKind,
    Credentials,
    Limit,
    LimitKey,
    Metric,
)
from wikibridge.model import ClassLimits
from wikibridge.scheduler.results import Refusal
from wikibridge.text import counted, format_duration

METRICS: tuple[Metric, ...] = get_args(Metric)
JOB, PROC, NODE, PS, PE, WC, MEM = range(len(METRICS))
_UNITS = ("job", "processor", "node", "processor-second", "processor-equivalent", "", "MB")


class Use(NamedTuple):
    """What one started job adds to its meters."""

    sums: tuple[float, ...]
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
    sums: list[float] = field(default_factory=lambda: [0] * len(METRICS))
    nodes: Counter[tuple[str, int]] = field(default_factory=Counter)
    """The jobs on each node, by its manager and index."""
    _asked_for: Counter[tuple[str, int]] = field(default_factory=Counter)

    def count(self, use: Use, sign: int) -> None:
        self.sums = [total + sign * part for total, part in zip(self.sums, use.sums, strict=True)]
        if self.counts_nodes:
            for jobs in (self.nodes, self._asked_for) if use.sums[NODE] else (self.nodes,):
                for node in use.nodes:
                    jobs[use.manager, node] += sign
                    if not jobs[use.manager, node]:
                        del jobs[use.manager, node]

    def used(self, metric: int, now: int) -> float:
        if metric == PS:
            return max(0, self.sums[PS] - now * self.sums[PROC])
        if metric == WC:
            return max(0, self.sums[WC] - now * self.sums[JOB])
        if metric == NODE:
            return self.sums[NODE] + len(self.nodes) - len(self._asked_for)
        return round(self.sums[PE], 6) if metric == PE else self.sums[metric]


@dataclass(slots=True, frozen=True)
class Cap:
    meter: Meter
    metric: int
    soft: int
    hard: int
    name: str

    def refusal(self, amount: float, used: float, limit: int, state: str = "running") -> Refusal:
        def show(value: float, unit: bool = False) -> str:
            if self.metric == WC:
                return format_duration(value)
            return counted(value, _UNITS[self.metric]) if unit else f"{round(value, 1):.12g}"

        rule = f"{self.name} for {self.meter.label}"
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

    def exceeded(self, amounts: Sequence[float], now: int, hard: bool) -> tuple[Cap, float] | None:
        """The first limit that a job of these amounts would pass, and the room under it."""
        for cap in self.active:
            room = (cap.hard if hard else cap.soft) - cap.meter.used(cap.metric, now)
            if amounts[cap.metric] > room:
                return cap, room
        return None

    def count(self, use: Use, sign: int) -> None:
        for meter in self.meters:
            meter.count(use, sign)


def _exempt(flags: frozenset[str], kind: str, key: LimitKey) -> bool:
    scope, metric = key
    one = f"IGN{metric}{'QUEUED' if scope == 'idle' else ''}PER{kind.upper()}"
    return (
        one in flags
        or f"IGN{kind.upper()}" in flags
        or ("IGNALL" in flags and kind in ("user", "group", "account"))
    )


class Throttle:
    """The meters of all managers' jobs."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self.meters: WeakValueDictionary[str, Meter] = WeakValueDictionary()
        """Each lasts as long as some profile counts on it."""
        self.has_soft = self.has_idle = False

    def limits(
        self,
        names: Mapping[CredentialKind, str],
        flags: frozenset[str],
        manager: str,
        queue: ClassLimits | None,
    ) -> Limits:
        overrides = self._credentials.get("qos", names["qos"]).overrides
        meters, caps = [], {"active": list[Cap](), "idle": list[Cap]()}
        for kind, label, limits in self._sources(names, manager, queue):
            if kind == "qos":
                limits = {**limits, **overrides}
            if limits:
                meters.append(
                    self.meters.setdefault(label, Meter(label, ("active", "NODE") in limits))
                )
            for key, limit in limits.items():
                scope, metric = key
                overridden = key in overrides and kind not in ("queue", "system")
                if scope != "job" and not _exempt(flags, kind, key):
                    limit = overrides[key] if overridden else limit
                    name = f"{'O' * overridden}MAX{'I' * (scope == 'idle')}{metric}"
                    soft = limit.soft if scope == "active" else limit.hard
                    cap = Cap(meters[-1], METRICS.index(metric), soft, limit.hard, name)
                    caps[scope].append(cap)
        active = tuple(caps["active"])
        self.has_soft |= any(cap.soft < cap.hard for cap in active)
        self.has_idle |= bool(caps["idle"])
        node_caps = tuple(cap for cap in active if cap.metric == NODE)
        return Limits(tuple(meters), active, tuple(caps["idle"]), node_caps)

    def _sources(
        self, names: Mapping[CredentialKind, str], manager: str, queue: ClassLimits | None
    ) -> Iterator[tuple[str, str, Mapping[LimitKey, Limit]]]:
        """Each meter that such a job counts on: whose it is, its label, and its limits."""
        for kind, name in names.items():
            credential = self._credentials.get(kind, name)
            yield kind, f"{kind} {name}", credential.limits
            for inner, member in names.items() if credential.member_limits else ():
                label = f"{inner} {member} in {kind} {name}"
                yield inner, label, credential.limits_for(inner, member)
        yield "system", "the system", self._credentials.system.limits
        if queue:
            own: Iterable[tuple[str, int]] = (
                ("", queue.max_jobs),
                (f"user {names.get('user')} in ", queue.max_jobs_per_user),
                (f"group {names.get('group')} in ", queue.max_jobs_per_group),
            )
            for who, most in own:
                if most:
                    label = f"{who}queue {queue.name} of {manager}"
                    yield "queue", label, {("active", "JOB"): Limit(most, most)}
