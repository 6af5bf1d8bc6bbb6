"""Throttling: which limits bind a job of given credentials."""

from collections.abc import Iterable, Iterator, Mapping
from weakref import WeakValueDictionary

from wikibridge.config.parameters.credentials import (
    GRES,
    CredentialKind,
    Credentials,
    Limit,
    LimitKey,
)
from wikibridge.model import ClassLimits, Counts
from wikibridge.model.gres import common_name
from wikibridge.scheduler.state.usage import JOB, METRICS, NODE, PE, PROC, Cap, Limits, Meter

FLOATING = "floating resource"


def floating_quota(name: str) -> str:
    """The name of the quota on which jobs draw for a resource of NODECFG[GLOBAL]."""
    return f"{FLOATING} {name}"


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

    def __init__(self, credentials: Credentials, shared: Counts = ()) -> None:
        """`shared` are the floating resources that several managers draw on."""
        self._credentials = credentials
        self._shared: dict[LimitKey, Limit] = {
            ("active", GRES + common_name(name)): Limit(count, count) for name, count in shared
        }
        tables: list[Mapping[LimitKey, Limit]] = [self._shared]
        for each in (credentials.system, *credentials.named.values()):
            tables += each.limits, each.overrides, *each.member_limits.values()
        named = {name for table in tables for _, name in table}
        limited = sorted(name for name in named if name.startswith(GRES))
        self._metrics = [*METRICS, *limited]
        self._summed = tuple({JOB, PROC, *map(self._metrics.index, named)})
        self.gres = tuple(name.removeprefix(GRES) for name in limited)
        """The generic resources that some limit names."""
        self.meters: WeakValueDictionary[str, Meter] = WeakValueDictionary()
        """Each lasts as long as some profile counts on it."""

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
                meters.append(self._meter(label, ("active", "NODE") in limits))
            for key, limit in limits.items():
                scope, metric = key
                overridden = key in overrides and kind not in ("queue", "system", "floating")
                if scope != "job" and not _exempt(flags, kind, key):
                    limit = overrides[key] if overridden else limit
                    word, _, gres = metric.partition(":")
                    name = f"{'O' * overridden}MAX{'I' * (scope == 'idle')}{word}"
                    name = FLOATING if kind == "floating" else name
                    soft = limit.soft if scope == "active" else limit.hard
                    cap = Cap(meters[-1], self._metrics.index(metric), soft, limit.hard, name, gres)
                    caps[scope].append(cap)
        active = tuple(caps["active"])
        node_caps = tuple(cap for cap in active if cap.metric == NODE)
        gres_caps = tuple(cap for cap in active if cap.gres)
        idle, by_equivalents = tuple(caps["idle"]), PE in self._summed
        return Limits(tuple(meters), active, idle, node_caps, self.gres, gres_caps, by_equivalents)

    def _meter(self, label: str, counts_nodes: bool) -> Meter:
        new = Meter(label, counts_nodes, self._summed, [0] * len(self._metrics))
        return self.meters.setdefault(label, new)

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
        yield "floating", "all managers", self._shared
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
