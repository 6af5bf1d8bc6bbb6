"""Maui's priority: weighted, capped components of weighted, capped subcomponents."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from wikibridge.config import Settings
from wikibridge.config.parameters.credentials import CredentialKind
from wikibridge.config.parameters.priority import OFF, ON, Factor
from wikibridge.scheduler.arrays import Floats, Ints, Mask
from wikibridge.scheduler.policy.fairshare import Fairshare
from wikibridge.scheduler.state import queue
from wikibridge.scheduler.state.credentials import Profile
from wikibridge.scheduler.state.queue import Jobs

HIGHEST = 1_000_000_000
"""Calculated priorities stop here; system priorities begin here."""
COMPONENTS = {
    "cred": ("user", "group", "account", "qos", "job_class"),
    "fs": ("fs_user", "fs_group", "fs_account", "fs_qos", "fs_class"),
    "service": ("queue_time", "xfactor", "bypass", "soft_violation"),
    "target": ("target_queue_time", "target_xfactor"),
    "res": ("node", "proc", "memory", "swap", "disk", "ps", "pe", "walltime"),
    "usage": ("consumed", "remaining", "percent", "execution_time"),
}
_KINDS: tuple[CredentialKind, ...] = ("user", "group", "account", "qos", "class")
_QOS_WEIGHTS = {"queue_time": "queue_time_weight", "xfactor": "xfactor_weight"}
_COLUMNS = {
    "bypass": queue.BYPASS,
    "node": queue.NODES,
    "proc": queue.PROCS,
    "memory": queue.MEMORY,
    "swap": queue.SWAP,
    "disk": queue.DISK,
    "walltime": queue.WCLIMIT,
}
_NEAREST = 0.0001

Values: TypeAlias = NDArray[Any]


def _weighted(value: Values, factor: Factor, extra: Values | None = None) -> Values:
    if factor.cap > 0:
        value = np.minimum(value, factor.cap)
    if extra is not None:
        return value * (factor.weight + extra)
    return value if factor.weight == 1 else value * factor.weight


class MauiPriority:
    """For one manager's jobs. Only the subcomponents that have a weight are worked out."""

    def __init__(
        self, settings: Settings, profiles: Sequence[Profile], fairshare: Fairshare
    ) -> None:
        weights = settings.priority
        self.floor = not (weights.allow_negative or weights.reject_negative)
        if settings.queue.policy == "RECOMMENDED":
            self.floor = False
            # That policy brings its own ageing, in place of the default one.
            weights = replace(weights, queue_time=OFF) if weights.queue_time == ON else weights
        self.weights, self._profiles, self._fairshare = weights, profiles, fairshare
        self._ratio = settings.fairshare.ratio
        self._by_profile: dict[str, list[float]] = {}
        self._arrays: dict[str, Floats] = {}
        qos = [c for (kind, _), c in settings.credentials.named.items() if kind == "qos"]
        self._by_qos = {n for n, key in _QOS_WEIGHTS.items() if any(getattr(c, key) for c in qos)}
        self.used = {
            component: names
            for component, every in COMPONENTS.items()
            if getattr(weights, component).weight and (component != "fs" or fairshare.enabled)
            if (names := [n for n in every if getattr(weights, n).weight or n in self._by_qos])
        }

    def total(self, jobs: Jobs, over_soft: Mask | None = None, ran: Ints | None = None) -> Floats:
        """`ran` is the seconds that each has run, for jobs that have started."""
        priority = np.zeros(len(jobs))
        for _, value, _ in self.breakdown(jobs, over_soft, ran):
            priority += value
        return np.maximum(priority, 1, out=priority) if self.floor else priority

    def breakdown(
        self, jobs: Jobs, over_soft: Mask | None = None, ran: Ints | None = None
    ) -> Iterator[tuple[str, Values, dict[str, Values]]]:
        """Each component in use, what it adds, and its weighted subcomponents."""
        for component, names in self.used.items():
            parts = {}
            for name in names:
                extra = self._of_qos(jobs, _QOS_WEIGHTS[name]) if name in self._by_qos else None
                value = self._value(name, jobs, over_soft, ran)
                parts[name] = _weighted(value, getattr(self.weights, name), extra)
            first, *others = parts.values()
            yield component, _weighted(sum(others, first), getattr(self.weights, component)), parts

    def _value(self, name: str, jobs: Jobs, over_soft: Mask | None, ran: Ints | None) -> Values:
        match name:
            case "queue_time":
                return jobs.waited / 60
            case "xfactor":
                limit, least = jobs.wclimit, self.weights.xfactor_min_wclimit
                return 1 + jobs.waited / (np.maximum(limit, least) if least else limit)
            case "soft_violation":
                return np.zeros(len(jobs)) if over_soft is None else over_soft.astype(np.float64)
            case "target_queue_time":
                return _nearness(self._of_qos(jobs, "queue_time_target") / 60, jobs.waited / 60)
            case "target_xfactor":
                xfactor = self._value("xfactor", jobs, None, None)
                return _nearness(self._of_qos(jobs, "xfactor_target"), xfactor)
            case "ps":
                return jobs.procs * jobs.wclimit.astype(np.float64)
            case "pe":
                return jobs.equivalents
        if name in _COLUMNS:
            return jobs.column(_COLUMNS[name])
        if name in COMPONENTS["usage"]:
            return np.zeros(len(jobs)) if ran is None else _usage(name, jobs, ran)
        if name in COMPONENTS["fs"]:
            by_profile = self._shortfall(_KINDS[COMPONENTS["fs"].index(name)])
        else:
            kind = _KINDS[COMPONENTS["cred"].index(name)]
            by_profile = self._each(name, lambda profile: _own_priority(profile, kind))
        return by_profile.take(jobs.column(queue.PROFILE))

    def _each(self, name: str, read: Callable[[Profile], float]) -> Floats:
        """A figure for each profile; only new profiles are read."""
        values = self._by_profile.setdefault(name, [])
        if name not in self._arrays or len(values) < len(self._profiles):
            values += map(read, self._profiles[len(values) :])
            self._arrays[name] = np.array(values, np.float64)
        return self._arrays[name]

    def _of_qos(self, jobs: Jobs, setting: str) -> Floats:
        values = self._each(setting, lambda profile: getattr(profile.settings["qos"], setting))
        return values.take(jobs.column(queue.PROFILE))

    def _shortfall(self, kind: CredentialKind) -> Floats:
        """For each profile, how far this credential is below its target."""

        def target(profile: Profile, *kinds: str) -> float:
            wanted = profile.settings[kind].fs_target if kind in profile.names else None
            return wanted.percent if wanted and wanted.kind in kinds else 0

        def key(profile: Profile) -> float:
            name = profile.names.get(kind)
            return self._fairshare.index(f"{kind}:{name}") if name else 0

        keys = self._each(f"{kind} key", key).astype(np.int64)
        raises = self._each(f"{kind} raises", lambda profile: target(profile, "target", "floor"))
        lowers = self._each(f"{kind} lowers", lambda profile: target(profile, "target", "ceiling"))
        if (percents := self._fairshare.percents()) is None:
            return np.zeros(len(keys))
        goal = np.maximum(raises, lowers)
        delta = goal - percents.take(keys)
        delta *= np.where(delta > 0, raises, lowers) > 0
        return delta / np.maximum(goal, _NEAREST) if self._ratio else delta


def _own_priority(profile: Profile, kind: CredentialKind) -> float:
    if kind == "class":
        return profile.class_priority
    return profile.settings[kind].priority if kind in profile.names else 0


def _nearness(target: Floats, value: Values) -> Values:
    """Grows ever faster towards the target, and steadily beyond it."""
    beyond = np.maximum(value - target, 0)
    return np.where(target > 0, np.maximum(target - value, _NEAREST) ** -2 + beyond, 0)


def _usage(name: str, jobs: Jobs, ran: Ints) -> Values:
    seconds = ran.astype(np.float64)
    match name:
        case "consumed":
            return jobs.procs * seconds
        case "remaining":
            return jobs.procs * np.maximum(jobs.wclimit - seconds, 0)
        case "percent":
            return 100 * seconds / jobs.wclimit
    return seconds


def with_adjustments(jobs: Jobs, priority: Floats) -> Floats:
    """Apply what `setspri` has set."""
    system = jobs.column(queue.SYSTEM_PRIORITY)
    own = np.minimum(priority + jobs.column(queue.RELATIVE_PRIORITY), HIGHEST - 1)
    return np.where(system >= 0, HIGHEST + system, own)
